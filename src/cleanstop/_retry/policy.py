"""``retrying`` and the policy that it returns."""

from __future__ import annotations

import inspect
import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager
from functools import partial
from types import TracebackType
from typing import TYPE_CHECKING, Any, NoReturn, ParamSpec, TypeAlias, TypeVar, overload

from .._core.frames import OpenBlocks, holding_generator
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
from .schedule import RetryEvent
from .settings import DEFAULT_ATTEMPTS, Settings, StopEvent, check, refuse_tenacity
from .wrappers import Factory, Iteration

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
    """A set of rules for when and how to retry. Make one with ``retrying``.

    It is a decorator, and a ``with`` or ``async with`` block. It is immutable, so any number of tasks and threads may
    share one, and it can be pickled if its arguments can.

    Args:
        **arguments: The keyword arguments of ``retrying``.

    Raises:
        TypeError, ValueError: An argument is unknown or not valid.
    """

    __slots__ = ("_blocks", "_given", "_settings")
    _blocks: OpenBlocks[Any]
    _given: dict[str, Any]
    _settings: Settings

    def __init__(self, **arguments: Any) -> None:
        unknown = arguments.keys() - _DEFAULTS.keys()
        if unknown:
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
        """Return a copy of this policy with some arguments changed.

        Args:
            **changes: Keyword arguments of ``retrying``.

        Raises:
            TypeError, ValueError: An argument is unknown or not valid.
        """
        return RetryPolicy(**self._given | changes)

    async def call(self, fn: Callable[P, Awaitable[T]], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """Await ``fn(*args, **kwargs)`` with retries, and return its result. A cancelled task is never retried.

        Args:
            fn: An async function. Pass the function, not a coroutine, which can run only once.
            *args: Its arguments.
            **kwargs: Its keyword arguments.

        Raises:
            Exception: The last attempt's error, with a note that says why retrying ended.
            TimeoutError: The policy's ``timeout`` passed.
            ResultRejected: The policy's ``until`` accepted no result.
        """
        require_repeatable(fn)
        return await loop.run(loop.begin(self._settings, fn), fn, args, kwargs)  # type: ignore[no-any-return]

    def iterate(
        self, factory: Factory[T], /, *, start: Any = None, cursor: Callable[[T], Any] | None = None
    ) -> AbstractAsyncContextManager[AsyncIterator[T]]:
        """Iterate over a stream of items, and after a failure resume where it stopped.

        All items share ``timeout`` and, without ``cursor``, ``attempts``. ``attempt_timeout`` is per item.
        Leaving the block, also by cancellation, closes the iterator.

        Args:
            factory: Called with ``start``, and after a failure with the position after the last item. It returns an
                iterable, async or plain, of the items from there.
            start: The first position. By default ``None`` with ``cursor``, and else 0.
            cursor: Gives the position after an item, or ``None`` after the last. Each item then starts the count of
                attempts again. Without it, a position is a count of items.

        Raises:
            Exception: The last attempt's error, from the iteration.

        Examples:
            ```python
            async with retrying().iterate(lambda start: read_rows(offset=start)) as rows:
                async for row in rows:
                    print(row)
            ```
        """
        require_function(factory, "factory")
        if cursor is not None:
            require_function(cursor, "cursor")
            if inspect.iscoroutinefunction(cursor):
                raise TypeError("cursor must be a plain function, such as lambda page: page.next")
        elif isinstance(start, int | None):
            start = start or 0
        else:
            raise TypeError(f"without cursor=, start is a count of items, not {type(start).__name__}")
        return Iteration(self._settings, factory, start, cursor)

    def __call__(self, fn: F, /) -> F:
        """Decorate ``fn``. A plain function stays sync, unless it returns an awaitable."""
        _refuse_class(fn)
        return decorate(fn, self._wrap)  # type: ignore[no-any-return]

    def _wrap(self, fn: Callable[..., Any]) -> Callable[..., Any]:
        settings = self._settings
        begin = loop.begin
        run = loop.attempts
        kind = manager_kind(fn)
        if kind is not None:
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


def _refuse_class(fn: object) -> None:
    if isinstance(fn, type):
        raise TypeError(
            f"@retrying cannot decorate the class {fn.__qualname__}: it would become a function, and none of its "
            "methods would be retried. Decorate the methods, or a function that makes an instance."
        )


def _wrap_manager(fn: Callable[..., Any], kind: str, wrap: Callable[[Any], Callable[..., Any]]) -> Callable[..., Any]:
    from .wrappers import wrap_manager

    return wrap_manager(fn, kind, wrap)


def _defer_to_block(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Bare ``@retrying``: the policy of the block that the call runs in, else the default one."""
    kind = manager_kind(fn)
    if kind is not None:
        return _wrap_manager(fn, kind, _defer_to_block)
    default = DEFAULT_POLICY._settings

    async def retried(*args: Any, **kwargs: Any) -> Any:
        try:
            block = open_block()
            if block is None:
                return await loop.attempts(loop.begin(default, fn), fn, args, kwargs)
            return await (fn(*args, **kwargs) if is_attempting(block) else block._call_async(fn, args, kwargs))
        except Exception as error:
            loop.shorten_traceback(error)
            raise

    def retried_sync(*args: Any, **kwargs: Any) -> Any:
        try:
            block = open_block()
            if block is None:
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
    """Make a retry policy, to use as a decorator or as a ``with`` or ``async with`` block.

    It works on async and plain functions. A cancelled task is never retried, whatever ``on`` says. On a
    context-manager function, entering is retried and the body is not. A block does not run its own body again: see
    ``RetryBlock``. Durations are seconds or a ``timedelta``.

    Args:
        fn: The function, when written as a bare ``@retrying``. It then follows the policy of an enclosing
            ``retrying`` block, if there is one.
        on: The errors to retry: a class, a predicate, or a tuple or list of those. The default is ``transient``. Only
            an ``Exception`` is retried, and an exception group only if all of its members are. A predicate may be
            async, if what is retried is.
        match: Substrings or compiled patterns, one of which must occur in ``str(error)``. Without ``on``, any
            ``Exception`` that matches is retried.
        until: A function that takes the result and returns true to accept it. Any other result is retried. It may be
            async, if what is retried is.
        attempts: The most attempts, the first included; None for no limit. If this and ``wait`` are left out, a
            transfer also keeps trying for 75 s while its host is busy or has gone away.
        wait: The wait between attempts: a ``Backoff``, a duration, a list of durations whose last repeats, or a
            function ``wait(attempt_number, error)``. It is never shorter than a server's ``Retry-After``.
        timeout: A time limit for the whole call or block. It interrupts async code. Plain code is not interrupted,
            but no wait starts that would end after the limit.
        attempt_timeout: A time limit for one attempt, which is then retried whatever ``on`` says. Async code only.
        budget: A ``RetryBudget`` shared with other calls. When it is spent, the call gives up.
        cleanup: A function, async or plain, called after each failed attempt: the last too, but not a cancelled one.
        on_retry: A function, async or plain, called with a ``RetryEvent`` before each wait.
        name: The name in logs and events. The default is the function's.
        give_up_after: No retry starts later than this after the call began. It interrupts nothing.
        stop: An asyncio, anyio, trio or threading ``Event``. Once it is set, waits end and no retry starts.
        on_giveup: A function, async or plain, called with a ``RetryEvent`` when retrying ends in an error. It is not
            called after a cancellation, or when the first attempt raises an error that is not retried.
        max_retry_after: Give up if a server asks for a longer wait than this; None for no limit.

    Returns:
        A ``RetryPolicy``, or the decorated function if ``fn`` is given.

    Raises:
        TypeError, ValueError: An argument is not valid. The message names it.
        Exception: From a call that gives up: the last attempt's own error, with a note that says why.
        TimeoutError: From a call that ``timeout`` interrupts.
        ResultRejected: From a call for which ``until`` accepted no result.

    Examples:
        ```python
        @retrying(on=(transient, KeyError), wait=[1, 5, 30], give_up_after=120)
        async def fetch(client, url):
            return (await client.get(url)).raise_for_status().json()
        ```
    """
    given = {argument: value for argument, value in locals().items() if argument != "fn"}
    if isinstance(fn, tuple | list) or (isinstance(fn, type) and issubclass(fn, BaseException)):
        shown = getattr(fn, "__name__", "(...)")
        raise TypeError(f"the errors to retry go by keyword: write retrying(on={shown})")
    refuse_tenacity(fn, "the first argument")
    _refuse_class(fn)
    policy = RetryPolicy(**given)
    if fn is None:
        return policy
    return decorate(fn, _defer_to_block) if given == _DEFAULTS else policy(fn)


_DEFAULTS: dict[str, Any] = dict(retrying.__kwdefaults__ or {})
DEFAULT_POLICY = RetryPolicy()
