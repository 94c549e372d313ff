"""Whether a disk takes two names for one, as exFAT, SMB shares and the disks of Windows and macOS may."""

from __future__ import annotations

import os
import unicodedata

from .staging import StagedFolder


def folded(name: str) -> str:
    """The same text for all the names that some disk takes for one. Does not block."""
    if name.isascii():
        return name.lower().rstrip(". ")
    return unicodedata.normalize("NFKD", unicodedata.normalize("NFKD", name).upper().casefold()).rstrip(". ")


def are_one(folder: str, first: str, second: str) -> bool:
    """Try the two names in ``folder``, or in the nearest one above it that exists. Blocks."""
    while not os.path.isdir(folder) and folder != os.path.dirname(folder):
        folder = os.path.dirname(folder)
    try:
        with StagedFolder() as probe:
            inside = probe.create(folder, 0o700, will_sync=False)
            with open(os.path.join(inside, first), "xb"):
                pass
            return os.path.lexists(os.path.join(inside, second))
    except OSError:  # then the file cannot be written there either
        return False
