"""Ingestion as the work of a run."""

from __future__ import annotations

from collections.abc import AsyncGenerator, Sequence

from ..._core.threads.calls import run_in_thread, run_to_completion
from ..._disk.target import StrPath
from ..._formats.names import Shape
from ..context import Context
from ..destination.folder import Destination
from ..options import Options
from ..planning import names
from ..planning.plan import Item, Plan, Sources
from ..report import Result
from ..run import Task
from .transfer import Transfer


class Ingestion:
    def __init__(self, sources: Sources, dest: StrPath, options: Options) -> None:
        self._destination = Destination(dest, options)
        self._plan = Plan(sources, options, self._destination)

    async def begin(self, context: Context) -> None:
        self._context = context
        await run_in_thread(self._destination.open)

    def items(self) -> AsyncGenerator[Item]:
        return self._plan.items(self._context)

    def task(self, context: Context, item: Item) -> Task:
        assert item.name is not None
        return Transfer(context, self._destination, item.source, item.name, names.shape(item.name, context.options))

    async def check_present(self, results: Sequence[Result]) -> None:
        await run_in_thread(self._destination.check_present, results)

    async def publish(self) -> None:
        await run_in_thread(self._destination.publish)

    @property
    def published(self) -> bool:
        return self._destination.published

    async def end(self, *, complete: bool) -> None:
        await run_to_completion(self._destination.close, complete=complete)


class Download(Ingestion):
    """One source under a name that the caller chose, so it is neither expanded nor checked."""

    def __init__(self, item: Item, folder: StrPath, options: Options) -> None:
        super().__init__((), folder, options)
        self._item = item
        self._destination.follows_links = True  # the caller named this very path

    async def items(self) -> AsyncGenerator[Item]:
        self._context.expect(1)
        yield self._item

    def task(self, context: Context, item: Item) -> Task:
        assert item.name is not None
        options = context.options
        if not (options.decompress or options.extract):
            return Transfer(context, self._destination, item.source, item.name, Shape(item.name))
        own = names.own_name(item.source)  # its suffix tells the codec, which the final name no longer does
        shape = names.shape(own, options)._replace(name=item.name, archive="any" if options.extract else None)
        return Transfer(context, self._destination, item.source, own, shape)
