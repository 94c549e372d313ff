import errno

import pytest

from cleanstop._disk.locks import retry_if_locked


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
