"""The errors that cleanstop raises itself, and their short tracebacks in notebooks.

All of them survive pickling, and can be made from a message alone, which is how torch passes on a worker's error.
"""

from __future__ import annotations

import errno
import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, Literal

from .contexts import contextmanager
from .headers import Headers, passed_on
from .redact import scrub, scrub_message

BODY_KEPT = 4096
"""How much of a reply's body a ``SourceError`` holds."""


class CleanstopError(Exception):
    """The base class of cleanstop's own errors. Secrets and control characters are removed from their messages."""

    def __init__(self, *args: object) -> None:
        super().__init__(*(scrub_message(arg) if isinstance(arg, str) else arg for arg in args))

    def _render_traceback_(self) -> list[str]:
        """What IPython and Jupyter print in place of the full traceback."""
        return short_traceback(self)


class SpaceError(CleanstopError, OSError):
    """The disk is full, or a write would break the ``max_bytes``, ``quota`` or ``min_free`` limit.

    It is also an ``OSError``, with ``errno.ENOSPC``.

    Attributes:
        limit: Which one it was: ``"max_bytes"``, ``"quota"``, ``"min_free"`` or ``"disk"``. The ``budget`` of
            ``prefetching`` is a quota.
    """

    def __init__(self, message: str, limit: Literal["max_bytes", "quota", "min_free", "disk"] = "disk") -> None:
        OSError.__init__(self, errno.ENOSPC, scrub_message(message))
        self.limit = limit

    def __str__(self) -> str:
        return str(self.strerror)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.strerror,), vars(self)


class SourceError(CleanstopError):
    """A file could not be transferred.

    Attributes:
        status: The HTTP status, if that was the cause, or else None.
        code: The error code that a bucket gave, such as ``"NoSuchKey"``, or else None.
        headers: Those of the reply that was the cause, in the form of ``Reply.headers``. Empty if there was none.
        body: The first 4 KiB of that reply, or as much as came within a second. It is not in the message, and no
            secrets are removed from it.
    """

    code: str | None = None
    headers = Headers({})
    body: bytes = b""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status

    _problem = _advice = ""  # the two parts of the message, for a caller that has other advice

    @classmethod
    def _advising(cls, problem: str, advice: str) -> SourceError:
        error = cls(f"{problem} {advice}")
        error._problem = scrub(problem)
        error._advice = advice
        return error

    def _keep_reply(self, headers: Mapping[str, str], body: bytes) -> None:
        self.headers = Headers(passed_on(headers, verbatim=False))
        self.body = body[:BODY_KEPT]

    def _reworded(self, message: str) -> SourceError:
        """A plain ``SourceError`` for the same reply."""
        error = SourceError(message, self.status)
        error.code = self.code
        error.headers = self.headers
        error.body = self.body
        return error


class NotAllowed(SourceError):
    """``allow`` refused a source, or a place that it leads to. The message names no host, so anyone may see it."""


class SourceChanged(CleanstopError):
    """The source changed while it was read, or cannot be shown to be the same."""


class ChecksumError(CleanstopError):
    """A file does not have the checksum or size that it should.

    Attributes:
        expected: The checksum or size that it should have.
        actual: The one that it has.
    """

    def __init__(self, message: str, expected: str | None = None, actual: str | None = None) -> None:
        super().__init__(message)
        self.expected = expected
        self.actual = actual


class ManifestError(CleanstopError, ValueError):
    """A list of sources cannot be read. The message has the file, the line and the cause."""


class ResultRejected(CleanstopError):
    """Retrying ended without a result that ``until`` accepts.

    Attributes:
        result: The last result.
    """

    def __init__(self, message: str, result: Any = None) -> None:
        super().__init__(message)
        self.result = result


class Refusal(CleanstopError):
    """A guard did not let a call through. ``name`` is the guard's, if it has one."""

    name: str | None = None

    def __init__(self, *args: object, name: str | None = None) -> None:
        super().__init__(*args)
        if name is not None:
            self.name = name


