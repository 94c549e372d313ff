"""Ingestion into a cloud store, with no local copy.

Invariant: the object's writer sees the end of the bytes only after they were verified, and stores nothing before that.
"""

from __future__ import annotations

import errno
import hashlib
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from pathlib import Path
from typing import Literal, TypeVar

import anyio

from ..._core.errors import SourceError
from ..._core.redact import redact
from ..._core.tasks import in_background
from ..._core.urls import scheme_of
from ..._formats.names import Shape
from ..._stores.base import AlreadyExists, Body, RestartDownload, Version, Watch
from ..._stores.buckets.write import CloudUploadBackend
from ..._stores.retries import begin, retried, retried_request
from ..._stores.stall import StallTimer
from ..context import Context
from ..copy.job import Job
from ..copy.state import CannotRestart, DownloadState
from ..destination import existing
from ..options import Options
from ..planning import hub, names
from ..planning.items import Item, SourceLike, Sources, as_source
from ..planning.plan import Plan
from ..report import Event, Result
from ..run import Task
from ..sinks.channel import Channel
from ..sinks.pipeline import pipeline
from ..source import Source, is_unchecked_on_hub
from .marked import Marked
from .work import chosen_shape

T = TypeVar("T")

_ORIGIN = "cleanstopsource"  # in an object's metadata: "1:" and a hash of what it was made from
_NEED_A_DISK = ("extract", "all_or_nothing", "keep_partial", "cache", "quota")


class BucketIngestion:
    published = was_removed = False

    def __init__(self, sources: Sources, prefix: str, marker: str | None, options: Options) -> None:
        for name in _NEED_A_DISK:
            if getattr(options, name) not in (None, False):
                raise ValueError(f"{name} needs a local destination. Fetch into a folder, then upload that")
        if scheme_of(prefix) == "gs" and options.if_exists in ("skip", "error"):
            raise ValueError('if_exists must be "update" or "overwrite": GCS cannot refuse to replace with a stream')
        self._prefix = prefix.removesuffix("/") + "/"
        self._options = options
        self._marked = None if marker is None else Marked(sources, marker, options)
        self._plan = Plan(sources, options, None)

    async def begin(self, context: Context) -> None:
        self._context = context

    def batches(self) -> AsyncGenerator[list[Item]]:
        if self._marked is not None:
            return self._marked.batches(self._context, lambda sources: Plan(sources, self._options, None))
        return self._plan.batches(self._context)

    def task(self, context: Context, item: Item) -> Task:
        assert item.name is not None
        shape = names.shape(item.name, self._options)
        return ObjectDownload(context, self._options, item.source, item.name, shape, self._prefix)

    async def check_present(self, results: Sequence[Result]) -> None:
        """The store has accepted each."""

    async def publish(self) -> None:
        """There is no ``all_or_nothing`` here."""

    async def end(self, *, complete: bool) -> None:
        """Each object's writer cleans up after itself."""


class BucketDownload(BucketIngestion):
    """One source, to an object that the caller named."""

    def __init__(self, source: SourceLike, url: str, options: Options) -> None:
        prefix, _, self._name = url.rpartition("/")
        if not self._name or url.count("/") < 3:
            raise IsADirectoryError(
                errno.EISDIR, "download needs an object's name; for a prefix, use ingest", redact(url)
            )
        super().__init__((), prefix + "/", None, options)
        self._source = names.resolve(as_source(source), options.base_url)

    async def batches(self) -> AsyncGenerator[list[Item]]:
        self._context.expect(1)
        yield [Item(self._source, self._name)]

    def task(self, context: Context, item: Item) -> Task:
        own, shape = chosen_shape(item.source, self._name, self._options)
        return ObjectDownload(context, self._options, item.source, own, shape, self._prefix)


class _Received(Body):
    def __init__(self, channel: Channel) -> None:
        self._channel = channel

    async def read(self) -> bytes:
        return await self._channel.read()

    async def aclose(self) -> None:
        """The job that fills the channel owns the connection."""


