"""A policy's arguments, checked and in the form that the retry loop reads."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

from .._core import units
from .backoff import RETRY_AFTER_LIMIT, Backoff
from .callables import Verdict, is_async, require_function
from .classify import entries_of, retry_test


@runtime_checkable
class Budget(Protocol):
    def _earn(self) -> None: ...

    def _spend(self) -> float | None: ...

    def _refund(self, receipt: float) -> None: ...


class StopEvent(Protocol):
    """What ``retrying(stop=...)`` takes: an ``Event`` of asyncio, anyio, trio, threading or multiprocessing."""

    def is_set(self) -> bool:
        """Return whether the event has been set."""


@dataclass(frozen=True, slots=True)
class Settings:
    """Limits that the user left out are infinite."""

    retryable: Callable[[Exception], Verdict]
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
    give_up_after: float = math.inf
    stop: StopEvent | None = None
    on_giveup: Callable[[Any], object] | None = None
    max_retry_after: float = RETRY_AFTER_LIMIT
    default_pace: bool = False  # the user chose neither `attempts` nor `wait`, so a transfer may wait out an outage


class _DefaultAttempts(int):
    """A number that can be told from the same number given by the user."""


DEFAULT_ATTEMPTS: int = _DefaultAttempts(5)

_CALLED_WITH = {"until": ["result"], "cleanup": [], "on_retry": ["event"], "on_giveup": ["event"]}


def check(given: dict[str, Any]) -> Settings:
    for argument, value in given.items():
        for entry in entries_of(value):
            refuse_tenacity(entry, argument)
    for hook, parameters in _CALLED_WITH.items():
        if given[hook] is not None:
            require_function(given[hook], hook)
            _require_parameters(given[hook], hook, parameters)
    stop = given["stop"]
    if stop is not None and (isinstance(stop, type) or not callable(getattr(stop, "is_set", None))):
        raise TypeError(
            f"stop must be an asyncio, anyio or threading Event, not {stop!r}. To limit the retries, use attempts= "
            "or give_up_after=."
        )
    if is_async(given["wait"]):
        raise TypeError("wait must be a plain function, not an async one")
    if not isinstance(given["name"], str | None):
        raise TypeError(f"name must be text, not {given['name']!r}")
    if given["budget"] is not None and not isinstance(given["budget"], Budget):
        raise TypeError(f"budget must be a RetryBudget, not {given['budget']!r}")
    async_only = [f"an async {name}" for name in ("on", *_CALLED_WITH) if any(map(is_async, entries_of(given[name])))]
    async_only += ["attempt_timeout"] if given["attempt_timeout"] is not None else []
    return Settings(
        async_only=" or ".join(async_only) or None,
        retryable=retry_test(given["on"], given["match"]),
        attempts=math.inf if given["attempts"] is None else units.count(given["attempts"], "attempts"),
        default_pace=isinstance(given["attempts"], _DefaultAttempts) and given["wait"] == Backoff(),
        wait=_wait(given["wait"]),
        timeout=_limit(given["timeout"], "timeout"),
        attempt_timeout=_limit(given["attempt_timeout"], "attempt_timeout"),
        give_up_after=_limit(given["give_up_after"], "give_up_after"),
        max_retry_after=_limit(given["max_retry_after"], "max_retry_after"),
        **{name: given[name] for name in ("until", "budget", "cleanup", "on_retry", "on_giveup", "stop", "name")},
    )


def refuse_tenacity(value: object, argument: str) -> None:
    """Its strategies are callable, so they would pass for ours and fail only in place of the first error."""
    modules = [getattr(each, "__module__", None) for each in (value, *type(value).__mro__)]
    if any(str(module).partition(".")[0] == "tenacity" for module in modules):
        name = getattr(value, "__name__", type(value).__name__)
        raise TypeError(
            f"{argument} cannot be tenacity's {name}. Write, for example, "
            "retrying(on=ConnectionError, attempts=5, wait=Backoff(initial=1, cap=60), give_up_after=120)."
        )


def _require_parameters(fn: Callable[..., object], name: str, parameters: list[str]) -> None:
    """Otherwise the mistake would show only at the first failure, in place of that failure."""
    if not (inspect.isfunction(fn) or inspect.ismethod(fn)):
        return
    try:
        signature = inspect.signature(fn, follow_wrapped=False)
    except Exception:  # from Python 3.14, an annotation that names what is not defined yet
        return
    try:
        signature.bind(*parameters)
    except TypeError as error:
        raise TypeError(f"{name} is called as {name}({', '.join(parameters)}), which {fn!r} refuses: {error}") from None


def _limit(value: object, name: str) -> float:
    return math.inf if value is None else units.seconds(value, name)


def _wait(wait: Any) -> Callable[[int, Exception], units.Duration]:
    if isinstance(wait, type):
        raise TypeError(f"wait must be an instance, as in wait={wait.__name__}(), not the class")
    if isinstance(wait, tuple):
        waits = [units.seconds(each, "each entry of wait") for each in wait]
        if not waits:
            raise ValueError("wait must hold at least one duration; for no wait, write wait=0")
        return lambda attempt, error: waits[min(attempt, len(waits)) - 1]
    if callable(wait):
        _require_parameters(wait, "wait", ["attempt_number", "error"])
        return wait  # type: ignore[no-any-return]
    fixed = units.seconds(wait, "wait")
    return lambda attempt, error: fixed
