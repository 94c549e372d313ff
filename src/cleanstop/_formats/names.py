"""Which names are safe to save a file under."""

from __future__ import annotations

import os
import re
import sys
from typing import NamedTuple

from .._disk.cleanup.leftovers import PREFIX

WINDOWS = sys.platform == "win32"
FOLDS_CASE = sys.platform in ("win32", "darwin")

# Most names are like this, and need no closer look: no part is empty, long, hidden or ends in a dot.
PLAIN_NAME = re.compile(r"([\w-][\w.-]{0,254}(?<!\.)(/(?!\Z)|\Z))+", re.ASCII)
_DEVICE = re.compile(r"(con|prn|aux|nul|com[0-9¹²³]|lpt[0-9¹²³]|conin\$|conout\$) *([.:].*)?", re.IGNORECASE)


def safe_name(name: str) -> str:
    """``name`` as a relative path with ``/``, or a ``ValueError`` that says what is wrong with it.

    What would lead elsewhere on any system is refused on all, so that a list that works here is safe there.
    """
    if PLAIN_NAME.fullmatch(name) and not any(map(_DEVICE.fullmatch, name.split("/"))):
        return name
    path = name.replace("\\", "/")
    parts = [part for part in path.split("/") if part not in ("", ".")]
    if path.startswith("/") or re.match("[a-zA-Z]:", path):
        raise ValueError("it is absolute or names a drive")
    if not parts or path.endswith("/"):
        raise ValueError("it names no file")
    for part in parts:
        if part == "..":
            raise ValueError("it holds '..'")
        if _DEVICE.fullmatch(part):
            raise ValueError(f"{part!r} is a device on Windows")
        if part.startswith(PREFIX):
            raise ValueError(f"names that begin with {PREFIX} are for temp files")
        if re.search(r"[\0-\x1f\x7f]", part):
            raise ValueError("it holds a control character")
        if WINDOWS and (re.search('[<>:"|?*]', part) or part.endswith((".", " "))):
            raise ValueError('Windows allows none of <>:"|?* in a name, and no dot or space at its end')
        try:
            length = len(part.encode("utf-16-le", "surrogatepass")) // 2 if WINDOWS else len(os.fsencode(part))
        except UnicodeError:
            raise ValueError("this system's locale cannot spell it; set PYTHONUTF8=1") from None
        if length > 255:
            raise ValueError("a part of it is longer than 255 bytes")
    return "/".join(parts)


class Shape(NamedTuple):
    """What becomes of a source's bytes: their final ``name``, the ``codec`` undone, the ``archive`` suffix dropped."""

    name: str
    codec: str | None = None
    archive: str | None = None
