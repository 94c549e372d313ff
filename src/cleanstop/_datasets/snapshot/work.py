"""A snapshot as the work of a run. In order: the listing, the files, the snapshot's folder, and last the ref."""

from __future__ import annotations

import os
from collections.abc import AsyncGenerator, Sequence
from contextlib import suppress
from dataclasses import dataclass

from ..._core.errors import SourceError, add_note
from ..._core.locks import FileLock
from ..._core.signals import logger
from ..._core.threads import ThreadCall, run_io, run_to_completion
from ..._formats.names import Shape, quoted
from ..._formats.patterns import NameFilter
from ..._stores.hub.address import HubPath
from ..._stores.hub.replies import HubFile
from ..._stores.hub.settings import HubSettings
from ..._transfer.context import Context
from ..._transfer.copy.state import DownloadState
from ..._transfer.destination.folder import Destination
from ..._transfer.download.file import FileDownload
from ..._transfer.download.locking import LockedDownload
from ..._transfer.options import Options
from ..._transfer.planning.hub import connect, source_of
from ..._transfer.planning.items import Item
from ..._transfer.report import Result
from ..._transfer.run import Task
from ..._transfer.source import Source
from .layout import Layout, why_unsafe

_SMALL = 64 << 10  # keeping a part of such a file costs more than fetching it again
_LOCK_MODE = 0o664
_HUNG_AFTER = 30.0  # seconds in which the holder of a lock has written nothing


class Snapshot:
    """Its run fetches what is missing. ``commit`` then makes the snapshot visible."""

    was_removed = published = False

    def __init__(
        self, where: HubPath, wanted: NameFilter, layout: Layout, settings: HubSettings, options: Options
    ) -> None:
        self._where = self._pinned = where
        self._wanted = wanted
        self._layout = layout
        self._settings = settings
        self._forced = options.if_exists == "overwrite"
        self._destination = _SharedFolder(layout.dest, options)
        self._files: list[HubFile] = []
        self._missing: list[HubFile] = []
        self._by_name: dict[str, HubFile] = {}

    async def begin(self, context: Context) -> None:
        self._context = context
        if self._settings.offline:
            return await run_io(self._use_cache, "local_files_only or HF_HUB_OFFLINE is set")
        context.backends.hub.settings = self._settings
        client = await connect(context)
        try:
            self._pinned = await client.pin(self._where)
            tree = await run_io(self._layout.read_tree, self._pinned.revision)
            listed = await client.files(self._pinned) if tree is None or self._forced else None
        except SourceError as error:
            if self._forced or error.status == 404:
                raise
            return await self._fall_back(error)
        await run_io(self._plan, (tree or []) if listed is None else listed, is_new=listed is not None)

    async def _fall_back(self, error: SourceError) -> None:
        try:
            await run_io(self._use_cache, "the Hub cannot be read")
        except SourceError as absent:
            add_note(error, f"cleanstop: {absent}")
            raise error from error.__cause__
        logger.warning("using the copy of %s that was fetched earlier, since %s", self._where.url, error)

    def _use_cache(self, why: str) -> None:
        where, layout = self._where, self._layout
        commit = where.revision if where.is_pinned else layout.read_ref(where.revision)
        tree = None if commit is None else layout.read_tree(commit)
        lack = f"{where.url} is not in {layout.root}"
        if commit is not None and tree is not None:
            missing = layout.missing(commit, self._selected(tree))
            if missing:
                lack = f"{layout.folder(commit)} lacks {len(missing):,} of its files, such as {quoted(missing[0].path)}"
            is_whole = not missing and os.path.isdir(layout.folder(commit))
        else:  # older versions of their client keep no listing, so nothing can tell
            is_whole = commit is not None and layout.trusts_size and os.path.isdir(layout.folder(commit))
        if commit is None or not is_whole:
            raise SourceError(f"{lack}, and {why}. Call this again with access to the Hub.")
        self._pinned = where._replace(revision=commit)

    def _plan(self, tree: list[HubFile], *, is_new: bool) -> None:
        commit, layout = self._pinned.revision, self._layout
        self._files = files = self._selected(tree)
        if is_new:
            layout.write_tree(commit, tree)
        self._missing = files if self._forced else layout.missing(commit, files)
        # The largest first, so that the run does not end with one of them alone.
        self._by_name = {layout.name(file): file for file in sorted(self._missing, key=lambda file: -file.size)}
        if self._missing:
            layout.prepare()
            self._destination.open()

    def _selected(self, tree: list[HubFile]) -> list[HubFile]:
        files = [file for file in tree if self._wanted.matches(file.path)]
        if tree and not files:
            raise SourceError(self._wanted.nothing_matched(self._where.url, tree[0].path))
        for file in files:
            if why := why_unsafe(file.path):
                raise SourceError(
                    f"{self._where.url} has a file {quoted(file.path)}, which cannot be saved: {why}. "
                    "Leave it out with ignore_patterns."
                )
        return files

    async def batches(self) -> AsyncGenerator[list[Item]]:
        self._context.expect(len(self._by_name))
        yield [Item(self._source(file), name, None, file.size) for name, file in self._by_name.items()]

    def _source(self, file: HubFile) -> Source:
        if "/" in self._where.repo_id:
            return source_of(self._pinned, file)
        # An old name with no owner, which the Hub redirects, has no hf:// form.
        url = self._settings.endpoint + self._pinned._replace(path=file.path).content
        return Source(url, checksum=file.checksum, size=file.size, headers=self._settings.headers)

    def task(self, context: Context, item: Item) -> Task:
        assert item.name is not None
        file = self._by_name[item.name]
        shape = Shape(item.name)
        download = FileDownload(context, self._destination, item.source, file.path, shape)
        download.may_keep_partial = file.size > _SMALL
        if (path := self._layout.lock_path(file)) is None:
            return download if self._forced else LockedDownload(context, self._destination, download, shape)
        commit = None if self._forced else self._pinned.revision
        return _Locked(
            context, download, FileLock(path, mode=_LOCK_MODE), self._destination, self._layout, commit, file
        )

    async def check_present(self, results: Sequence[Result]) -> None:
        """``commit`` does that."""

    async def publish(self) -> None:
        """Only ``all_or_nothing`` calls this."""

    async def end(self, *, complete: bool) -> None:
        if self._destination.root:
            await run_to_completion(self._destination.close, complete=True)

    def commit(self) -> str | None:
        """The snapshot's folder, or None if another program has removed a file since it was fetched. Blocks."""
        commit, layout = self._pinned.revision, self._layout
        if (self._missing or not os.path.isdir(layout.folder(commit))) and not layout.publish(commit, self._missing):
            return None
        if not self._where.is_pinned:
            layout.write_ref(self._where.revision, commit)
        if self._files:
            layout.tidy(self._files)
        return layout.folder(commit)


