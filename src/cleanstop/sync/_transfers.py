"""The blocking transfers and ``shard_writer``, made from the async ones and with their signatures."""

from __future__ import annotations

import functools
import inspect
import os
import threading
from collections.abc import Callable, Coroutine, Iterable, Mapping
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from typing import IO, Any, ParamSpec, Self, TypeVar

import cleanstop

from .. import hub
from .._core.portal import Portal, blocking_block, run_blocking

P = ParamSpec("P")
T = TypeVar("T")
W = TypeVar("W")

_FUNCTION = "This is the blocking form: call it without ``await``. Ctrl-C cancels it."
_MANAGER = """This is the blocking form: write ``with`` and ``for``, and no ``await``. Ctrl-C cancels it.
The work runs in another thread, so it goes on while the caller computes.
A forked process, such as a DataLoader's worker, must open a block of its own."""


def blocking_function(fn: Callable[P, Coroutine[Any, Any, T]]) -> Callable[P, T]:
    @functools.wraps(fn, assigned=("__name__", "__qualname__", "__annotations__"))
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        return run_blocking(functools.partial(fn, *args, **kwargs))

    call.__doc__ = _docstring(fn, _FUNCTION)
    return call


def blocking_manager(
    fn: Callable[P, AbstractAsyncContextManager[T]], wrap: Callable[[Portal, T], W], returns: object
) -> Callable[P, AbstractContextManager[W]]:
    """``wrap`` is as for ``blocking_block``. ``returns`` is the return type that ``help`` shows."""

    @functools.wraps(fn, assigned=("__name__", "__qualname__"))
    def call(*args: P.args, **kwargs: P.kwargs) -> AbstractContextManager[W]:
        return blocking_block(fn(*args, **kwargs), wrap)

    call.__doc__ = _docstring(fn, _MANAGER)
    call.__annotations__ = fn.__annotations__ | {"return": returns}
    vars(call)["__signature__"] = inspect.signature(fn).replace(return_annotation=returns)
    return call


def _docstring(fn: object, note: str) -> str:
    summary, _, rest = (inspect.getdoc(fn) or "").partition("\n\n")
    return "\n\n".join([summary, note, rest])


class ShardWriter:
    """What ``sync.shard_writer`` gives. Several threads may write at once.

    Attributes:
        paths: The shards that are whole so far, an earlier run's too, in order: each a ``Path``, or in a bucket its
            URL. It is still right after Ctrl-C.
    """

    def __init__(self, portal: Portal, writer: cleanstop.ShardWriter) -> None:
        self.paths: list[Any] = writer.paths
        self._portal = portal
        self._writer = writer
        self._lock = threading.RLock()
        self._pid = os.getpid()

    @property
    def state(self) -> Any:
        """Where the source goes on: the state of the last whole shard, or ``None``. See ``cleanstop.ShardWriter``."""
        return self._writer.state

    @property
    def finished(self) -> bool:
        """Whether the dataset is complete, so that nothing more can be written."""
        return self._writer.finished

    def write(self, record: bytes | bytearray | memoryview | str, state: Any = None) -> None:
        """Add a record, which is never split between shards. Ctrl-C while it waits for room adds nothing.

        Args:
            record: Bytes, or text to be encoded as UTF-8. Nothing is added to it, so end a line with ``\\n`` yourself.
            state: Any JSON value but ``None``, which says where the source goes on after this record.

        Raises:
            TypeError: ``record`` is neither bytes nor text, or ``state`` is not JSON.
            ValueError: The shard is far over its limit, and has had no state at which it could end.
            OSError: An earlier record could not be written. Later calls, and the block's end, raise it too.
            RuntimeError: The block has ended or is a parent process's, or the dataset is finished.
        """
        self._add(self._writer._batcher.add, record, state)

    def write_many(self, records: Iterable[bytes | bytearray | memoryview | str], state: Any = None) -> None:
        """Add all of ``records`` or, if it raises, none. It fails as ``write`` does.

        Args:
            records: Each as for ``write``. There may be none.
            state: Any JSON value but ``None``, which says where the source goes on after them.
        """
        self._add(self._writer._batcher.add_many, records, state)

    def shard(self, state: Any = None) -> AbstractContextManager[IO[bytes]]:
        """Give an ordinary, seekable file, in which a library writes one whole shard: tar, Parquet, npz.

        An error in the block adds nothing.

        Args:
            state: Any JSON value but ``None``, which says where the source goes on after this shard.
        """
        return self._portal.enter(self._writer.shard(state))

    def _add(self, add: Callable[[Any, Any], bool], records: Any, state: Any) -> None:
        if os.getpid() != self._pid:  # the record would be dropped without a word
            raise RuntimeError("a shard writer cannot be used in a forked process: open one there, with its own names")
        with self._lock:
            writer = self._writer
            if writer._full and not writer._closed:  # only a whole batch is worth the trip to the loop
                self._portal.call(writer._make_room)
            if writer._add(add, records, state):
                self._portal.soon(writer._changes.notify)


shard_writer = blocking_manager(cleanstop.shard_writer, ShardWriter, AbstractContextManager[ShardWriter])


class Run:
    """What ``sync.ingesting`` gives. Iterate it for each file's ``Result``.

    A result that has not been taken holds its slot, so a slow consumer slows the run down.

    Attributes:
        report: The results so far. It is live, and still right after Ctrl-C.
    """

    def __init__(self, portal: Portal, run: cleanstop.Run) -> None:
        self.report = run.report
        self._portal = portal
        self._run = run
        self._results = portal.iterate(run)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> cleanstop.Result:
        return next(self._results)

    @property
    def progress(self) -> cleanstop.Progress:
        """How far the run has come. Any thread may read it, also after the block."""
        return self._run.progress

    def wait(self) -> cleanstop.Report:
        """Let the run finish without looking at each result, and return the report.

        Raises:
            IngestError: A file failed, with ``errors="raise"``.
        """
        return self._portal.call(self._run.wait)


class PrefetchedFiles:
    """What ``sync.prefetching`` gives. Iterate over it for each file's ``Result``."""

    def __init__(self, portal: Portal, files: cleanstop.PrefetchedFiles) -> None:
        self._files = files
        self._results = portal.iterate(files)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> cleanstop.Result:
        return next(self._results)

    @property
    def position(self) -> dict[str, Any]:
        """A JSON value for ``start=``, which counts the finished files. See ``cleanstop.PrefetchedFiles``."""
        return self._files.position


class Reply:
    """What ``sync.stream`` gives. Iterate over it for the chunks.

    Attributes:
        headers: As for ``cleanstop.Reply``.
        size: As for ``cleanstop.Reply``.
    """

    def __init__(self, portal: Portal, reply: cleanstop.Reply) -> None:
        self.headers: Mapping[str, str] = reply.headers
        self.size: int | None = reply.size
        self._chunks = portal.iterate(reply)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> bytes:
        return next(self._chunks)


download = blocking_function(cleanstop.download)
ingest = blocking_function(cleanstop.ingest)
snapshot_download = blocking_function(hub.snapshot_download)
upload = blocking_function(cleanstop.upload)

ingesting = blocking_manager(cleanstop.ingesting, Run, AbstractContextManager[Run])
prefetching = blocking_manager(cleanstop.prefetching, PrefetchedFiles, AbstractContextManager[PrefetchedFiles])
stream = blocking_manager(cleanstop.stream, Reply, AbstractContextManager[Reply])
