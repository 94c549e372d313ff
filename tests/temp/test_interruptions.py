"""Signal handlers, Ctrl-C during clean-up, and forks."""

import os
import shutil
import signal
import threading
from contextlib import contextmanager

import pytest
from support import names_under

from cleanstop import fs, sync
from cleanstop._disk.cleanup import leftovers, removal
from cleanstop._disk.open_file import OpenFile
from cleanstop._disk.space import quota as space
from cleanstop._disk.space import signal_safe_lock


@pytest.mark.parametrize("inside", [(OpenFile, "write_some"), (space.Space, "check_quota")], ids=["floor", "quota"])
def test_a_signal_handler_can_save_while_the_main_thread_holds_a_lock(tmp_path, monkeypatch, inside):
    monkeypatch.setattr(space, "_FAR_FROM_FLOOR", float("inf"))
    monkeypatch.setattr(signal_safe_lock, "_PATIENCE", 0.01)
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
    finally:
        signal.signal(signal.SIGTERM, previous)
    assert names_under(tmp_path) == ["here", "in a thread", "periodic"]


def test_the_lock_is_never_taken_from_another_thread_than_the_main_one(monkeypatch):
    monkeypatch.setattr(signal_safe_lock, "_PATIENCE", 0.001)
    lock, inside, release, second_inside = signal_safe_lock.SignalSafeLock(), *(threading.Event() for _ in range(3))

    def hold(event):
        with lock.held():
            event.set()
            release.wait()

    first, second = (threading.Thread(target=hold, args=[event]) for event in (inside, second_inside))
    first.start(), inside.wait(), second.start()
    overtaken = second_inside.wait(0.05)
    release.set(), first.join(), second.join()
    assert not overtaken


@pytest.fixture
def interrupt_removal(monkeypatch):
    def arm(*errors):
        real, pending = removal.remove_entry, list(errors)

        def remove(*args):
            real(*args)
            if pending:
                raise pending.pop()

        monkeypatch.setattr(removal, "remove_entry", remove)

    return arm


def fill(folder):
    folder.mkdir(exist_ok=True)
    for name in "abc":
        (folder / name).touch()


@pytest.mark.parametrize("error", [KeyboardInterrupt, SystemExit])
def test_one_ctrl_c_does_not_leave_the_replaced_folder(tmp_path, replacing, interrupt_removal, error):
    fill(tmp_path / "d")
    interrupt_removal(error)
    with pytest.raises(error), sync.atomic_dir(tmp_path / "d", overwrite=True) as folder:
        (folder / "new").touch()
    assert names_under(tmp_path) == ["d", "d/new"]


@pytest.mark.parametrize(("presses", "left"), [(1, 0), (4, 2)])
def test_only_a_repeated_ctrl_c_ends_a_clean_up(tmp_path, interrupt_removal, presses, left):
    interrupt_removal(*[KeyboardInterrupt] * presses)
    with pytest.raises(KeyboardInterrupt), sync.temp_dir(dir=tmp_path) as folder:
        for name in "abcde":
            (folder / name).touch()
    assert len(names_under(tmp_path)) == left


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


def test_one_ctrl_c_does_not_leave_half_the_source_of_a_move(tmp_path, small_disk, monkeypatch):
    fill(tmp_path / "d")
    disk, real = small_disk(), removal.remove_entry

    def remove(call, entry, timeout):
        real(call, entry, timeout)
        if entry.path == str(tmp_path / "d" / "b"):
            raise KeyboardInterrupt

    monkeypatch.setattr(removal, "remove_entry", remove)
    with pytest.raises(KeyboardInterrupt):
        fs.sync.move(tmp_path / "d", disk)
    assert (names_under(tmp_path), names_under(disk)) == ([], ["d", "d/a", "d/b", "d/c"])


@contextmanager
def forking():
    """Gives a function that forks a child, which lives until the block ends."""
    children = []

    def fork():
        if (pid := os.fork()) == 0:
            try:
                signal.pause()
            finally:
                os._exit(0)
        children.append(pid)

    try:
        yield fork
    finally:
        for pid in children:
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)


forks = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


@forks
@pytest.mark.parametrize("kind", ["atomic_write", "temp_file", "closed temp_file"])
def test_a_forked_child_holds_none_of_a_cancelled_files_space(small_disk, naming, kind):
    disk = small_disk()
    block = sync.atomic_write(disk / "a") if kind == "atomic_write" else sync.temp_file(dir=disk)
    with forking() as fork:
        with pytest.raises(KeyboardInterrupt), block as f:
            f.write(bytes(1 << 20))
            fork()
            if kind.startswith("closed"):
                f.close()
            raise KeyboardInterrupt
        assert shutil.disk_usage(disk).used == 0


@forks
@pytest.mark.skipif(os.name == "nt", reason="needs fork")
@pytest.mark.parametrize("keep", [os.link, os.replace])
def test_a_fork_empties_no_file_that_has_another_name(tmp_path, naming, keep):
    with forking() as fork:
        with sync.atomic_write(tmp_path / "a") as f:
            f.write(b"new")
            fork()
        with pytest.raises(KeyboardInterrupt), sync.temp_file(dir=tmp_path) as f:
            f.write(b"new")
            fork()
            keep(f.path, tmp_path / "b")
            raise KeyboardInterrupt
    assert (tmp_path / "a").read_bytes() == (tmp_path / "b").read_bytes() == b"new"
