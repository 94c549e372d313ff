"""The program that ``run_in_process`` starts: ``python child.py FOLDER PARENT_PID``.

It is run by its path, and imports cleanstop only to write a large reply, so that it starts quickly. FOLDER has
``call``, and gets ``reply`` and ``status``; either tells the caller that the function has ended. On POSIX it forks at
once into a worker and a supervisor. A thread could not supervise, since the work may never let go of the GIL. On
Windows a job object does that part.
"""

from __future__ import annotations

import errno
import os
import pickle
import sys
from contextlib import suppress
from io import BytesIO
from types import CoroutineType, FunctionType
from typing import Any

_SMALL = 64 << 10  # a reply that is no threat to a disk, and not worth the import of cleanstop

if sys.platform != "win32":
    import select
    import signal

    _SET_PARENT_DEATH_SIGNAL = 1
    _SET_CHILD_SUBREAPER = 36

    def _prctl(option: int, value: int) -> None:
        if sys.platform == "linux":
            with suppress(ImportError, OSError, AttributeError):
                import ctypes

                ctypes.CDLL(None).prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0)))

    def _fork_worker(folder: str, parent: int) -> None:
        """Return in the worker. The supervisor exits once the worker and all that it started have ended."""
        _prctl(_SET_CHILD_SUBREAPER, 1)  # so that a process which leaves the group still comes to us
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if it is ignored, exit statuses are lost
        worker = os.fork()
        if worker == 0:
            os.setpgid(0, 0)
            _prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)
            with open(os.devnull) as nothing:
                os.dup2(nothing.fileno(), 0)
            return
        with suppress(OSError):  # on both sides, since either may run first
            os.setpgid(worker, worker)
        status, orphaned = _supervise(worker, parent)
        _kill_all(worker)
        if orphaned:
            import shutil

            shutil.rmtree(folder, ignore_errors=True)
        elif status is not None:
            _write_status(folder, os.waitstatus_to_exitcode(status))
        os._exit(0)

    def _supervise(worker: int, parent: int) -> tuple[int | None, bool]:
        """Wait for the worker's status, a byte on stdin that asks to stop, or the parent's death."""
        woken, wake = os.pipe()
        os.set_blocking(wake, False)
        signal.set_wakeup_fd(wake)
        for number in (signal.SIGCHLD, signal.SIGTERM):  # a service manager's SIGTERM is for the worker
            signal.signal(number, lambda *_: None)
        while os.getppid() == parent:  # stdin stays open if the parent has forked
            pid, status = os.waitpid(-1, os.WNOHANG)
            if pid == worker:
                return status, False
            ready = select.select([0, woken], [], [], 0 if pid else 0.2)[0]
            if 0 in ready:
                return None, not os.read(0, 1)
            if ready:
                os.read(woken, 4096)
        return None, True

    def _kill_all(worker: int) -> None:
        with suppress(OSError):
            os.killpg(worker, signal.SIGKILL)
        with suppress(ChildProcessError):  # none is left
            while True:
                if os.waitpid(-1, os.WNOHANG)[0] == 0:
                    for pid in _children():
                        with suppress(OSError):
                            os.kill(pid, signal.SIGKILL)
                    os.wait()

    def _children() -> list[int]:
        found = []
        for name in filter(str.isdigit, os.listdir("/proc") if os.path.isdir("/proc") else []):
            with suppress(OSError, IndexError), open(f"/proc/{name}/stat", "rb") as file:
                if int(file.read().rpartition(b")")[2].split()[1]) == os.getpid():
                    found.append(int(name))
        return found


def _rebuild(cls: type[BaseException], args: tuple[Any, ...], state: Any = ()) -> BaseException:
    """Make an exception without its own ``__init__``, which often takes other arguments than ``args``."""
    base: Any = next(each for each in cls.__mro__ if each.__module__ == "builtins")
    error: BaseException = base.__new__(cls, *args)
    base.__init__(error, *args)
    vars(error).update(state)
    return error