class ObjectDownload:
    """One source into one object. A source that cannot be resumed starts the object again."""

    _target: CloudUploadBackend

    def __init__(
        self, context: Context, options: Options, source: Source, name: str, shape: Shape, prefix: str
    ) -> None:
        self.result: Result | None = None
        self._context = context
        self._if_exists = options.if_exists
        self._source, self._name, self._shape = source, name, shape
        self._url = prefix + shape.name
        self._state = DownloadState(source, refetch=False)
        self._attempts = 0
        self._wrote = False

    async def run(self) -> None:
        """Raises nothing but a cancellation."""
        context = self._context
        try:
            target = context.backends.outlet(self._url, [])
            assert isinstance(target, CloudUploadBackend)
            self._target = target
            # Not the bucket's own slots: a source in the same bucket holds one of those until we have written.
            self._host = context.host(f"{target.host} (writing)")
            if is_unchecked_on_hub(self._source):
                self._source = await hub.one_file(self._source, context)
            failure = await retried(begin(context.settings, target.label, self._host), self._attempt)
            if failure is not None:
                raise failure
        except Exception as error:
            self.result = Result(self._source, Path(self._shape.name), "failed", attempts=self._attempts, error=error)
        finally:
            if self._wrote and self._target.stored:
                self._end("done")

    async def _attempt(self) -> Exception | None:
        """Returns an error that has had its retries."""
        try:
            await self._copy()
        except RestartDownload:
            raise
        except CannotRestart:
            raise RestartDownload(f"{self._source} broke off and cannot be resumed") from None
        except Exception as error:
            return error
        return None

    async def _copy(self) -> None:
        context, source, how = self._context, self._source, self._if_exists
        state = self._state = DownloadState(source, refetch=False)
        there = None if how == "overwrite" else await self._look()
        if there is not None and (how != "update" or self._is_current(there)):
            return self._leave(there)
        await context.emit(Event("retry" if self._attempts else "started", source, 0, source.size))
        out, job, scope = Channel(), Job(context, state, self._name), anyio.CancelScope()

        async def receive() -> None:
            async with pipeline(out, source, state.verify, self._shape, context.transform) as stages:
                await job.run(stages)
            if not out.finished:
                raise SourceError(f"{source} ended early: something else cancelled one of its tasks. Run it again.")

        async def produce() -> None:
            try:
                with scope:
                    await out.fill(receive)
            finally:
                out.end(SourceError(f"the transfer of {source} was interrupted"))

        async with in_background(produce):
            try:
                await out.ready()  # the source's version is known by then
                if there is not None and out.error is None and self._is_current(there):
                    return self._leave(there)
                await self._write(out)
            finally:
                self._attempts += job.schedule.attempt
                scope.cancel()

    async def _write(self, out: Channel) -> None:
        shape, checksum, metadata = self._shape, self._source.checksum or "", {}
        if origin := self._origin():
            metadata[_ORIGIN] = origin
        as_it_is = not (shape.codec or shape.compress or self._context.transform)
        if as_it_is and checksum.startswith("sha256:"):
            metadata["sha256"] = checksum.partition(":")[2]
        size, overwrite = self._state.size if as_it_is else None, self._if_exists in ("update", "overwrite")
        self._wrote = True
        try:
            await self._target.put_stream(_Received(out), size, metadata, self._retry, overwrite=overwrite)
        except AlreadyExists:
            self._leave(await self._look() or {})

    def _leave(self, there: dict[str, str]) -> None:
        if self._wrote and self._state.checksum and self._is_current(there):
            return self._end("done")  # only the reply was lost
        if self._if_exists == "error":
            raise existing.in_the_way(self._target.label)
        self._end("skipped")

    def _origin(self) -> str | None:
        """What the object is made from, and how. None if a rerun could not tell that it is the same."""
        version, shape = self._state.version or Version(), self._shape
        known = self._source.checksum
        if known is None and (version.tag or version.mtime_ns):
            known = ascii((self._state.location, version.size, version.mtime_ns, version.tag))
        if known is None or self._context.transform is not None:
            return None
        return "1:" + hashlib.sha256(f"{known} {shape.codec} {shape.compress}".encode()).hexdigest()

    def _is_current(self, there: dict[str, str]) -> bool:
        return _ORIGIN in there and there[_ORIGIN] == self._origin()

    async def _look(self) -> dict[str, str] | None:
        return await self._retry(lambda watch: self._target.metadata())

    async def _retry(self, request: Callable[[Watch], Awaitable[T]], *, watched: bool = True) -> T:
        context, label = self._context, self._target.label

        async def attempt() -> T:
            timer = StallTimer(label, context.min_rate if watched else 0)
            return await self._host.call(lambda: timer.watch(request))

        return await retried_request(begin(context.settings, label, self._host), attempt)

    def _end(self, status: Literal["done", "skipped"]) -> None:
        state, path = self._state, Path(self._shape.name)
        if status == "done":
            self.result = Result(self._source, path, status, state.received, state.checksum, self._attempts)
        else:
            self.result = Result(self._source, path, status, state.size)
