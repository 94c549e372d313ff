"""What may outlast a call: connections, credentials, what is known of each host, and the limit on speed."""

from __future__ import annotations

import asyncio
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import anyio

from .._core.recent import Recent
from .._disk.workers import DiskWorkers
from .allow import Allow
from .buckets.buckets import Buckets
from .hosts import Host
from .http.connections import Connections
from .http.environment import Netrc

if TYPE_CHECKING:
    from .._guards.limiter import RateLimiter


class Reach(NamedTuple):
    """All the settings that shape a connection. A call that differs from its session in one gets pools of its own."""

    client: Any
    engine: str
    store_options: dict[str, Any]
    allows: tuple[Allow, ...]


class Pools:
    """The connections and the opened buckets."""

    def __init__(self, reach: Reach) -> None:
        self.reach = reach
        self.connections = Connections(reach.engine, client=reach.client, allows=reach.allows)
        self.buckets = Buckets(reach.store_options, reach.engine)
        self.unsigned_buckets = Buckets(reach.store_options | {"skip_signature": True}, reach.engine)

    async def aclose(self) -> None:
        """In a child task, where the shield holds."""
        with anyio.CancelScope(shield=True):
            await self.buckets.aclose()
            await self.unsigned_buckets.aclose()
            await self.connections.aclose()


class Network:
    """A plain function has one to itself, and a ``Session`` lends one to all its calls. Its maker closes ``pools``."""

    def __init__(self, reach: Reach, max_rate: int = 0) -> None:
        self.pools = Pools(reach)
        self.netrc = Netrc()
        self.hosts: Recent[tuple[str | None, bool, float], Host] = Recent()
        self.limiters = limiters_for(max_rate)

    @cached_property
    def disk_workers(self) -> DiskWorkers | None:
        return None if asyncio._get_running_loop() is None else DiskWorkers()


def limiters_for(max_rate: int) -> list[RateLimiter]:
    """One for that many bytes a second, or none for 0."""
    if not max_rate:
        return []
    from .._guards.limiter import RateLimiter

    return [RateLimiter(max_rate, burst=max_rate / 10)]
