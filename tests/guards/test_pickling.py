"""Every guard and policy can be sent to a worker process."""

import pickle

import pytest

import cleanstop
from cleanstop import Backoff, CircuitBreaker, CircuitOpen, RetryBudget, retrying

MAKERS = {
    "AdaptiveLimit": cleanstop.AdaptiveLimit,
    "Bulkhead": lambda: cleanstop.Bulkhead(2, name="db"),
    "CircuitBreaker": CircuitBreaker,
    "CircuitBreaker on a class": lambda: CircuitBreaker(on=KeyError),
    "CircuitBreaker on several": lambda: CircuitBreaker(on=(KeyError, cleanstop.throttled)),
    "RateLimiter": lambda: cleanstop.RateLimiter(10),
    "RateLimiter with a burst": lambda: cleanstop.RateLimiter(10, burst=5),
    "fallback": lambda: cleanstop.fallback(repr),
    "hedge": lambda: cleanstop.hedge(after=5),
    "retrying": retrying,
    "retrying with options": lambda: retrying(on=KeyError, match="a", wait=Backoff(initial=1), budget=RetryBudget()),
    "timeout": lambda: cleanstop.timeout(5),
}


def copy_of(value):
    return pickle.loads(pickle.dumps(value))


async def double(number):
    return 2 * number


@pytest.mark.parametrize("name", MAKERS)
async def test_a_copy_works_whether_or_not_the_original_was_used(name):
    guard = MAKERS[name]()
    assert await copy_of(guard)(double)(1) == 2
    assert await guard(double)(2) == 4
    assert await copy_of(guard)(double)(3) == 6


def test_a_copy_of_a_breaker_counts_the_same_errors():
    breaker = copy_of(CircuitBreaker(on=KeyError, min_calls=2))
    for error in ValueError, KeyError:
        with pytest.raises(error), breaker:
            raise error
    with pytest.raises(CircuitOpen), copy_of(breaker):
        pass
