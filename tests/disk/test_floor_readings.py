"""Far from the floor, one answer of the filesystem serves many writes, but never too many."""

import math

import pytest

from cleanstop import SpaceError
from cleanstop._disk import floor, quota
from cleanstop._disk.quota import Space

MIB, GIB = 1 << 20, 1 << 30


class FakeDisk:
    def __init__(self):
        self.free, self.inodes, self.asked = 100 * GIB, 1_000_000, 0

    def space(self, folder):
        self.asked += 1
        return (0 if folder == "full" else self.free), 1000 * GIB

    def write(self, space, size=0, entries=0, folder="here"):
        def take():
            self.free -= size
            self.inodes -= entries

        if space.reserve(folder, "it", 0, size, entries):
            take()
        else:
            space.above_floor(folder, "it", take, size=size, entries=entries)


@pytest.fixture
def fake(monkeypatch):
    fake = FakeDisk()
    monkeypatch.setattr(floor, "disk_space", fake.space)
    monkeypatch.setattr(floor, "disk_inodes", lambda folder: (fake.inodes, 1_000_000))
    monkeypatch.setattr(quota, "_READING_SECONDS", math.inf)
    return fake


def test_the_files_of_a_run_share_a_reading_but_folders_do_not(fake):
    run = Space(min_free="auto")
    for _ in range(100):
        fake.write(Space(run), 16_384, 1)
    assert fake.asked == 1
    with pytest.raises(SpaceError):
        fake.write(Space(run), 1, folder="full")


@pytest.mark.parametrize("runs", [1, 300])
@pytest.mark.parametrize(("size", "entries"), [(2 * MIB, 0), (0, 1)])
def test_a_reading_never_lets_runs_pass_the_floor(fake, runs, size, entries):
    fake.free, fake.inodes = 3 * GIB, 15_000
    spaces = [Space(min_free=GIB) for _ in range(runs)]
    with pytest.raises(SpaceError):
        while True:
            for space in spaces:
                fake.write(space, size, entries)
                assert fake.free >= GIB
                assert fake.inodes >= 100
    assert fake.free < GIB + 4 * MIB or fake.inodes <= 10_000


def test_another_programs_writes_are_noticed_once_a_reading_is_old(fake, monkeypatch):
    monkeypatch.setattr(quota, "_READING_SECONDS", 0)
    fake.write(run := Space(min_free="auto"), 1)
    fake.free = MIB
    with pytest.raises(SpaceError):
        fake.write(run, 1)


def test_a_higher_floor_does_not_use_the_outer_reading(fake):
    fake.write(run := Space(min_free="auto"), 1)
    with pytest.raises(SpaceError):
        fake.write(Space(run, min_free=200 * GIB), 1)
