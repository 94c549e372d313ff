"""The files of one rank, in an order that is the same in every process and on every Python."""

from __future__ import annotations

import hashlib
from collections import Counter
from collections.abc import AsyncIterable, Collection, Iterable, Mapping
from contextlib import aclosing
from dataclasses import replace
from typing import Any, NamedTuple

import anyio

from ..._core import units
from ..._core.run import Batches, one_batch
from ..._core.tasks import reraise
from ..._core.threads import check_cancelled, run_io
from ..._transfer.destination.folder import Destination
from ..._transfer.planning import braces, names
from ..._transfer.planning.items import NAMED_AT_ONCE, Item, Sources, as_source, needs_listing
from ..._transfer.planning.plan import Plan
from ..._transfer.session import CallSession
from ..._transfer.settings import Choice, Steps
from ..ingestion import Marked
from .markers import without_markers
from .position import Position, fingerprint


class Turn(NamedTuple):
    """A file, with the positions while it is in hand and once it is finished."""

    item: Item
    before: Position
    after: Position


class Order:
    """Checks its arguments at once. Whether ``start`` fits the files shows only as they are listed."""

    def __init__(
        self, sources: Sources, marked: Marked | None, choice: Choice, steps: Steps, shuffle: int | None, start: object
    ) -> None:
        self._seed = None if shuffle is None else units.count(shuffle, "shuffle (a seed)", -(1 << 63))
        self.start = Position.read(start, f"shuffle={self._seed}, rank={choice.rank}, world_size={choice.world_size}")
        self._sources = _in_order(sources)
        self._marked = marked
        self._choice = choice
        self._steps = steps

    async def turns(self, session: CallSession, destination: Destination) -> Batches[Turn]:
        choice = self._choice
        sources = self._sources if self._marked is None else await self._marked.sources(session)
        # A plan reads an iterator lazily, and does not reorder it.
        lazy = iter(sources) if isinstance(sources, Collection) and not isinstance(sources, Mapping) else sources
        everything = replace(choice, rank=0, world_size=1, errors="continue")
        plan = Plan(lazy, everything, self._steps, destination, unique_names=False)
        batches = without_markers(_checked(plan.batches(session), strict=choice.errors == "raise"), session)

        known = None
        if self._seed is not None or _is_one_place(sources):
            items = await _gathered(batches)
            if self._seed is not None:
                await run_io(_shuffle, items, self._seed)
            known = await run_io(fingerprint, (item.source for item in items))
            batches = one_batch(items)
        elif isinstance(sources, Collection):  # as they were given, since a range may be too long to expand
            known = await run_io(fingerprint, (names.resolve(as_source(each), choice.base_url) for each in sources))

        async with aclosing(_resumed(_share(batches, choice.rank, choice.world_size), self.start, known)) as turns:
            async for batch in turns:
                yield batch


def _in_order(sources: Sources) -> Any:
    if isinstance(sources, set | frozenset):  # its order differs between processes
        return sorted(map(as_source, sources), key=lambda source: (source.url, source.path or ""))
    many = isinstance(sources, Iterable | AsyncIterable) and not isinstance(sources, str | bytes)
    return sources if many else [as_source(sources)]


def _is_one_place(sources: Any) -> bool:
    """Such as a folder or a prefix, whose name says nothing of the files in it."""
    return isinstance(sources, list | tuple) and len(sources) == 1 and not braces.is_range(as_source(sources[0]))


async def _checked(batches: Batches[Item], *, strict: bool) -> Batches[Item]:
    """Raise the error of a listing, without which the ranks would disagree. If ``strict``, that of any source."""
    async with aclosing(batches):
        async for batch in batches:
            for number, item in enumerate(batch):
                if item.error is not None and (strict or needs_listing(item.source)):
                    yield batch[:number]
                    reraise(item.error)
            yield batch


async def _gathered(batches: Batches[Item]) -> list[Item]:
    items: list[Item] = []
    async with aclosing(batches):
        async for batch in batches:
            items += batch
            await anyio.lowlevel.checkpoint()
    return items


def _shuffle(items: list[Item], seed: int) -> None:
    """Sort by a hash of each name, since ``random.shuffle`` may change. Users resume by this order: keep it."""
    seen: Counter[str] = Counter()

    def key(item: Item) -> bytes:
        check_cancelled()
        name = item.name or item.source.url
        seen[name] += 1
        return hashlib.sha256(f"{seed}:{seen[name]}:{name}".encode(errors="surrogatepass")).digest()

    items.sort(key=key)


async def _share(batches: Batches[Item], first: int, step: int) -> Batches[Item]:
    """``files[first::step]``, in batches so small that the loop can turn between them."""
    async with aclosing(batches):
        async for batch in batches:
            ours = batch[first::step]
            for at in range(0, len(ours) or 1, NAMED_AT_ONCE):
                yield ours[at : at + NAMED_AT_ONCE]
            first = (first - len(batch)) % step


async def _resumed(batches: Batches[Item], start: Position, known: str | None) -> Batches[Turn]:
    """The files that follow ``start``. ``known`` is the fingerprint of the whole list, if there is one."""
    at = Position(0, start.order, known)
    async with aclosing(batches):
        if known is not None and start.list not in (None, known):
            raise start.misfit("the list of files has changed")
        async for batch in batches:
            turns = []
            for item in batch:
                before, at = at, at.after(item)
                if at.files > start.files:
                    turns.append(Turn(item, before, at))
                elif at.files == start.files and start.finished not in (None, at.finished):
                    raise start.misfit("the files that it counts are no longer the first")
            yield turns
    if at.files < start.files and start.finished is not None:
        raise start.misfit(f"it counts {start.files:,} files, and there are only {at.files:,}")
