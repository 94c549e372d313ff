"""What ``shard_writer`` gives.

One child task does all the writing, so a cancelled ``write`` cannot leave half a record, and the caller makes the next
records while the last are compressed.
"""

from __future__ import annotations

import asyncio
import hashlib
import io
import json
import math
import time
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import anyio

from ..._core.cancel import may_be_cancelled, stop_if_cancelled
from ..._core.contexts import asynccontextmanager
from ..._core.tasks import Changes, Child, TaskGroup, in_background, reraise
from ..._core.threads import run_io, run_to_completion
from ..._disk.floor import MinFree
from ..._disk.handles import BinaryFile, Handle, OpenMode
from ..._disk.quota import Space
from ..._disk.staging import StagedFile
from ..._disk.target import Target
from ..._formats.codecs import codec_of
from ..._formats.compressors import BATCH_BYTES, Compressor
from ..._stores.base import AlreadyExists, Sink, writing
from ..._temp.blocking import temp_root
from ..._transfer.session import CallSession
from .batches import Batcher, Position, as_state
from .folder import ShardFolder
from .journal import Note, Shard
from .names import ShardNames


@asynccontextmanager
async def open_writer(make: Callable[[], ShardWriter]) -> AsyncIterator[ShardWriter]:
    writer = make()
    async with in_background(writer._run, writer._ended) as writer._child:
        try:
            await writer._until(lambda: writer._has_begun)
            yield writer
        except (Exception, SystemExit) as error:
            if not isinstance(error, TimeoutError):  # after which nobody wants to wait
                with suppress(Exception):
                    await writer._make_room()  # so that the shards that are full are kept
            raise
        else:
            await writer._finish()
        finally:
            writer._closed = True


