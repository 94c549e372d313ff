"""Keep secrets and control characters out of all that cleanstop says.

``scrub`` is applied where text leaves: by the logger, ``notify``, ``CleanstopError``, ``add_note``, ``describe`` and
the command line. Servers choose some of that text, so everything here takes linear time.
"""

from __future__ import annotations

import re

_HIDDEN = "***"
_MARGIN = "  | "

# The patterns are compiled on first use: together they would add a tenth to the time of `import cleanstop`.
# Also line separators, marks that reorder text on a screen, and surrogates, which UTF-8 cannot encode.
_CONTROL = r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]"
_AFTER_SCHEME = r"(?<=\w\w)(://?)"  # one letter is a Windows drive, and pathlib drops the second slash
_LOGIN = r"[^/?]*@|[^/?:\[]*:(?!\d*[/?])[^@]*@(?:[^/?]*@)?"  # a password may hold an unquoted / or ?
_LOGIN_WITHOUT_SCHEME = r"""\A(['"(]*)[\w.%-]+:[^/\\]+@(?=[\w.-]+[:/])"""
_AZURE_CONTAINER = r"[a-z0-9$-]{1,63}@[\w.-]+(?:/|\Z)"  # az://container@account is no login
_FIELD = r"[?&][^?&=]+="
# torch's heading, or Python's own.
_TRACEBACK = r"Caught \w+ .*\n(  \| )?Original |( +\+ Exception Group )?Traceback \(most recent call last\):\n"
_CLOSING = "'`)]},.:;"
_SECRET_NAME = (
    r"pass(?:word|wd|phrase)|pwd|secret|token|(?:api|access|account|auth|private|secret|subscription)[_-]?key"
)
_PROSE = "an?|the|this|it|is|no|not|none|expired|invalid|missing"  # as in "no token: it expired"
_NAMED_SECRET = rf"""(?ix)
    (   (?:{_SECRET_NAME}|(?:sharedaccess|amz-|goog-)signature) (?:=|\ =\ |['"]\ ?:\ ?)
    |   (?<![\w/\\.-]) [\w-]{{0,40}}? (?:{_SECRET_NAME}) :[\ \t]*+  # but not the end of a path, before its error
        (?!(?:{_PROSE}) [.,]? (?:\s|$))
    |   \(b?['"] [\w-]{{0,40}}? (?:{_SECRET_NAME}|authorization|cookie) ['"],\ (?=b?['"])  # a header as a pair
    |   (?<![\w/\\.-]) (?:[a-z]{{1,20}}-){{1,4}} (?:token|secret|key) :[\ \t]*+  # a header
    |   (?:authorization|cookie) ['"]? [:=]\ ?+
    |   \bbearer\ (?=[\w.~+/-]{{8}})
    )
    (?: b?(') [^']* | b?(") [^"]* | (\{{) (?:[^}}]|\}}\}})*  # ODBC quotes with braces
    |   (?!\*\*\*) (?:(?:basic|bearer|token)\ )? [^\s'"&]+ (?:(?<=;)\ [\w.-]+=[^\s'"]+)*  # further cookies too
    )
    """


def redact(location: str) -> str:
    """A URL or a path without credentials, query values or fragment. Any of them may be the key to the data."""
    if ("?" in location or "@" in location or "#" in location) and location[:6].lower() != "file:/":
        location = _without_logins(location)
        if "://" in location or "=" in location.partition("?")[2]:
            location = _without_query_values(location)
    return location if location.isprintable() else printable(location)


def scrub(text: str) -> str:
    """Any message as one printable line, with each URL redacted and values such as ``password=`` hidden."""
    return printable(_without_secrets(text))


def scrub_message(text: str) -> str:
    """``scrub`` for an error's message, except that a traceback keeps its lines.

    torch raises a worker's error again as ``type(error)(traceback_text)``. That text may quote a server, so each line
    after the first has a margin, and none can pass for a line of a log.
    """
    if "\n" not in text or not re.match(_TRACEBACK, text):
        return scrub(text)
    lines = _without_secrets(text).rstrip("\n").split("\n")
    if all(line.startswith(_MARGIN) for line in lines[1:]):  # an error that is being unpickled
        return "\n".join(map(printable, lines))
    return f"\n{_MARGIN}".join(map(printable, lines))


def _without_secrets(text: str) -> str:
    text = re.sub(r"\S+", _scrub_word, text)
    return re.sub(_NAMED_SECRET, lambda match: match[1] + (match[2] or match[3] or match[4] or "") + _HIDDEN, text)


def printable(text: str) -> str:
    """With control characters escaped, so that it can neither forge a log line nor drive a terminal."""
    return text if text.isprintable() else re.sub(_CONTROL, lambda match: ascii(match[0])[1:-1], text)


def _scrub_word(match: re.Match[str]) -> str:
    word = match[0]
    if "@" in word:
        word = _without_logins(word)
    if "?" in word or "&" in word or "#" in word:
        word = re.sub(r'[^"<>]+', _scrub_query, word)
    return word


def _scrub_query(match: re.Match[str]) -> str:
    word = match[0].rstrip(_CLOSING)
    closing = match[0][len(word) :]
    before, mark, rest = word.partition("://")
    field = re.search(_FIELD, before if mark else word)
    if field:  # many libraries quote only a URL's path and query
        start = field.start() + 1
        return word[:start] + _hide_values(word[start:]) + closing
    if before.lower().endswith("file"):
        return match[0]
    return before + mark + _without_query_values(rest) + closing


def _without_logins(text: str) -> str:
    first, *rest = re.split(_AFTER_SCHEME, text)
    pieces = [re.sub(_LOGIN_WITHOUT_SCHEME, r"\1", first)]
    for piece in rest:
        is_container = "".join(pieces[-2:]).endswith("az://") and re.match(_AZURE_CONTAINER, piece)
        login = None if is_container else re.match(_LOGIN, piece)
        pieces.append(piece[login.end() :] if login else piece)
    return "".join(pieces)


def _without_query_values(url: str) -> str:
    address, _, query = url.partition("#")[0].partition("?")
    return f"{address}?{_hide_values(query)}" if query else address


def _hide_values(query: str) -> str:
    fields = []
    for field in query.split("&"):
        name, equals, value = field.rstrip("=").partition("=")  # a bare token may end in padding
        if not equals:
            value = name
            name = ""
        # Text may pass here twice, and what follows a hidden value is then no longer set apart by a line break.
        already_hidden = value.startswith(_HIDDEN) and "?" not in value
        fields.append(name + equals + (value if already_hidden else _HIDDEN))
    return "&".join(fields)
