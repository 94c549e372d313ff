import errno
import os
import time
from contextlib import ExitStack

import anyio
import pytest
from support import names_under
from support.locks import held, inject, on_windows

from cleanstop import atomic_write, fs
from cleanstop._disk import leftovers
from cleanstop._disk.locks import retry_if_locked
from cleanstop._retry import classify


def locked(*args):
    error = PermissionError(errno.EACCES, "in use")
    error.winerror = 32
    raise error


def test_a_lock_is_waited_out():
    calls = iter([locked, locked, lambda: "done"])
    assert retry_if_locked(lambda: next(calls)()) == "done"


def test_a_lock_that_stays_names_the_way_out():
    with pytest.raises(PermissionError) as caught:
        retry_if_locked(locked, lock_timeout=0.02)
    assert "raise lock_timeout" in caught.value.__notes__[-1]


@pytest.mark.skipif("sys.platform == 'win32'", reason="there, EACCES may be a lock")
def test_a_refused_permission_fails_at_once():
    calls = []

    def refused():
        calls.append(1)
        raise PermissionError(errno.EACCES, "denied")

    with pytest.raises(PermissionError):
        retry_if_locked(refused)
    assert calls == [1]


def test_open_is_retried_on_a_bare_errno_13_only_on_windows(tmp_path, monkeypatch):
    (path := tmp_path / "f").write_text("x")
    failed = inject(monkeypatch, "open", lambda: PermissionError(errno.EACCES, "denied", str(path)))
    monkeypatch.setattr(classify, "WINDOWS", False)
    with pytest.raises(PermissionError):
        fs.sync.open(path, opener=os.open)
    assert len(failed) == 1
    monkeypatch.setattr(classify, "WINDOWS", True)
    with fs.sync.open(path, opener=os.open) as file:
        assert (file.read(), len(failed)) == ("x", 3)


@on_windows
async def test_a_cancelled_write_whose_temp_file_is_locked_ends_in_time_and_the_file_goes_later(tmp_path):
    with ExitStack() as locks, pytest.warns(RuntimeWarning) as warned:
        with anyio.CancelScope() as scope:
            async with atomic_write(tmp_path / "f") as file:
                (temp,) = tmp_path.iterdir()
                locks.enter_context(held(temp))
                scope.cancel()
                cancelled = time.monotonic()
                await file.write(b"x")
        assert 2 <= round(time.monotonic() - cancelled) < 15  # the grace, and not lock_timeout
        assert temp.exists()
    assert str(temp) in str(warned[0].message)
    await anyio.to_thread.run_sync(leftovers._discard_all)  # the exit hook
    assert names_under(tmp_path) == []
