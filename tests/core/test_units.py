import math
from datetime import timedelta

import pytest

from cleanstop._core import units


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        (0, 0),
        (1e3, 1000),
        ("12", 12),
        ("7b", 7),
        ("10GB", 10**10),
        ("10G", 10 << 30),
        (" 1.5 kIb", 1536),
        (".5MB", 500000),
    ],
)
def test_sizes_are_decimal_only_with_a_plain_b(given, expected):
    assert units.size(given, "quota") == expected


@pytest.mark.parametrize("given", ["", ".", "GB", "-1", "1XB", "1e3", "1iB", -1, -0.5, True, None, math.nan, math.inf])
def test_a_bad_size_names_the_argument(given):
    with pytest.raises((TypeError, ValueError), match="quota"):
        units.size(given, "quota")


def test_durations_take_seconds_or_a_timedelta():
    assert units.seconds(timedelta(minutes=1), "wait") == units.seconds(60, "wait") == 60


@pytest.mark.parametrize("given", ["1", -1, math.nan, True, None, timedelta(-1)])
def test_a_bad_duration_names_the_argument(given):
    with pytest.raises((TypeError, ValueError), match="wait"):
        units.seconds(given, "wait")


def test_amounts_are_shown_for_people():
    assert [units.format_size(n) for n in (5, 1536, 2**50)] == ["5 B", "1.5 KiB", "1024.0 TiB"]
    assert [units.plural(n, "file") for n in (1, 1000)] == ["1 file", "1,000 files"]
