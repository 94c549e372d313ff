"""Notice the signals that ask a job to stop, and hold back their effect while the program makes its last save."""

from __future__ import annotations

import _thread
import os
import signal
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from types import FrameType

from .._core.contexts import contextmanager
from .._core.loader_workers import announcing

POLL_SECONDS = 0.02
_TIME_TO_ASK = 1.0  # after a save, since loops look at ``stopping`` just then
_TIME_TO_CLEAN_UP = 2.0  # after the grace, for an upload that was stopped


class StopRequest:
    """Whether one block has been asked to stop, and whether its program knows."""

    def __init__(self, signals: Iterable[signal.Signals], grace: float) -> None:
        self.is_busy: Callable[[], bool] = lambda: False
        self.is_heard = False
        self._signals = signals
        self._grace = grace
        self._at: float | None = None
        self._saved_at: float | None = None
        self._looks = 0
        self._handlers: list[_Handler] = []

    @property
    def received(self) -> bool:
        return self._at is not None

    @property
    def grace_is_over(self) -> bool:
        return self._at is not None and time.monotonic() >= self._at + self._grace

    def receive(self) -> None:
        if self._at is None:
            self._at = time.monotonic()

    def look(self) -> bool:
        """The program asks. Once it has been told, stopping is left to it."""
        self._looks += 1
        received = self.received
        self.is_heard |= received
        return received

    def note_save(self) -> None:
        if self.received and self._saved_at is None:
            self._saved_at = time.monotonic()

    @property
    def is_watched(self) -> bool:
        """A loop that keeps looking will look again, however long its step takes."""
        return self.is_heard or self._looks > 1

    @property
    def is_ending(self) -> bool:
        """The signal is about to end the program, so no further save should begin."""
        return self._has_had_its_save and any(handler.is_ignored for handler in self._handlers)

    @property
    def may_end(self) -> bool:
        if self._at is None:
            return True
        if self.is_busy():
            return time.monotonic() >= self._at + self._grace + _TIME_TO_CLEAN_UP
        return self._has_had_its_save or time.monotonic() >= self._at + max(self._grace, _TIME_TO_ASK)

    @property
    def _has_had_its_save(self) -> bool:
        return self._saved_at is not None and time.monotonic() >= self._saved_at + _TIME_TO_ASK

    @contextmanager
    def handling(self) -> Iterator[None]:
        """Does nothing outside the main thread, where Python allows no handler to be set."""
        with ExitStack() as stack:
            if _in_main_thread():
                self._handlers = [stack.enter_context(_handling(number, self)) for number in self._signals]
            yield


class _Handler:
    """The handler of one signal, which all open blocks share."""

    def __init__(self, number: signal.Signals) -> None:
        previous = signal.getsignal(number)
        self.previous = signal.SIG_DFL if previous is None else previous  # None was set by C code, out of our reach
        self.requests: list[StopRequest] = []
        self.pid = os.getpid()
        self.is_owed = False  # it came, and its usual effect was held back
        self.announcement = ExitStack()
        self._number = number
        self._is_due = False

    @property
    def is_installed(self) -> bool:
        return signal.getsignal(self._number) is self

    @property
    def is_ignored(self) -> bool:
        return self.is_owed and bool(self.requests) and not any(request.is_watched for request in self.requests)

    def __call__(self, number: int, frame: FrameType | None) -> None:
        is_second_ctrl_c = self.is_owed and number == signal.SIGINT
        if os.getpid() != self.pid or not self.requests or self._is_due or is_second_ctrl_c:
            return self.take_effect(frame)
        for request in self.requests:
            request.receive()
        if callable(self.previous) and number != signal.SIGINT:  # the program has a handler of its own
            self.previous(number, frame)
        elif self.previous != signal.SIG_IGN and self.is_installed and not self.is_owed:
            self.is_owed = True
            _thread.start_new_thread(self._watch, ())  # ``threading`` takes locks, which a handler must not

    def take_effect(self, frame: FrameType | None = None) -> None:
        self.is_owed = False
        self._is_due = False
        if callable(self.previous):
            self.previous(self._number, frame)
        elif self.previous == signal.SIG_DFL and signal.getsignal(self._number) in (self, signal.SIG_DFL):
            signal.signal(self._number, signal.SIG_DFL)
            signal.raise_signal(self._number)

    def _watch(self) -> None:
        """In a thread, since training may keep the event loop from running."""
        while self.is_ignored:
            if all(request.may_end for request in self.requests) and self.is_ignored:
                self._is_due = True
                return os.kill(self.pid, self._number)  # only the main thread can put the old handler back
            time.sleep(POLL_SECONDS)


@contextmanager
def _handling(number: signal.Signals, request: StopRequest) -> Iterator[_Handler]:
    current = signal.getsignal(number)
    handler = current if isinstance(current, _Handler) and current.pid == os.getpid() else _Handler(number)
    try:
        handler.requests.append(request)
        if len(handler.requests) == 1:
            signal.signal(number, handler)
            handler.announcement.enter_context(announcing(number))
        yield handler
    finally:
        handler.requests.remove(request)
        handler.is_owed &= not request.is_heard
        if not handler.requests:
            handler.announcement.close()
            if _in_main_thread() and handler.is_installed:  # a later handler stays
                signal.signal(number, handler.previous)
    if handler.is_owed and not handler.requests and _in_main_thread():
        handler.take_effect()


def _in_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
