"""Notice SIGTERM, and pass it on to the handler that was there."""

from __future__ import annotations

import os
import signal
import threading
import time
from collections.abc import Iterator
from types import FrameType

from .._core.contexts import contextmanager

POLL_SECONDS = 0.02


class Sigterm:
    def __init__(self, grace: float) -> None:
        self._grace = grace
        self._at: float | None = None

    @property
    def received(self) -> bool:
        return self._at is not None

    @property
    def grace_is_over(self) -> bool:
        return self._at is not None and time.monotonic() >= self._at + self._grace

    @contextmanager
    def handling(self) -> Iterator[None]:
        """Does nothing outside the main thread, where Python allows no handler to be set."""
        if threading.current_thread() is not threading.main_thread():
            yield
            return
        previous = signal.getsignal(signal.SIGTERM)
        if previous is None:  # set by C code, and out of Python's reach
            previous = signal.SIG_DFL
        pid: int | None = os.getpid()

        def handle(number: int, frame: FrameType | None) -> None:
            ours = os.getpid() == pid  # not in a forked worker, nor after the block
            if ours and self._at is None:
                self._at = time.monotonic()
            if callable(previous):
                previous(number, frame)
            elif not ours and previous == signal.SIG_DFL and signal.getsignal(number) is handle:
                signal.signal(number, signal.SIG_DFL)
                signal.raise_signal(number)

        try:
            signal.signal(signal.SIGTERM, handle)
            yield
        finally:
            pid = None
            in_main_thread = threading.current_thread() is threading.main_thread()
            if in_main_thread and signal.getsignal(signal.SIGTERM) is handle:  # a later handler stays
                signal.signal(signal.SIGTERM, previous)
