"""The seam for disk faults: watch, fail or hold what cleanstop asks of the system.

It wraps the system calls, so it does not depend on which of our classes makes them. It imports nothing from the tests,
so that a child process can load it alone.
"""

import os
import stat
import threading
import time
from dataclasses import dataclass

import cleanstop.fs.sync  # now, while it can still tell which calls of `os` take a handle
from cleanstop._core.pool import pool
from cleanstop._disk import floor, system

HAS_UNNAMED_FILES = bool(system.O_TMPFILE)

_CALLS = {
    "write": [(os, name) for name in ("pwrite", "pwritev", "write", "writev") if hasattr(os, name)],
    "close": [(os, "close")],
    "sync": [(system, "sync")],
    "sync folder": [(system, "sync_folder")],
    "rename": [(os, "rename"), (os, "replace"), (os, "link"), (system, "rename_new"), (system, "exchange")],
    "remove": [(os, "unlink"), (os, "rmdir")],
}


@dataclass(frozen=True)
class Call:
    """`name` is the function's, such as "exchange". `args` begin with a descriptor, or with a path or two."""

    name: str
    args: tuple


class Disk:
    """The operations are "write", "close", "sync", "sync folder", "rename" and "remove".

    A hook runs in the thread that makes the call. What it does to the disk itself is not seen.
    """

    def __init__(self, patch=setattr):
        self._patch = patch
        self._hooks = {}
        self._busy = threading.local()

    def before(self, operation, hook):
        """Call `hook(call)` before each such operation. If it raises, the operation fails with that error."""
        self._hooks_of(operation)[0].append(hook)

    def after(self, operation, hook):
        """Call `hook(call)` after each such operation that succeeds."""
        self._hooks_of(operation)[1].append(hook)

    def watch(self, operation):
        """The list of such calls from now on."""
        self.before(operation, (calls := []).append)
        return calls

    def fail(self, operation, error, times=float("inf"), when=lambda call: True):
        """Raise `error(call)` that many times. Returns the list of the calls that failed."""
        failed = []

        def hook(call):
            if len(failed) < times and when(call):
                failed.append(call)
                raise error(call)

        self.before(operation, hook)
        return failed

    def hold(self, operation, then=lambda: None):
        """Hold the first such call until its thread is cancelled, and then let it go on as if nothing had happened.

        `then()` is called as the hold begins. Returns an event that is set at the same time.
        """
        held = threading.Event()

        def hook(call):
            if not held.is_set():
                held.set()
                then()
                _wait_until_cancelled()

        self.before(operation, hook)
        return held

    def free_space(self, free, total):
        """Every filesystem reports these numbers of bytes."""
        self._patch(floor, "disk_space", lambda folder: (free, total))

    def without_unnamed_files(self):
        """As on systems that lack O_TMPFILE."""
        self._patch(system, "O_TMPFILE", 0)

    def without_exchange(self):
        """As on systems that cannot swap two names."""
        self._patch(system, "exchange", lambda first, second: False)

    def _hooks_of(self, operation):
        if operation not in self._hooks:
            self._hooks[operation] = [], []
            for owner, name in _CALLS[operation]:
                self._patch(owner, name, self._wrap(operation, name, getattr(owner, name)))
        return self._hooks[operation]

    def _wrap(self, operation, name, real):
        before, after = self._hooks[operation]

        def wrapper(*args, **kwargs):
            if getattr(self._busy, "now", False) or (operation in ("write", "close") and not _is_file(args[0])):
                return real(*args, **kwargs)
            self._busy.now = True  # one operation, though it may take several calls
            try:
                for hook in before:
                    hook(Call(name, args))
                result = real(*args, **kwargs)
                for hook in after:
                    hook(Call(name, args))
                return result
            finally:
                self._busy.now = False

        return wrapper


def threads_at_work():
    """Whether a thread of ours is still in a call, and so might yet write."""
    return bool(pool.running)


def _is_file(fd):
    return stat.S_ISREG(os.fstat(fd).st_mode)


def _wait_until_cancelled():
    deadline = time.monotonic() + 60
    while time.monotonic() < deadline:
        try:
            cleanstop.check_cancelled()
        except BaseException:  # the code under test must notice by itself
            return
        time.sleep(0.001)
    raise AssertionError("the held thread was never cancelled")
