"""Checked by mypy, never run. Strict mode fails on an ignore that is not needed, so each marks a caught mistake."""

from collections.abc import AsyncIterator
from typing import assert_type

import cleanstop
from cleanstop import (
    AdaptiveLimit,
    Bulkhead,
    CircuitBreaker,
    RateLimiter,
    RetryBudget,
    fallback,
    hedge,
    keyed,
    retrying,
    sync,
    timeout,
)


@fallback(lambda error: "")
@retrying
@retrying(budget=RetryBudget())
@hedge(1)
@CircuitBreaker()
@RateLimiter(1)
@Bulkhead(1)
@timeout(1)
async def fetch(key: int, *, fresh: bool = False) -> str:
    return ""


class Client:
    @fallback(lambda error: b"")
    @retrying
    @retrying(budget=RetryBudget())
    @hedge(1)
    @CircuitBreaker()
    @RateLimiter(1)
    @Bulkhead(1)
    @timeout(1)
    async def get(self, key: int) -> bytes:
        return b""

    @classmethod
    @retrying
    @timeout(1)
    async def connect(cls, port: int) -> "Client":
        return cls()


@retrying(attempts=2)
def plain(key: int) -> str:
    return ""


@timeout(1)  # type: ignore[type-var]
def not_async() -> None: ...


@fallback(lambda error: None)
@CircuitBreaker()
@AdaptiveLimit()
def guarded(key: int) -> str:
    return ""


async def spare(error: Exception, key: int) -> bytes:
    return b""


@fallback(spare, with_args=True)
async def spared(key: int) -> str:
    return ""


async def rows(start: int) -> AsyncIterator[bytes]:
    yield b""


async def right() -> None:
    assert_type(await fetch(1, fresh=True), str)
    assert_type(await Client().get(1), bytes)
    assert_type(await Client.connect(1), Client)
    assert_type(plain(1), str)
    assert_type(guarded(1), str | None)
    assert_type(await spared(1), str | bytes)
    with keyed(lambda key: Bulkhead(1))["host"] as pool:
        assert_type(pool, Bulkhead)
    assert_type(await retrying().call(fetch, 1), str)
    async with retrying() as retry, Bulkhead(1) as bulkhead:
        assert_type(await retry(fetch, 1), str)
        assert_type(bulkhead.statistics().running, int)
    async with retrying().iterate(rows) as items:
        assert_type(await anext(items), bytes)


async def wrong() -> None:
    await fetch("1")  # type: ignore[arg-type]
    await fetch(1, stale=True)  # type: ignore[call-arg]
    await Client().get()  # type: ignore[call-arg]
    await Client.connect("1")  # type: ignore[arg-type]
    plain("1")  # type: ignore[arg-type]
    await retrying().call(fetch, "1")  # type: ignore[arg-type]
    guarded("1")  # type: ignore[arg-type]
    hedge("1s")  # type: ignore[arg-type]
    retrying(budget=0.2)  # type: ignore[call-overload]


async def sessions() -> None:
    async with cleanstop.Session(max_rate="1MB") as session:
        assert_type(await session.download("a", "b", durable=False), cleanstop.Result)
        await session.download("a", "b", durable="no")  # type: ignore[arg-type]
        async with session.ingesting("a", "b") as run:
            assert_type(run, cleanstop.Run)
    with sync.Session(max_rate="1MB") as blocking:
        assert_type(blocking.upload("a", "b"), cleanstop.Report)
        blocking.ingest("a", "b", misspelt=1)  # type: ignore[call-arg]
