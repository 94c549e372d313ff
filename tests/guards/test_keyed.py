import pickle
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import anyio
import pytest
from support import on_virtual_clock

from cleanstop import Bulkhead, CircuitBreaker, RateLimiter, keyed


def test_threads_that_ask_together_get_one_guard():
    made, together = [], threading.Barrier(4)

    def factory(key):
        made.append(key)
        time.sleep(0.01)
        return Bulkhead(1)

    def ask(key):
        together.wait()
        return guards[key]

    guards = keyed(factory)
    with ThreadPoolExecutor(4) as threads:
        assert len(set(threads.map(ask, "aaaa"))) == 1
    assert made == ["a"]


def test_the_least_recently_used_is_forgotten_unless_it_has_calls():
    guards = keyed(lambda key: Bulkhead(1, name=key), max_keys=3)
    with guards["busy"]:
        assert [guards[key].name for key in "abac"] == list("abac")
        assert list(guards) == ["busy", "a", "c"]
    assert guards["d"].name == "d"
    assert "busy" not in guards
    assert len(guards) == 3


def fail_once(breaker):
    with suppress(ConnectionError), breaker:
        raise ConnectionError


@pytest.mark.parametrize(
    ("make", "use"),
    [
        (lambda: RateLimiter(1, per=60), RateLimiter.try_acquire),
        (lambda: RateLimiter(1, per=60, burst=1), RateLimiter.try_acquire),
        (lambda: RateLimiter(1), lambda limiter: limiter.pause(60)),
        (lambda: [RateLimiter(1, per=60)], lambda guards: guards[0].try_acquire()),
        (CircuitBreaker, CircuitBreaker.open),
        (CircuitBreaker, fail_once),
    ],
    ids=["window", "bucket", "paused", "in a list", "open", "failing"],
)
@on_virtual_clock
async def test_a_guard_is_kept_for_as_long_as_a_new_one_would_let_more_through(make, use):
    guards = keyed(lambda key: make(), max_keys=2)
    use(guards["used"])
    await anyio.sleep(20)
    assert all(guards[key] for key in range(5))
    assert list(guards) == ["used", 4]
    await anyio.sleep(41)
    assert all(guards[key] for key in range(5))
    assert list(guards) == [3, 4]


def test_a_guard_that_a_caller_still_has_stays_its_keys_guard():
    guards = keyed(Bulkhead, max_keys=1)
    held = guards[1]
    assert guards[2] is not held
    assert guards[1] is held
    assert list(pickle.loads(pickle.dumps(guards))) == [1]


def test_a_factory_that_fails_leaves_nothing():
    guards = keyed(Bulkhead)
    with pytest.raises(ValueError, match="limit"):
        guards[0]
    assert guards.items() == []
