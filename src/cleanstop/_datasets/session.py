"""``Session``: the functions of ``api`` as methods, over one ``Network`` that outlasts them."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

import anyio

from .._cache.api import Cache, checked_cache
from .._core.tasks import in_child
from .._core.units import Size
from .._core.urls import as_text
from .._retry.policy import RetryPolicy
from .._stores.allow import Allow
from .._stores.calls import Calls
from .._stores.http.session import UserHeaders
from .._stores.network import Network
from .._stores.registry import EngineName
from .._transfer.settings import SessionSettings
from . import api, calls
from .ingestion import is_bucket

P = ParamSpec("P")
T = TypeVar("T")

_DEFAULTS = ("retry", "client", "engine", "store_options", "trusted_hosts", "min_rate")


class Configured:
    """The settings of a session, blocking or not."""

    def __init__(
        self,
        *,
        headers: UserHeaders | None = None,
        retry: RetryPolicy | None = None,
        cache: Cache | None = None,
        max_rate: Size | None = None,
        allow: Allow | None = None,
        min_rate: Size | None = "1KiB",
        client: Any = None,
        engine: EngineName = "auto",
        store_options: Mapping[str, Any] | None = None,
        trusted_hosts: str | Iterable[str] | None = None,
    ) -> None:
        self._settings = SessionSettings.pick(locals())
        self._cache = checked_cache(cache)


def as_method(method: Callable[..., Any], function: Callable[..., Any], doc: str) -> None:
    """Give ``method`` the name and the parameters of ``function``, after ``self``."""
    functools.update_wrapper(method, function, assigned=("__name__", "__annotations__"), updated=())
    signature = inspect.signature(function)
    this = inspect.Parameter("self", inspect.Parameter.POSITIONAL_OR_KEYWORD)
    vars(method)["__signature__"] = signature.replace(parameters=[this, *signature.parameters.values()])
    method.__qualname__ = f"Session.{function.__name__}"
    method.__doc__ = doc


def _method(function: Callable[P, T], call: Callable[[Mapping[str, Any]], T]) -> Callable[Concatenate[Session, P], T]:
    """``function`` on a session. ``call`` is what it hands its arguments to."""
    signature = inspect.signature(function)
    defaults = function.__kwdefaults__ or {}
    positional = [name for name in signature.parameters if name not in defaults]

    def by_name(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Mapping[str, Any]:
        if len(args) == len(positional) and kwargs.keys() <= defaults.keys():  # `bind` is slow with so many
            return dict(zip(positional, args, strict=True)) | kwargs
        try:
            return signature.bind(*args, **kwargs).arguments
        except TypeError as error:
            raise TypeError(f"Session.{function.__name__}() {error}") from None

    def start(self: Session, *args: Any, **kwargs: Any) -> Any:
        return call(self._arguments(defaults, by_name(args, kwargs)))

    async def run(self: Session, *args: Any, **kwargs: Any) -> Any:
        return await start(self, *args, **kwargs)

    method: Callable[..., Any] = run if inspect.iscoroutinefunction(function) else start
    as_method(method, function, f"``cleanstop.{function.__name__}``, which explains the parameters, on this session.")
    return method


class Session(Configured):
    """Transfers that share connections, credentials, ``max_rate`` and what is known of each host.

    Open it once with ``async with``, and call it from any task of that event loop. Calls share no cookies, and
    cancelling one disturbs no other. Leaving the block stops those that are still under way, which raise
    ``RuntimeError``, and waits for their clean-up.

    Each setting is the default for the calls' keyword of that name, but for those that say otherwise. A call with
    another ``client``, ``engine`` or ``store_options`` has connections of its own.

    Args:
        headers: As for ``ingest``. A call's own are added to them, and win where a name is in both.
        retry: As for ``ingest``.
        cache: As for ``ingest``. Calls that write to a bucket do without it.
        max_rate: The most bytes a second, for all calls together. A call's own limit holds as well.
        allow: As for ``ingest``. It holds for every call, and for uploads over HTTP. A call's own holds as well.
        min_rate: As for ``ingest``.
        client: As for ``ingest``.
        engine: As for ``ingest``.
        store_options: As for ``ingest``.
        trusted_hosts: As for ``ingest``.

    Raises:
        RuntimeError: It is used outside its block, on another event loop or in a forked process, or is opened twice.

    Examples:
        ```python
        async with Session(max_rate="50MB") as session:
            await session.download("https://example.com/a.csv", "data/a.csv")
            await session.download("https://example.com/b.csv", "data/b.csv")
        ```
    """

    _calls: Calls | None = None

    async def __aenter__(self) -> Self:
        if self._calls is not None:
            raise RuntimeError("a session can be opened only once: make another")
        settings = self._settings
        self._network = Network(settings.reach(), int(settings.max_rate or 0))
        self._calls = Calls()
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        under_way = self._calls
        if under_way is None or under_way.is_forked:  # the connections are the parent's to close
            return

        async def close() -> None:
            with anyio.CancelScope(shield=True):
                await under_way.cleaned_up()
                await self._network.pools.aclose()

        under_way.end()
        await in_child(close)

    def _arguments(self, defaults: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
        """All the arguments of a call, of whose function these are the ``defaults``."""
        if self._calls is None:
            raise RuntimeError("the session is not open yet: use it inside `async with`")
        self._calls.check()
        settings = self._settings
        ours = {name: getattr(settings, name) for name in _DEFAULTS}
        if "cache" in defaults and not is_bucket(as_text(given.get("dest", given.get("path")))):
            ours["cache"] = self._cache
        lent = {"network": self._network, "calls": self._calls, "session_headers": settings.headers}
        return {**defaults, **ours, **given, **lent}

    download = _method(api.download, calls.download)
    ingest = _method(api.ingest, calls.ingest)
    ingesting = _method(api.ingesting, calls.ingesting)
    stream = _method(api.stream, calls.stream)
    upload = _method(api.upload, calls.upload)
