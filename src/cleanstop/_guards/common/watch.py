"""Tell a failure from a cancellation that the call turned into an error."""

from __future__ import annotations

import asyncio
import sys

from ..._core.cancellation.cancel import cancel_requests, may_be_cancelled, was_cancelled, was_interrupted
from ..._core.cancellation.task_state import scope_of
from ..._core.threads.stop import check_cancelled
from .shared import in_event_loop


def loop_if_not_cancelled() -> asyncio.AbstractEventLoop | None:
    """The running asyncio loop, if its task is surely not cancelled. Quick for a task that is in no cancel scope."""
    loop = asyncio._get_running_loop()
    task = None if loop is None else asyncio.current_task(loop)
    if task is None or task.cancelling() or (scope_of(task) is not None and may_be_cancelled(loop)):
        return None
    return loop


class Watch:
    """Made before some work, async or plain, it tells afterwards whether the work was cancelled."""

    __slots__ = ("_handling", "_requests")

    def __init__(self, requests: int, handling: BaseException | None) -> None:
        self._requests = requests
        self._handling = handling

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


_USUAL = Watch(0, None)


def start_watch(no_requests: bool = False) -> Watch:
    """A watch for work that starts now. ``no_requests``: the task is known to have no cancellation requests."""
    requests, handling = 0 if no_requests else cancel_requests(), sys.exception()
    return Watch(requests, handling) if requests or handling is not None else _USUAL
