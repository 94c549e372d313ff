"""The waits that ``instant_retries`` skips, and the time that they would have taken."""

from __future__ import annotations

import threading
from contextvars import ContextVar


class SkippedWaits:
    """One ``instant_retries`` block. ``seconds`` is how far it has moved the guards' clock."""

    def __init__(self, waits: list[float], outer: SkippedWaits | None) -> None:
        self._waits = waits
        self._outer = outer
        self._lock = threading.RLock()
        self.thread = threading.get_ident()
        self.seconds: float = 0.0 if outer is None else outer.seconds

    def skip(self, wait: float) -> None:
        self._waits.append(wait)
        self._advance(wait)

    def _advance(self, wait: float) -> None:
        with self._lock:
            self.seconds += wait
        if self._outer is not None:
            self._outer._advance(wait)


in_context: ContextVar[SkippedWaits | None] = ContextVar("cleanstop.skipped_waits", default=None)
open_blocks: list[SkippedWaits] = []


def skipped_waits() -> SkippedWaits | None:
    """The block that the caller runs in. A thread gets no context from its starter, so it takes the latest block."""
    if not open_blocks:
        return None
    if (own := in_context.get()) is not None:
        return own
    blocks, thread = open_blocks.copy(), threading.get_ident()
    return blocks[-1] if blocks and all(block.thread != thread for block in blocks) else None
