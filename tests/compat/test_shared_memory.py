"""Real segments, in a /dev/shm that only the test's own processes can see."""

import subprocess
import sys

import pytest

from cleanstop.compat import _shared_memory

PRIVATE = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs tmpfs /dev/shm && exec "$@"', "sh"]

HOLDER = """
import _posixshmem, ctypes, mmap, os, sys
name, how = sys.argv[1:]
fd = _posixshmem.shm_open("/" + name, os.O_CREAT | os.O_RDWR, 0o600)
os.ftruncate(fd, 4096)
if how == "mapped":  # through libc, since Python's mmap keeps a descriptor
    ctypes.CDLL(None).mmap(None, ctypes.c_size_t(4096), mmap.PROT_READ, mmap.MAP_SHARED, fd, ctypes.c_long(0))
    os.close(fd)
print("ready", flush=True)
sys.stdin.read()
"""

PRELUDE = f"""
import os, subprocess, sys
from multiprocessing.shared_memory import SharedMemory
from cleanstop.compat.streaming import clean_stale_shared_memory

os.environ.pop("LOCAL_RANK", None)
assert os.listdir("/dev/shm") == []

def hold(name, how="mapped"):
    command = [sys.executable, "-S", "-c", {HOLDER!r}, name, how]
    holder = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    assert holder.stdout.readline()
    return holder

def kill(holder):
    holder.kill()
    holder.communicate()

def clean():
    clean_stale_shared_memory()
    print(*sorted(os.listdir("/dev/shm")))
"""


@pytest.fixture
def left_by():
    """Runs a script, and gives the names that each of its `clean()` calls left."""
    if sys.platform != "linux":
        pytest.skip("only Linux shows who holds a segment")
    try:
        subprocess.run([*PRIVATE, "true"], check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError):
        pytest.skip("testbed: cannot mount a private /dev/shm under `unshare -rm`")

    def run(script):
        done = subprocess.run([*PRIVATE, sys.executable, "-c", PRELUDE + script], capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return [line.split() for line in done.stdout.splitlines()]

    return run


@pytest.mark.parametrize("how", ["mapped", "open"])
def test_a_segment_is_spared_until_its_holder_dies(left_by, how):
    script = f"holder = hold('000000_locals', {how!r}); clean(); kill(holder); clean()"
    assert left_by(script) == [["000000_locals"], []]


def test_every_kind_goes_past_gaps_and_other_names_stay(left_by):
    kinds = "locals barrier next_epoch cache_usage shard_states shard_access_times resume epoch_shape epoch_data"
    stale = [f"{number * 1000:06}_{kind}" for number, kind in enumerate(kinds.split(), 1)]
    others = ["0000000_locals", "000000_locals2", "000000_mine", "00000_locals", "psm_1234"]
    assert left_by(f"for name in {stale + others}: kill(hold(name))\nclean()") == [others]


def test_the_callers_own_segment_goes(left_by):
    assert left_by("own = SharedMemory('000000_locals', True, 4); clean()") == [[]]


def test_holding_an_earlier_segment_of_the_same_name_spares_nothing(left_by):
    script = """
holder = hold("000000_locals")
os.unlink("/dev/shm/000000_locals")
kill(hold("000000_locals"))
clean()
kill(holder)
"""
    assert left_by(script) == [[]]


@pytest.mark.parametrize(("platform", "warnings"), [("win32", 0), ("darwin", 1)])
def test_other_systems_look_at_no_file(platform, warnings, monkeypatch, caplog):
    with monkeypatch.context() as patch:
        patch.setattr(_shared_memory, "Path", None)
        patch.setattr(sys, "platform", platform)
        _shared_memory.remove_stale()
    assert len(caplog.records) == warnings
