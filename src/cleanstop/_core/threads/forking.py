"""Make ``os.fork`` wait while one of our threads imports a module.

Libraries are loaded on first use, in threads that the caller does not see. A child forked in the middle of that would
inherit half a module, and its lock, and wait for ever at its own first use.
"""

from __future__ import annotations

import _imp
import gc
import sys
import threading
import time
import traceback
from collections.abc import Collection, Container

_MAX_WAIT = 10.0  # the import may itself be waiting for the thread that forks
_POLL_SECONDS = 0.002
_IMPORTLIB = "<frozen importlib._bootstrap>"

_holders: set[int] = set()


def pause_imports(threads: Collection[int | None]) -> None:
    """Wait until none of ``threads`` is importing. No import can then begin until ``resume_imports``."""
    deadline = time.monotonic() + _MAX_WAIT
    while threads and time.monotonic() < deadline:
        _holders.add(threading.get_ident())
        _imp.acquire_lock()  # an import takes it to get its module's lock
        if not _any_is_importing(threads):
            return
        resume_imports()
        time.sleep(_POLL_SECONDS)


def resume_imports() -> None:
    if threading.get_ident() in _holders:
        _holders.remove(threading.get_ident())
        _imp.release_lock()


def _any_is_importing(threads: Container[int | None]) -> bool:
    collecting = gc.isenabled()
    gc.disable()  # on Python 3.11, a collection during the next call can deadlock
    try:
        frames = sys._current_frames()
    finally:
        if collecting:
            gc.enable()
    del frames[threading.get_ident()]
    stacks = (traceback.walk_stack(frame) for thread, frame in frames.items() if thread in threads)
    return any(frame.f_code.co_filename == _IMPORTLIB for stack in stacks for frame, _ in stack)
