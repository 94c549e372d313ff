import math
import random

import anyio
import httpx
import pytest
from support import on_virtual_clock

from cleanstop import Backoff, retrying


def test_waits_grow_to_the_cap_without_overflow():
    assert [Backoff(1, 3, 10, 0)(n) for n in (1, 2, 3, 4, 10**6)] == [1, 3, 9, 10, 10]
    assert Backoff(0)(10**6) == 0


def test_jitter_shortens_waits_and_leaves_the_shared_generator_alone():
    state = random.getstate()
    waits = {Backoff()(1) for _ in range(50)}
    assert len(waits) > 1
    assert all(0.05 <= wait <= 0.1 for wait in waits)
    assert random.getstate() == state


@pytest.mark.parametrize("given", [{"initial": -1}, {"factor": 0.5}, {"cap": math.nan}, {"jitter": 2}])
def test_a_bad_argument_is_named(given):
    with pytest.raises(ValueError, match=next(iter(given))):
        Backoff(**given)


@pytest.mark.parametrize(
    ("value", "waited"),
    [("7", 7), ("1", 2), ("Wed, 01 Jan 2020 00:00:09 GMT", 9), ("soon", 2), ("-5", 2), ("nan", 2), ("9" * 400, 0)],
    ids=lambda value: str(value)[:9],
)
@on_virtual_clock
async def test_retry_after_is_the_least_wait_and_a_huge_one_ends_the_call(value, waited):
    headers = {"Retry-After": value, "Date": "Wed, 01 Jan 2020 00:00:00 GMT"}
    response = httpx.Response(429, headers=headers, request=httpx.Request("GET", "http://127.0.0.1/"))
    start = anyio.current_time()
    with pytest.raises(httpx.HTTPStatusError):
        await retrying(attempts=2, wait=2).call(response.raise_for_status)
    assert waited - 1e-6 <= anyio.current_time() - start <= waited * 1.1
