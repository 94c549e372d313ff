"""Ask a store which files it has, with the run's retries."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeAlias

from ..._core.errors import SourceError
from ..._core.threads import run_io
from ..._stores.base import Version
from ..._stores.buckets.listing import Listing
from ..._stores.fsspec import needs_fsspec
from ..._stores.fsspec.listing import FolderListing
from ..._stores.stall import StallTimer
from ..context import Context
from ..source import Source
from .globs import Glob

Listed: TypeAlias = tuple[str, str, Version]  # a file's URL, relative name and version


async def files_beneath(
    prefix: str, context: Context, enters: Callable[[str], bool], *, may_be_absent: bool
) -> list[Listed]:
    """``enters`` spares the listing of subfolders, where a store has real ones."""
    if not needs_fsspec(prefix):
        return await _read(Listing(context.backends.buckets, prefix), context)
    try:
        return await _read(FolderListing(context.backends.filesystems, prefix, enters), context)
    except SourceError as error:
        if may_be_absent and error.status == 404:
            return []
        raise


async def files_matching(glob: Glob, context: Context) -> list[Listed]:
    start = "" if needs_fsspec(glob.folder) else glob.start  # a prefix may end anywhere
    files = await files_beneath(glob.folder + start, context, glob.may_match_in, may_be_absent=False)
    named = ((url, start + rest, version) for url, rest, version in files)
    return await run_io(lambda: [file for file in named if glob.matches(file[1])])


async def may_exist(source: Source, context: Context) -> bool:
    """False if its store says that no file has this very name. It asks for the file, since listing may be forbidden."""
    backend = context.backend(source, source.url, "")

    async def ask() -> None:
        with StallTimer(backend.label, 1):
            body = await backend.open(0, None, None)
        await body.aclose()

    try:
        await context.request(backend.host, backend.label, ask)
    except SourceError as error:
        if error.status not in (400, 403, 404):  # a store may refuse the name, or hide that it is missing
            raise
        return False
    return True


async def _read(listing: Listing | FolderListing, context: Context) -> list[Listed]:
    async def read_page() -> bool:
        with StallTimer(listing.label, 1):  # a page in each window
            return await listing.more()

    while await context.request(listing.host, listing.label, read_page):
        pass
    return await run_io(listing.files)
