import json
import os
import time

import pytest
from support.platforms import WINDOWS
from support.shared_limits import HOUR, SharedLimit, child, pair

from cleanstop import CleanstopError, RateLimiter

HEADER = b"cleanstop-rate-limits 2\n"


@pytest.fixture
def shared(tmp_path):
    return tmp_path / "limit"


class TestInAFile(SharedLimit):
    def age(self, shared, seconds):
        limits = json.loads(shared.read_bytes().removeprefix(HEADER))
        limits["api"]["at"] -= seconds
        shared.write_bytes(HEADER + json.dumps(limits).encode())


def test_a_process_that_is_killed_with_the_lock_blocks_nobody(shared, caplog):
    hang_with_the_lock = "import json; json.dumps = lambda _: [print(flush=True), input()]; limiter.try_acquire()"
    with child(shared, hang_with_the_lock) as process:
        process.stdout.readline()
        process.kill()
    one, other = pair(shared, 1)
    assert (one.try_acquire(), other.try_acquire(), caplog.text) == (True, False, "")


def test_a_pause_on_a_loop_arrives_though_the_process_ends_at_once(shared):
    with child(shared, "import asyncio\nasync def main(): limiter.pause(3600)\nasyncio.run(main())"):
        pass
    assert not pair(shared, 100, per=10**6)[0].try_acquire()


@pytest.mark.parametrize("clock_set_back", [0, HOUR])
def test_version_1_is_read_and_places_in_its_queue_expire(shared, clock_set_back):
    at = time.time() + clock_set_back
    queue = [["killed", 5, at - 1], ["alive", 1, at + 600]]
    limit = {"tokens": 3, "at": at, "paused_until": at, "queue": queue, "expires": at + HOUR}
    limits = {"api": limit, "old": limit | {"expires": 0}, "other": limit}
    shared.write_bytes(b"cleanstop-rate-limits 1\n" + json.dumps(limits).encode() + b"\ntail")
    limiter, _ = pair(shared, 10)
    assert [limiter.try_acquire(3), limiter.try_acquire(2)] == [False, True]
    written = json.loads(shared.read_bytes().removeprefix(HEADER))
    assert (list(written), written["other"]) == (["api", "other"], limit)


@pytest.mark.parametrize("content", [b"", bytes(100), HEADER, HEADER + b'{"api": {"tok'], ids=len)
def test_a_file_that_a_crash_damaged_starts_afresh(shared, content):
    shared.write_bytes(content)
    assert [limiter.try_acquire() for limiter in pair(shared, 1)] == [True, False]


@pytest.mark.parametrize(
    ("content", "why"),
    [(b"notes", "not a rate"), (bytes(4096), "not a rate"), (b"cleanstop-rate-limits 3\n", "version 3")],
    ids=["text", "disk image", "later version"],
)
async def test_another_file_is_left_alone(shared, content, why):
    shared.write_bytes(content)
    with pytest.raises(CleanstopError, match=why):
        await RateLimiter(1, shared=shared).acquire()
    assert shared.read_bytes() == content


def test_a_missing_folder_is_an_error_that_names_the_argument(shared):
    with pytest.raises(FileNotFoundError) as raised:
        RateLimiter(1, shared=shared / "limit").try_acquire()
    assert "shared=" in raised.value.__notes__[0]


@pytest.mark.skipif(WINDOWS, reason="Windows has no fork")
def test_a_forked_child_draws_on_the_same_limit(shared):
    code = "import os; limiter.try_acquire(50); pid = os.fork(); pid and os.wait(); print(limiter.try_acquire(50))"
    with child(os.fspath(shared), code) as process:
        assert process.stdout.read().split() == [b"True", b"False"]
