"""The rate limits that earlier versions shared still count."""

import json
from pathlib import Path

import pytest

from cleanstop import RateLimiter

STORED = json.loads(Path(__file__).with_name("7adba04-guards.json").read_bytes())


@pytest.mark.parametrize("burst", [None, 10])
def test_a_rate_limits_file_of_version_1_keeps_what_was_taken(tmp_path, burst):
    (tmp_path / "limit").write_bytes(STORED["file"].encode())  # 7 of 10 are taken
    limiter = RateLimiter(10, per=10**10, burst=burst, shared=tmp_path / "limit", name="api")
    assert [limiter.try_acquire(n) for n in (4, 3, 1)] == [False, True, False]
