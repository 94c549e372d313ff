"""The cloud backend's private functions."""

import pytest
from support.cloud import MIB

from cleanstop import SourceError
from cleanstop._backends.cloud.buckets import translate
from cleanstop._backends.cloud.multipart.writer import part_size


@pytest.mark.parametrize("path", ["latest/api/token", "computeMetadata/v1/instance", "metadata/identity/oauth2/token"])
def test_a_silent_metadata_service_means_no_credentials(path):
    error = translate("s3://b/a", Exception(f"Error performing PUT http://metadata.invalid/{path} in 1s - HTTP error"))
    assert isinstance(error, SourceError) and "no credentials were found" in str(error)


@pytest.mark.parametrize("size", [0, 80_000 * MIB, 80_000 * MIB + 1, 10**12, 5 << 40])
def test_parts_are_within_the_limits_of_s3(size):
    part = part_size(size)
    assert 5 * MIB <= part <= 5 << 30 and part * 10_000 >= size
