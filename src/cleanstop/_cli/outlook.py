"""The part of a dry run that must ask: for the server's names, and for what a mirror would skip and delete."""

from __future__ import annotations

from contextlib import aclosing
from dataclasses import dataclass, field, replace

from .._core.run import one_batch, run
from .._core.threads import run_io
from .._transfer.destination.folder import Destination
from .._transfer.planning.items import Item
from .._transfer.planning.plan import Plan
from .._transfer.session import CallSession
from .._transfer.source import Source
from .flags import Parts


@dataclass
class Outlook:
    items: list[Item] = field(default_factory=list)
    skipped: set[str] = field(default_factory=set)  # by the names of their items
    deleted: list[str] = field(default_factory=list)  # if no file fails


async def look_ahead(sources: list[Source], dest: str, parts: Parts, session: CallSession) -> Outlook:
    from .._datasets.ingestion import is_bucket
    from .._datasets.mirror import Mirror

    outlook = Outlook()
    items = outlook.items
    plan = Plan(sources, replace(parts.choice, errors="continue"), parts.steps, None, prefix=dest)
    async with aclosing(plan.batches(session)) as batches:
        async for batch in batches:
            items += batch
    if not parts.choice.delete:
        return outlook
    folder = None if is_bucket(dest) else Destination(dest, parts.placement)
    if folder is not None:
        await run_io(folder.open_to_look)
    mirror = Mirror(folder or dest, plan.expander)

    async def look(index: int) -> None:
        source, name, _, _ = items[index]
        try:
            if name and await mirror.would_skip(session, source, parts.steps.shape(name), parts.placement.if_exists):
                outlook.skipped.add(name)
        except Exception as error:
            items[index] = items[index]._replace(error=error)

    await run(one_batch(range(len(items))), look, concurrency=session.concurrency)
    if not any(item.error for item in items):
        outlook.deleted = [mirror.shown(name) for name in await mirror.extras(session)]
    return outlook
