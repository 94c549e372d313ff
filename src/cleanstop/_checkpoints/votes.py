"""One answer for all ranks to "should we stop?". Each asks equally often, and waits for the others. This blocks."""

from __future__ import annotations

import sys
import time
import weakref
from contextlib import ExitStack, suppress
from typing import IO, Any

from .._core.errors import CleanstopError
from .._core.threads import pause
from .presence import VOTES, Presence

_own_groups: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


def through_torch(vote: bool) -> bool | None:
    """None unless ``torch.distributed`` is initialised. Call it in the training thread, which has the rank's device."""
    dist = sys.modules.get("torch.distributed")
    if dist is None or not dist.is_available() or not dist.is_initialized():
        return None
    world = dist.group.WORLD
    if world not in _own_groups:
        # ``dcp.async_save`` uses the default group's gloo from another thread, in no fixed order with our calls.
        _own_groups[world] = dist.new_group(backend="gloo") if "gloo" in dist.get_backend_config() else None
    votes = [False] * dist.get_world_size()
    dist.all_gather_object(votes, vote, group=_own_groups[world])
    return any(votes)


class FileVotes:
    """For ranks that share only the folder: each adds a byte to a file of its own, and reads one from each other's."""

    def __init__(self, presence: Presence, rank: int, world_size: int, timeout: float) -> None:
        self._presence = presence
        self._others = set(range(world_size)) - {rank}
        self._timeout = timeout
        self._files = ExitStack()
        self._own: IO[bytes] | None = None
        self._theirs: dict[int, IO[bytes]] = {}
        self._cast: bool | None = None  # of a round that was cancelled, and goes on at the next call
        self._votes: dict[int, bytes] = {}

    def agree(self, vote: bool) -> bool:
        deadline = time.monotonic() + self._timeout
        if self._own is None:
            self._own = self._open(self._presence.path, "wb")
        # No rank votes before it has the others' files open, so none can leave and remove its own unread.
        while late := self._others - self._theirs.keys():
            for rank, path in self._presence.live_ranks().items():
                if rank in late:
                    with suppress(FileNotFoundError):
                        self._theirs[rank] = self._open(path, "rb")
            self._wait(self._others - self._theirs.keys(), deadline)
        if self._cast is None:
            self._own.write(b"1" if vote else b"0")
            self._cast = vote
        while late := self._others - self._votes.keys():
            ended = self._presence.ended_ranks()  # first, so that all they wrote is seen below
            self._votes |= {rank: byte for rank in late if (byte := self._theirs[rank].read(1))}
            self._wait(self._others - self._votes.keys(), deadline, ended)
        answer = self._cast or b"1" in self._votes.values()
        self._cast = None
        self._votes = {}
        return answer

    def _open(self, presence: str, mode: str) -> IO[bytes]:
        return self._files.enter_context(open(presence + VOTES, mode, buffering=0))

    def _wait(self, late: set[int], deadline: float, ended: set[int] | None = None) -> None:
        if not late:
            return
        gone = late & (self._presence.ended_ranks() if ended is None else ended)
        if gone or time.monotonic() > deadline:
            ranks = ", ".join(map(str, sorted(gone or late)))
            cause = "has ended" if gone else "did not answer within rank_timeout"
            raise CleanstopError(f"Rank {ranks} {cause}. Every rank must call should_stop() equally often.")
        pause(0.001)

    def close(self) -> None:
        self._files.close()
