"""Guards that earlier versions pickled, and the limits that they shared, still work."""

import base64
import json
import pickle
import subprocess
import sys
from pathlib import Path

import pytest

from cleanstop import RateLimiter

STORED = json.loads(Path(__file__).with_name("7adba04-guards.json").read_bytes())

BULKHEAD = (
    "gASVBwEAAAAAAACMCWNsZWFuc3RvcJSMCEJ1bGtoZWFklJOUKYGUfZQojAdfYmxvY2tzlIwWY2xlYW5zdG9wLl9jb3JlLmZyYW1lc5SMCk9wZW5C"
    "bG9ja3OUk5QpgZROfZQojAlfYnlfZnJhbWWUfZSMCF9ieV90YXNrlH2UdYaUYowGX3Nsb3RzlIwXY2xlYW5zdG9wLl9ndWFyZHMuc2xvdHOUjAVT"
    "bG90c5STlCmBlH2UKIwFbGltaXSUSwKMBXRha2VulEsAjAhfd2FpdGVyc5SMC2NvbGxlY3Rpb25zlIwLT3JkZXJlZERpY3SUk5QpUpR1YowGX3F1"
    "ZXVllE6MCV9yZWplY3RlZJRLAHViLg=="
)
TIMEOUT = (
    "gASVhgAAAAAAAACMCWNsZWFuc3RvcJSMB1RpbWVvdXSUk5QpgZR9lCiMCF9zZWNvbmRzlEsCjAdfYmxvY2tzlIwWY2xlYW5zdG9wLl9jb3JlLmZy"
    "YW1lc5SMCk9wZW5CbG9ja3OUk5QpgZROfZQojAlfYnlfZnJhbWWUfZSMCF9ieV90YXNrlH2UdYaUYnViLg=="
)

PROGRAM = """
import asyncio, pickle, sys

async def main():
    async with pickle.load(sys.stdin.buffer):
        print("inside")

asyncio.run(main())
"""


@pytest.mark.parametrize("pickled", [BULKHEAD, TIMEOUT], ids=["Bulkhead", "Timeout"])
def test_an_old_guard_works_in_a_process_that_has_imported_nothing(pickled):
    output = subprocess.check_output([sys.executable, "-c", PROGRAM], input=base64.b64decode(pickled))
    assert output.split() == [b"inside"]


def load(name):
    return pickle.loads(base64.b64decode(STORED["pickles"][name]))


def test_guards_that_version_0_2_pickled_keep_their_state():
    assert [load("limiter").try_acquire(n) for n in (1, 3)] == [True, False]
    assert (list(load("keyed")), load("keyed")[2].statistics().running) == ([1], 0)


@pytest.mark.parametrize("burst", [None, 10])
def test_a_rate_limits_file_of_version_1_keeps_what_was_taken(tmp_path, burst):
    (tmp_path / "limit").write_bytes(STORED["file"].encode())  # 7 of 10 are taken
    limiter = RateLimiter(10, per=10**10, burst=burst, shared=tmp_path / "limit", name="api")
    assert [limiter.try_acquire(n) for n in (4, 3, 1)] == [False, True, False]
