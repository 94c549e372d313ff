"""Which runs have a folder open, and the removal of what the dead ones left. Everything here blocks.

A temp name's stamp proves nothing about a process in another container. So an open run locks a file that bears its
stamp, and the system frees that lock when the run dies.
"""

from __future__ import annotations

import os
import re
from collections import Counter
from contextlib import ExitStack, suppress

from .._core.locks import FileLock
from .._core.threads import pause
from .._disk import leftovers as owners
from .._disk.leftovers import TEMP_NAME
from .._disk.locks import retry_if_locked
from .._disk.sweep import sweep_folder

_LOCK_NAME = re.compile(rf"\.cleanstop-run-1-(?P<owner>{owners.STAMP})-[0-9a-f]{{12}}-rank-(?P<rank>[0-9]+)")
_DAY = 24 * 3600
FETCH_LOCK = ".cleanstop-fetch-1"
VOTES = ".votes"
"""Ends the name of the file in which a rank answers ``should_stop``, beside its lock file."""


class Presence:
    """This run's lock file, and a look at those of the others."""

    def __init__(self, folder: str, rank: int, world_size: int = 1) -> None:
        self._folder = folder
        self._lock = FileLock("")  # named in ``open``, since the stamp is read from files
        self._seen: set[int] = set()
        self.unproven: set[str] = set()
        """The temp names that were there at first, and whose owner is not known to live."""
        self.alone = True
        """No other run had the folder open as this rank."""
        self._rank = rank
        self._world_size = world_size

    @property
    def path(self) -> str:
        return self._lock.path

    def open(self) -> None:
        name = f".cleanstop-run-1-{owners.stamp()}-{os.urandom(6).hex()}-rank-{self._rank}"
        self._lock = FileLock(os.path.join(self._folder, name))
        with suppress(OSError):  # a folder that is read-only or full can still be restored from
            while not retry_if_locked(self._lock.try_acquire):  # another run is looking at it
                pause(0.002)
            os.ftruncate(self._lock.fd, self._world_size)  # an empty file that is not locked may be about to be
        names = retry_if_locked(os.listdir, self._folder)
        alive: set[str] = set()
        dead: set[str] = set()
        with ExitStack() as held:
            locks = []
            for match in filter(None, map(_LOCK_NAME.fullmatch, names)):
                # Shared, so that ranks which open together do not take each other's look for a sign of life.
                lock = FileLock(os.path.join(self._folder, match[0]), shared=True)
                held.callback(lock.release)
                if lock.path == self._lock.path:
                    continue
                state = _state(lock, match["owner"])
                if state == "alive":
                    alive.add(match["owner"])
                    self._seen.add(int(match["rank"]))
                elif state == "dead":
                    dead.add(match["owner"])
                    locks.append(lock)
            temps = {name: temp["owner"] for name in names if (temp := TEMP_NAME.match(name))}
            # An owner with no lock file may be alive on another machine, so its files get a day.
            unknown = set(temps.values()) - dead - alive - {owners.stamp()}
            for age, whose in ((0, dead - alive), (_DAY, unknown)):
                chosen = {name for name, owner in temps.items() if owner in whose}
                self.unproven |= chosen
                if chosen:
                    only = chosen.__contains__
                    sweep_folder(self._folder, recursive=False, age=age, partials=False, dry_run=False, only=only)
            for lock in locks:  # last, since it is the proof
                _remove_votes(lock)
                lock.release(remove=True)
        self.alone = self._rank not in self._seen
        if FETCH_LOCK in names:
            _remove_if_free(os.path.join(self._folder, FETCH_LOCK))

    def live_ranks(self) -> dict[int, str]:
        """The lock file of each rank that has the folder open."""
        return dict(self._alive())

    def doubled_ranks(self) -> list[int]:
        """Those that two launches of this size both have."""
        ranks = Counter[int]()
        for rank, path in self._alive():
            with suppress(FileNotFoundError):
                ranks[rank] += os.stat(path).st_size == self._world_size
        return sorted(rank for rank, count in ranks.items() if count > 1)

    def _alive(self) -> list[tuple[int, str]]:
        alive = []
        for match in filter(None, map(_LOCK_NAME.fullmatch, retry_if_locked(os.listdir, self._folder))):
            lock = FileLock(os.path.join(self._folder, match[0]), shared=True)
            try:
                if lock.path == self._lock.path or _state(lock, match["owner"]) != "dead":
                    alive.append((int(match["rank"]), lock.path))
                elif not os.fstat(lock.fd).st_size:
                    continue
            finally:
                lock.release()
            self._seen.add(int(match["rank"]))
        return alive

    def ended_ranks(self) -> set[int]:
        """The ranks that have had the folder open since we opened it, and no longer do."""
        alive = self.live_ranks()
        return self._seen - alive.keys()

    def close(self, *, leave_trace: bool) -> None:
        """With ``leave_trace`` the file stays, unlocked, to tell ranks that never saw this one not to wait for it."""
        if self._lock.held:
            _remove_votes(self._lock)
        self._lock.release(remove=not leave_trace)


def _remove_if_free(path: str) -> None:
    lock = FileLock(path)
    try:
        with suppress(OSError):
            lock.try_acquire()
    finally:
        lock.release(remove=True)


def _remove_votes(lock: FileLock) -> None:
    with suppress(OSError):
        os.unlink(lock.path + VOTES)


def _state(lock: FileLock, owner: str) -> str:
    """Whether a lock file's run is "alive", "dead" or "unknown". The caller releases ``lock``."""
    try:
        modified = os.stat(lock.path).st_mtime
        if not lock.try_acquire():
            return "alive"
    except OSError:
        return "unknown"
    return "dead" if lock.enforced else owners.state(owner, modified)
