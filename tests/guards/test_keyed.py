import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from cleanstop import Bulkhead, keyed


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


def test_a_factory_that_fails_leaves_nothing():
    guards = keyed(Bulkhead)
    with pytest.raises(ValueError, match="limit"):
        guards[0]
    assert guards.items() == []
