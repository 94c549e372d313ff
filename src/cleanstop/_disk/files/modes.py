"""The arguments that say how a temp file is opened and named, and their checks."""

from __future__ import annotations

import os
from typing import Literal, NamedTuple, TypeAlias

BinaryMode: TypeAlias = Literal["wb", "w+b", "wb+"]
TextMode: TypeAlias = Literal["w", "wt", "w+", "w+t", "wt+"]
TempBinaryMode: TypeAlias = BinaryMode | Literal["r+b", "rb+"]
TempTextMode: TypeAlias = TextMode | Literal["r+", "r+t", "rt+"]

_WRITE = {"w", "bw", "tw", "+w", "+bw", "+tw"}  # with their letters sorted
_UPDATE = {"+r", "+br", "+rt"}


class OpenMode(NamedTuple):
    """The arguments of the built-in ``open``."""

    mode: str
    encoding: str | None = None
    errors: str | None = None
    newline: str | None = None

    def check(self, *, replacing: bool) -> None:
        mode = self.mode
        letters = "".join(sorted(mode)) if isinstance(mode, str) else ""
        if replacing and letters not in _WRITE:  # "r+" would promise the old content
            raise ValueError(f"mode must be 'w', 'wb', 'w+' or 'w+b', not {mode!r}: the new file starts empty")
        if letters not in _WRITE | _UPDATE:
            raise ValueError(
                f"mode must be 'w', 'w+' or 'r+', each with or without 'b', not {mode!r}: a temp file starts empty"
            )
        if "b" in mode and (self.encoding, self.errors, self.newline) != (None, None, None):
            raise ValueError(f"encoding and newline need a text mode such as 'w', not {mode!r}; so does errors")

    @property
    def binary_mode(self) -> str:
        """The ``mode`` of the file, or of a text file's ``buffer``, as ``open`` reports it."""
        return "rb+" if "+" in self.mode else "wb"


def name_ending(prefix: str, suffix: str) -> str:
    """What follows our own part of a temp name."""
    for argument, value, example in (("prefix", prefix, "upload-"), ("suffix", suffix, ".csv")):
        if not isinstance(value, str) or any(mark in value for mark in ("/", os.sep, "\0")):
            raise ValueError(f"{argument} must be part of a file name, such as {example!r}, not {value!r}")
    return f"-{prefix}{suffix}" if prefix else suffix
