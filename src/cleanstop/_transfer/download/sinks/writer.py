"""Write chunks to a temp file in a thread, while the next ones are read.

One thread call runs at a time, and a small file needs only the last, which also commits it.
"""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Callable
from typing import TypeVar

import anyio

from ...._backends.base import Version
from ...._core import sizes
from ...._core.threads.calls import ThreadCall, run_in_thread, run_to_completion
from ...._disk.counted_file import CountedFile
from ...._disk.space.quota import Space
from ...._disk.target import Target
from ...._formats.checksums import Digest
from ...destination.folder import Destination

T = TypeVar("T")


class Writer:
    """A ``Sink``. With a ``digest``, it hashes the file in order, whatever order the chunks come in."""

    in_order = False

    def __init__(self, destination: Destination, target: Target, what: str, *, durable: bool, like: str | None) -> None:
        self.target = target
        self.digest = Digest(like)
        self.hashing = True
        self.version = Version()
        self._destination = destination
        destination.writers += 1
        self._what = what
        self._like = like
        self._durable = durable
        self._draft: CountedFile | None = None
        self._gathered: dict[int, tuple[int, list[bytes]]] = {}  # runs of adjacent chunks, by where they end
        self._full: list[tuple[int, list[bytes]]] = []
        self._gathered_size = 0
        self._queue: deque[tuple[int, list[bytes]]] = deque()
        self._unhashed: dict[int, int] = {}  # written ahead of the hash: start -> end
        self._call: ThreadCall[None] | None = None
        self._turn: anyio.Lock | None = None

    async def restart(self, version: Version) -> None:
        await self._drop(None)
        self.version = version
        self._draft, self.digest = None, Digest(self._like)
        self._forget()
        if (
            version.size is not None and version.size > sizes.BATCH
        ):  # a smaller one is checked as it is written, in one go
            await run_in_thread(self._check_room, version.size)

    def add(self, offset: int, chunk: bytes) -> bool:
        run = self._gathered.pop(offset, None) or (offset, [])
        run[1].append(chunk)
        if offset + len(chunk) - run[0] < sizes.BATCH:
            self._gathered[offset + len(chunk)] = run
        else:
            self._full.append(run)  # joined, written and hashed while it is in the processor's cache
        self._gathered_size += max(len(chunk), 256)  # tiny chunks cost memory and time too
        # Each hand-over stalls both threads for a moment. With few files nothing fills that gap, and memory is spare.
        return self._gathered_size >= (4 * sizes.BATCH if self._destination.writers <= 2 else sizes.BATCH)

    async def make_room(self) -> None:
        self._turn = self._turn or anyio.Lock(fast_acquire=True)
        async with self._turn:
            if self._gathered_size:  # or another connection has just made room
                await self._hand_over()
                self._call = ThreadCall(self._write_queue)

    async def finish(self, then: Callable[[CountedFile], T]) -> T:
        """Write and hash the rest, and in the same thread call ``then`` with the whole file."""
        await self._hand_over()
        return await run_in_thread(self._finish, then)

    async def aclose(self, after: BaseException | None) -> None:
        """Remove the temp file, unless it was committed."""
        self._destination.writers -= 1
        await self._drop(after)
        self._forget()

    def _forget(self) -> None:
        self._gathered, self._full, self._gathered_size, self._unhashed = {}, [], 0, {}
        self._queue.clear()

    async def _hand_over(self) -> None:
        call, self._call = self._call, None
        if call is not None:
            await call.result()
        self._enqueue()

    def _enqueue(self) -> None:
        self._queue += sorted([*self._full, *self._gathered.values()])
        self._gathered, self._full, self._gathered_size = {}, [], 0

    async def _drop(self, after: BaseException | None) -> None:
        call, self._call = self._call, None
        try:
            if call is not None:
                await call.stop()
        finally:
            if self._needs_closing(after):
                await run_to_completion(self._close, after)

    def _needs_closing(self, after: BaseException | None) -> bool:
        return self._draft is not None and (self._draft.fd >= 0 or not self._draft.committed)

    # The rest runs in the thread.

    def _close(self, after: BaseException | None) -> None:
        if self._draft is not None:
            self._draft.discard(after)

    def _check_room(self, size: int) -> None:
        space = self._destination.space
        self._destination.make(self.target.folder)
        space.check_quota(size, self._what)
        space.check_disk(self.target.folder, size, self._what)

    def _open(self) -> CountedFile:
        if self._draft is None:
            self._draft = draft = self._new_draft()
            self._destination.make(self.target.folder)
            self._in_folder(lambda: self._create(draft))
        return self._draft

    def _new_draft(self) -> CountedFile:
        space = self._destination.space
        return CountedFile(Space(space), self._what, durable=self._durable, keeper=space)

    def _create(self, draft: CountedFile) -> None:
        draft.path = None  # a first try may have failed under a name
        draft.create_for(self.target)

    def _in_folder(self, action: Callable[[], None]) -> None:
        try:
            action()
        except FileNotFoundError:
            self._destination.make(self.target.folder, again=True)
            action()

    def _write_queue(self) -> None:
        draft = self._open()
        while self._queue:
            offset, chunks = self._queue[0]  # stays queued until written, in case only this attempt is cancelled
            data = b"".join(chunks)
            self._write(draft, offset, data)
            self._queue.popleft()
            if not self.hashing:
                continue
            if offset == self.digest.size:
                self.digest.update(data)
            else:
                self._unhashed[offset] = offset + len(data)
        self._hash_written(draft, 8 * sizes.BATCH)

    def _write(self, draft: CountedFile, offset: int, data: bytes) -> None:
        draft.write_at(offset, data)

    def _hash_written(self, draft: CountedFile, most: float) -> None:
        while most > 0 and (end := self._unhashed.get(start := self.digest.size)) is not None:
            data = draft.read_at(start, min(end - start, sizes.BATCH))
            if not data:
                raise OSError(f"the temp file of {self._what} was cut short by another program")
            del self._unhashed[start]
            if start + len(data) < end:
                self._unhashed[start + len(data)] = end
            self.digest.update(data)
            most -= len(data)

    def _finish(self, then: Callable[[CountedFile], T]) -> T:
        self._write_queue()
        self._hash_written(draft := self._open(), float("inf"))
        return then(draft)

    def commit(self, draft: CountedFile, *, overwrite: bool, mtime_ns: int | None) -> None:
        # The run syncs each folder once, unless a link led out of it.
        elsewhere = self.target.old is not None and not self.target.path.startswith(self._destination.root + os.sep)
        self._in_folder(
            lambda: draft.commit(self.target, overwrite=overwrite, mtime_ns=mtime_ns, sync_folder=elsewhere)
        )