class _SharedFolder(Destination):
    """A destination that other processes fill too, so what it held at the start may be out of date."""

    def __init__(self, path: str, options: Options) -> None:
        super().__init__(path, options)
        self.appeared: set[str] = set()

    def may_hold(self, path: str) -> bool:
        return path in self.appeared or super().may_hold(path)

    def forget_partials(self) -> None:
        self._partials = {}


@dataclass(slots=True, eq=False, repr=False)
class _Locked:
    """A download under huggingface_hub's lock. That only saves traffic, since each writer has its own temp file."""

    _context: Context
    _download: FileDownload
    _lock: FileLock
    _destination: _SharedFolder
    _layout: Layout
    _commit: str | None  # of the snapshot that may hold the file by now
    _file: HubFile
    result: Result | None = None

    @property
    def state(self) -> DownloadState | None:
        return self._download.state

    @property
    def resumed(self) -> int:
        return self._download.resumed

    async def run(self) -> None:
        source = self._download.source
        try:
            needed = await ThreadCall(self._try_lock, workers=self._context.disk_workers).result()
            if needed is None:
                await self._wait_for_lock()
                needed = await run_io(self._is_needed)
            if needed:
                await self._download.run()
            else:
                self.result = Result(source, None, "skipped", source.size, source.checksum)
        except Exception as error:
            self.result = Result(source, None, "failed", error=error)
        finally:
            self._lock.release()
            self.result = self.result or self._download.result

    def _try_lock(self) -> bool | None:
        """Whether the file is needed, or None if the lock is taken."""
        if not self._lock.try_acquire():
            return None
        if os.chmod in os.supports_fd:
            with suppress(OSError):  # whatever the umask: their client, run by another user, opens it for writing
                os.chmod(self._lock.fd, _LOCK_MODE)
        return self._is_needed()

    async def _wait_for_lock(self) -> None:
        before, now = None, await run_io(self._layout.activity, self._file)
        while now != before and not await self._lock.acquire(_HUNG_AFTER):
            before, now = now, await run_io(self._layout.activity, self._file)
        if not self._lock.held:
            logger.warning("going on without %s, whose holder has written nothing for a while", self._lock.path)
        self._destination.forget_partials()  # the holder may have left one

    def _is_needed(self) -> bool:
        if os.path.lexists(path := self._destination.path(self._layout.name(self._file))):
            self._destination.appeared.add(path)  # the download checks it, and is skipped if it is right
            return True
        # Where there are no symlinks, a blob is moved into the snapshot.
        return self._commit is None or not self._layout.holds(self._commit, self._file)