class CircuitOpen(Refusal):
    """A circuit breaker refused the call. Its ``__cause__`` is the last failure that the breaker counted.

    Attributes:
        retry_after: The seconds until the breaker will let a call through.
        name: The breaker's name, or None.
    """

    def __init__(self, message: str, retry_after: float = 0.0, *, name: str | None = None) -> None:
        super().__init__(message, name=name)
        self.retry_after = retry_after


class BulkheadFull(Refusal):
    """A ``Bulkhead`` or ``AdaptiveLimit`` refused the call, because its queue is full.

    Attributes:
        name: The guard's name, or None.
    """


class UnusedRetryWarning(UserWarning):
    """A retryable error left an ``async with retrying(...)`` block in which nothing was retried.

    Python cannot run a ``with`` body twice. Call or iterate the ``RetryBlock`` that the block gives.
    """


def add_note(error: BaseException, note: str) -> None:
    """Add a note once, even to an error that is raised again and again or refuses attributes."""
    note = scrub(note)
    if note not in getattr(error, "__notes__", ()):
        with suppress(Exception):
            error.add_note(note)


_WAYS_OUT = {
    errno.EMFILE: "lower concurrency=, or raise the limit on open files with ulimit -n",
    errno.ENFILE: "the whole system is out of file handles: lower concurrency=, or stop other programs",
    errno.EFBIG: "raise the limit on a file's size with ulimit -f, or choose another disk: FAT32 ends at 4 GiB",
    errno.EROFS: "choose a folder on another disk, or mount this one for writing",
    errno.ESTALE: "the folder was deleted or replaced on its server: check the mount, and run it again",
}


def add_way_out(error: BaseException) -> str:
    """Note what to do about a limit of the system, whose own message does not say. Returns the advice, if any."""
    text = raw_description(error)  # network libraries pass on only the system's words
    number = getattr(error, "errno", None) if isinstance(error, OSError) else None
    if number not in _WAYS_OUT:
        number = next((each for each in (errno.ENFILE, errno.EMFILE) if os.strerror(each) in text), number)
    advice = _WAYS_OUT.get(number or 0, "")
    if advice and advice not in text:
        add_note(error, f"cleanstop: {advice}")
    return advice


def describe(error: BaseException) -> str:
    """``ClassName: message``, safe to show."""
    return scrub(raw_description(error))


def raw_description(error: BaseException) -> str:
    """``ClassName: message`` with any secrets still in it, for matching. ``__str__`` may be empty or broken."""
    name = type(error).__name__
    try:
        text = str(error)
        return f"{name}: {text}" if text else name
    except Exception:
        return name


def explain(error: BaseException) -> str:
    """An error and its notes for an end user, safe to show. It has the class's name only where that helps."""
    if isinstance(error, CleanstopError | TimeoutError) and str(error):
        text = str(error)
    elif isinstance(error, OSError) and error.strerror:
        text = f"{error.filename}: {error.strerror}" if error.filename else str(error.strerror)
    else:
        text = raw_description(error)
    notes = [str(note).removeprefix("cleanstop: ") for note in getattr(error, "__notes__", ())]
    return scrub(text + "".join(f" ({note})" for note in notes if note not in text))


@contextmanager
def requiring(extra: str) -> Iterator[None]:
    """Around the imports that an extra provides: if one is missing, say how to install it."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise ImportError(missing_extra(error.name or extra, extra), name=error.name) from None


def missing_extra(package: str, extra: str) -> str:
    return f"{package} is needed for this but is not installed. Install it with: pip install 'cleanstop[{extra}]'"


_PLUMBING = {"cleanstop", "anyio", "asyncio", "contextlib", "threading", "IPython", "httpx", "httpcore"}
_MOST_FRAMES = 8
_MOST_CAUSES = 4


def short_traceback(error: BaseException) -> list[str]:
    """The user's own frames, the message with its notes, and then the same for each cause that adds something.

    It is for IPython and Jupyter, which print several lines of source for each frame.
    """
    lines = ["Traceback (most recent call last; %debug has every frame):", *_frames(error), *_message(error)]
    cause = error.__cause__
    for _ in range(_MOST_CAUSES):
        if cause is None:
            break
        frames = _frames(cause)
        if frames or str(cause) not in str(error):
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
