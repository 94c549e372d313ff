"""Start ``child.py`` so that it, and every process that it starts, ends with the block or with this process."""

from __future__ import annotations

import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress

from .._core.contexts import contextmanager

if sys.platform == "win32":
    import ctypes
    import time

    _ACCOUNTING, _EXTENDED_LIMITS = 1, 9
    _KILL_ON_JOB_CLOSE = 0x2000
    _CREATE_SUSPENDED = 0x4

    class _Limits(ctypes.Structure):
        """JOBOBJECT_EXTENDED_LIMIT_INFORMATION."""

        _fields_ = (
            ("times", ctypes.c_int64 * 2),
            ("flags", ctypes.c_uint32),
            ("working_set", ctypes.c_size_t * 2),
            ("processes", ctypes.c_uint32),
            ("affinity", ctypes.c_size_t),
            ("classes", ctypes.c_uint32 * 2),
            ("io", ctypes.c_uint64 * 6),
            ("memory", ctypes.c_size_t * 4),
        )

    def _check(succeeded: object) -> None:
        if not succeeded:
            raise ctypes.WinError(ctypes.get_last_error())

    def _active(kernel: ctypes.WinDLL, job: ctypes.c_void_p) -> int:
        counts = (ctypes.c_uint32 * 12)()  # JOBOBJECT_BASIC_ACCOUNTING_INFORMATION
        kernel.QueryInformationJobObject(job, _ACCOUNTING, counts, ctypes.sizeof(counts), None)
        return int(counts[10])

    @contextmanager
    def process_tree(command: Sequence[str], env: Mapping[str, str]) -> Iterator[subprocess.Popen[bytes]]:
        kernel = ctypes.WinDLL("kernel32", use_last_error=True)
        kernel.CreateJobObjectW.restype = ctypes.c_void_p
        _check(job := ctypes.c_void_p(kernel.CreateJobObjectW(None, None)))
        try:
            limits = _Limits(flags=_KILL_ON_JOB_CLOSE)
            _check(kernel.SetInformationJobObject(job, _EXTENDED_LIMITS, ctypes.byref(limits), ctypes.sizeof(limits)))
            # Suspended, so that it starts nothing before it is in the job. In a group of its own, it gets no Ctrl-C.
            flags = _CREATE_SUSPENDED | subprocess.CREATE_NEW_PROCESS_GROUP
            with subprocess.Popen(command, env=env, stdin=subprocess.DEVNULL, creationflags=flags) as process:
                try:
                    handle = ctypes.c_void_p(int(process._handle))  # type: ignore[attr-defined]
                    _check(kernel.AssignProcessToJobObject(job, handle))
                    _check(ctypes.WinDLL("ntdll").NtResumeProcess(handle) == 0)
                    yield process
                finally:
                    kernel.TerminateJobObject(job, 1)
                    process.kill()
                    while _active(kernel, job):
                        time.sleep(0.005)
        finally:
            kernel.CloseHandle(job)

else:

    @contextmanager
    def process_tree(command: Sequence[str], env: Mapping[str, str]) -> Iterator[subprocess.Popen[bytes]]:
        # In a session of its own it gets no Ctrl-C from the terminal: the caller decides what that ends.
        with subprocess.Popen(command, env=env, stdin=subprocess.PIPE, bufsize=0, start_new_session=True) as process:
            try:
                yield process
            finally:
                if process.stdin is not None and process.poll() is None:
                    with suppress(BrokenPipeError):
                        process.stdin.write(b"x")
