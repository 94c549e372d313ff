"""``run_in_process``: a call that a cancellation can end at any point, because it has a process of its own."""

from __future__ import annotations

import math
import os
import pickle
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Coroutine, Iterator, Mapping, Sequence
from contextlib import suppress
from io import BytesIO
from pathlib import Path
from typing import Any, ParamSpec, TypeVar, overload

import cloudpickle

from .._core.contexts import contextmanager
from .._core.errors import CleanstopError, SpaceError, describe
from .._core.portal import POLL_SECONDS
from .._core.threads import check_cancelled, cleaning_up, run_in_thread
from .._disk.handles import OpenMode
from .._disk.leftovers import FOLDER_LIST
from .._disk.locks import CLEANUP_GRACE
from .._disk.sweep import sweep_folder
from .._disk.target import StrPath
from .._temp.blocking import atomic_write, temp_dir

P = ParamSpec("P")
T = TypeVar("T")

_EXIT_GRACE = 1.0
"""Seconds for the process to exit after its function has ended. Python would wait for leftover threads for ever."""

_PROBLEMS = {
    "not loaded": "could not be loaded in its process ({}). Define it and its arguments in a module on sys.path.",
    "not pickled": "returned a value that cannot be pickled ({}). Return plain data.",
    "returned": "returned a value that cannot be unpickled ({}). Return plain data.",
    "raised": "raised an error that cannot be pickled ({}). Catch it there, and raise a simpler one.",
}


class ProcessError(CleanstopError):
    """A process of ``run_in_process`` died, or the call or its result could not be sent between the processes.

    Attributes:
        returncode: The exit status of a process that died, as in ``subprocess``: ``-9`` for ``SIGKILL``. Else None.
    """

    def __init__(self, message: str, returncode: int | None = None) -> None:
        super().__init__(message)
        self.returncode = returncode


class RemoteTraceback(Exception):
    """The traceback of an error in another process, shown as the error's cause."""


