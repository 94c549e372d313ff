"""Windows' errors, injected: these run everywhere, and cover the ones that Wine never gives."""

import stat
import subprocess
import sys

import anyio
import pytest
from support import names_under, on_every_loop
from support.locks import inject, windows_error

from cleanstop import atomic_dir, atomic_write, file_locked, fs, retrying, transient

FOREVER = float("inf")


@pytest.mark.parametrize("code", [32, 33, 5])
@pytest.mark.parametrize("name", ["remove", "replace", "rename", "stat"])
def test_a_lock_is_waited_out(tmp_path, monkeypatch, name, code):
    (path := tmp_path / "f").touch()
    paths = [path, tmp_path / "g"] if name in ("replace", "rename") else [path]
    failed = inject(monkeypatch, name, lambda: windows_error(code, *paths))
    getattr(fs.sync, name)(*paths)
    assert len(failed) == 3 and path.exists() == (name == "stat")


@pytest.mark.parametrize("target", ["read-only file", "folder"])
def test_a_denial_that_cannot_pass_fails_at_once(tmp_path, monkeypatch, target):
    (source := tmp_path / "f").touch()
    path = tmp_path / "target"
    path.mkdir() if target == "folder" else path.touch(stat.S_IREAD)
    replaces = inject(monkeypatch, "replace", lambda: windows_error(5, source, path), FOREVER)
    removes = inject(monkeypatch, "remove", lambda: windows_error(5, path), FOREVER)
    for call in (lambda: fs.sync.replace(source, path), lambda: fs.sync.remove(path)):
        with pytest.raises(PermissionError) as raised:
            call()
        assert not hasattr(raised.value, "__notes__")
    assert (len(replaces), len(removes)) == (1, 1)


def test_a_folder_that_we_may_not_write_in_is_not_waited_for_long(tmp_path, monkeypatch):
    failed = inject(monkeypatch, "mkdir", lambda: windows_error(5, tmp_path / "new"), FOREVER)
    with pytest.raises(PermissionError):
        fs.sync.makedirs(tmp_path / "new")
    assert len(failed) == 9


def test_not_empty_is_waited_out_only_while_no_child_can_be_opened(tmp_path, monkeypatch):
    (folder := tmp_path / "folder").mkdir()
    (folder / "child").touch()
    failed = inject(monkeypatch, "rmdir", lambda: windows_error(145, folder))
    with pytest.raises(OSError, match="145"):
        fs.sync.rmdir(folder)
    assert len(failed) == 1
    fs.sync.rmtree(folder)
    assert (len(failed), names_under(tmp_path)) == (3, [])


async def test_a_folder_with_an_open_child_is_committed_once_that_is_closed(tmp_path, disk_faults):
    failed = disk_faults.fail("rename", lambda call: windows_error(5, *call.args), times=3)
    async with atomic_dir(tmp_path / "d") as folder:
        (folder / "f").touch()
    assert (len(failed), names_under(tmp_path)) == (3, ["d", "d/f"])


def test_when_time_runs_out_the_original_error_says_how_long_and_why(tmp_path, monkeypatch):
    error = windows_error(32, tmp_path / "f")
    inject(monkeypatch, "remove", lambda: error, FOREVER)
    with pytest.raises(PermissionError, match=r"waited \d+\.\d s.*virus scanner") as raised:
        fs.sync.remove(tmp_path / "f", lock_timeout=0.05)
    assert raised.value is error


@on_every_loop
async def test_a_cancellation_ends_the_wait(tmp_path, monkeypatch):
    failed = inject(monkeypatch, "remove", lambda: windows_error(32, tmp_path / "f"), FOREVER)
    async with anyio.create_task_group() as group:
        group.start_soon(lambda: fs.remove(tmp_path / "f", lock_timeout=10_000))
        while len(failed) < 2:
            await anyio.sleep(0.001)
        group.cancel_scope.cancel()
    tries = len(failed)
    await anyio.sleep(0.05)
    assert len(failed) == tries


def test_file_locked_is_a_predicate_for_policies():
    errors = [windows_error(32), windows_error(33)]
    assert all(map(transient, errors)) and not file_locked(FileNotFoundError()) and not file_locked(ValueError())

    @retrying(on=file_locked, wait=0)
    def save():
        if errors:
            raise errors.pop()
        return "saved"

    assert save() == "saved"


@on_every_loop
async def test_a_cancelled_write_whose_temp_file_is_locked_ends_and_warns(tmp_path, disk_faults, sizes):
    disk_faults.without_unnamed_files()
    sizes(cleanup_grace=0.05)
    disk_faults.fail("remove", lambda call: windows_error(32))
    with pytest.warns(RuntimeWarning) as warned, anyio.CancelScope() as scope:
        async with atomic_write(tmp_path / "f") as file:
            scope.cancel()
            await file.write(b"x")
    (left,) = tmp_path.iterdir()
    assert scope.cancelled_caught and str(left) in str(warned[0].message)


@pytest.mark.slow
def test_what_was_locked_goes_when_the_process_exits(tmp_path):
    code = """if True:
        import os, sys, cleanstop.sync
        unlink = os.unlink
        def locked(*args, **kwargs):
            error = PermissionError(13, "in use")
            error.winerror = 32
            raise error
        try:
            with cleanstop.sync.temp_file(dir=sys.argv[1]):
                os.unlink = locked
                raise KeyboardInterrupt
        except KeyboardInterrupt:
            os.unlink = unlink
            print(len(os.listdir(sys.argv[1])))
    """
    done = subprocess.run([sys.executable, "-c", code, tmp_path], capture_output=True, text=True, check=True)
    assert (done.stdout.strip(), names_under(tmp_path)) == ("1", [])
    assert "could not remove" in done.stderr
