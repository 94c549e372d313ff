"""Short tracebacks for IPython and Jupyter, which print several lines of source for every frame of every cause."""

from __future__ import annotations

import sys
from functools import partial

_PLUMBING = {"cleanstop", "anyio", "asyncio", "contextlib", "threading", "IPython", "httpx", "httpcore"}
_MOST_FRAMES = 8
_MOST_CAUSES = 4


def short_traceback(error: BaseException) -> list[str]:
    """The user's own frames, the message with its notes, and then the same for each cause that adds something."""
    from .redact import scrub

    lines = ["Traceback (most recent call last; %debug has every frame):", *_frames(error), *_message(error)]
    cause = error.__cause__
    for _ in range(_MOST_CAUSES):
        if cause is None:
            break
        if (frames := _frames(cause)) or str(cause) not in str(error):
            lines += ["Caused by:", *frames, *map(scrub, _message(cause))]
        cause = cause.__cause__
    return lines


def shorten(error: BaseException) -> None:
    """Give an exception that is not of our classes the short traceback too."""
    if "IPython" in sys.modules:
        vars(error)["_render_traceback_"] = partial(short_traceback, error)


def _frames(error: BaseException) -> list[str]:
    import traceback

    theirs = [
        (frame, line)
        for frame, line in traceback.walk_tb(error.__traceback__)
        if str(frame.f_globals.get("__name__")).partition(".")[0] not in _PLUMBING
    ]
    return "".join(traceback.StackSummary.extract(iter(theirs[-_MOST_FRAMES:])).format()).splitlines()


def _message(error: BaseException) -> list[str]:
    import traceback

    return "".join(traceback.format_exception_only(error)).splitlines()
