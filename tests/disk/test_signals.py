"""Signals that arrive at one exact point of the disk layer."""

import signal
import threading

import pytest
from support import names_under

from cleanstop import sync
from cleanstop._core import locks
from cleanstop._disk import leftovers
from cleanstop._disk import quota as space
from cleanstop._disk.open_file import OpenFile


@pytest.mark.parametrize("inside", [(OpenFile, "write_some"), (space.Space, "_add")], ids=["floor", "quota"])
def test_a_signal_handler_can_save_while_the_main_thread_holds_a_lock(tmp_path, monkeypatch, inside):
    monkeypatch.setattr(space, "_FAR_FROM_FLOOR", float("inf"))
    monkeypatch.setattr(locks, "_PATIENCE", 0.01)
    real = getattr(*inside)

    def interrupted(*args):
        monkeypatch.setattr(*inside, real)
        signal.raise_signal(signal.SIGTERM)
        return real(*args)

    def handler(*args):
        with sync.atomic_write(tmp_path / "here") as f:
            f.write(b"x")
        sync.download(tmp_path / "here", tmp_path / "in a thread")

    previous = signal.signal(signal.SIGTERM, handler)
    try:
        monkeypatch.setattr(*inside, interrupted)
        with sync.atomic_write(tmp_path / "periodic") as f:
            f.write(b"x")
            f.truncate(1)
    finally:
        signal.signal(signal.SIGTERM, previous)
    assert names_under(tmp_path) == ["here", "in a thread", "periodic"]


def test_the_lock_is_never_taken_from_another_thread_than_the_main_one(monkeypatch):
    monkeypatch.setattr(locks, "_PATIENCE", 0.001)
    lock, inside, release, second_inside = locks.SignalSafeLock(), *(threading.Event() for _ in range(3))

    @lock.synchronized
    def hold(event):
        event.set()
        release.wait()

    first, second = (threading.Thread(target=hold, args=[event]) for event in (inside, second_inside))
    first.start(), inside.wait(), second.start()
    overtaken = second_inside.wait(0.05)
    release.set(), first.join(), second.join()
    assert not overtaken


@pytest.mark.parametrize("opener", [sync.temp_file, sync.temp_dir])
def test_a_ctrl_c_just_before_the_clean_up_leaves_nothing(tmp_path, monkeypatch, opener):
    real = leftovers.discard

    def interrupted(*args):
        monkeypatch.setattr(leftovers, "discard", real)
        raise KeyboardInterrupt

    monkeypatch.setattr(leftovers, "discard", interrupted)
    with pytest.raises(KeyboardInterrupt), opener(dir=tmp_path):
        pass
    assert names_under(tmp_path) == []
