"""File locks: real ones on Windows, and injected ones everywhere."""

import errno
import os
import subprocess
import sys
from contextlib import contextmanager

import pytest

on_windows = pytest.mark.skipif(sys.platform != "win32", reason="only Windows locks open files")

_HOLDER = """
import _winapi, sys, time
path, share, flags, seconds = sys.argv[1:]
_winapi.CreateFile(path, _winapi.GENERIC_READ, int(share), 0, _winapi.OPEN_EXISTING, int(flags), 0)
print("held", flush=True)
sys.stdin.readline()
time.sleep(float(seconds))
"""


@contextmanager
def held(path, *, exclusive=False, delete_on_close=False, seconds=2):
    """Another process holds `path`. Gives a function after which it does so for `seconds` more."""
    share, flags = 0 if exclusive else 3, 0x04000000 if delete_on_close else 0
    command = [sys.executable, "-c", _HOLDER, path, str(share), str(flags), str(seconds)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        try:
            assert holder.stdout.readline().strip() == b"held"
            yield holder.stdin.close
        finally:
            holder.kill()


def windows_error(code, *paths):
    """What Windows raises, on any system."""
    kind, number = (OSError, errno.ENOTEMPTY) if code == 145 else (PermissionError, errno.EACCES)
    names = [os.fspath(path) for path in paths] or [None]
    error = kind(number, f"WinError {code}", names[0], None, *names[1:])
    error.winerror = code
    return error


def inject(monkeypatch, name, error, times=3, when=lambda *args: True):
    """`os.NAME` raises `error()` that many times. Returns the list of the calls that failed."""
    real, failed = getattr(os, name), []

    def call(*args, **kwargs):
        if len(failed) < times and when(*args):
            failed.append(args)
            raise error()
        return real(*args, **kwargs)

    monkeypatch.setattr(os, name, call)
    return failed
