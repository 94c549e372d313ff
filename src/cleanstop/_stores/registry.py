"""The stores of one call, and the settings by which they are reached."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterable, Mapping
from contextlib import aclosing
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, TypeVar

import anyio

from .._core import units
from .._core.keywords import Keywords
from .._core.redact import redact
from .._core.tasks import in_child
from .._core.urls import scheme_of
from .._retry.block import inherit
from .._retry.policy import DEFAULT_POLICY, RetryPolicy
from .._retry.settings import Settings
from .allow import Allow, check_literal, require_hosts
from .anonymous import AnonymousStore
from .base import Store
from .buckets.buckets import SCHEMES
from .calls import Calls
from .http.environment import has_proxy
from .http.session import HttpSession, UserHeaders, checked_headers
from .http.store import HttpStore
from .local import LocalStore
from .network import Network, Pools, Reach
from .retries import Retrier
from .trust import Trust, checked_hosts, origin_of, public_options

if TYPE_CHECKING:  # each is loaded when its first URL comes
    from .buckets.store import BucketStore
    from .fsspec.store import FsspecStore
    from .hub.store import HubStore

T = TypeVar("T")

EngineName: TypeAlias = Literal["auto", "fast", "httpx"]


@dataclass(slots=True)
class Access(Keywords):
    """How stores are reached."""

    retry: RetryPolicy | None = None
    client: Any = None
    headers: UserHeaders | None = None
    trusted_hosts: str | Iterable[str] | None = None
    allow: Allow | None = None
    engine: EngineName = "auto"
    store_options: Mapping[str, Any] | None = None
    min_rate: units.Size | None = "1KiB"
    # What a Session lends the call.
    is_upload: bool = False  # its sources are the caller's own files, so `allow` limits only its connections
    network: Network | None = None
    calls: Calls | None = None
    session_headers: UserHeaders | None = None

    def __post_init__(self) -> None:
        units.choice(self.engine, "engine", "auto", "fast", "httpx")
        self.min_rate = units.size(self.min_rate or 0, "min_rate")
        if not isinstance(self.store_options, Mapping | None):
            raise TypeError(f"store_options must be a mapping, not {type(self.store_options).__name__}")
        if not isinstance(self.retry, RetryPolicy | None):
            raise TypeError(f"retry must be a policy, such as retrying(attempts=3), not {self.retry!r}")
        if self.headers is not None and not callable(self.headers):
            self.headers = checked_headers(self.headers)
        self.trusted_hosts = checked_hosts(self.trusted_hosts)
        if self.client is not None:
            from .http.engines.client import ClientEngine

            ClientEngine(self.client)
        if not isinstance(self.allow, Allow | None):
            raise TypeError(f"allow must be an Allow, such as Allow(hosts=[...]), not {type(self.allow).__name__}")
        # Now, and not for each URL: that would tell a stranger which hosts NO_PROXY has.
        if self.allows and (self.client is not None or has_proxy()):
            require_hosts(self.allows)

    @property
    def allows(self) -> tuple[Allow, ...]:
        """A call can add to its session's rules, but never lift them."""
        lent = () if self.network is None else self.network.pools.reach.allows
        return lent if self.allow is None or self.allow in lent else (*lent, self.allow)

    def reach(self) -> Reach:
        return Reach(self.client, self.engine, dict(self.store_options or {}), self.allows)

    def retry_settings(self) -> Settings:
        """The caller's policy, else what the enclosing block lends."""
        return inherit(DEFAULT_POLICY._settings) if self.retry is None else replace(self.retry._settings, until=None)


