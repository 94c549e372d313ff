"""The seam for sizes: the one place where tests know which module holds a limit."""

import importlib

import pytest

# Each is read at every use. A name that is not listed here is looked for in `_core.sizes`, in capitals.
_ELSEWHERE = {
    "archive_members": "_formats.archives.member.MAX_MEMBERS",
    "answer_grace": "_stores.writing.REMOTE_GRACE",
    "cleanup_grace": "_disk.leftovers.CLEANUP_GRACE",
    "hosts": "_core.recent.MOST",
    "login_pause": "_stores.buckets.credentials._PAUSE_AFTER_FAILURE",
    "hub_reply": "_stores.hub.read._LONGEST_REPLY",
    "most_parts": "_stores.buckets.sink.MAX_PARTS",
    "object_chunk": "_temp.objects._CHUNK",
    "part": "_stores.buckets.sink.MIN_PART",
    "parts_in_flight": "_stores.buckets.sink._IN_FLIGHT",
    "remote_manifest": "_transfer.planning.manifest.LIMIT",
    "short_range": "_transfer.planning.braces.FEW",
    "slow_reply": "_transfer.small_files._SLOW",
    "write_chunk": "_disk.open_file.CHUNK",
}


def _place(name):
    module, _, constant = _ELSEWHERE.get(name, f"_core.sizes.{name.upper()}").rpartition(".")
    return importlib.import_module(f"cleanstop.{module}"), constant


def size_of(name):
    """The value that a limit has now."""
    return getattr(*_place(name))


def set_size(name, value):
    """Set a limit for good, in a child process."""
    setattr(*_place(name), value)


@pytest.fixture
def sizes(monkeypatch):
    """`sizes(batch=4000, stall_window=0.3)` sets limits until the test ends."""

    def change(**values):
        for name, value in values.items():
            monkeypatch.setattr(*_place(name), value)

    return change
