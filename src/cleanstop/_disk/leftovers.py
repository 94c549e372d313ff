"""Temp names, the process that owns each, and removing the files and folders that have them.

A temp name (format 1) is ``.cleanstop-1-KIND-STAMP-RANDOM`` and then any suffix. KIND is ``t`` for what may be deleted
once its owner is dead, ``a`` for a folder that holds another one, set aside under its own name, ``r`` for the same
while the original is being removed, and ``m`` for a marker, which says that the file ``tmpRANDOM`` with the same
suffix is unfinished.

A kept partial (format 1) is ``.cleanstop-partial-1-KEY-ID``, with ``-STAMP`` added while a process works on it.
``.cleanstop-partial-1-KEY-ID.record`` says what its bytes are. KEY stands for the final name.

A STAMP is ``MACHINE_BOOT_PID_START``. MACHINE stands for the host and its process-id namespace, within which
PID means something; BOOT and START tell the owner from a later process with the same id. No lock takes part,
since network filesystems grant or refuse locks at will.
"""

from __future__ import annotations

import asyncio
import atexit
import functools
import os
import re
import socket
import sys
import time
import warnings
import zlib
from contextlib import suppress
from functools import partial
from typing import Literal

from .._core.redact import scrub
from .._core.signals import logger, notify
from .._core.threads import cleaning_up, finish_cleanup, stop_threads
from .locks import CLEANUP_GRACE, retry_if_locked
from .system import with_room
from .tree import is_within, remove_any

STAMP = "[0-9a-f]{8}_[0-9a-f]{8}_[0-9]{1,9}_[0-9a-f]{1,16}"


def stamp() -> str:
    """This process's stamp."""
    return _stamp(os.getpid())  # cached by id, so that a forked child gets its own


@functools.cache
def _stamp(pid: int) -> str:
    namespace = ""
    with suppress(OSError):
        namespace = os.readlink("/proc/self/ns/pid")
    machine = zlib.crc32(os.fsencode(socket.gethostname() + namespace) + _read("/etc/machine-id"))
    boot = zlib.crc32(_read("/proc/sys/kernel/random/boot_id"))
    return f"{machine:08x}_{boot:08x}_{pid}_{_started(pid) or 0:x}"


def state(owner: str, modified: float) -> Literal["alive", "dead", "unknown"]:
    """What can be proved about the owner of a file that was last changed at ``modified``."""
    machine, boot, pid, start = owner.split("_")
    our_machine, our_boot, _, _ = stamp().split("_")
    if machine != our_machine:
        return "unknown"
    if boot != our_boot:  # an earlier boot, unless a clone of this machine has written to the file since
        uptime = _read("/proc/uptime").split()
        return "dead" if uptime and modified < time.time() - float(uptime[0]) else "unknown"
    started = _started(int(pid))
    reused = started and int(start, 16) not in (0, started)
    return "dead" if started is None or reused else "alive"


def _read(path: str) -> bytes:
    try:
        with open(path, "rb") as file:
            return file.read()
    except OSError:
        return b""


if sys.platform == "win32":

    def _started(pid: int) -> int | None:
        """When a process started: None if it is gone, 0 if it lives but will not say."""
        import ctypes

        kernel = ctypes.WinDLL("kernel32", use_last_error=True)
        kernel.OpenProcess.restype = ctypes.c_void_p
        # SYNCHRONIZE | PROCESS_QUERY_LIMITED_INFORMATION
        process = ctypes.c_void_p(kernel.OpenProcess(0x101000, False, pid))
        if not process:
            return None if ctypes.get_last_error() == 87 else 0  # "invalid parameter": there is no such id
        try:
            if kernel.WaitForSingleObject(process, 0) == 0:  # ended, though someone still holds its handle
                return None
            times = [ctypes.c_uint64() for _ in range(4)]
            return times[0].value if kernel.GetProcessTimes(process, *map(ctypes.byref, times)) else 0
        finally:
            kernel.CloseHandle(process)

else:

    def _started(pid: int) -> int | None:
        """When a process started: None if it is gone, 0 if it lives but will not say."""
        try:
            os.kill(pid, 0)  # sends nothing
        except ProcessLookupError:
            return None
        except PermissionError:  # it lives, as another user's
            pass
        # After the program's name, which may hold anything: the state is 0, the threads are 17, the start is 19.
        fields = _read(f"/proc/{pid}/stat").rpartition(b")")[2].split()
        if not fields:
            return 0
        zombie = fields[0] == b"Z" and fields[17] == b"1"  # with more threads, only the first has ended
        return None if zombie else int(fields[19])


PARTIAL_PREFIX = ".cleanstop-partial-1-"
PARTIAL_NAME = re.compile(
    rf"(?P<base>{re.escape(PARTIAL_PREFIX)}(?P<key>[0-9a-f]{{16}})-[0-9a-f]{{12}})(-(?P<owner>{STAMP})|(?P<record>\.record))?"
)


