"""The files of one rank, in an order that is the same in every process and on every Python version."""

from __future__ import annotations

import hashlib
from collections import Counter
from collections.abc import AsyncIterable, Iterable, Mapping
from contextlib import aclosing
from typing import Any

from ..._core.run import Batches
from ..._core.tasks import reraise
from ..._core.threads import check_cancelled, run_io
from ..._transfer.planning.items import Item, Sources, as_source, needs_listing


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
