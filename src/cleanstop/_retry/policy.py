"""``retrying`` and the policy that it returns."""

from __future__ import annotations

import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager
from functools import partial
from types import TracebackType
from typing import TYPE_CHECKING, Any, NoReturn, ParamSpec, TypeAlias, TypeVar, overload

from .._core.cancellation.frames import OpenBlocks, holding_generator
from .._core.units import Duration
from . import loop
from .backoff import Backoff
from .block import RetryBlock, SyncRetryBlock, is_attempting, open_block
from .callables import (
    decorate,
    manager_kind,
    may_return_awaitable,
    require_function,
    require_repeatable,
    returns_awaitable,
)
from .classify import Match, On
from .iteration import Factory, Iteration
from .schedule import RetryEvent
from .settings import DEFAULT_ATTEMPTS, Settings, StopEvent, check

if TYPE_CHECKING:
    from . import budget as lazy
else:
    lazy = sys.modules["cleanstop"]  # loads RetryBudget only if `get_type_hints` asks for it

P = ParamSpec("P")
T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])
Wait: TypeAlias = Duration | Sequence[Duration] | Callable[[int, Any], Duration]

_BACKOFF = Backoff()


class RetryPolicy:
    """When and how to retry; made by ``retrying``. Immutable, so any number of tasks may share one."""

    __slots__ = ("_blocks", "_given", "_settings")
    _blocks: OpenBlocks[Any]
    _given: dict[str, Any]
    _settings: Settings

    def __init__(self, **arguments: Any) -> None:
        if unknown := arguments.keys() - _DEFAULTS.keys():
            raise TypeError(f"a retry policy has no argument {min(unknown)!r}; it has {', '.join(_DEFAULTS)}")
        given = _DEFAULTS | arguments
        for name in ("on", "match"):  # a list that the caller changes later, or an iterator
            if isinstance(given[name], list | set) or hasattr(given[name], "__next__"):
                given[name] = tuple(given[name])
        if isinstance(given["wait"], Sequence) and not isinstance(given["wait"], str | bytes):
            given["wait"] = tuple(given["wait"])
        object.__setattr__(self, "_blocks", OpenBlocks())
        object.__setattr__(self, "_given", given)
        object.__setattr__(self, "_settings", check(given))

    def replace(self, **changes: Any) -> RetryPolicy:
        """A policy like this one, with some of ``retrying``'s arguments changed."""
        return RetryPolicy(**self._given | changes)

    async def call(self, fn: Callable[P, Awaitable[T]], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """Retry ``fn(*args, **kwargs)``."""
        require_repeatable(fn)
        return await loop.run(loop.begin(self._settings, fn), fn, args, kwargs)  # type: ignore[no-any-return]

    def iterate(self, factory: Factory[T], /) -> AbstractAsyncContextManager[AsyncIterator[T]]:
        """Iterate ``factory(0)``, and after a failure ``factory(n)``, where ``n`` items have been delivered.

        The whole iteration shares ``attempts`` and ``timeout``; ``attempt_timeout`` bounds the wait for one item.
        Leaving the block closes the iterator.
        """
        require_function(factory, "factory")
        return Iteration(self._settings, factory)

    def __call__(self, fn: F, /) -> F:
        """Decorate ``fn``. A plain function stays sync, unless it returns an awaitable."""
        return decorate(fn, self._wrap)  # type: ignore[no-any-return]

    def _wrap(self, fn: Callable[..., Any]) -> Callable[..., Any]:
        settings, begin, run = self._settings, loop.begin, loop.attempts
        if (kind := manager_kind(fn)) is not None:
            if settings.until is not None:
                raise TypeError("until cannot test a context manager: raise an error before its `yield` instead")
            return _wrap_manager(fn, kind, self._wrap)

        async def retried(*args: Any, **kwargs: Any) -> Any:
            return await run(begin(settings, fn), fn, args, kwargs)

        def retried_sync(*args: Any, **kwargs: Any) -> Any:
            return loop.run_sync(loop.begin_sync(settings, fn), fn, args, kwargs)

        if returns_awaitable(fn):
            return retried
        if not may_return_awaitable(fn):
            loop.refuse_async_only(settings, fn)
        return retried_sync

    async def __aenter__(self) -> RetryBlock:
        block = RetryBlock(self._settings, holding_generator(sys._getframe(1)))
        self._blocks.enter(sys._getframe(1), block)
        return block

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        await self._blocks.leave(sys._getframe(1))._exit(error)

    def __enter__(self) -> SyncRetryBlock:
        block = SyncRetryBlock(self._settings, holding_generator(sys._getframe(1)))
        self._blocks.enter(sys._getframe(1), block)
        return block

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._blocks.leave(sys._getframe(1))._exit(error)

    def __aiter__(self) -> NoReturn:
        raise TypeError(
            "a policy is not iterable, since `break` could lose an error. Write "
            "`async with retrying(...) as retry:` and inside it `async for attempt in retry:`."
        )

    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise AttributeError(f"a retry policy is immutable; use policy.replace({name}=...)")

    def __reduce__(self) -> tuple[Any, ...]:
        given = self._given.copy()
        if given["attempts"] is DEFAULT_ATTEMPTS:
            del given["attempts"]
        return partial(RetryPolicy, **given), ()

    def __repr__(self) -> str:
        changed = (f"{name}={value!r}" for name, value in self._given.items() if value != _DEFAULTS[name])
        return f"retrying({', '.join(changed)})"


def _wrap_manager(fn: Callable[..., Any], kind: str, wrap: Callable[[Any], Callable[..., Any]]) -> Callable[..., Any]:
    from .managers import wrap_manager  # few programs need it, and all would pay for the import

    return wrap_manager(fn, kind, wrap)


def _defer_to_block(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Bare ``@retrying``: the policy of the block that the call runs in, else the default one."""
    if (kind := manager_kind(fn)) is not None:
        return _wrap_manager(fn, kind, _defer_to_block)
    default = DEFAULT_POLICY._settings

    async def retried(*args: Any, **kwargs: Any) -> Any:
        try:
            if (block := open_block()) is None:
                return await loop.attempts(loop.begin(default, fn), fn, args, kwargs)
            return await (fn(*args, **kwargs) if is_attempting(block) else block._call_async(fn, args, kwargs))
        except Exception as error:
            loop.shorten_traceback(error)
            raise

    def retried_sync(*args: Any, **kwargs: Any) -> Any:
        try:
            if (block := open_block()) is None:
                return loop.run_sync(loop.begin_sync(default, fn), fn, args, kwargs)
            return fn(*args, **kwargs) if is_attempting(block) else block._call_sync(fn, args, kwargs)
        except Exception as error:
            loop.shorten_traceback(error)
            raise

    return retried if returns_awaitable(fn) else retried_sync


@overload
def retrying(
    fn: None = None,
    /,
    *,
    on: On | None = None,
    match: Match | None = None,
    until: Callable[[Any], object] | None = None,
    attempts: int | None = DEFAULT_ATTEMPTS,
    wait: Wait = _BACKOFF,
    timeout: Duration | None = None,
    attempt_timeout: Duration | None = None,
    budget: lazy.RetryBudget | None = None,
    cleanup: Callable[[], object] | None = None,
    on_retry: Callable[[RetryEvent], object] | None = None,
    name: str | None = None,
    give_up_after: Duration | None = None,
    stop: StopEvent | None = None,
    on_giveup: Callable[[RetryEvent], object] | None = None,
    max_retry_after: Duration | None = 300,
) -> RetryPolicy: ...
@overload
def retrying(fn: F, /) -> F: ...
def retrying(
    fn: Any = None,
    /,
    *,
    on: On | None = None,
    match: Match | None = None,
    until: Callable[[Any], object] | None = None,
    attempts: int | None = DEFAULT_ATTEMPTS,
    wait: Wait = _BACKOFF,
    timeout: Duration | None = None,
    attempt_timeout: Duration | None = None,
    budget: lazy.RetryBudget | None = None,
    cleanup: Callable[[], object] | None = None,
    on_retry: Callable[[RetryEvent], object] | None = None,
    name: str | None = None,
    give_up_after: Duration | None = None,
    stop: StopEvent | None = None,
    on_giveup: Callable[[RetryEvent], object] | None = None,
    max_retry_after: Duration | None = 300,
) -> Any:
    """A retry policy: a decorator, and a ``with`` or ``async with`` block. A cancelled task is never retried.

    Args:
        on: The errors to retry: a class, a predicate, or a tuple or list of those. None means ``transient``.
        match: Substrings or compiled patterns, one of which the error's text must hold.
        until: A test of the result. When attempts run out, ``ResultRejected`` has the last result.
        attempts: The most attempts, the first included; None for no limit. If this and ``wait`` are left out, a
            transfer also keeps trying for 75 s while its host is busy or has gone away.
        wait: A ``Backoff``, a duration, a list of durations whose last repeats, or ``wait(attempt_number, error)``.
            A server's ``Retry-After`` is the least.
        timeout: Bounds the whole call or block. Interrupts async code with ``TimeoutError``; in plain code,
            no wait starts that would pass it.
        attempt_timeout: Bounds one attempt, which is then retried.
        budget: A ``RetryBudget`` shared with other calls.
        cleanup: Called, sync or async, after each failed attempt.
        on_retry: Called, sync or async, with a ``RetryEvent`` before each wait.
        name: For logs and events; by default the function's.
        give_up_after: No retry starts later than this after the call began. Interrupts nothing.
        stop: An asyncio, anyio or threading ``Event``. Once it is set, waits end and no retry starts.
        on_giveup: Called, sync or async, with a ``RetryEvent`` when retrying ends in an error. Not after a
            cancellation, nor when the first attempt raises an error that is not retried.
        max_retry_after: Give up if a server asks for a longer wait than this; None for no limit.

    Raises:
        TypeError, ValueError: An argument is wrong. The message names it.

    On giving up, the last error is raised as itself, with a note that says why. On a context-manager function,
    the entering is retried, and never the body.

    Example::

        @retrying(on=(transient, KeyError), wait=[1, 5, 30], give_up_after=120)
        async def fetch(client, url):
            return (await client.get(url)).raise_for_status().json()
    """
    given = {argument: value for argument, value in locals().items() if argument != "fn"}
    if isinstance(fn, tuple | list) or (isinstance(fn, type) and issubclass(fn, BaseException)):
        shown = getattr(fn, "__name__", "(...)")
        raise TypeError(f"the errors to retry go by keyword: write retrying(on={shown})")
    policy = RetryPolicy(**given)
    if fn is None:
        return policy
    return decorate(fn, _defer_to_block) if given == _DEFAULTS else policy(fn)


_DEFAULTS: dict[str, Any] = dict(retrying.__kwdefaults__ or {})
DEFAULT_POLICY = RetryPolicy()
