"""Sync many small files at the cost of one. Everything here blocks, in any thread.

A sync costs a commit of the filesystem's journal, and one commit serves all that was written before it. So each file
pauses between its steps, and a disk worker takes the same step of every other file meanwhile (``workers``).
"""

from __future__ import annotations

import itertools
import os
import threading
from collections.abc import Iterator

from . import system
from .staging import StagedFile

_MANY_FILES = 16  # with fewer, a sync of each is as quick, and waits for no other program's data

_turns = itertools.count()
_waiting: dict[StagedFile, int] = {}  # prepared and not synced, with their turns
_claimed: dict[StagedFile, threading.Event] = {}  # another file's thread is syncing them

next_turn = _turns.__next__
"""Take one after a file is opened and before it is written."""

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_waiting.clear)
    os.register_at_fork(after_in_child=_claimed.clear)


def sync_with_others(file: StagedFile, turn: int) -> Iterator[bool]:
    """Force a prepared file to the medium. It yields where the other files are to catch up: True if it synced them."""
    _waiting[file] = turn
    try:
        yield False
        if (ended := _claimed.get(file)) is not None:
            ended.wait()
        elif len(_waiting) >= _MANY_FILES and file in _waiting and _sync_at_once(file, turn):
            yield True
    finally:
        _waiting.pop(file, None)
    if not file.is_synced:
        system.start_write_back(file.fd)
        yield False
        file.sync()
        yield False  # a new name would give the next sync something to commit


def _sync_at_once(first: StagedFile, turn: int) -> bool:
    """Where one call can, sync the files that wait. If it fails, the sync of each shows whose failure that was."""
    # The call reports the failed writes since `first` was opened, so it vouches for no file that began earlier.
    files = [file for file, its_turn in _waiting.copy().items() if its_turn >= turn and file.device == first.device]
    if len(files) < _MANY_FILES:
        return False
    ended = threading.Event()
    try:
        for file in files:
            _claimed[file] = ended
            _waiting.pop(file, None)
        fd = first.fd
        if not (system.can_sync_filesystem(fd) and system.little_to_sync(fd) and system.sync_filesystem(fd)):
            return False
        for file in files:
            file.is_synced = True
        return True
    finally:
        for file in files:
            _claimed.pop(file, None)
        ended.set()
