"""What is sent as a success in place of the data: a web page, an error message or a pointer. No I/O happens here.

The content decides. A media type alone does not, since many servers call everything ``text/html``.
"""

from __future__ import annotations

import posixpath
import re
from collections.abc import Mapping
from typing import Any

ENOUGH = 4096  # the first bytes of a file, which tell
PAGE = "a web page"
ERROR = "an error message"

FIRST_BYTE = re.compile(rb"[\xef\s<{v/.#om]")  # of any but a short error in plain text

_BLANK = b"\xef\xbb\xbf \t\r\n"
_STARTS = (b"<", b"version https://", b"/annex/", b".git/annex/", b"../", b"# xet ", b"outs:", b"md5: ")
_PAGE_SUFFIXES = (".htm", ".html", ".shtml", ".xhtml")
_TEMPLATE_SUFFIXES = (".md", ".j2", ".jinja", ".jinja2", ".tpl", ".tmpl", ".ejs", ".erb", ".hbs", ".vue", ".svelte")
_ERROR_KEYS = {
    *("error", "errors", "errorcode", "errormessage", "errormsg", "errordescription", "errorsummary", "errortype"),
    *("message", "msg", "detail", "details", "reason", "title", "type", "instance", "path", "help", "timestamp"),
    *("code", "status", "statuscode", "success", "ok", "requestid", "traceid", "documentationurl", "data", "result"),
}

# These are compiled when first needed, which most runs never do.
_PROLOG = rb"(?is)(?:<\?xml[^>]*+>\s*+|<!--.*?-->\s*+)*+"
_HTML = _PROLOG + rb"<(?:!doctype\s+html|html)[\s>]"
_HTML_PART = _PROLOG + rb"<(?:head|body|meta\s+(?:http-equiv|charset)|script)[\s>=]"
_HTML_TAG = (
    _PROLOG + rb"<(?:!doctype|title|meta|link|style|div|span|p|a|b|br|h[1-6]|pre|form|center|table|iframe)[\s>/]"
)
_XML_ERROR = _PROLOG + (
    rb"<(?:Error(?:Response)?(?:\s[^>]*+)?>.*?<(?:Code|Message)>|(?:\w++:)?(?:Service)?ExceptionReport[\s>]|d:error\s)"
)
_DVC = rb"(?:md5: \w++\s++)?(?:frozen: \w++\s++)?(?:deps:.*?)?outs:\s++- (?:md5|hash|etag|checksum|path): "
_FAILURE = (
    r"(?:\w+ )?not found|forbidden|unauthori[sz]ed|(?:access|permission) denied|too many requests|bad credentials"
    r"|(?:api )?(?:rate limit|quota) exceeded|internal server error|service unavailable|bad (?:gateway|request)"
    r"|invalid username or password|not authenticated|(?:authentication|login) required|missing authentication token"
)
_TEXT_ERROR = rf"(?i)(?:error:? )?(?:[45]\d\d:? (?:- )?)?(?:{_FAILURE})[.!]?\s*".encode()

_POINTER = re.compile(
    rb"(?P<lfs>version https://(?:git-lfs|hawser)\.github\.com/spec/v1\r?\n(?:ext-.*\n)*oid )"
    rb"|(?P<annex>(?:/|(?:\.\./)*+\.git/)annex/objects/\S*--[^\r\n]*+\s*+\Z)"
    rb"|(?P<xet># xet version \d)"
)
_POINTERS = {"lfs": "a Git LFS pointer", "annex": "a git-annex pointer", "xet": "a Xet pointer"}


def pointer(head: bytes) -> str | None:
    """The kind of pointer that a repository keeps in place of a large file, if ``head`` is one."""
    match = _POINTER.match(head) if len(head) <= ENOUGH else None
    return match and _POINTERS[str(match.lastgroup)]


