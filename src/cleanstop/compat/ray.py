"""The retry helpers of ``ray._common.retry`` and Ray Data, for sync and async functions. Ray is not needed."""

from __future__ import annotations

import random
import re
from collections.abc import AsyncIterable, Awaitable, Callable, Iterable, Sequence
from typing import Any, TypeVar

from .._core import units
from .._core.errors import raw_description
from .._retry.callables import require_function
from .._retry.settings import Settings
from ._calls import decorated, retried
from ._resuming import Resuming

__all__ = ["AWS_RETRYABLE_TOKENS", "DEFAULT_RETRIED_IO_ERRORS", "call_with_retry", "iterate_with_retry", "retry"]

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
    )
)
"""For ``match``: how Arrow's S3 filesystem words the errors that may pass."""

AWS_RETRYABLE_TOKENS = tuple(text.partition(" (")[0] for text in DEFAULT_RETRIED_IO_ERRORS)
"""The same, with ``UNKNOWN`` whatever its status."""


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
        description: The name of the work in logs and events.
        match: Substrings or regular expressions, one of which must occur in ``"ClassName: message"``.
            None retries every ``Exception``, and an empty list none.
        max_attempts: The most attempts, the first included.
        max_backoff_s: Waits double from 1 s up to this, and then each is varied by up to 20%.
    """
    require_function(f, "f")
    settings = _settings(description, match, max_attempts, max_backoff_s, _call_wait)
    return retried(f, lambda: settings)(*args, **kwargs)  # type: ignore[no-any-return]


def retry(
    description: str, match: Sequence[str] | None = None, max_attempts: int = 10, max_backoff_s: float = 32
) -> Callable[[_F], _F]:
    """``call_with_retry`` as a decorator, for functions and methods."""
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
) -> Resuming[_T]:
    """Iterate ``iterable_factory()``; after a failure call it again, and skip the items already yielded.

    Use ``for``, or ``async for`` if the factory or its iterable is async. The whole iteration shares
    ``max_attempts``. Each wait is a random part of 2 s, 4 s and so on up to ``max_backoff_s``. A cancelled task is
    never retried. To leave early, call ``close()`` or ``aclose()``, as with a generator.
    """
    require_function(iterable_factory, "iterable_factory")
    return Resuming(_settings(description, match, max_attempts, max_backoff_s, _iteration_wait), iterable_factory)


def _call_wait(failures: int, longest: float) -> float:
    return min(1 << (failures - 1), longest) * random.uniform(0.8, 1.2)


def _iteration_wait(failures: int, longest: float) -> float:
    return min(1 << failures, longest) * random.random()


def _settings(
    description: str, match: Sequence[str] | None, attempts: int, longest: float, wait: Callable[[int, float], float]
) -> Settings:
    longest = units.seconds(longest, "max_backoff_s")
    return Settings(
        retryable=_matcher(match),
        attempts=units.count(attempts, "max_attempts"),
        wait=lambda failures, error: wait(failures, longest),
        name=str(description),
    )


def _matcher(match: Sequence[str] | None) -> Callable[[Exception], bool]:
    if match is None:
        return lambda error: True
    entries = list(match) if isinstance(match, Iterable) and not isinstance(match, str) else [match]
    if not all(isinstance(entry, str) for entry in entries):
        raise TypeError(f"match must be a list of substrings or regular expressions, not {match!r}")

    def matches(error: Exception) -> bool:
        name, _, message = raw_description(error).partition(": ")
        return any(_occurs(entry, f"{name}: {message}") for entry in entries)

    return matches


def _occurs(entry: str, text: str) -> bool:
    try:
        return entry in text or re.search(entry, text) is not None
    except (re.error, OverflowError):
        return False