def _dumps(value: object, classes: list[type]) -> bytes:
    """Pickle ``value``. The caller's ``classes`` go back by number: a copy would replace the original's methods."""
    import cloudpickle

    numbers = {id(cls): number for number, cls in enumerate(classes)}

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def persistent_id(self, obj: object) -> int | None:
            return numbers.get(id(obj))

        def reducer_override(self, obj: object) -> Any:
            cls = type(obj)
            plain_init = isinstance(obj, BaseException) and isinstance(cls.__init__, FunctionType)
            if plain_init and not isinstance(cls.__reduce__, FunctionType):
                return _rebuild, obj.__reduce__()
            return super().reducer_override(obj)

    buffer = BytesIO()
    Pickler(buffer).dump(value)
    return buffer.getvalue()


def _failure(kind: str, error: BaseException, classes: list[type]) -> tuple[str, list[bytes], str, str]:
    """The reply for an error: it and its causes as far as they can be pickled, a summary, and the traceback."""
    import traceback

    chain: list[bytes] = []
    link: BaseException | None = error
    with suppress(Exception):
        while link is not None and len(chain) < 10:
            chain.append(_dumps(link, classes))
            link = link.__cause__
    summary = traceback.format_exception_only(error)[0].strip()
    return kind, chain, summary, "".join(traceback.format_exception(error))


def _answer(folder: str) -> tuple[str, list[bytes], str, str]:
    try:
        with open(os.path.join(folder, "call"), "rb") as file:
            sys.path[:], sys.argv[:] = pickle.load(file)
            (fn, args, kwargs), classes = pickle.load(file)
    except Exception as error:
        return _failure("not loaded", error, [])
    try:
        value = fn(*args, **kwargs)
        if isinstance(value, CoroutineType):
            import asyncio

            value = asyncio.run(value)
    except Exception as error:
        return _failure("raised", error, classes)
    try:
        return "returned", [_dumps(value, classes)], "", ""
    except Exception as error:
        return _failure("not pickled", error, classes)


def _write_reply(path: str, reply: tuple[str, list[bytes], str, str]) -> None:
    if sum(map(len, reply[1])) < _SMALL:
        with open(f"{path}.part", "wb") as file:
            pickle.dump(reply, file)
        os.replace(file.name, path)
    else:
        from cleanstop._bulk.process import writing_above_floor

        with writing_above_floor(path) as file:
            pickle.dump(reply, file)


def _send(folder: str, reply: tuple[str, list[bytes], str, str]) -> None:
    path = os.path.join(folder, "reply")
    try:
        _write_reply(path, reply)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, getattr(errno, "EDQUOT", errno.ENOSPC)):
            raise
        os.remove(os.path.join(folder, "call"))  # makes room for a few bytes, even on a full disk
        _write_reply(path, ("no room", [], "", ""))


def _write_status(folder: str, returncode: int) -> None:
    with suppress(OSError), open(os.path.join(folder, "status"), "w") as file:
        file.write(str(returncode))


def _flush_output() -> None:
    """Now, since the caller kills a process that is slow to exit."""
    for stream in (sys.stdout, sys.stderr):
        with suppress(Exception):
            stream.flush()


def _main(folder: str, parent: str) -> None:
    if sys.platform != "win32":
        _fork_worker(folder, int(parent))
    worker = os.getpid()  # the function may fork, and return twice
    try:
        reply = _answer(folder)
        if os.getpid() == worker:
            _send(folder, reply)
    except BaseException as error:
        if os.getpid() == worker:  # the caller must hear of the end, though a thread may keep the process alive
            code = error.code if isinstance(error, SystemExit) else 1
            _write_status(folder, int(code) if isinstance(code, int) else int(code is not None))
        raise
    finally:
        _flush_output()


if __name__ == "__main__":
    _main(*sys.argv[1:])
