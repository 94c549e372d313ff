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