@overload
async def run_in_process(fn: Callable[P, Coroutine[Any, Any, T]], /, *args: P.args, **kwargs: P.kwargs) -> T: ...
@overload
async def run_in_process(fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T: ...
async def run_in_process(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a function in a new Python process and return its result. For work that will not stop when asked.

    A cancellation kills the process and those that it started, removes their temp files, and is then raised. They
    also end when the call does, or if this process is killed. Their temp folder is their own and goes with them, so
    write what should last somewhere else. Once ``fn`` has ended, its threads and exit handlers have one second.

    Args:
        fn: Any function that cloudpickle can send, which includes lambdas and those of a script or notebook. An
            async one runs on asyncio.
        *args: Its arguments, which are copied.
        **kwargs: Its keyword arguments, which are copied.

    Raises:
        Exception: What ``fn`` raised, with the other process's traceback at the end of its causes.
        ProcessError: The process died, or could not load the call or send its outcome.
        SpaceError: The temp folder's disk has no room above its floor for the arguments or the result.
        TypeError: ``fn`` or an argument cannot be pickled.

    Examples:
        ```python
        async with timeout(30):
            text = await run_in_process(extract_text, "scan.pdf")
        ```
    """
    if not callable(fn):
        raise TypeError(f"run_in_process needs a function, not {type(fn).__name__}: pass its arguments after it")
    return await run_in_thread(_call, fn, args, kwargs)


def _call(fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    name = getattr(fn, "__qualname__", type(fn).__name__)
    with temp_dir(None) as folder:
        try:
            classes = _write_call(folder / "call", name, (fn, args, kwargs))
        except SpaceError as error:
            raise _no_room(f"the arguments of {name}", folder.parent) from error
        returncode = _run(folder)
        try:
            with open(folder / "reply", "rb") as file:
                kind, pickles, summary, traceback = pickle.load(file)
        except FileNotFoundError:
            raise _crash(name, returncode) from None

    if kind == "no room":
        raise _no_room(f"the outcome of {name}", folder.parent)
    chain = []
    try:
        for data in pickles:
            chain.append(_Unpickler(data, classes).load())
    except Exception as error:
        summary = summary or describe(error)
    if kind == "returned" and chain:
        return chain[0]
    if kind != "raised" or not chain:
        chain = [ProcessError(f"{name} {_PROBLEMS[kind].format(summary)}")]
    if traceback:
        chain.append(RemoteTraceback(f"in the process that ran {name}\n{traceback.rstrip()}"))
    while len(chain) > 1:
        cause = chain.pop()
        BaseException.__setattr__(chain[-1], "__cause__", cause)
    raise chain.pop()


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Lists the classes that it meets, so that the reply can refer to the originals."""

    def __init__(self, file: Any) -> None:
        super().__init__(file)
        self.classes: list[type] = []

    def reducer_override(self, obj: object) -> Any:
        if isinstance(obj, type):
            self.classes.append(obj)
        return super().reducer_override(obj)


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes, classes: list[type]) -> None:
        super().__init__(BytesIO(data))
        self._classes = classes

    def persistent_load(self, pid: int) -> type:
        return self._classes[pid]


@contextmanager
def writing_above_floor(path: StrPath) -> Iterator[Any]:
    """A binary file for a call or its reply. It raises ``SpaceError`` rather than fill the disk."""
    binary = OpenMode("wb", None, None, None)
    with atomic_write(
        path, binary, overwrite=False, durable=False, permissions=None, max_bytes=None, min_free="auto"
    ) as handle:
        yield handle.file


def _write_call(path: Path, name: str, call: object) -> list[type]:
    with writing_above_floor(path) as file:
        pickle.dump((sys.path, sys.argv), file)
        pickler = _Pickler(file)
        try:
            pickler.dump((call, pickler.classes))  # the list is complete by the time it is reached
        except OSError:
            raise
        except Exception as error:
            raise TypeError(
                f"{name}, an argument or a global that it uses cannot be pickled for another process "
                f"({describe(error)}). Pass plain data, and make locks, files and connections inside the function."
            ) from error
    return pickler.classes


def _run(folder: Path) -> int:
    """Run the process to its end, and return its exit status."""
    folder_list = os.environ.get(FOLDER_LIST) or str(folder / "folders")  # nested calls share the outermost's
    env = os.environ | dict.fromkeys(["TMPDIR", "TEMP", "TMP"], str(folder)) | {FOLDER_LIST: folder_list}
    command = [sys.executable, "-P", str(Path(__file__).with_name("child.py")), str(folder), str(os.getpid())]
    check_cancelled()
    try:
        with process_tree(command, env) as process:
            deadline = math.inf
            while process.returncode is None and time.monotonic() < deadline:
                check_cancelled()
                if deadline == math.inf and any((folder / name).exists() for name in ("reply", "status")):
                    deadline = time.monotonic() + _EXIT_GRACE
                with suppress(subprocess.TimeoutExpired):
                    process.wait(POLL_SECONDS)
    finally:
        with cleaning_up(sys.exception(), CLEANUP_GRACE):
            _sweep(folder_list)
    try:
        return int((folder / "status").read_bytes())
    except (FileNotFoundError, ValueError):
        return process.returncode


def _sweep(folder_list: str) -> None:
    with suppress(FileNotFoundError):
        for folder in set(Path(folder_list).read_bytes().split(b"\0")[:-1]):
            with suppress(OSError):
                sweep_folder(os.fsdecode(folder), recursive=False, age=math.inf, partials=False, dry_run=False)


def _no_room(what: str, folder: Path) -> SpaceError:
    return SpaceError(
        f"{folder} has too little free space to pass {what} between processes. Free some, set TMPDIR to a folder on "
        "another disk, or pass a file's path in place of its content."
    )


def _crash(name: str, returncode: int) -> ProcessError:
    if returncode >= 0:
        status = f"{returncode:#x}" if returncode > 255 else returncode  # as Windows lists its crashes
        how = f"exited with status {status}"
        advice = "See what it printed, and look for a call of exit."
    else:
        how = f"was killed by {next((each.name for each in signal.Signals if each == -returncode), -returncode)}"
        advice = (
            "It may have run out of memory." if returncode == -9 else "PYTHONFAULTHANDLER=1 shows where it crashed."
        )
    return ProcessError(f"the process that ran {name} {how} before it had a result. {advice}", returncode)


if sys.platform == "win32":
    import ctypes
    import time

    _ACCOUNTING = 1
    _EXTENDED_LIMITS = 9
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
        job = ctypes.c_void_p(kernel.CreateJobObjectW(None, None))
        _check(job)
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
