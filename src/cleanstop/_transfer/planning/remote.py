"""Ask a store which files it has: beneath a prefix, or matching a glob such as ``data/*/train-?.json``.

What really has a name that looks like a glob is taken as it is.
"""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase

from ..._core.errors import SourceError
from ..._core.threads import run_io
from ..._core.urls import is_local, local_path, scheme_of
from ..._disk.leftovers import is_hidden
from ..._stores.base import Listed
from ..._stores.buckets.buckets import SCHEMES
from ..._stores.fsspec import needs_fsspec
from ..session import CallSession
from ..source import Source


async def files_beneath(
    prefix: str, source: Source, session: CallSession, enters: Callable[[str], bool], *, may_be_absent: bool
) -> Sequence[Listed]:
    """``prefix`` is from ``source``. ``enters`` spares the listing of subfolders, where a store has real ones."""
    try:
        files = await session.stores.at(prefix, session.trust(source)).list(prefix, enters)
    except SourceError as error:
        if may_be_absent and error.status == 404 and needs_fsspec(prefix):  # in a bucket, that is the bucket
            return []
        raise
    return await run_io(lambda: [file for file in files if not is_hidden(file.name)])


async def files_matching(glob: Glob, source: Source, session: CallSession) -> list[Listed]:
    start = "" if needs_fsspec(glob.folder) else glob.start  # a prefix may end anywhere
    files = await files_beneath(glob.folder + start, source, session, glob.may_match_in, may_be_absent=False)
    named = (file._replace(name=start + file.name) for file in files)
    return await run_io(lambda: [file for file in named if glob.matches(file.name) and not is_hidden(file.name)])


async def may_exist(source: Source, session: CallSession) -> bool:
    """False if its store says that no file has this very name."""
    try:
        await session.stat(source)
    except SourceError as error:
        if error.status not in (400, 403, 404):  # a store may refuse the name, or hide that it is missing
            raise
        return False
    return True


_WILDCARD = re.compile(r"[*?]|\[[^/]+\]")
_SERVER = re.compile(r"[^:]+:(?://[^/]*)?+/")


class Glob:
    """A ``folder`` and a ``pattern`` below it. Only ``**`` crosses a slash; a matching folder brings all its files."""

    def __init__(self, folder: str, pattern: str) -> None:
        self.folder = folder
        self.start = _WILDCARD.split(pattern, maxsplit=1)[0]  # of every name that matches
        self._parts = [part for part in pattern.split("/") if part not in ("", ".")]
        if pattern.endswith("/"):
            self._parts.append("*")

    def matches(self, name: str) -> bool:
        return len(self._parts) in self._reached(name)

    def may_match_in(self, folder: str) -> bool:
        return bool(self._reached(folder.removesuffix("/")))

    def _reached(self, name: str) -> set[int]:
        """Each number of the pattern's parts that ``name`` can use up."""
        parts, reached = self._parts, self._skipping({0})
        for step in name.split("/"):
            stays = {at for at in reached if at == len(parts) or parts[at] == "**"}
            moves = {at + 1 for at in reached - stays if step == parts[at] or fnmatchcase(step, parts[at])}
            reached = self._skipping(stays | moves)
        return reached

    def _skipping(self, reached: set[int]) -> set[int]:
        """``**`` may stand for no folder at all."""
        for at, part in enumerate(self._parts):
            if part == "**" and at in reached:
                reached.add(at + 1)
        return reached


def local_glob(source: Source) -> Glob | None:
    """None unless ``source`` is a local glob, and nothing has that very name. Blocks."""
    if not (_may_be_glob(source) and is_local(source.url)):
        return None
    path = local_path(source.url).replace(os.sep, "/")
    if os.path.lexists(path):
        return None
    for wildcard in _WILDCARD.finditer(path):
        slash = path.find("/", wildcard.start())
        if slash < 0 or not os.path.isdir(path[:slash]):
            cut = path.rfind("/", 0, wildcard.start()) + 1
            return Glob(path[:cut].replace("/", os.sep), path[cut:])
    return None


def remote_glob(source: Source) -> Glob | None:
    """None unless ``source`` looks like a glob in a store that can be listed. Only the store knows whether it is."""
    if not (_may_be_glob(source) and (scheme_of(source.url) in (*SCHEMES, "hf") or needs_fsspec(source.url))):
        return None
    url = source.url
    server = _SERVER.match(url)
    if not (server and (wildcard := _WILDCARD.search(url, server.end()))):
        return None
    cut = url.rfind("/", 0, wildcard.start()) + 1
    return Glob(url[:cut], url[cut:])


def no_match(source: Source) -> SourceError:
    return SourceError(f"{source} matches no file. Check the pattern: * stays in one folder, and **/ goes deeper.", 404)


def _may_be_glob(source: Source) -> bool:
    """A path, checksum, size or mirror describes one file."""
    if not _WILDCARD.search(source.url):
        return False
    return (source.path, source.checksum, source.size, source.mirrors) == (None, None, None, ())
