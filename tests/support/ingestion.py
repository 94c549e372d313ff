"""Data and small checks for the tests of transfers."""

import hashlib
import random

from cleanstop import retrying

from .leaks import names_under

QUICK = retrying(wait=0)


def noise(size, seed=0):
    return random.Random(seed).randbytes(size)


def sha256(content):
    return "sha256:" + hashlib.sha256(content).hexdigest()


def contents(folder):
    """Every file beneath `folder`, hidden ones too, by relative name."""
    return {name: (folder / name).read_bytes() for name in names_under(folder) if (folder / name).is_file()}


def chunks_of(content, size=1000):
    """A factory for `Source.from_stream`."""

    async def factory(offset):
        for start in range(offset, len(content), size):
            yield content[start : start + size]

    return factory


def bomb(size):
    """The first `size` bytes of a zstd frame in which every four say "128 KiB of zeros"."""
    return b"\x28\xb5\x2f\xfd\x00\x38" + b"\x02\x00\x10\x00" * (size // 4)
