"""JSON text as a stream of values."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from typing import Any

from .text import MAX_LINE, Text, clean, is_comment

_GAP = re.compile(r"[\s\ufeff\x1a]*")
_NOT_UTF8 = re.compile("[\udc80-\udcff]")
_DECODER = json.JSONDecoder()
_MAX_DEPTH = 100


def _uncommented(text: Text) -> Iterator[str]:
    """No JSON string spans lines, so a line that begins as a comment is one."""
    begins = True
    for piece in text.pieces():
        comment = (
            begins
            and piece[0] != "{"
            and len(piece) <= MAX_LINE
            and is_comment(clean(piece))
            and not piece.lstrip().startswith('"')
        )
        yield "\n" if comment else piece
        begins = piece.endswith("\n")


class Scanner:
    """Holds little more than one entry's worth of text. After ``peek``, ``line`` is that of the next value."""

    def __init__(self, text: Text) -> None:
        self.text = text
        self.line = 1
        self._pieces = _uncommented(text)
        self._buffer = ""
        self._at = 0
        self._ahead: tuple[Any, int] | None = None  # what ``small_object`` read, and where it ends

    def _fill(self) -> None:
        if len(self._buffer) - self._at <= MAX_LINE:
            parts, size = [self._buffer[self._at :]], 0
            for piece in self._pieces:
                parts.append(piece)
                if (size := size + len(piece)) > 2 * MAX_LINE:
                    break
            if size:
                self._buffer, self._at = "".join(parts), 0

    def _move(self, to: int) -> None:
        self.line += self._buffer.count("\n", self._at, to)
        self._at = to

    def peek(self) -> str:
        """The next character that means something; empty at the end."""
        while True:
            self._fill()
            gap = _GAP.match(self._buffer, self._at)
            if not gap or gap.end() == self._at:
                return self._buffer[self._at : self._at + 1]
            self._move(gap.end())

    def take(self, mark: str) -> None:
        if (found := self.peek()) != mark:
            cause = f"expected {mark!r}" if found else "it ends too early"
            raise self.text.error(f"it is not valid JSON: {cause}", min(self.line, self.text.line))
        self._at, self._ahead = self._at + 1, None

    def members(self, brackets: str) -> Iterator[None]:
        """Stops before each member, for the caller to read it. A comma may follow the last."""
        self.take(brackets[0])
        while self.peek() not in (brackets[1], ""):
            yield
            if self.peek() != brackets[1]:
                self.take(",")
        self.take(brackets[1])

    def small_object(self) -> dict[str, Any] | None:
        """The object ahead, without moving on; None if it cannot be read in one go."""
        try:
            value, end = _DECODER.raw_decode(self._buffer, self._at)
        except (ValueError, RecursionError):
            return None
        self._ahead = (value, end) if end - self._at <= MAX_LINE else None
        return value if self._ahead else None

    def value(self) -> Any:
        ahead, self._ahead = self._ahead, None
        if ahead is None:
            self.peek()
        too_long = "an entry is longer than 64 KiB"
        try:
            value, end = ahead or _DECODER.raw_decode(self._buffer, self._at)
        except json.JSONDecodeError as error:
            open_end = error.msg.startswith("Unterminated") and len(self._buffer) - self._at > MAX_LINE
            if open_end or error.pos - self._at > MAX_LINE:
                raise self.text.error(too_long, self.line) from None
            line = min(self.line + self._buffer.count("\n", self._at, error.pos), self.text.line)
            raise self.text.error(f"it is not valid JSON: {error.msg.removesuffix(' at')}", line) from None
        except (ValueError, RecursionError):
            raise self.text.error("it is nested too deeply, or holds too long a number", self.line) from None
        if end - self._at > MAX_LINE:
            raise self.text.error(too_long, self.line)
        if not self._buffer.isascii() and _NOT_UTF8.search(self._buffer, self._at, end):
            raise self.text.error("it is not UTF-8; save it as that", self.line)
        self._move(end)
        return value

    def skip(self, depth: int = 0) -> None:
        """Pass over a value, which may be of any size unless it is a string."""
        if (mark := self.peek()) not in ("[", "{") or depth == _MAX_DEPTH:
            self.value()
            return
        for _ in self.members("[]" if mark == "[" else "{}"):
            if mark == "{":
                self.value()
                self.take(":")
            self.skip(depth + 1)

    def values(self) -> Iterator[tuple[int, Any]]:
        while self.peek():
            yield self.line, self.value()
