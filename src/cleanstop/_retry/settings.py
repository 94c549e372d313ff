"""A policy's arguments, checked and in the form that the retry loop reads."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

from .._core import units
from .callables import is_async, require_function
from .classify import Predicate, classifier


@runtime_checkable
class Budget(Protocol):
    def _earn(self) -> None: ...

    def _spend(self) -> float | None: ...

    def _refund(self, receipt: float) -> None: ...


@dataclass(frozen=True, slots=True)
class Settings:
    """Limits that the user left out are infinite."""

    retryable: Predicate
    attempts: float
    wait: Callable[[int, Exception], units.Duration]
    until: Callable[[Any], object] | None = None
    timeout: float = math.inf
    attempt_timeout: float = math.inf
    budget: Budget | None = None
    cleanup: Callable[[], object] | None = None
    on_retry: Callable[[Any], object] | None = None
    name: str | None = None
    async_only: str | None = None  # the argument, if any, that a plain function cannot honour


def check(given: dict[str, Any]) -> Settings:
    for hook in ("until", "cleanup", "on_retry"):
        if given[hook] is not None:
            require_function(given[hook], hook)
    for test in ("until", "wait"):
        if is_async(given[test]):
            raise TypeError(f"{test} must be a plain function, not an async one")
    if not isinstance(given["name"], str | None):
        raise TypeError(f"name must be text, not {given['name']!r}")
    if given["budget"] is not None and not isinstance(given["budget"], Budget):
        raise TypeError(f"budget must be a RetryBudget, not {given['budget']!r}")
    async_only = [f"an async {hook}" for hook in ("cleanup", "on_retry") if is_async(given[hook])]
    async_only += ["attempt_timeout"] if given["attempt_timeout"] is not None else []
    return Settings(
        async_only=" or ".join(async_only) or None,
        retryable=classifier(given["on"], given["match"]),
        attempts=math.inf if given["attempts"] is None else units.count(given["attempts"], "attempts"),
        wait=_wait(given["wait"]),
        timeout=_limit(given["timeout"], "timeout"),
        attempt_timeout=_limit(given["attempt_timeout"], "attempt_timeout"),
        **{name: given[name] for name in ("until", "budget", "cleanup", "on_retry", "name")},
    )


def _limit(value: object, name: str) -> float:
    return math.inf if value is None else units.seconds(value, name)


def _wait(wait: Any) -> Callable[[int, Exception], units.Duration]:
    if isinstance(wait, type):
        raise TypeError(f"wait must be an instance, as in wait={wait.__name__}(), not the class")
    if callable(wait):
        return wait  # type: ignore[no-any-return]
    fixed = units.seconds(wait, "wait")
    return lambda attempt, error: fixed
