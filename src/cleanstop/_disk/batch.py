"""Sync many small files at the cost of one. Everything here blocks, in any thread.

A sync costs a commit of the filesystem's journal, and one commit serves all that was written before it. So each file
pauses between its steps, and a disk worker takes the same step of every other file meanwhile (``workers``).
"""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterator

from . import system
from .staging import StagedFile

_MANY_FILES = 16  # with fewer, a sync of each is as quick, and waits for no other program's data

_turns = itertools.count()
_waiting: dict[StagedFile, int] = {}  # prepared and not synced, with their turns

next_turn = _turns.__next__
"""Take one after a file is opened and before it is written."""

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_waiting.clear)


def sync_with_others(file: StagedFile, turn: int) -> Iterator[None]:
    """Force a prepared file to the medium. It yields where the other files are to catch up."""
    _waiting[file] = turn
    try:
        yield
        if len(_waiting) >= _MANY_FILES and file in _waiting:
            _sync_at_once(file, turn)
    finally:
        _waiting.pop(file, None)
    if not file.is_synced:
        system.start_write_back(file.fd)
        yield
        file.sync()
        yield  # a new name would give the next sync something to commit


def _sync_at_once(first: StagedFile, turn: int) -> None:
    """Where one call can, sync the files that wait. If it fails, the sync of each shows whose failure that was."""
    # The call reports the failed writes since `first` was opened, so it vouches for no file that began earlier.
    files = [file for file, its_turn in _waiting.copy().items() if its_turn >= turn and file.device == first.device]
    for file in files:
        _waiting.pop(file, None)
    if len(files) < _MANY_FILES or not (system.can_sync_filesystem(first.fd) and system.little_to_sync(first.fd)):
        return
    if system.sync_filesystem(first.fd):
        for file in files:
            file.is_synced = True
