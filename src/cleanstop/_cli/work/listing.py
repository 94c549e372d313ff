"""Asking stores what they have, for ``ls`` and ``--dry-run``. Everything here blocks, and a signal cancels it."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import TypeVar

import anyio

from ..._core.portal import run_blocking
from ..._core.tasks import reraise
from ..._stores.retries import begin, retried
from ..._stores.stall import StallTimer
from ..._transfer.context import Context
from ..._transfer.options import Options
from ..._transfer.planning.items import Item, SourceExpander
from ..._transfer.source import Source

T = TypeVar("T")


def beneath(prefix: Source, expander: SourceExpander, options: Options) -> list[Item]:
    """The files beneath a cloud prefix, or one item with the error."""
    return _connected(options, lambda context: expander.listed(prefix, context))


def size_of(source: Source, options: Options) -> int | None:
    """The size that a remote file's store gives for it. Raises if it is not there."""

    async def ask(context: Context) -> int | None:
        backend = context.backend(source, source.url, "")

        async def attempt() -> int | None:
            with StallTimer(backend.label, 1):
                body = await backend.open(0, None, None)
            await body.aclose()
            return body.version.size

        return await retried(begin(context.settings, backend.label), attempt)

    return _connected(options, ask)


def _connected(options: Options, work: Callable[[Context], Awaitable[T]]) -> T:
    async def main() -> T:
        context = Context(options, reraise)
        try:
            return await work(context)
        finally:
            with anyio.CancelScope(shield=True):
                await context.backends.aclose()

    return run_blocking(main)
