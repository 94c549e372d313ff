"""Who made a temp file, and whether that process still lives.

A stamp is ``MACHINE_BOOT_PID_START``. MACHINE stands for the host and its process-id namespace, within which
PID means something; BOOT and START tell the owner from a later process with the same id. No lock takes part,
since network filesystems grant or refuse locks at will.
"""

from __future__ import annotations

import functools
import os
import socket
import sys
import time
import zlib
from contextlib import suppress
from typing import Literal

STAMP = "[0-9a-f]{8}_[0-9a-f]{8}_[0-9]{1,9}_[0-9a-f]{1,16}"


def stamp() -> str:
    """This process's stamp."""
    return _stamp(os.getpid())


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
        except PermissionError:
            pass
        fields = _read(f"/proc/{pid}/stat").rpartition(b")")[2].split()
        if not fields:
            return 0
        zombie = fields[0] == b"Z" and fields[17] == b"1"  # with more threads, only the first has ended
        return None if zombie else int(fields[19])
