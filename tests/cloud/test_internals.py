"""The cloud backend's private functions."""

import pytest
from support.cloud import MIB

from cleanstop._stores.buckets.sink import part_size


@pytest.mark.parametrize("size", [0, 80_000 * MIB, 80_000 * MIB + 1, 10**12, 5 << 40])
def test_parts_are_within_the_limits_of_s3(size):
    part = part_size(size)
    assert 5 * MIB <= part <= 5 << 30 and part * 10_000 >= size
