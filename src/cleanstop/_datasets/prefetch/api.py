"""``prefetching``, and the files of one rank, in an order that is the same in every process and on every Python."""

from __future__ import annotations

import hashlib
from collections import Counter
from collections.abc import AsyncIterable, AsyncIterator, Iterable, Mapping
from contextlib import AbstractAsyncContextManager, aclosing
from dataclasses import replace
from typing import Any

from ..._core import units
from ..._core.loader_workers import outlive_signals
from ..._core.run import Batches
from ..._core.tasks import reraise
from ..._core.threads import check_cancelled, run_io
from ..._core.units import Size
from ..._disk.floor import MinFree
from ..._disk.target import StrPath
from ..._retry.policy import RetryPolicy
from ..._stores.http.session import UserHeaders
from ..._stores.registry import EngineName
from ..._transfer.destination.folder import Destination
from ..._transfer.planning.items import Item, Sources, as_source, needs_listing
from ..._transfer.planning.plan import Plan
from ..._transfer.report import Result
from ..._transfer.session import Session
from ..._transfer.settings import Choice, Errors, OnEvent, Placement, Segments, SessionSettings, Steps, Transform
from .budget import Budget
from .run import prefetch


def prefetching(
    sources: Sources,
    *,
    budget: Size,
    dir: StrPath | None = None,
    shuffle: int | None = None,
    start: int = 0,
    rank: int = 0,
    world_size: int = 1,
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
    min_free: MinFree = "auto",
    max_rate: Size | None = None,
    min_rate: Size | None = "1KiB",
    store_options: Mapping[str, Any] | None = None,
    on_event: OnEvent | None = None,
) -> AbstractAsyncContextManager[AsyncIterator[Result]]:
    """Iterate over files in order, while the next ones download into at most ``budget`` bytes of disk.

    Each ``Result`` has the ``path`` of a whole, verified file, which is deleted when the next is asked for. Leaving
    the block in any way stops the downloads and deletes all the files. Cancelling one wait loses no file.

    Examples:
        ```python
        async with prefetching("https://example.com/shard-{000..999}.tar", budget="10GB", shuffle=epoch) as files:
            async for result in files:
                await train_on(result.path)
        ```

    Args:
        sources: What ``ingest`` takes. It is read lazily and in order, and a repeat is fetched again.
        budget: The most bytes on disk, counting the file in use and those under way.
        dir: Where to make the temp folder, created if need be. By default the system's temp folder.
        shuffle: A seed. Every process gets the same order from it. All the sources are listed first.
        start: Skip this many of this rank's files without fetching them, to resume.
        rank: Which share to take, from 0: ``files[rank::world_size]``, after shuffling.
        world_size: The number of shares.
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
        ValueError: An argument has a wrong value.
    """
    keywords = dict(locals())
    choice = Choice.pick(keywords)
    steps = Steps.pick(keywords)
    placement = Placement.pick(keywords, durable=False)
    settings = SessionSettings.pick(keywords)
    room = Budget(budget, concurrency)
    seed = None if shuffle is None else units.count(shuffle, "shuffle (a seed)", -(1 << 63))
    first = rank + units.count(start, "start", 0) * world_size
    ordered = in_given_order(sources)

    def listing(session: Session, destination: Destination) -> Batches[Item]:
        everything = replace(choice, rank=0, world_size=1, errors="continue")
        plan = Plan(ordered, everything, steps, destination, unique_names=False)
        batches = checked(plan.batches(session), strict=errors == "raise")
        return share(batches if seed is None else shuffled(batches, seed), first, world_size)

    outlive_signals()
    return prefetch(listing, room, dir, settings, steps, placement, choice.errors)


def in_given_order(sources: Sources) -> Any:
    """``sources`` as an iterator, which a ``Plan`` reads lazily and does not reorder."""
    if isinstance(sources, AsyncIterable | Mapping):
        return sources
    if isinstance(sources, set | frozenset):  # its order differs between processes
        return iter(sorted(map(as_source, sources), key=lambda source: (source.url, source.path or "")))
    many = isinstance(sources, Iterable) and not isinstance(sources, str | bytes)
    return iter(sources if many else [as_source(sources)])  # type: ignore[arg-type]


async def checked(batches: Batches[Item], *, strict: bool) -> Batches[Item]:
    """Raise the error of a listing, without which the ranks would disagree. If ``strict``, that of any source."""
    async with aclosing(batches):
        async for batch in batches:
            for number, item in enumerate(batch):
                if item.error is not None and (strict or needs_listing(item.source)):
                    yield batch[:number]
                    reraise(item.error)
            yield batch


async def shuffled(batches: Batches[Item], seed: int) -> Batches[Item]:
    async with aclosing(batches):
        items: list[Item] = []
        async for batch in batches:
            items += batch
            yield []  # lets the loop turn
    await run_io(_shuffle, items, seed)
    yield items


def _shuffle(items: list[Item], seed: int) -> None:
    """Sort by a hash of each name, since ``random.shuffle`` may change. Users resume by this order: keep it."""
    seen: Counter[str] = Counter()

    def key(item: Item) -> bytes:
        check_cancelled()
        name = item.name or item.source.url
        seen[name] += 1
        return hashlib.sha256(f"{seed}:{seen[name]}:{name}".encode(errors="surrogatepass")).digest()

    items.sort(key=key)


async def share(batches: Batches[Item], first: int, step: int) -> Batches[Item]:
    """``files[first::step]``."""
    async with aclosing(batches):
        async for batch in batches:
            yield batch[first::step]
            first -= len(batch)
            if first < 0:
                first %= step
