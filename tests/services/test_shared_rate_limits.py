import json
import logging
import signal
from pathlib import Path

import anyio
import pytest
from support.shared_limits import HOUR, SharedLimit, child, pair, until

from cleanstop import CleanstopError, RateLimiter

redis = pytest.importorskip("redis", reason="testbed: redis is not installed; .ci/bed-services.sh installs it")
KEY = "cleanstop:rate-limit:api"
STORED = json.loads((Path(__file__).parents[1] / "stored" / "7adba04-guards.json").read_bytes())


@pytest.fixture
def shared(redis_server):
    return redis_server.url


@pytest.fixture
def client(shared):
    with redis.Redis.from_url(shared, decode_responses=True) as client:
        yield client


class TestInRedis(SharedLimit):
    def age(self, shared, seconds):
        with redis.Redis.from_url(shared) as client:
            client.hincrbyfloat(KEY, "at", -seconds)

    @pytest.mark.slow
    def test_a_killed_waiter_loses_its_place(self, shared):
        self.check_a_killed_waiter_loses_its_place(shared)


@pytest.mark.slow
def test_a_killed_waiter_loses_its_place_in_a_file(tmp_path):
    SharedLimit().check_a_killed_waiter_loses_its_place(tmp_path / "limit")


@pytest.mark.slow
def test_a_process_that_hangs_with_the_files_lock_holds_up_others_only_briefly(tmp_path, caplog):
    hang_with_the_lock = "import json; json.dumps = lambda _: [print(flush=True), input()]; limiter.try_acquire()"
    with child(tmp_path / "limit", hang_with_the_lock) as process:
        process.stdout.readline()
        limiter, _ = pair(tmp_path / "limit", 1)
        assert [limiter.try_acquire(), limiter.try_acquire()] == [True, False]
        process.kill()
    assert "held its lock" in caplog.text


@pytest.mark.slow
def test_while_redis_is_down_each_process_goes_on_and_then_they_share_again(redis_server, shared, caplog):
    caplog.set_level(logging.INFO, "cleanstop")
    one, other = pair(shared, 3)
    assert one.try_acquire(2)
    redis_server.stop()
    assert [one.try_acquire(), one.try_acquire()] == [True, False]  # it goes on from what it last heard
    one.pause(HOUR)
    redis_server.start()
    until(lambda: one.try_acquire(0) or "shared again" in caplog.text)
    assert not other.try_acquire()  # the pause has arrived
    assert [record.levelname for record in caplog.records] == ["WARNING", "INFO"]


@pytest.mark.parametrize("burst", [None, 30])
@pytest.mark.slow
def test_while_redis_is_down_each_keeps_to_its_share_and_reports_it_afterwards(redis_server, shared, caplog, burst):
    caplog.set_level(logging.INFO, "cleanstop")
    limiters = [RateLimiter(30, HOUR, burst=burst, shared=shared, name="api") for _ in range(3)]
    assert all(limiter.try_acquire(0) for limiter in limiters * 2)
    redis_server.stop()
    assert [sum(limiter.try_acquire() for _ in range(30)) for limiter in limiters] == [10, 10, 10]
    redis_server.start()
    until(lambda: limiters[0].try_acquire(0) and "shared again" in caplog.text)
    assert [limiters[0].try_acquire(21), limiters[0].try_acquire(20)] == [False, True]


def test_a_limiter_that_has_gone_is_no_longer_counted(shared, client):
    one, gone = pair(shared, 10)
    assert gone.try_acquire(0)
    for _ in range(2):
        began, *counts = json.loads(client.hget(KEY, "census"))
        client.hset(KEY, "census", json.dumps([began - 61, *counts]))
        assert one.try_acquire(0)
    client.config_set("min-replicas-to-write", 1)
    assert one.try_acquire(10)


@pytest.mark.slow
async def test_a_redis_that_hangs_does_not_block_the_loop(redis_server, shared, caplog):
    limiter, ticks = RateLimiter(5, HOUR, shared=shared, name="api"), 0
    await limiter.acquire()
    redis_server.process.send_signal(signal.SIGSTOP)
    limiter.refund(1)
    limiter.pause(0.01)
    async with anyio.create_task_group() as group:
        group.start_soon(limiter.acquire, 5)
        while "unavailable" not in caplog.text:
            await anyio.sleep(0.001)
            ticks += 1
    assert ticks > 2
    assert not await limiter.try_acquire_async()


def test_a_redis_that_refuses_writes_counts_as_down(shared, client, caplog):
    client.config_set("min-replicas-to-write", 1)
    assert [limiter.try_acquire() for limiter in pair(shared, 1)] == [True, True]
    assert "unavailable" in caplog.text


def test_a_wrong_password_is_an_error_that_does_not_show_it(shared, client):
    client.config_set("requirepass", "right")
    limiter = RateLimiter(1, shared=shared.replace("//", "//:hunter2@"), name="api")
    with pytest.raises(CleanstopError, match="Redis refused") as raised:
        limiter.try_acquire()
    assert "hunter2" not in str(raised.value)


@pytest.mark.parametrize("burst", [None, 10])
def test_a_key_of_version_1_keeps_what_was_taken(shared, client, burst):
    client.hset(KEY, mapping=STORED["redis"])  # 7 of 10 are taken
    limiter, _ = pair(shared, 10, per=10**10, burst=burst)
    assert [limiter.try_acquire(n) for n in (4, 3, 1)] == [False, True, False]


def test_version_1_is_read_and_the_key_expires(shared, client):
    at = client.time()[0]
    queue = f'[["killed", 5, {at - 1}], ["alive", 1, {at + 600}]]'
    stored = {"version": "1", "tokens": "3", "at": at, "paused_until": 0, "queue": queue}
    client.hset(KEY, mapping=stored)
    limiter, _ = pair(shared, 10)
    assert [limiter.try_acquire(3), limiter.try_acquire(2)] == [False, True]
    assert client.hget(KEY, "version") == "2"
    assert HOUR < client.ttl(KEY) < 1.1 * HOUR


@pytest.mark.parametrize("content", [{"version": "3"}, {"other": "data"}])
def test_another_key_is_left_alone(shared, client, content):
    client.hset(KEY, mapping=content)
    with pytest.raises(CleanstopError, match="format version"):
        pair(shared, 1)[0].try_acquire()
    assert client.hgetall(KEY) == content