class Stores:
    """A call's headers, cookies and retries, over a ``Network``. Make it in the caller's task, for its policy."""

    def __init__(self, access: Access, settings: Settings | None = None) -> None:
        reach = access.reach()
        self.network = network = access.network or Network(reach)
        self._pools = pools = network.pools if network.pools.reach == reach else Pools(reach)
        self._borrows_pools = access.network is not None and pools is network.pools
        self.retrier = Retrier(settings or access.retry_settings(), int(access.min_rate or 0), network.hosts)
        self.headers = [each for each in (access.session_headers, access.headers) if each]
        self.is_guarded = bool(reach.allows) and not access.is_upload
        self.local = LocalStore()
        self.http = HttpSession(pools.connections, network.netrc, access.client, checked_hosts(access.trusted_hosts))
        self.http.on_quota_spent(self._hold_off)
        self._http_store = HttpStore(self.http, self.retrier, self.headers)
        self._store_options = dict(access.store_options or {})

    def at(self, url: str, trust: Trust | None = None) -> Store:
        """The store for ``url``, with no secret that ``trust`` denies it. Without one, the caller named ``url``."""
        if self.is_guarded and trust is not None:
            check_literal(url)
        scheme = "http" if url.startswith(("https://", "http://")) else scheme_of(url)
        if scheme in ("http", "https"):
            return self._http_store  # it asks for each request, since redirects lead anywhere
        if scheme in ("", "file"):
            return self.local
        if scheme == "hf":
            return self.hub_at(url, trust)
        if trust is None or trust.allows(origin_of(url)):
            return self.bucket_store if scheme in SCHEMES else self._fsspec_store
        if scheme in SCHEMES:
            may_sign = trust.may_sign_for(origin_of(url))
            return self.bucket_store if may_sign else AnonymousStore(self._unsigned_bucket_store, trust)
        has_login = public_options(self._store_options) != self._store_options
        return AnonymousStore(self._anonymous_fsspec_store, trust) if has_login else self._fsspec_store

    def hub_at(self, url: str, trust: Trust | None) -> HubStore:
        return self.hub_store if trust is None or trust.allows(origin_of(url)) else self._token_only_hub_store

    def check_options(self, url: str) -> None:
        """Raise ``SourceError`` now, with no request, if ``url`` is in a bucket that refuses ``store_options``."""
        if self._store_options and scheme_of(url) in SCHEMES:
            self._pools.buckets.check_options(scheme_of(url), redact(url))

    @cached_property
    def bucket_store(self) -> BucketStore:
        from .buckets.store import BucketStore

        return BucketStore(self._pools.buckets, self.retrier)

    @cached_property
    def hub_store(self) -> HubStore:
        from .hub.client import Hub
        from .hub.store import HubStore

        return HubStore(Hub(self.http))

    @cached_property
    def _fsspec_store(self) -> FsspecStore:
        from .fsspec.store import FsspecStore

        return FsspecStore(self._store_options, self.retrier)

    @cached_property
    def _unsigned_bucket_store(self) -> BucketStore:
        from .buckets.store import BucketStore

        return BucketStore(self._pools.unsigned_buckets, self.retrier)

    @cached_property
    def _token_only_hub_store(self) -> HubStore:
        from .hub.client import Hub
        from .hub.store import HubStore

        return HubStore(Hub(self.http.without_client_login(), takes_headers=False))

    @cached_property
    def _anonymous_fsspec_store(self) -> FsspecStore:
        from .fsspec.store import FsspecStore

        return FsspecStore(public_options(self._store_options), self.retrier)

    def _hold_off(self, host: str, seconds: float) -> None:
        self.retrier.host(host).hold_off(seconds)
        self.retrier.host(host, writing=True).hold_off(seconds)

    async def aclose(self) -> None:
        """In a child task, where the shield holds."""
        with anyio.CancelScope(shield=True):
            if not self._borrows_pools:
                await self._pools.aclose()
            for name in vars(self).keys() & {"_fsspec_store", "_anonymous_fsspec_store"}:
                await getattr(self, name).filesystems.aclose()


async def with_stores(access: Access, work: Callable[[Stores], Awaitable[T]]) -> T:
    """Await ``work`` in a child task, with stores that are closed afterwards."""
    stores = Stores(access)

    async def main() -> T:
        async with aclosing(stores):
            return await work(stores)

    return await in_child(main)
