"""The retry helpers of ``ray._common.retry`` and Ray Data, for sync and async functions. Ray is not needed."""

from __future__ import annotations

import random
import re
import traceback
from collections.abc import AsyncIterable, Awaitable, Callable, Iterable, Sequence
from typing import Any, TypeVar

from .._core import units
from .._core.errors import raw_description
from .._retry.callables import require_function
from .._retry.settings import Settings
from ._retries import Resuming, decorated, retried

__all__ = [
    "AWS_RETRYABLE_TOKENS",
    "DEFAULT_RETRIED_IO_ERRORS",
    "call_with_retry",
    "format_exception",
    "iterate_with_retry",
    "matches_error",
    "retry",
]

_T = TypeVar("_T")
_F = TypeVar("_F", bound=Callable[..., Any])

DEFAULT_RETRIED_IO_ERRORS = tuple(
    f"AWS Error {code}"
    for code in (
        "INTERNAL_FAILURE",
        "NETWORK_CONNECTION",
        "SLOW_DOWN",
        "UNKNOWN (HTTP status 503)",
        "SERVICE_UNAVAILABLE",
        "ACCESS_DENIED during HeadBucket operation",  # how a failed look-up of credentials shows
    )
)
"""For ``match``: how Arrow's S3 filesystem words the errors that may pass."""

AWS_RETRYABLE_TOKENS = tuple(
    text.partition(" (")[0] for text in DEFAULT_RETRIED_IO_ERRORS if "ACCESS_DENIED" not in text
)
"""The same, with ``UNKNOWN`` whatever its status, and without ``ACCESS_DENIED``."""


def call_with_retry(
    f: Callable[..., _T],
    description: str,
    match: Sequence[str] | None = None,
    max_attempts: int = 10,
    max_backoff_s: float = 32,
    *args: Any,
    **kwargs: Any,
) -> _T:
    """Retry ``f(*args, **kwargs)``. Await the result if ``f`` is async. A cancelled task is never retried.

    Args:
        f: The function, async or plain.
        description: The name of the work in logs and events.
        match: Substrings or regular expressions, one of which must occur in ``format_exception(error)``.
            None retries every ``Exception``, and an empty list none.
        max_attempts: The most attempts, the first included.
        max_backoff_s: Waits double from 1 s up to this, and then each is varied by up to 20%.
        *args: The function's arguments.
        **kwargs: Its keyword arguments.

    Raises:
        Exception: The last attempt's error, with a note that says why retrying ended.
        TypeError, ValueError: An argument is not valid.
    """
    require_function(f, "f")
    settings = _settings(description, match, max_attempts, max_backoff_s, _call_wait)
    return retried(f, lambda: settings)(*args, **kwargs)  # type: ignore[no-any-return]


def retry(
    description: str, match: Sequence[str] | None = None, max_attempts: int = 10, max_backoff_s: float = 32
) -> Callable[[_F], _F]:
    """The decorator form of ``call_with_retry``, which explains the parameters. It works on functions and methods.

    Examples:
        ```python
        @retry("upload the checkpoint", match=DEFAULT_RETRIED_IO_ERRORS)
        def upload(): ...
        ```
    """
    if callable(description):
        raise TypeError('retry needs a description: write @retry("what the function does")')
    settings = _settings(description, match, max_attempts, max_backoff_s, _call_wait)
    return lambda fn: decorated(fn, lambda: settings)


def iterate_with_retry(
    iterable_factory: Callable[[], Iterable[_T] | AsyncIterable[_T] | Awaitable[Iterable[_T] | AsyncIterable[_T]]],
    description: str,
    *,
    match: Sequence[str] | None = None,
    max_attempts: int = 10,
    max_backoff_s: float = 32,
    unwrap_cause: bool = False,
) -> Resuming[_T]:
    """Iterate ``iterable_factory()``; after a failure call it again, and skip the items already yielded.

    Use ``for``, or ``async for`` if the factory or its iterable is async. A cancelled task is never retried. To leave
    early, call ``close()`` or ``aclose()``, as with a generator.

    Args:
        iterable_factory: Returns the same items, from the first, each time it is called.
        description: The name of the work in logs and events.
        match: The errors to retry, as for ``call_with_retry``.
        max_attempts: The most attempts for the whole iteration, the first included.
        max_backoff_s: Each wait is a random part of 2 s, 4 s and so on, up to this.
        unwrap_cause: Also try ``match`` on the error's ``__cause__``.

    Raises:
        Exception: The last attempt's error, from the iteration.
    """
    require_function(iterable_factory, "iterable_factory")
    settings = _settings(description, match, max_attempts, max_backoff_s, _iteration_wait, unwrap_cause)
    return Resuming(settings, iterable_factory)


def _call_wait(failures: int, longest: float) -> float:
    return min(1 << (failures - 1), longest) * random.uniform(0.8, 1.2)


def _iteration_wait(failures: int, longest: float) -> float:
    return min(1 << failures, longest) * random.random()


def _settings(
    description: str,
    match: Sequence[str] | None,
    attempts: int,
    longest: float,
    wait: Callable[[int, float], float],
    unwrap_cause: bool = False,
) -> Settings:
    longest = units.seconds(longest, "max_backoff_s")
    return Settings(
        retryable=_matcher(match, unwrap_cause),
        attempts=units.count(attempts, "max_attempts"),
        wait=lambda failures, error: wait(failures, longest),
        name=str(description),
    )


def _matcher(match: Sequence[str] | None, unwrap_cause: bool) -> Callable[[Exception], bool]:
    if match is None:
        return lambda error: True
    entries = list(match) if isinstance(match, Iterable) and not isinstance(match, str) else [match]
    if not all(isinstance(entry, str) for entry in entries):
        raise TypeError(f"match must be a list of substrings or regular expressions, not {match!r}")

    def matches(error: Exception) -> bool:
        name, _, message = raw_description(error).partition(": ")
        texts = format_exception(error, unwrap_cause), f"{name}: {message}"  # earlier Rays matched the second
        return any(matches_error(entry, text) for entry in entries for text in texts)

    return matches


def format_exception(exc: BaseException, include_cause: bool = False) -> str:
    """Return the text that ``match`` is tried on: ``module.Class: message`` and any notes. Secrets stay in it.

    Args:
        exc: The error.
        include_cause: Add its ``__cause__`` in the same form, after a space.
    """
    errors = [exc, exc.__cause__] if include_cause and exc.__cause__ is not None else [exc]
    return " ".join("".join(traceback.format_exception_only(error)).rstrip("\n") for error in errors)


def matches_error(pattern: str, error_str: str) -> bool:
    """Tell whether one entry of ``match`` occurs in an error's text.

    Args:
        pattern: Tried as a substring, and then as a regular expression if it is a valid one.
        error_str: The text, as from ``format_exception``.
    """
    try:
        return pattern in error_str or re.search(pattern, error_str) is not None
    except (re.error, OverflowError):
        return False
