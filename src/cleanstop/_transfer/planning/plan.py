"""This rank's files, in batches, no sooner than they are needed."""

from __future__ import annotations

import os
from collections.abc import AsyncGenerator, AsyncIterable, Collection, Iterable, Mapping
from contextlib import aclosing
from itertools import islice
from typing import Any

from ..._core.errors import SpaceError
from ..._core.threads import run_io
from ..._core.user_code import one_by_one
from ..destination.folder import Destination
from ..session import CallSession
from ..settings import Choice, Steps
from ..source import Source
from . import braces
from .items import NAMED_AT_ONCE, Item, SourceExpander, Sources, as_source, needs_listing


class Plan:
    """Without ``unique_names``, repeats and clashes pass. Without ``keeps_all``, only one file need fit at a time.

    With no ``destination``, the files go to ``prefix`` in a bucket.
    """

    def __init__(
        self,
        sources: Sources,
        choice: Choice,
        steps: Steps,
        destination: Destination | None,
        *,
        prefix: str = "",
        unique_names: bool = True,
        keeps_all: bool = True,
    ) -> None:
        if isinstance(sources, Mapping):
            raise TypeError("sources cannot be a mapping; give a list of Source(url, path)")
        many = isinstance(sources, Iterable | AsyncIterable) and not isinstance(sources, str | bytes)
        self._sources: Any = sources if many else [as_source(sources)]
        self._choice = choice
        self._steps = steps
        self._destination = destination
        self.expander = SourceExpander(
            choice,
            steps,
            lambda: prefix if destination is None else os.fspath(destination.shown),
            unique_names=unique_names,
        )
        if self.expander.listing is not None and not many:
            source = self.expander.resolve(sources)
            self.expander.listing.is_one_source = not (braces.is_range(source) or needs_listing(source))
        self._keeps_all = keeps_all
        self._share = Share(choice)

    async def batches(self, session: CallSession) -> AsyncGenerator[list[Item]]:
        """A collection is checked whole before its first item; an iterator or a long range, as slots come free."""
        self.expander.is_guarded = session.stores.is_guarded
        sources, resolved = self._sources, isinstance(self._sources, Collection)
        if resolved and self._choice.server_names:
            sources, failed = await self._with_server_names(sources, session)
            yield failed
            if failed and self._choice.errors == "raise":
                return
        if resolved:
            first, sources = await run_io(self._whole, sources, session)
            yield first
        async with aclosing(_one_by_one(sources)) as remaining:
            async for given in remaining:
                if not resolved and self._choice.server_names:
                    named, failed = await self._with_server_names([given], session)
                    yield failed
                    if len(named) != 1:  # a range, or one that has failed
                        yield await run_io(self._share_of, named)
                        continue
                    (given,) = named
                if not resolved and (item := self.expander.plain_item(given)):
                    yield [item] if self._share.takes(item) else []
                    continue
                source = given if resolved else self.expander.resolve(given)
                if self.expander.must_list(source):
                    yield await run_io(self._checked, session, await self.expander.listed(source, session))
                    continue
                items = filter(self._share.takes, self.expander.items(source))
                if self.expander.may_block(source):
                    while batch := await run_io(list, islice(items, NAMED_AT_ONCE)):
                        if resolved and self.expander.selection.active:
                            session.tally.expect(len(batch))
                        yield batch
                else:
                    yield list(items)
        if unmatched := self.expander.unmatched():
            yield unmatched

    async def _with_server_names(self, sources: Iterable[Any], session: CallSession) -> tuple[list[Source], list[Item]]:
        from .server_names import with_server_names

        named, failed = await with_server_names(sources, session, self._choice)
        self.expander.selection.found |= bool(failed)  # any of them may be one that the patterns take
        return named, failed

    def _share_of(self, files: list[Source]) -> list[Item]:
        return [item for file in files for item in self.expander.items(file) if self._share.takes(item)]

    def _whole(self, sources: Iterable[Any], session: CallSession) -> tuple[list[Item], list[Source]]:
        items, later = self.expander.up_front(sources)
        ours = self._checked(session, items)
        if not self.expander.selection.active:
            session.tally.expect(
                self._share.among_next(sum(braces.count(each) for each in later if not needs_listing(each)))
            )
        return ours, later

    def _checked(self, session: CallSession, items: list[Item]) -> list[Item]:
        """This rank's share; or, if the run is bound to stop, only the item that will stop it."""
        stops = self._choice.errors == "raise"
        if stops and (doomed := next((item for item in items if item.error), None)):
            return [doomed]
        items = self._share.of(items)
        session.tally.expect(len(items))
        return [doomed] if stops and (doomed := self._too_big(items)) else items

    def _too_big(self, items: list[Item]) -> Item | None:
        destination = self._destination
        if destination is None:  # a bucket
            return None

        def exists(name: str) -> bool:
            return destination.may_hold(path := destination.path(name)) and os.path.lexists(path)

        new = [item for item in items if item.size and item.name and not exists(self._steps.shape(item.name).name)]
        if new and not self._keeps_all:
            new = [max(new, key=lambda item: item.size or 0)]
        if total := sum(item.size or 0 for item in new):
            what = (
                f"Fetching {len(new):,} of the files into {destination.shown}" if len(new) > 1 else str(new[0].source)
            )
            try:
                destination.space.check_quota(total, what)
                destination.space.check_disk(destination.root, total, what)
            except SpaceError as error:
                return new[-1]._replace(error=error)
        return None


class Share:
    """Deals files out to the ranks in turn."""

    def __init__(self, choice: Choice) -> None:
        self._rank, self._ranks = choice.rank, choice.world_size
        self._dealt = 0

    def takes(self, item: Item) -> bool:
        if item.error is not None:  # perhaps only here, as when a listing fails: no other rank would report it
            return True
        if item.source._last:  # an index is written by whichever rank finds all its shards there
            return True
        self._dealt += 1
        return (self._dealt - 1) % self._ranks == self._rank

    def of(self, items: list[Item]) -> list[Item]:
        """By name, so that nodes agree even if their lists are in another order."""
        if self._ranks == 1:
            return items
        return list(filter(self.takes, sorted(items, key=lambda item: item.name or "")))

    def among_next(self, files: int) -> int:
        return len(range((self._rank - self._dealt) % self._ranks, files, self._ranks))


async def _one_by_one(sources: Iterable[Any] | AsyncIterable[Any]) -> AsyncGenerator[Any]:
    if not isinstance(sources, AsyncIterable):
        for given in sources:
            yield given
        return
    async with aclosing(one_by_one(sources)) as remaining:
        async for given in remaining:
            yield given
