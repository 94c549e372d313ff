"""After a time-out or a cancellation, the drivers have cancelled their query and rolled back."""

import asyncio
import random
from contextlib import asynccontextmanager, suppress

import pytest
from support import names_under, on_every_loop

from cleanstop import Source, download, hedge, retrying, timeout

REASON = "testbed: .ci/bed-services.sh installs the database drivers"
asyncpg = pytest.importorskip("asyncpg", reason=REASON)
psycopg = pytest.importorskip("psycopg", reason=REASON)
sqlalchemy = pytest.importorskip("sqlalchemy", reason=REASON)
sqlalchemy_asyncio = pytest.importorskip("sqlalchemy.ext.asyncio", reason=REASON)

# Cancelled while they connect, the drivers leave a socket to the collector.
pytestmark = pytest.mark.filterwarnings("ignore::ResourceWarning", "ignore::pytest.PytestUnraisableExceptionWarning")


@asynccontextmanager
async def with_asyncpg(url):
    async def transaction(*statements):
        async with pool.acquire() as connection, connection.transaction():
            for statement in statements:
                await connection.execute(statement)

    async with asyncpg.create_pool(url, min_size=2, max_size=2) as pool:
        yield transaction


@asynccontextmanager
async def with_psycopg(url):
    async def transaction(*statements):
        async with await psycopg.AsyncConnection.connect(url) as connection:
            for statement in statements:
                await connection.execute(statement)

    yield transaction


def with_sqlalchemy(driver):
    @asynccontextmanager
    async def connect(url):
        async def transaction(*statements):
            async with engine.begin() as connection:
                for statement in statements:
                    await connection.execute(sqlalchemy.text(statement))

        engine = sqlalchemy_asyncio.create_async_engine(url.replace("://", f"+{driver}://"), pool_size=2)
        await transaction("select 1")
        yield transaction
        await engine.dispose()

    return connect


every_driver = pytest.mark.parametrize(
    "driver",
    [with_asyncpg, with_psycopg, with_sqlalchemy("asyncpg"), with_sqlalchemy("psycopg")],
    ids=["asyncpg", "psycopg", "sqlalchemy+asyncpg", "sqlalchemy+psycopg"],
)
LOCK, HANG = "update counter set n = n + 1", "select pg_sleep(60)"


@asynccontextmanager
async def nothing_left_running(url):
    asyncio.get_running_loop().set_exception_handler(None)  # cancelled while it connects, asyncpg logs an error
    admin = await asyncpg.connect(url)
    others = "from pg_stat_activity where backend_type = 'client backend' and pid <> pg_backend_pid()"
    try:
        await admin.execute("drop table if exists counter; create table counter as select 0 as n")
        yield
        async with asyncio.timeout(10):  # a query that was not cancelled runs for 60 s
            while await admin.fetchval(f"select count(*) {others} and state = 'active'"):
                await asyncio.sleep(0.01)
            await admin.execute(LOCK)
        assert await admin.fetchval("select n from counter") == 1
    finally:
        await admin.execute(f"select pg_terminate_backend(pid) {others}")
        await admin.close()


@every_driver
@on_every_loop("asyncio", "uvloop")
async def test_timed_out_attempts_leave_no_query_and_no_lock(postgres, driver):
    async with driver(postgres.url) as transaction, nothing_left_running(postgres.url):
        with pytest.raises(TimeoutError):
            await retrying(attempt_timeout=0.2, timeout=60, wait=0).call(transaction, LOCK, HANG)


@every_driver
@on_every_loop("asyncio")
async def test_time_outs_at_random_moments_leave_no_query_and_no_lock(postgres, driver):
    rng = random.Random(0)
    async with driver(postgres.url) as transaction, nothing_left_running(postgres.url):
        for _ in range(100):
            with suppress(TimeoutError):
                async with timeout(rng.uniform(0, 0.03)):
                    await transaction(LOCK, HANG)


@every_driver
@on_every_loop("asyncio")
async def test_a_hedges_losing_copy_leaves_no_query(postgres, driver):
    statements = iter([(LOCK, HANG), ("select 1",)])
    async with driver(postgres.url) as transaction, nothing_left_running(postgres.url):
        await hedge(0.2)(lambda: transaction(*next(statements)))()


@on_every_loop("asyncio")
async def test_a_connection_can_be_used_by_the_next_attempt(postgres):
    connection, statements = await asyncpg.connect(postgres.url), iter([HANG, "select 7"])

    @retrying(attempt_timeout=0.5, wait=0)
    async def query():
        async with connection.transaction():
            return await connection.fetchval(next(statements))

    assert await query() == 7
    await connection.close()


# The first rows overflow the server's buffer, so they are sent while the last one hangs.
EXPORT = "select repeat('x', 100000), pg_sleep(delay) from unnest(array[0, 0, 60]) as delay"


async def export_with_asyncpg(url):
    connection = await asyncpg.connect(url)
    try:
        async with connection.transaction():
            async for row in connection.cursor(EXPORT, prefetch=1):
                yield row[0].encode()
    finally:
        await connection.close()


async def export_with_psycopg(url):
    connection = await psycopg.AsyncConnection.connect(url)
    async with connection, connection.cursor().copy(f"copy ({EXPORT}) to stdout") as rows:
        async for row in rows:
            yield bytes(row)


async def until_the_export_hangs(url):
    watcher = await asyncpg.connect(url)
    try:
        async with asyncio.timeout(10):
            while not await watcher.fetchval("select count(*) from pg_stat_activity where wait_event = 'PgSleep'"):
                await asyncio.sleep(0.01)
    finally:
        await watcher.close()


@pytest.mark.parametrize("export", [export_with_asyncpg, export_with_psycopg])
@pytest.mark.parametrize("stopped_by", ["task.cancel", "asyncio.timeout", "timeout"])
@on_every_loop("asyncio", "uvloop")
async def test_a_cancelled_download_of_an_export_leaves_no_query(postgres, tmp_path, export, stopped_by):
    source = Source.from_stream(lambda offset: export(postgres.url), "export.csv")
    limit = timeout(2) if stopped_by == "timeout" else asyncio.timeout(None)

    async def fetch():
        async with limit:
            await download(source, tmp_path / "export.csv")

    async with nothing_left_running(postgres.url):
        task = asyncio.create_task(fetch())
        await until_the_export_hangs(postgres.url)
        if stopped_by == "task.cancel":
            task.cancel()
        elif stopped_by == "asyncio.timeout":
            limit.reschedule(0)
        with pytest.raises(asyncio.CancelledError if stopped_by == "task.cancel" else TimeoutError):
            await task
    assert names_under(tmp_path) == []
