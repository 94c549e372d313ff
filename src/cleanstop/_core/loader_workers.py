"""Keep a DataLoader's workers alive while their parent makes its last save.

torchrun and Slurm signal every process of a job, and torch fails the training loop as soon as a worker dies. A worker
cannot simply ignore the signal, since its parent ends it with the same one. So a parent that is holding a signal back
says so with an abstract socket, which needs no file and goes with its process. Only Linux has those.
"""

from __future__ import annotations

import importlib
import os
import signal
import socket
import sys
import threading
from collections.abc import Iterator
from contextlib import suppress
from types import FrameType
from typing import Any

from .contexts import contextmanager

_HAS_ABSTRACT_SOCKETS = sys.platform == "linux"
_announcements: set[socket.socket] = set()
_PID_NAMESPACE = 0  # containers that share a network have process ids of their own
with suppress(OSError):
    _PID_NAMESPACE = os.stat("/proc/self/ns/pid").st_ino


@contextmanager
def announcing(number: int) -> Iterator[None]:
    if not _HAS_ABSTRACT_SOCKETS:
        yield
        return
    _prepare_fork_server()
    with _socket() as announcement:
        _announcements.add(announcement)
        try:
            with suppress(OSError):  # an outer block has said so already
                announcement.bind(_address(os.getpid(), number))
            yield
        finally:
            _announcements.discard(announcement)


def outlive_signals() -> None:
    """In a DataLoader's worker, pass over the signals that its parent holds back. Elsewhere, do nothing."""
    data = sys.modules.get("torch.utils.data")
    if not _HAS_ABSTRACT_SOCKETS or data is None or data.get_worker_info() is None:
        return
    if threading.current_thread() is not threading.main_thread():
        return
    parent = sys.modules["multiprocessing"].parent_process()  # not ``getppid``, which may be a fork server

    _pass_over_announced(parent.pid)


def _prepare_fork_server() -> None:
    """Workers end with their fork server, which is the default from Python 3.14. So it has to stay alive too."""
    if "torch" not in sys.modules:
        return
    server = importlib.import_module("multiprocessing.forkserver")
    modules = server._forkserver._preload_modules  # there is no public way to add one
    if (ours := f"{__package__}.fork_server") not in modules:
        server.set_forkserver_preload([*modules, ours])


def outlive_signals_as_fork_server() -> None:
    """Its children get the old handlers back, since they need not be a DataLoader's."""
    previous = _pass_over_announced(os.getppid())

    def restore() -> None:
        while previous:
            signal.signal(*previous.popitem())

    if sys.platform == "linux":
        os.register_at_fork(after_in_child=restore)


def _pass_over_announced(pid: int) -> dict[int, Any]:
    """Return the handlers that were there."""

    def handle(number: int, frame: FrameType | None) -> None:
        if not _is_announced(pid, number):
            os._exit(0)  # as torch's own handler does for its parent

    previous: dict[int, Any] = {}
    for number in signal.Signals:
        is_wanted = number == signal.SIGTERM or _is_announced(pid, number)
        if is_wanted and signal.getsignal(number) != signal.SIG_IGN:
            previous[number] = signal.signal(number, handle)
    return previous


def _is_announced(pid: int, number: int) -> bool:
    with suppress(OSError), _socket() as probe:
        probe.connect(_address(pid, number))
        return True
    return False


def _socket() -> socket.socket:
    return socket.socket(socket.AddressFamily["AF_UNIX"], socket.SOCK_DGRAM)  # a name that Windows lacks


def _address(pid: int, number: int) -> str:
    return f"\0cleanstop-holds-{_PID_NAMESPACE}-{pid}-{int(number)}"


def _close_in_child() -> None:
    while _announcements:
        _announcements.pop().close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_in_child)
