"""Tell a failure from a cancellation that the call turned into an error."""

from __future__ import annotations

import sys

from .._core.cancel import cancel_requests, was_cancelled, was_interrupted
from .._core.threads.stop import check_cancelled
from .shared import in_event_loop


class Watch:
    """Made before some work, async or plain, it tells afterwards whether the work was cancelled."""

    __slots__ = ("_handling", "_requests")

    def __init__(self) -> None:
        self._requests = cancel_requests()
        self._handling = sys.exception()

    def cancelled(self, error: BaseException) -> bool:
        if not isinstance(error, Exception):
            return True
        if in_event_loop():
            return was_cancelled(self._requests, error, self._handling)
        try:
            check_cancelled()
        except BaseException:  # each library has its own class
            return True
        return was_interrupted(error, self._handling)
