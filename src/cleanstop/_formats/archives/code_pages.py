"""Names that are not UTF-8. Windows writes them in its own code page, and does not say which.

In the East Asian ones a character's second byte may be that of a backslash, which must not be taken for a separator.
"""

from __future__ import annotations

import re
from collections.abc import Iterable
from contextlib import suppress

# The two bytes of each code page's everyday characters. The first wins a tie.
_COMMON = {
    "gbk": rb"[\xa1\xa3\xb0-\xd7][\xa1-\xfe]",
    "cp932": rb"[\x81-\x83\x88-\x98].",
    "cp950": rb"[\xa1\xa4-\xc6].",
    "cp949": rb"[\xb0-\xc8][\xa1-\xfe]",
}
_PAIR = re.compile(rb"[\x80-\xff].", re.DOTALL)
_SPLIT_CHARACTER = re.compile(rb"(?<![a-zA-Z])[\x80-\xff]\\|[\x80-\xff].[\x80-\xff]\\")
_SURELY_KOREAN = 12  # different characters; that many Chinese ones would hardly all lie in Hangul's narrower range


def _decodes(raw: bytes, encoding: str) -> bool:
    try:
        raw.decode(encoding)
    except UnicodeDecodeError:
        return False
    return True


def guess_encoding(names: Iterable[bytes]) -> str | None:
    """The East Asian code page that the names of one archive are in, if any."""
    text = b"\n".join(name for name in names if not _decodes(name, "utf-8")) + b"\n"
    pairs = {(match[0], _is_in_latin_word(text, match)) for match in _PAIR.finditer(text)}
    scores = {
        encoding: sum(not latin and re.fullmatch(common, pair) is not None for pair, latin in pairs)
        for encoding, common in _COMMON.items()
        if pairs and _decodes(text, encoding)
    }
    if not scores:
        return None
    if scores.get("cp949") == len(pairs) >= _SURELY_KOREAN:
        return "cp949"
    best = max(scores, key=scores.__getitem__)
    return best if 2 * scores[best] > len(pairs) or _SPLIT_CHARACTER.search(text) else None


def _is_in_latin_word(text: bytes, pair: re.Match[bytes]) -> bool:
    """An accented letter and a plain one, beside another plain one."""
    start, end = pair.span()
    return pair[0][1:].isalpha() and (text[start - 1 : start].isalpha() or text[end : end + 1].isalpha())


def decode_name(raw: bytes, encoding: str | None) -> str:
    """In UTF-8, which many writers use without saying so; else in ``encoding``; else in zip's own code page 437."""
    with suppress(UnicodeDecodeError):
        name = raw.decode()
        if encoding is None or max(name, default="") >= "\u0800" or not _decodes(raw, encoding):
            return name  # else its two-byte characters are UTF-8 only by chance
    return raw.decode(encoding if encoding and _decodes(raw, encoding) else "cp437")
