"""Which names are safe to save a file under."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from .._core.sizes import DECODER_MEMORY
from .._disk.leftovers import PREFIX
from .._disk.quota import MaxBytes

WINDOWS = sys.platform == "win32"

MAX_LENGTH = 4096  # bytes in a whole name: no Linux system call takes a longer path
MAX_DEPTH = 256  # parts of a name

# Most names are like this, and need no closer look: no part is empty, long, hidden or a device, or ends in a dot.
PLAIN_PART = r"(?!(?ai:con|prn|aux|nul|com\d|lpt\d)\b)[a-zA-Z0-9_-][a-zA-Z0-9_.-]{0,254}+(?<!\.)"
PLAIN_NAME = re.compile(rf"{PLAIN_PART}(?:/{PLAIN_PART}){{0,15}}")
CONTROL = re.compile(r"[\0-\x1f\x7f]")
_DEVICE = re.compile(r"(con|prn|aux|nul|com[0-9¹²³]|lpt[0-9¹²³]|conin\$|conout\$) *([.:].*)?", re.IGNORECASE)

# What is left must be a name of its own: "...zip" would leave "..".
ARCHIVE_SUFFIX = re.compile(
    r"(?<=[^/. ])\.(zipx?|t(gz|bz2?|b2|xz|zst|lz|az)|tar(\.(gz|gzip|bz2?|xz|zstd?|lzma|br|sz|lz[4o]?|z))?)$",
    re.IGNORECASE,
)
# Formats that are archives inside, but that programs open as one file.
PACKAGE_SUFFIX = re.compile(
    r"\.(npz|pt[2hl]?|ckpt|keras|nemo|mar|skops|qz[av]|(doc|xls|ppt)[xm]|xlsb|od[gpst]|epub|kmz|3mf|usdz"
    r"|[ejw]ar|aar|apk|ipa|whl|egg|conda|nupkg|gem|crate|deb|a|lib|ova)$",
    re.IGNORECASE,
)
_NOT_DECODED = re.compile("[\udc80-\udcff]")


def safe_name(name: str) -> str:
    """``name`` as a relative path with ``/``, or a ``ValueError`` that says what is wrong with it.

    A name that leads out of its folder is refused on every system; any other only where it cannot be made.
    """
    if PLAIN_NAME.fullmatch(name):
        return name
    path = name.replace("\\", "/")
    parts = [part for part in path.split("/") if part not in ("", ".")]
    if path.startswith("/") or re.match("[a-zA-Z]:" if WINDOWS else "[a-zA-Z]:/", path):
        raise ValueError("it is absolute or names a drive")
    if ".." in parts:
        raise ValueError("it holds '..'")
    if not WINDOWS and _NOT_DECODED.search(name):  # in Shift-JIS or Big5, a backslash may be half of a character
        path = name
        parts = [part for part in name.split("/") if part not in ("", ".")]
    if not parts or path.endswith("/"):
        raise ValueError("it names no file")
    if len(parts) > MAX_DEPTH:
        raise ValueError(f"it is too long: it has more than {MAX_DEPTH} parts")
    path = "/".join(parts)
    if _length(path) > MAX_LENGTH:
        raise ValueError(f"it is too long: it has more than {MAX_LENGTH:,} bytes")
    if "\0" in path or (WINDOWS and min(path) < " "):
        raise ValueError("it holds a control character")
    for part in parts:
        if WINDOWS and _DEVICE.fullmatch(part):
            raise ValueError(f"{part!r} is a device on Windows")
        if part.startswith(PREFIX):
            raise ValueError(f"names that begin with {PREFIX} are for temp files")
        if WINDOWS and (re.search('[<>:"|?*]', part) or part.endswith((".", " "))):
            raise ValueError('Windows allows none of <>:"|?* in a name, and no dot or space at its end')
        if _length(part) > 255:
            raise ValueError("a part of it is longer than 255 bytes")
    return path


def _length(name: str) -> int:
    """As this system's disks count it."""
    try:
        return len(name.encode("utf-16-le", "surrogatepass")) // 2 if WINDOWS else len(os.fsencode(name))
    except UnicodeError:
        raise ValueError("this system's locale cannot spell it; set PYTHONUTF8=1") from None


def quoted(name: str) -> str:
    """``name`` for an error message, without its middle if it is long."""
    return repr(name if len(name) <= 300 else f"{name[:100]}...{name[-100:]}")


CODEC_OF_SUFFIX = {"gz": "gzip", "tgz": "gzip", "bz2": "bz2", "xz": "xz", "zst": "zstd", "zstd": "zstd"}
CODEC_OF_SUFFIX |= {"br": "brotli", "snappy": "snappy", "sz": "snappy"}
SUFFIX_OF_CODEC = {"gzip": ".gz", "zstd": ".zst", "xz": ".xz", "bz2": ".bz2", "brotli": ".br", "snappy": ".sz"}


class Shape(NamedTuple):
    """What becomes of a source's bytes: their final ``name``, the ``codec`` undone, the ``archive`` suffix dropped."""

    name: str
    codec: str | None = None
    archive: str | None = None
    sniff: bool = False  # it is extracted if it turns out to be an archive
    memory: int = DECODER_MEMORY  # the most that its decoder may use
    compress: str | None = None  # the codec that is applied last
    transform: Callable[[Any], object] | None = None  # the user's, after decoding
    name_encoding: str | None = None  # of an archive's members
    source_name: str = ""  # the name that a run's sources gave it; empty if the caller chose one
    max_bytes: MaxBytes | None = None  # for its bytes before and after each step

    @property
    def changes_bytes(self) -> bool:
        """Do the bytes pass through a stage on their way, before any extraction?"""
        return not (self.codec is None and self.compress is None and self.transform is None)

    @property
    def former_name(self) -> str:
        """The last part of ``source_name``, if the steps have changed it. Else empty."""
        return "" if self.source_name == self.name else self.source_name.rpartition("/")[2]

    def compressed(self, codec: str | None) -> Shape:
        """With ``codec`` applied last, and its suffix on the name."""
        return self if codec is None else self._replace(name=self.name + SUFFIX_OF_CODEC[codec], compress=codec)
