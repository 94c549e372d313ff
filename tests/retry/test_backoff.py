import math
import random

import anyio
import httpx
import pytest
from support import on_virtual_clock

from cleanstop import Backoff, retrying
from cleanstop.testing import instant_retries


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


def wait_after(status, headers):
    headers = httpx.Headers(headers)
    headers["Date"] = "Wed, 01 Jan 2020 00:00:00 GMT"
    response = httpx.Response(status, headers=headers, request=httpx.Request("GET", "http://127.0.0.1/"))
    with instant_retries() as waits, pytest.raises(httpx.HTTPStatusError):
        retrying(attempts=2, wait=1)(response.raise_for_status)()
    [wait] = waits
    return wait


@pytest.mark.parametrize(
    ("status", "headers"),
    [
        (429, {"retry-after-ms": "20000", "Retry-After": "90"}),
        (503, {"x-ms-retry-after-ms": "20000"}),
        (429, {"retry-after-ms": "soon", "Retry-After": "20", "X-RateLimit-Reset": "90"}),
        (429, [("Retry-After", "20"), ("Retry-After", "20")]),
        (429, {"RateLimit": '"resolvers";r=0;t=20'}),
        (429, {"RateLimit": '"a,t=99";r=0;t=5, "minute"; t=20; r=0, "day";r=7;t=9000'}),
        (429, [("RateLimit", '"minute";r=0;t=20'), ("RateLimit", '"day";r=7;t=9000')]),
        (429, {"RateLimit": "limit=10, remaining=0, reset=20"}),
        (429, {"RateLimit-Reset": "20"}),
        (429, {"X-RateLimit-Reset": "1577836820"}),
        (429, {"X-Rate-Limit-Reset": "1577836820000"}),
        (429, {"X-RateLimit-Reset": "2020-01-01T00:00:20Z"}),
        (429, {"X-RateLimit-Reset": "Wed, 01 Jan 2020 00:00:20 GMT"}),
        (500, {"X-RateLimit-Reset": "20", "X-RateLimit-Remaining": "0"}),
    ],
)
def test_each_way_to_ask_for_a_wait_is_obeyed(status, headers):
    assert 20 <= wait_after(status, headers) <= 22


@pytest.mark.parametrize(
    ("status", "headers"),
    [
        (500, {"X-RateLimit-Reset": "3000"}),
        (503, {"X-RateLimit-Reset": "3000", "X-RateLimit-Remaining": "4999"}),
        (502, {"RateLimit": '"api";r=499;t=200'}),
        (429, {"X-RateLimit-Reset": "1577830000"}),
        (429, {"X-RateLimit-Reset": "soon", "RateLimit": ';;"r=0;t=', "retry-after-ms": "-1"}),
    ],
)
def test_a_limit_that_is_not_used_up_or_not_readable_asks_for_no_wait(status, headers):
    assert wait_after(status, headers) == 1


def test_a_wait_that_the_server_asks_for_gets_jitter():
    waits = {wait_after(429, {"Retry-After": "200"}) for _ in range(10)}
    assert len(waits) > 1
    assert all(200 <= wait <= 205 for wait in waits)
