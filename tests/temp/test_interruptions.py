"""Ctrl-C during clean-up, and forks."""

import os
import shutil
import signal
from contextlib import contextmanager

import pytest
from support import names_under

from cleanstop import fs, sync


@pytest.fixture
def interrupt_removal(disk_faults):
    def arm(*errors):
        pending = list(errors)

        def interrupt(call):
            if pending:
                raise pending.pop()

        disk_faults.after("remove", interrupt)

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


def test_one_ctrl_c_does_not_leave_half_the_source_of_a_move(tmp_path, small_disk, disk_faults):
    fill(tmp_path / "d")
    disk = small_disk()

    def interrupt(call):
        if os.path.basename(call.args[0]) == "b":
            raise KeyboardInterrupt

    disk_faults.after("remove", interrupt)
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
