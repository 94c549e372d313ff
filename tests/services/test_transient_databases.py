"""`transient` on what the drivers raise when PostgreSQL and Redis really fail, and on MySQL's and MongoDB's codes."""

import asyncio
import socket
from contextlib import ExitStack, closing
from pathlib import Path

import pytest

from cleanstop import retrying, transient

REASON = "testbed: .ci/bed-services.sh installs the database drivers"
asyncpg = pytest.importorskip("asyncpg", reason=REASON)
psycopg = pytest.importorskip("psycopg", reason=REASON)
psycopg2 = pytest.importorskip("psycopg2", reason=REASON)
sqlalchemy = pytest.importorskip("sqlalchemy", reason=REASON)
sqlalchemy_asyncio = pytest.importorskip("sqlalchemy.ext.asyncio", reason=REASON)
redis = pytest.importorskip("redis", reason=REASON)
pymysql = pytest.importorskip("pymysql", reason=REASON)
connector = pytest.importorskip("mysql.connector", reason=REASON)
pymongo = pytest.importorskip("pymongo", reason=REASON)

pytestmark = pytest.mark.filterwarnings("ignore::ResourceWarning", "ignore::pytest.PytestUnraisableExceptionWarning")
KILL = "select pg_terminate_backend(pg_backend_pid())"


def raised(function, *args, **kwargs):
    try:
        function(*args, **kwargs)
    except Exception as error:
        return error
    raise AssertionError("it did not fail")


def with_asyncpg(url, *statements):
    async def main():
        pool = asyncpg.create_pool(url, min_size=1, max_size=1)
        async with pool, pool.acquire() as connection, connection.transaction():
            for statement in statements:
                await connection.execute(statement)

    asyncio.run(main())


def with_dbapi(module):
    def transaction(url, *statements):
        with closing(module.connect(url)) as connection, connection, connection.cursor() as cursor:
            for statement in statements:
                cursor.execute(statement)

    return transaction


def with_sqlalchemy(driver):
    async def main(url, *statements):
        url = url.replace("postgresql", f"postgresql+{driver}")
        if driver == "asyncpg":
            url = url.replace("sslmode", "ssl")
        async with sqlalchemy_asyncio.create_async_engine(url, poolclass=sqlalchemy.NullPool).begin() as connection:
            for statement in statements:
                await connection.exec_driver_sql(statement)

    return lambda *arguments: asyncio.run(main(*arguments))


DRIVERS = {
    "asyncpg": with_asyncpg,
    "psycopg": with_dbapi(psycopg),
    "psycopg2": with_dbapi(psycopg2),
    "sqlalchemy+asyncpg": with_sqlalchemy("asyncpg"),
    "sqlalchemy+psycopg": with_sqlalchemy("psycopg"),
}
with_every_driver = pytest.mark.parametrize("run", DRIVERS.values(), ids=DRIVERS)


@pytest.fixture(scope="module")
def url(postgres):
    with psycopg.connect(postgres.url, autocommit=True) as admin:
        admin.execute("create table counters (id int primary key, n int); insert into counters values (1, 0), (2, 0)")
        admin.execute("create role guarded login password 'right'; create role crowded login connection limit 0")
        rules = Path(admin.execute("show hba_file").fetchone()[0])
        rules.write_text("host all guarded 127.0.0.1/32 scram-sha-256\n" + rules.read_text())
    postgres.stop()
    postgres.start()
    return postgres.url


@pytest.fixture
def closed_port():
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        yield bound.getsockname()[1]


@with_every_driver
def test_a_lost_connection_a_full_server_and_a_lock_are_transient(run, url):
    assert transient(raised(run, url, KILL))
    assert transient(raised(run, url.replace("tester", "crowded")))
    with psycopg.connect(url) as holder:
        holder.execute("lock counters")
        assert transient(raised(run, url, "set lock_timeout = 1", "select * from counters"))


@with_every_driver
@pytest.mark.parametrize("condition", ["serialization_failure", "deadlock_detected"])
def test_a_conflict_is_transient(run, url, condition):
    assert transient(raised(run, url, f"do $$ begin raise {condition}; end $$"))


@with_every_driver
def test_mistakes_are_permanent(run, url):
    assert not transient(raised(run, url.replace("tester", "guarded:wrong")))
    assert not transient(raised(run, url + "_missing"))
    assert not transient(raised(run, url + "?sslmode=require"))
    assert not transient(raised(run, url, "insert into counters values (1, 0)"))
    assert not transient(raised(run, url, "select 'Connection refused'::int"))
    assert not transient(raised(run, url, "set statement_timeout = 20", "select pg_sleep(5)"))