class ShardWriter:
    """What ``shard_writer`` gives. Several tasks may write at once.

    Attributes:
        paths: The shards that are whole so far, an earlier run's too, in order: each a ``Path``, or in a bucket its
            URL. It is still right after a cancellation.
    """

    _child: Child[None]

    def __init__(
        self, names: ShardNames, batcher: Batcher, session: CallSession, folder: ShardFolder, min_free: MinFree
    ) -> None:
        self.paths: list[Any] = []
        self._names = names
        self._batcher = batcher
        self._session = session
        self._folder = folder
        self._min_free = min_free
        self._loop = asyncio._get_running_loop()
        self._changes = Changes()
        self._has_begun = False
        self._closed = False
        self._finishing = False
        self._last_number: int | None = None  # of the shard that only the block's end has ended
        self._full = False  # a batch was made, so the next record must wait for room

    @property
    def state(self) -> Any:
        """Where the source goes on: the state of the last whole shard, or ``None``. A tuple comes back as a list.

        Raises:
            ValueError: An append would repeat records, since the last run wrote some after its last state.
        """
        text, is_behind = self._folder.position
        if text is not None and is_behind and self._batcher.at_states and not (self.finished or self._finishing):
            raise ValueError(
                f"{self._names.label} ends with records that were written after its last state, {text}, so going on "
                "from there would repeat them. For appends, give the last write a state too."
            )
        return text and json.loads(text)

    @property
    def finished(self) -> bool:
        """Whether the dataset is complete, so that nothing more can be written."""
        return self._folder.is_finished

    async def write(self, record: bytes | bytearray | memoryview | str, state: Any = None) -> None:
        """Add a record, which is never split between shards. A call that raises or is cancelled has added nothing.

        Args:
            record: Bytes, or text to be encoded as UTF-8. Nothing is added to it, so end a line with ``\\n`` yourself.
            state: Any JSON value but ``None``, which says where the source goes on after this record.

        Raises:
            TypeError: ``record`` is neither bytes nor text, or ``state`` is not JSON.
            ValueError: The shard is far over its limit, and has had no state at which it could end.
            OSError: An earlier record could not be written. Later calls, and the block's end, raise it too.
            RuntimeError: The block has ended, or the dataset is finished.
        """
        if may_be_cancelled(self._loop):
            await stop_if_cancelled()
        if self._full:
            await self._make_room()
        if self._add(self._batcher.add, record, state):  # no await may follow, or a cancelled call would have added
            self._changes.notify()

    async def write_many(self, records: Iterable[bytes | bytearray | memoryview | str], state: Any = None) -> None:
        """Add all of ``records`` or, if it raises or is cancelled, none. It fails as ``write`` does.

        Args:
            records: Each as for ``write``. There may be none.
            state: Any JSON value but ``None``, which says where the source goes on after them.
        """
        await stop_if_cancelled()
        await self._make_room()
        if self._add(self._batcher.add_many, records, state):
            self._changes.notify()

    @asynccontextmanager
    async def shard(self, state: Any = None) -> AsyncIterator[BinaryFile]:
        """Give an ordinary, seekable file, in which a library writes one whole shard: tar, Parquet, npz.

        Its calls block, so make large ones with ``run_in_thread``. An error in the block adds nothing.
        A cancellation while the shard is being stored closes the writer, since a repeat could double it.

        Args:
            state: Any JSON value but ``None``, which says where the source goes on after this shard.
        """
        text = as_state(state)
        self._require_open()
        self._batcher.require_boundary()
        handle = Handle(StagedFile(Space(min_free=self._min_free), self._names.label, durable=False), OpenMode("w+b"))
        try:
            yield await run_io(self._open_scratch, handle)
            await run_io(handle.finish)
            await self._make_room()
            self._require_open()
            self._batcher.add_file(handle, text)
            await self._wait_for_file(handle)
        finally:
            await run_to_completion(handle.discard)

    def _open_scratch(self, handle: Handle) -> BinaryFile:
        folder = temp_root(None) if self._names.in_cloud else self._names.folder
        handle.staged.create_for(Target(f"{folder}/shard", None), private=True)
        handle.open()
        assert isinstance(handle.file, BinaryFile)
        return handle.file

    async def _wait_for_file(self, handle: Handle) -> None:
        def is_read() -> bool:
            return all(batch.file is not handle for batch in tuple(self._batcher.ready)) and self._has_room()

        try:
            await self._until(is_read)
        except BaseException:
            self._child.cancel()  # or the shard would arrive after its block had failed, and a repeat would double it
            await self._child.wait_out()
            raise

    def _add(self, add: Callable[[Any, Any], bool], records: Any, state: Any) -> bool:
        """True if the child must be woken. It needs no loop."""
        if self._closed:
            self._require_open()
        has_news = add(records, state)
        self._full |= has_news
        return has_news

    def _require_open(self) -> None:
        if self._closed:
            self._raise_error()
            if self.finished and not self._finishing:
                raise RuntimeError(
                    f'{self._names.label} is finished. Look at `finished` first, or pass if_exists="append".'
                )
            raise RuntimeError("the shard writer is closed: write inside its block")

    def _has_room(self) -> bool:
        """The shards that are full have their names, and at most one batch is still to be written."""
        return len(self._batcher.ready) <= 1 and len(self.paths) >= self._batcher.shards_ended

    async def _make_room(self) -> None:
        while self._full and not self._closed:
            await self._until(self._has_room)
            self._full = not self._has_room()  # another task may have taken it

    async def _finish(self) -> None:
        self._closed = self._finishing = True
        ended = self._batcher.shards_ended
        self._batcher.finish()
        self._last_number = ended if self._batcher.shards_ended > ended else None
        await self._until(lambda: False)

    async def _until(self, condition: Callable[[], bool]) -> None:
        """Wake the child, and wait for ``condition`` or its end."""
        self._changes.notify()
        await anyio.lowlevel.checkpoint()
        await self._changes.until(lambda: self._child.done or condition())
        await stop_if_cancelled()  # the child may have heard of it first
        self._raise_error()

    def _ended(self) -> None:
        self._closed = True
        self._changes.notify()

    def _raise_error(self) -> None:
        """It stays the child's, so that the block's end raises it too."""
        if self._child.error is not None:
            reraise(self._child.error)
        if self._child.done and not self._child.returned:
            raise RuntimeError("the shard writer is closed, since it was stopped while it stored a shard")

    # The rest runs in the child.

    async def _run(self) -> None:
        try:
            await run_io(self._prepare)
            async with self._session, TaskGroup() as group:
                await self._begin()
                if self._batcher.max_seconds < math.inf:
                    group.start_soon(self._end_old_shards)
                if not self.finished:
                    await self._write_all()
                group.cancel()
        finally:
            await run_to_completion(self._folder.unlock)

    def _prepare(self) -> None:
        if self._names.codec is not None:
            Compressor(self._names.codec)  # a missing library should not wait for the first batch
        if self._names.in_cloud:
            self._session.stores.check_options(self._names.folder)
        else:
            self._folder.lock()

    async def _begin(self) -> None:
        await self._folder.begin(self._batcher.header_hash)
        self.paths += [self._path_of(shard.number) for shard in self._folder.shards]
        self._batcher.resume_at(len(self.paths), self._folder.position)
        self._closed |= self.finished
        self._has_begun = True
        self._changes.notify()

    def _path_of(self, number: int) -> Path | str:
        name = self._names.shard(number)
        return self._names.shown + name if self._names.in_cloud else Path(self._names.shown, name)

    async def _write_all(self) -> None:
        while await self._has_batch():
            await self._write_shard()
            self._changes.notify()
        await self._folder.finish(self._note(self._batcher.position, is_last=True))
        self._folder.position = self._batcher.position
        self._folder.is_finished = True

    def _note(self, position: Position, *, is_last: bool) -> Note:
        return Note(self._names.pattern, position, is_last, self._batcher.header_hash)

    async def _end_old_shards(self) -> None:
        """Also while the source gives nothing."""
        batcher = self._batcher
        while True:
            await self._changes.until(lambda: batcher.began not in (None, -math.inf))
            number = batcher.shards_ended
            await anyio.sleep(max(0, (batcher.began or 0) + batcher.max_seconds - time.monotonic()))
            if batcher.expire(number):
                self._full = True
                self._changes.notify()

    async def _has_batch(self) -> bool:
        """Wait for one. It stays in the queue until it is written."""
        await self._changes.until(lambda: self._batcher.ready or self._finishing)
        return bool(self._batcher.ready)

    async def _write_shard(self) -> None:
        folder = self._folder
        number = len(self.paths)
        content = _Content(self._names.codec)
        sink = folder.create(number)
        try:
            async with writing(sink):
                position = await self._fill(sink, content)
                shard = Shard(number, content.size, content.sha256.hexdigest())
                await folder.prepare(shard, self._note(position, is_last=number == self._last_number))
        except AlreadyExists:
            raise folder.name_is_taken(number) from None
        except anyio.get_cancelled_exc_class():
            if sink.delivery.status is None:  # else it came just after the commit, and the next wait raises it
                raise
        folder.shards.append(shard)
        folder.position = position
        self.paths.append(self._path_of(number))
        await folder.confirm(shard)

    async def _fill(self, sink: Sink, content: _Content) -> Position:
        while True:
            await self._changes.until(lambda: self._batcher.ready)
            batch = self._batcher.ready[0]
            if batch.file is not None:
                with io.FileIO(batch.file.staged.fd, closefd=False) as file:
                    content.pass_if_compressed(await run_io(_start_of, file))
                    while chunk := await run_io(file.read, 2 * BATCH_BYTES):
                        await content.send(sink, [chunk], last=False)
            await content.send(sink, batch.records, last=batch.end is not None)
            self._batcher.ready.popleft()
            if batch.end is not None:
                return batch.end
            self._changes.notify()


def _start_of(file: io.FileIO) -> bytes:
    file.seek(0)
    start = file.read(16)
    file.seek(0)
    return start


class _Content:
    """One shard's bytes as they are stored, and what the marker says of them."""

    def __init__(self, codec: str | None) -> None:
        self.size = 0
        self.sha256 = hashlib.sha256()
        self._codec = codec
        self._compressor = None if codec is None else Compressor(codec)

    def pass_if_compressed(self, start: bytes) -> None:
        """A library may have done what the suffix asks for, as ``tarfile`` does in the mode ``"w:gz"``."""
        if codec_of(start) == self._codec:
            self._compressor = None

    async def send(self, sink: Sink, pieces: list[bytes], *, last: bool) -> None:
        offset = self.size
        data = await run_io(self._encode, pieces, last)
        if data and sink.write(offset, data):
            await sink.drain()

    def _encode(self, pieces: list[bytes], last: bool) -> bytes:
        data = b"".join(pieces)
        if self._compressor is not None:
            data = self._compressor.compress(data, last=last)
        self.size += len(data)
        self.sha256.update(data)
        return data