def needs_more(head: bytes) -> bool:
    """Could more bytes still show that these begin a placeholder? Data that trickles in must not be held up."""
    if len(head) >= ENOUGH:
        return False
    head = head.lstrip(_BLANK)
    if head.startswith(b"{"):
        key = re.match(rb'\{\s*"([^"]*)"', head)
        return not key or (_plain_key(key[1].decode("latin-1")) in _ERROR_KEYS and not re.search(rb"\}\s*\{", head))
    return head.startswith(_STARTS) or any(start.startswith(head) for start in _STARTS) or _is_text_error(head)


def identify(head: bytes, name: str, headers: Mapping[str, str], *, whole: bool) -> str | None:
    """What a reply is, if it is not the file ``name``. ``whole`` says that ``head`` is all of it."""
    small = whole and len(head) <= ENOUGH
    head = head[:ENOUGH].lstrip(_BLANK)
    if head[:1] == b"<":
        return ERROR if re.match(_XML_ERROR, head) else PAGE if _is_wrong_page(head, name, headers) else None
    if not small:
        return None
    if head[:1] == b"{":
        return ERROR if _is_json_error(head) else None
    if _is_text_error(head) and not name.lower().endswith(_PAGE_SUFFIXES):
        return ERROR
    if b"outs:" in head and re.match(_DVC, head, re.DOTALL) and not name.lower().endswith(".dvc"):
        return "a DVC pointer"
    return pointer(head)


def advice(kind: str) -> str:
    if kind == PAGE:
        return (
            "It may be a login, a warning, an error, or an HTTP folder, which cannot be listed. Open it in a browser "
            "to find the direct link, or send credentials. "
            "To keep the page, name it .html, give its checksum or use allow_placeholders=True."
        )
    way = "Open it in a browser to read it" if kind == ERROR else "Use the host's download link, or that tool's pull"
    return f"{way}. To keep it as it is, give its checksum or use allow_placeholders=True."


def _is_wrong_page(head: bytes, name: str, headers: Mapping[str, str]) -> bool:
    suffix = posixpath.splitext(name)[1].lower()
    if suffix in _PAGE_SUFFIXES or re.search(
        r"(?i)filename[^;]*\.[sx]?html?\b(?!\.)", headers.get("content-disposition", "")
    ):
        return False
    labelled = headers.get("content-type", "").lower().startswith(("text/html", "application/xhtml"))
    if suffix in _TEMPLATE_SUFFIXES and not labelled:
        return False
    if re.match(_HTML, head):
        return True
    if suffix in (".xml", ".svg"):
        return False
    return bool(re.match(_HTML_PART, head) or (labelled and re.match(_HTML_TAG, head)))


def _is_text_error(content: bytes) -> bool:
    return len(content) < 64 and re.fullmatch(_TEXT_ERROR, content) is not None


def _plain_key(key: str) -> str:
    return key.lower().replace("_", "").replace("-", "")


def _is_json_error(content: bytes) -> bool:
    """An object that reports a failure and holds nothing else."""
    import json

    try:
        fields: dict[str, Any] = {_plain_key(key): value for key, value in json.loads(content).items()}
    except (ValueError, RecursionError):
        return False
    if not fields.keys() <= _ERROR_KEYS or fields.get("data") or fields.get("result"):
        return False
    errors = [value for key, value in fields.items() if key.startswith("error")]
    errors = [each for value in errors for each in (value if isinstance(value, list) else [value])]
    if any(value is True or (value and isinstance(value, str | dict)) for value in errors):  # a number is a metric
        return True
    message = next((fields[key] for key in ("message", "msg", "detail", "title") if key in fields), None)
    if not isinstance(message, str):
        return False
    codes = [str(fields.get(key)) for key in ("status", "statuscode", "code")]
    failed = fields.get("success") is False or fields.get("ok") is False
    failed |= any(re.fullmatch(r"(?i)[45]\d\d|error|fail(ed|ure)?", code) for code in codes)
    return failed or re.match(_FAILURE, message, re.IGNORECASE) is not None
