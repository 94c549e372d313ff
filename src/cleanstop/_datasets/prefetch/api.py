"""``prefetching``."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from contextlib import AbstractAsyncContextManager
from typing import Any

from ..._cache.api import Cache, checked_cache
from ..._core.loader_workers import outlive_signals
from ..._core.units import Size
from ..._disk.floor import MinFree
from ..._disk.target import StrPath
from ..._retry.policy import RetryPolicy
from ..._stores.http.session import UserHeaders
from ..._stores.registry import EngineName
from ..._transfer.planning.items import Sources
from ..._transfer.settings import Choice, Errors, OnEvent, Placement, Segments, SessionSettings, Steps, Transform
from ..ingestion import Marked
from .budget import Budget
from .order import Order
from .run import PrefetchedFiles, prefetch


def prefetching(
    sources: Sources,
    *,
    budget: Size,
    dir: StrPath | None = None,
    shuffle: int | None = None,
    start: int | Mapping[str, Any] = 0,
    rank: int = 0,
    world_size: int = 1,
    marker: str | None = None,
    base_url: str | None = None,
    include: str | Iterable[str] | None = None,
    exclude: str | Iterable[str] | None = None,
    concurrency: int = 16,
    segments: Segments = "auto",
    retry: RetryPolicy | None = None,
    client: Any = None,
    headers: UserHeaders | None = None,
    trusted_hosts: str | Iterable[str] | None = None,
    engine: EngineName = "auto",
    errors: Errors = "raise",
    allow_placeholders: bool = False,
    decompress: bool = False,
    decoder_memory: Size = "256MiB",
    extract: bool = False,
    name_encoding: str | None = None,
    transform: Transform | None = None,
    cache: Cache | None = None,
    min_free: MinFree = "auto",
    max_rate: Size | None = None,
    min_rate: Size | None = "1KiB",
    store_options: Mapping[str, Any] | None = None,
    on_event: OnEvent | None = None,
) -> AbstractAsyncContextManager[PrefetchedFiles]:
    """Iterate over files in order, while the next ones download into at most ``budget`` bytes of disk.

    Each ``Result`` has the ``path`` of a whole, verified file, which is deleted when the next is asked for. Leaving
    the block in any way stops the downloads and deletes all the files. Cancelling one wait loses no file.

    Examples:
        ```python
        async with prefetching("https://example.com/shard-{000..003}.tar", budget="10GB", shuffle=epoch) as files:
            async for result in files:
                await train_on(result.path)
        ```

    Args:
        sources: What ``ingest`` takes. It is read lazily and in order, and a repeat is fetched again.
        budget: The most bytes on disk, counting the file in use and those under way.
        dir: Where to make the temp folder, created if need be. By default the system's temp folder.
        shuffle: A seed. Every process gets the same order from it. All the sources are listed first.
        start: An earlier ``files.position``, to go on from there. Or how many of this rank's files to skip, unchecked.
        rank: Which share to take, from 0: ``files[rank::world_size]``, after shuffling.
        world_size: The number of shares.
        marker: The name of the marker in the one folder or prefix in ``sources``. Only the files that it lists are
            taken, each verified. If it is missing, that is an error.
        base_url: What relative sources are joined to.
        include: ``fnmatch`` patterns. Only files whose names match one are taken.
        exclude: Patterns for files to leave out. They win over ``include``.
        concurrency: The most downloads at once.
        segments: Connections for one large file.
        retry: The policy for each file.
        client: Your own ``httpx.AsyncClient``, which is left open.
        headers: Request headers, or a function that gives them.
        trusted_hosts: As for ``cleanstop.ingest``.
        engine: Which HTTP library to use.
        errors: With ``"raise"``, a file's error is raised when its turn comes. With ``"continue"`` the file is a
            ``"failed"`` result with no path.
        allow_placeholders: Accept a login page or a Git LFS pointer in place of a file.
        decompress: Decompress by suffix. The decompressed size is what counts.
        decoder_memory: The most memory that one decoder may use.
        extract: Unpack archives, so that ``path`` is a folder. The archive counts too until it is unpacked.
        name_encoding: As for ``ingest``.
        transform: A function from an async iterator of bytes to another, applied to each file.
        cache: A ``Cache``, from which later epochs are served. It has its own limit, and is outside ``budget``.
        min_free: A write that would leave less free on the disk fails its file.
        max_rate: The most bytes a second, for all downloads together.
        min_rate: A connection that stays below this many bytes a second is replaced.
        store_options: Settings for cloud stores.
        on_event: Called with each ``Event`` of the downloads. A file that is fetched twice has its events twice.

    Raises:
        SpaceError: A file needs more than ``budget``, or the disk is full.
        SourceError: A file cannot be fetched. Whatever ``errors`` is, a prefix cannot be listed.
        ChecksumError: A file's content is wrong.
        TypeError: An argument has the wrong type.
        ValueError: An argument has a wrong value, or ``start`` does not fit the files, the seed or the ranks.
    """
    keywords = dict(locals())
    choice = Choice.pick(keywords)
    steps = Steps.pick(keywords)
    placement = Placement.pick(keywords, durable=False)
    settings = SessionSettings.pick(keywords)
    room = Budget(budget, concurrency)
    marked = None if marker is None else Marked(sources, marker, choice, placement)
    order = Order(sources, marked, choice, steps, shuffle, start)
    outlive_signals()
    return prefetch(order, room, dir, checked_cache(cache), settings, steps, placement, choice.errors)
