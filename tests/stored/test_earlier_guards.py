"""Guards that version 0.1 pickled still work, though the modules that those pickles name have moved."""

import base64
import subprocess
import sys

import pytest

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