def test_a_stopped_server_is_transient(postgres):
    with closing(psycopg.connect(postgres.url)) as idle:
        postgres.stop()
        try:
            errors = [raised(run, postgres.url) for run in DRIVERS.values()]
            errors += [raised(idle.execute, "select 1") for _ in range(2)]
        finally:
            postgres.start()
    assert [error for error in errors if not transient(error)] == []


def test_a_wrong_password_is_permanent_though_another_address_is_down(url, postgres, closed_port):
    both = f"postgresql://guarded:wrong@127.0.0.1:{closed_port},127.0.0.1:{postgres.port}/postgres"
    assert not any(transient(raised(module.connect, both)) for module in (psycopg, psycopg2))


def test_whole_transactions_that_deadlock_each_commit_once(url):
    retries = []

    @retrying(wait=0.01, attempts=20, on_retry=retries.append)
    async def add(pool, first, second, locked, other_locked):
        async with pool.acquire() as connection, connection.transaction():
            await connection.execute("update counters set n = n + 1 where id = $1", first)
            locked.set()
            await other_locked.wait()
            await connection.execute("update counters set n = n + 1 where id = $1", second)

    async def main():
        one, two = asyncio.Event(), asyncio.Event()
        async with asyncpg.create_pool(url, min_size=2, max_size=2) as pool:
            await asyncio.gather(add(pool, 1, 2, one, two), add(pool, 2, 1, two, one))
            return await pool.fetchval("select array_agg(n) from counters")

    assert asyncio.run(main()) == [2, 2]
    assert isinstance(retries[0].error, asyncpg.DeadlockDetectedError)


def redis_client(server, **options):
    return redis.Redis("127.0.0.1", server.port, retry=redis.retry.Retry(redis.backoff.NoBackoff(), 0), **options)


def test_redis_that_is_slow_busy_a_replica_or_down_is_transient(redis_server, closed_port):
    with ExitStack() as stack:
        client = stack.enter_context(redis_client(redis_server))
        hasty = stack.enter_context(redis_client(redis_server, socket_timeout=0.1))
        client.replicaof("127.0.0.1", closed_port)
        errors = [raised(client.set, "a", 1)]
        client.config_set("lua-time-limit", 10)
        errors += [raised(hasty.eval, "while true do end", 0), raised(client.get, "a")]
        redis_server.stop()
        errors += [raised(client.get, "a"), raised(client.get, "a")]
    assert "BUSY" in str(errors[2])
    assert [error for error in errors if not transient(error)] == []


def test_mistakes_with_redis_are_permanent(redis_server):
    with redis_client(redis_server) as client, redis_client(redis_server, password="wrong") as stranger:
        client.xgroup_create("stream", "group", mkstream=True)
        errors = [raised(client.incr, "stream"), raised(client.xgroup_create, "stream", "group")]
        client.config_set("requirepass", "right")
        errors.append(raised(stranger.ping))
    assert [error for error in errors if transient(error)] == []


def test_a_redis_cluster_in_failover_is_transient():
    assert transient(redis.exceptions.ClusterDownError("CLUSTERDOWN"))
    assert not transient(redis.exceptions.ClusterCrossSlotError())


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        *((name, True) for name in ("CON_COUNT_ERROR", "SERVER_SHUTDOWN", "LOCK_WAIT_TIMEOUT", "LOCK_DEADLOCK")),
        *((name, False) for name in ("ACCESS_DENIED_ERROR", "DUP_ENTRY", "BAD_DB_ERROR", "PARSE_ERROR")),
    ],
)
def test_mysql_errors_go_by_their_code(name, expected):
    code = getattr(pymysql.constants.ER, name)
    packet = b"\xff" + code.to_bytes(2, "little") + b"#HY000text"
    assert transient(raised(pymysql.err.raise_mysql_exception, packet)) == expected
    assert transient(connector.errors.get_mysql_exception(code, "text")) == expected


def test_mysql_and_mongodb_that_are_down_are_transient(closed_port):
    assert transient(raised(pymysql.connect, host="127.0.0.1", port=closed_port))
    assert transient(raised(connector.connect, host="127.0.0.1", port=closed_port, use_pure=True))
    with pymongo.MongoClient("127.0.0.1", closed_port, serverSelectionTimeoutMS=20) as client:
        assert transient(raised(client.admin.command, "ping"))


def test_mongodb_errors_go_by_their_code_and_labels():
    failure = pymongo.errors.OperationFailure
    assert all(transient(failure("", code)) for code in pymongo.helpers_shared._RETRYABLE_ERROR_CODES)
    assert transient(failure("", 251, {"errorLabels": ["TransientTransactionError"]}))
    assert not transient(failure("Authentication failed.", 18))
    assert not transient(pymongo.errors.DuplicateKeyError("", 11000))
