"""Signals that ask the command to stop.

The first one counts, and later ones change nothing, so that no Ctrl-C can cut the clean-up short. Until the
work starts there is nothing to clean up, and a signal raises ``Stopped``; from then on it only calls back.
``signal.signal`` is used because event loops on Windows take no signal handlers.
"""

from __future__ import annotations

import signal
import warnings
from collections.abc import Callable, Iterator

from .._core.contexts import contextmanager
from . import output

_MEANINGS = {
    "SIGINT": ("Interrupted", 130),
    "SIGBREAK": ("Interrupted", 130),
    "SIGTERM": ("Terminated", 143),
    "SIGHUP": ("Hung up", 129),
}
_NUMBERS = [getattr(signal, name) for name in _MEANINGS if hasattr(signal, name)]


class Stopped(BaseException):
    """A signal ended the command. The text is the word for it, and ``status`` the exit status."""

    def __init__(self, number: int) -> None:
        word, self.status = _MEANINGS[signal.Signals(number).name]
        super().__init__(word)


_received: int | None = None
_callback: Callable[[], object] | None = None


def _handle(number: int, frame: object) -> None:
    global _received
    output.abandon_if_blocked()
    if _received is None:
        _received = number
        if _callback is None:
            # This may come between an open() and its with block. The exit closes that file.
            warnings.simplefilter("ignore", ResourceWarning)
            raise Stopped(number)
        _callback()


@contextmanager
def caught() -> Iterator[None]:
    """Handle the signals that were not ignored already (as by ``nohup``). Afterwards all are ignored."""
    try:
        for number in _NUMBERS:
            if signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, _handle)
        yield
    finally:
        # Python puts the default action back while it shuts down, and a late Ctrl-C would replace the exit status.
        for number in _NUMBERS:
            signal.signal(number, signal.SIG_IGN)


def on_stop(callback: Callable[[], object] = lambda: None) -> None:
    """From now on the first signal raises nothing, but calls ``callback``, between any two bytecodes."""
    global _callback
    _callback = callback


def check() -> None:
    """Raise ``Stopped`` if a signal has come."""
    if _received is not None:
        raise Stopped(_received)
