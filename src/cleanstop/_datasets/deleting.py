"""The last step of ``delete=True``, in either direction."""

from __future__ import annotations

from collections.abc import Awaitable, Callable

from .._core.errors import add_note
from .._core.run import one_batch, run
from .._transfer.planning.remote import files_beneath
from .._transfer.report import Result
from .._transfer.session import CallSession
from .._transfer.source import Source
from .._transfer.transfers import Transfers


async def delete_extras(
    transfers: Transfers,
    target: str,
    find: Callable[[CallSession], Awaitable[list[str]]],
    delete: Callable[[str], Awaitable[None]],
) -> None:
    """Delete the names that ``find`` gives, unless a file has failed. An error is reported as one of ``target``."""
    if transfers.report.failed:
        return
    session = transfers.session
    try:
        await run(one_batch(await find(session)), delete, concurrency=session.concurrency)
    except Exception as error:
        add_note(error, "every file is in, but not all of the others were deleted")
        await transfers.add(Result(Source(target), None, "failed", error=error))


async def names_in_store(prefix: str, session: CallSession) -> list[str]:
    files = await files_beneath(prefix, Source(prefix), session, lambda name: True, may_be_absent=True)
    return [file.name for file in files]
