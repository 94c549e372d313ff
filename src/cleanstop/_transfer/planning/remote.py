"""Ask a store which files it has."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from ..._core.errors import SourceError
from ..._core.threads import run_io
from ..._stores.base import Listed
from ..._stores.fsspec import needs_fsspec
from ..session import Session
from ..source import Source
from .globs import Glob


async def files_beneath(
    prefix: str, session: Session, enters: Callable[[str], bool], *, may_be_absent: bool
) -> Sequence[Listed]:
    """``enters`` spares the listing of subfolders, where a store has real ones."""
    try:
        return await session.stores.at(prefix).list(prefix, enters)
    except SourceError as error:
        if may_be_absent and error.status == 404 and needs_fsspec(prefix):  # in a bucket, that is the bucket
            return []
        raise


async def files_matching(glob: Glob, session: Session) -> list[Listed]:
    start = "" if needs_fsspec(glob.folder) else glob.start  # a prefix may end anywhere
    files = await files_beneath(glob.folder + start, session, glob.may_match_in, may_be_absent=False)
    named = (file._replace(name=start + file.name) for file in files)
    return await run_io(lambda: [file for file in named if glob.matches(file.name)])


async def may_exist(source: Source, session: Session) -> bool:
    """False if its store says that no file has this very name."""
    try:
        await session.stat(source)
    except SourceError as error:
        if error.status not in (400, 403, 404):  # a store may refuse the name, or hide that it is missing
            raise
        return False
    return True
