"""Write and hash chunks in a thread while the next ones are read, then commit.

One thread call runs at a time; for a lone file it hashes in a second thread.
A small file needs only the last, and a disk worker takes that, with others.
"""

from __future__ import annotations

import math
import time
from collections import deque
from collections.abc import Iterator
from functools import partial
from itertools import chain

import anyio

from ..._core import sizes
from ..._core.cores import spare_cores
from ..._core.errors import ChecksumError
from ..._core.run import Slot
from ..._core.threads import Beside, ThreadCall, check_cancelled, run_io, run_to_completion
from ..._disk.batch import next_turn
from ..._disk.quota import Space
from ..._disk.staging import StagedFile
from ..._disk.workers import MOST_BYTES, DiskWorkers, Steps
from ..._formats.checksums import Digest
from ..._stores.base import Arrival, Kept, Sink, Version
from .commit import Commit

_SMALL = 256 << 10  # beyond this, hashing is worth a thread of its own
_FEW_CHUNKS = 16  # in a run, which are quicker written one by one than joined
_FEW_FILES = 2  # under way, which leave a core idle
_MANY_FILES = 4  # beyond this, their threads would keep the caller's loop waiting for a core


class FileSink(Sink):
    """A file in a destination. It is hashed in order, whatever order the chunks come in.

    Args:
        commit: Gives it its name.
        workers: For a small file's one thread call.
        verifies: False behind a pipeline, which has the source's own bytes and verifies those.
        slot: What a small file may give up while it waits for its commit, so that a batch can outgrow ``concurrency``.
    """

    version = Version()
    _arrival: Arrival
    _file: StagedFile | None = None
    _digest: Digest | None = None
    _call: ThreadCall[None] | None = None
    _turn: anyio.Lock | None = None
    _turn_in_batch: int | None = None
    _gathered_size = 0
    _is_open = False
    _keeps_partial = False  # then closing has work to do even with no open file

    def __init__(
        self, commit: Commit, workers: DiskWorkers | None = None, *, verifies: bool = True, slot: Slot | None = None
    ) -> None:
        super().__init__(commit.delivery)
        self._commit = commit
        self._destination = commit.destination
        self._verifies = verifies
        self._workers = workers
        self._slot = slot
        self._gathered: dict[int, tuple[int, list[bytes]]] = {}  # runs of adjacent chunks, by where they end
        self._full: list[tuple[int, list[bytes]]] = []
        self._queue: deque[tuple[int, list[bytes]]] = deque()
        self._unhashed: dict[int, int] = {}  # written ahead of the hash: start -> end

    async def open(self, arrival: Arrival) -> Kept | None:
        self._arrival = arrival
        self._is_open = True
        self._destination.writers += 1
        return None

    async def restart(self, version: Version) -> None:
        if self._file is not None or self._call is not None or self._gathered_size or self._queue:
            await self._drop(None)
        self.version = version
        size = version.size if version.size is not None or not self._verifies else self._commit.source.size
        # A small file is checked as it is written, in one go.
        most_unchecked = sizes.BATCH if size == version.size else min(sizes.BATCH, self._destination.space.headroom)
        if size is not None and size > most_unchecked:
            await run_io(self._check_room, size)

    def write(self, offset: int, data: bytes) -> bool:
        run = self._gathered.pop(offset, None) or (offset, [])
        run[1].append(data)
        if offset + len(data) - run[0] < sizes.BATCH:
            self._gathered[offset + len(data)] = run
        else:
            self._full.append(run)  # joined, written and hashed while it is in the processor's cache
        self._gathered_size += max(len(data), 256)  # tiny chunks cost memory and time too
        # Each hand-over stalls both threads for a moment. With few files nothing fills that gap, and memory is spare.
        return self._gathered_size >= sizes.BATCH * (4 if self._destination.writers <= _FEW_FILES else 1)

    async def drain(self) -> None:
        self._turn = self._turn or anyio.Lock(fast_acquire=True)
        async with self._turn:
            if self._gathered_size:  # or another connection has just made room
                await self._wait_for_thread()
                self._enqueue()
                self._call = ThreadCall(self._write_batch)

    async def takes_segments(self) -> bool:
        return await run_io(self._destination.writes_at_offsets, self._commit.target.folder)

    async def commit(self) -> None:
        small = self._call is None and self._file is None and self._gathered_size <= _SMALL
        if self._call is not None:
            await self._wait_for_thread()
        workers = self._workers
        if workers is None or not small or self._commit.shape.archive:
            self._enqueue()
            return await run_io(self._finish_alone)
        slot = self._slot
        # Near a quota, the files that are done may have to be deleted before others fit.
        if slot is not None and not (workers.has_room and self._destination.space.headroom > 2 * MOST_BYTES):
            slot = None
        try:
            await self.start_commit(more_to_come=bool(slot and slot.give_up())).result()
        except ChecksumError:
            if slot is not None:
                await slot.take_back()  # it may be fetched again
            raise

    def start_commit(self, *, more_to_come: bool) -> ThreadCall[None]:
        """``commit``, for a small file that is all in memory. The call must have ended before ``abort``."""
        assert self._workers is not None
        size = self._gathered_size
        self._enqueue()
        return Steps(self._join_batch, self._finish(), self._workers, size, more_to_come=more_to_come)

    async def abort(self, after: BaseException | None) -> None:
        self._destination.writers -= self._is_open
        self._is_open = False
        if self._file is None or self._file.fd >= 0 or not self._file.committed or self._keeps_partial:
            await self._drop(after)

    async def _wait_for_thread(self) -> None:
        call, self._call = self._call, None
        if call is not None:
            await call.result()

    def _enqueue(self) -> None:
        self._full += self._gathered.values()
        self._queue += sorted(self._full)
        self._gathered = {}
        self._full = []
        self._gathered_size = 0

    async def _drop(self, after: BaseException | None) -> None:
        call, self._call = self._call, None
        try:
            if call is not None:
                await call.stop()
        finally:
            try:
                if self._file is not None or self._keeps_partial:
                    await run_to_completion(self._close, after)
            finally:
                self._enqueue()
                self._queue.clear()
                self._file = self._digest = None
                self._unhashed = {}

    # The rest runs in the thread.

    def _close(self, after: BaseException | None) -> None:
        if self._file is not None:
            self._file.discard(after)

    def _check_room(self, size: int) -> None:
        space = self._destination.space
        folder = self._commit.target.folder
        self._destination.make(folder)
        space.check_quota(size, self._commit.display_name)
        space.check_disk(folder, size, self._commit.display_name)

    def _new_file(self) -> StagedFile:
        space = self._destination.space
        durable = self._destination.durable and not self._commit.shape.archive  # only its members need a sync
        self._file = StagedFile(Space(space), self._commit.display_name, durable=durable, keeper=space)
        return self._file

    def _create(self) -> StagedFile:
        file = self._new_file()
        target = self._commit.limited_target()
        self._destination.in_folder(target.folder, partial(file.create_for, target))
        return file

    def _write(self, file: StagedFile, offset: int, data: bytes) -> None:
        file.write_at(offset, data)

    def _write_batch(self) -> None:
        start = time.perf_counter()
        write_queue = partial(self._write_queue, catch_up=8 * sizes.BATCH)
        writers = self._destination.writers
        if writers <= _FEW_FILES and self._file is not None and self._digest is not None:
            self._write_beside_hash(self._file, self._digest)
        if writers > _MANY_FILES:
            spare_cores.run(write_queue, may_wait=True)
        else:
            write_queue()
        self.busy_seconds += time.perf_counter() - start

    def _write_beside_hash(self, file: StagedFile, digest: Digest) -> None:
        """For the runs that are next in order. If this is cut short, the rest is written later and not hashed again."""
        runs = []
        end = digest.size
        for offset, chunks in self._queue:
            if offset != end:
                break
            runs.append(chunks)
            end += sum(map(len, chunks))

        def hash_runs() -> None:
            for chunk in chain.from_iterable(runs):
                digest.update(chunk)

        with Beside(hash_runs):
            for chunks in runs:
                offset = self._queue[0][0]
                for data in chunks if len(chunks) <= _FEW_CHUNKS else [b"".join(chunks)]:
                    self._write(file, offset, data)
                    offset += len(data)
                self._queue.popleft()

    def _write_queue(self, catch_up: float) -> StagedFile:
        """``catch_up`` is the most that is read back for the hash."""
        file = self._file if self._file is not None and self._file.fd >= 0 else self._create()
        if self._digest is None:
            self._digest = self._arrival.new_digest() if self._verifies else Digest(None)
        digest = self._digest
        while self._queue:
            offset, chunks = self._queue[0]  # stays queued until written, in case only this attempt is cancelled
            data = b"".join(chunks)
            self._write(file, offset, data)
            self._queue.popleft()
            if offset == digest.size:
                digest.update(data)
            else:
                self._unhashed[offset] = offset + len(data)
        while catch_up > 0 and (start := digest.size) in self._unhashed:
            data = file.read_at(start, min(self._unhashed[start] - start, sizes.BATCH))
            if not data:
                raise OSError(f"the temp file of {self._commit.display_name} was cut short by another program")
            if (end := self._unhashed.pop(start)) > start + len(data):
                self._unhashed[start + len(data)] = end
            digest.update(data)
            catch_up -= len(data)
        return file

    def _finish_alone(self) -> None:
        check_cancelled()
        self._turn_in_batch = None
        for _ in self._finish():
            pass

    def _join_batch(self) -> bool:
        check_cancelled()
        file = self._create()
        self._turn_in_batch = next_turn()
        # Names and records take room too, which the next file's look at the floor must see.
        return not file.space.is_near_floor(file.folder)

    def _finish(self) -> Iterator[bool]:
        pauses = self._destination.durable  # it will anyway, and one step for many files is quicker than many for one
        if pauses:
            yield False
        file = self._write_queue(catch_up=math.inf)
        if pauses:
            yield False
        assert self._digest is not None
        if self._verifies:
            try:
                self._arrival.verify(self._digest)
            except ChecksumError as error:
                self._close(error)
                raise
        yield from self._publish(file)

    def _publish(self, file: StagedFile) -> Iterator[bool]:
        assert self._digest is not None
        local_checksum = None if self._verifies else self._digest.checksum
        return self._commit.steps(file, self._arrival, local_checksum, self._turn_in_batch)