def partial_key(path: str) -> str:
    """The KEY of the partials that are to become ``path``."""
    import hashlib  # slow to load, and temp files do without it

    return hashlib.sha256(os.fsencode(os.path.basename(path))).hexdigest()[:16]


PREFIX = ".cleanstop-"
REPLACED = ".cleanstop-replaced"  # no leftover: it holds the user's files that a run has set aside
TEMP_NAME = re.compile(rf"\.cleanstop-1-(?P<kind>[tarm])-(?P<owner>{STAMP})-[0-9a-f]{{12}}")

ROOM_INSIDE = 80
"""How much longer than a temp folder's path those of its contents are expected to be."""

FOLDER_LIST = "_CLEANSTOP_FOLDER_LIST"
"""Under ``run_in_process``, this variable names a file in which to list the folders that get temp names.

Each entry ends with a NUL. The caller sweeps those folders once it has killed this process.
"""

_ours: set[str] = set()
_listed: set[str] = set()
_folder_list = os.environ.get(FOLDER_LIST)


def is_hidden(name: str) -> bool:
    """Is any part of a relative ``name`` one of ours? No listing gives those."""
    return f"/{PREFIX}" in f"/{name}"


def new_path(folder: str, suffix: str = "", *, kind: str = "t", spare: int = 0) -> str:
    """Return a new temp path, registered for removal at exit before anything is created there."""
    path = os.path.join(folder, f"{PREFIX}1-{kind}-{stamp()}-{os.urandom(6).hex()}{suffix}")
    path = with_room(path, spare)  # our name may be too long where the final one is not
    if _folder_list and folder not in _listed:
        with suppress(OSError), open(_folder_list, "ab") as file:
            file.write(os.fsencode(os.path.abspath(folder)) + b"\0")
        _listed.add(folder)
    _ours.add(path)
    return path


def take_over(path: str) -> str:
    """Register an existing path, such as a kept partial, so that ``discard`` removes it."""
    _ours.add(path)
    return path


def is_ours(path: str) -> bool:
    """Will ``discard`` remove this?"""
    return path in _ours


def forget(path: str) -> None:
    _ours.discard(path)


def marked_file(marker: str) -> str:
    """The path of the unfinished file that ``marker`` stands for."""
    folder, name = os.path.split(marker)
    random_and_suffix = name.split("-", 4)[4]
    return os.path.join(folder, f"tmp{random_and_suffix}")


def _remove_marked_file(marker: str) -> None:
    path = marked_file(marker)
    with suppress(FileNotFoundError):
        if os.lstat(path).st_uid == os.lstat(marker).st_uid:  # in a shared folder, anybody can make a marker
            remove_any(path)


def dispose(path: str) -> None:
    """Remove a temp file or folder, but first put back what was set aside in it, if its name is free."""
    folder, name = os.path.split(path)
    match = TEMP_NAME.match(name)
    if match and match["kind"] in "ar":
        # Its kind is changed first, so that a half-deleted folder is never put back. A repeated call finds it there.
        doomed = take_over(os.path.join(folder, name.replace(f"-{match['kind']}-", "-t-", 1)))
        if os.path.isdir(path) and not os.path.islink(path):
            for child in retry_if_locked(os.listdir, path):
                home = os.path.join(folder, child)
                if match["kind"] == "r" and is_within(home, os.path.join(path, child)):
                    remove_any(home)  # it is what the removal left of the original
                if not os.path.lexists(home):
                    retry_if_locked(os.rename, os.path.join(path, child), home)
            if retry_if_locked(os.listdir, path):
                retry_if_locked(os.rename, path, doomed)
        remove_any(doomed)
        forget(doomed)
    elif match and match["kind"] == "m":
        _remove_marked_file(path)
    remove_any(path)
    forget(path)


def discard(path: str, after: BaseException | None = None) -> None:
    """``dispose`` as clean-up: it finishes though cancelled, and warns rather than hide the error ``after``."""
    finish_cleanup(partial(_discard, path), after)


def _discard(path: str, after: BaseException | None) -> None:
    if path not in _ours:  # done already, or inherited through fork
        return
    try:
        with cleaning_up(after, CLEANUP_GRACE):
            dispose(path)
    except (OSError, asyncio.CancelledError) as error:
        notify("cleanup", outcome="left")
        cause = str(error) or "another process holds it"
        warn(f"could not remove {path} ({cause}). It goes when this process exits, or with `cleanstop sweep`.")
    else:
        notify("cleanup", outcome="removed")


def warn(message: str) -> None:
    logger.warning("%s", message)
    with suppress(RuntimeWarning):  # as an error it would cut the clean-up short
        warnings.warn(f"cleanstop {scrub(message)}", RuntimeWarning, stacklevel=2)


@atexit.register
def _discard_all() -> None:
    """For what was locked, and for what a repeated Ctrl-C kept the loop from cleaning up."""
    stop_threads()
    with cleaning_up(SystemExit(), CLEANUP_GRACE):
        for path in list(_ours):
            with suppress(OSError, asyncio.CancelledError):
                dispose(path)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_ours.clear)  # a child's exit must not remove its parent's files
