"""Fetch a snapshot. In order: the listing, the files, the snapshot's folder, and last the ref."""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Literal, TypeAlias

from .._core.errors import SourceError, add_note
from .._core.locks import FileLock
from .._core.run import one_batch
from .._core.signals import logger
from .._core.threads import run_io
from .._formats.names import Shape, quoted
from .._formats.patterns import NameFilter
from .._stores.hub.address import HubPath
from .._stores.hub.replies import HubFile
from .._stores.hub.settings import HubSettings
from .._transfer.destination.folder import Destination
from .._transfer.fetch import fetch_file
from .._transfer.planning.hub import connect, source_of
from .._transfer.planning.items import Item
from .._transfer.planning.names import Names
from .._transfer.report import Result
from .._transfer.session import CallSession
from .._transfer.settings import Placement
from .._transfer.single_flight import Flights
from .._transfer.source import Source
from .._transfer.transfers import Transfers
from .snapshot_layout import Layout, why_unsafe

_SMALL = 64 << 10  # keeping a part of such a file costs more than fetching it again
_LOCK_MODE = 0o664


_Whereabouts: TypeAlias = Literal["blob", "snapshot", "nowhere"]


class Snapshot:
    """``fetch`` gets what is missing. ``commit`` then makes the snapshot visible."""

    def __init__(
        self, where: HubPath, wanted: NameFilter, layout: Layout, settings: HubSettings, placement: Placement
    ) -> None:
        self._where = self._pinned = where
        self._wanted = wanted
        self._layout = layout
        self._settings = settings
        self._forced = placement.if_exists == "overwrite"
        self._destination = Destination(layout.dest, placement)
        self._files: list[HubFile] = []
        self._missing: list[HubFile] = []
        self._by_name: dict[str, HubFile] = {}

    async def fetch(self, transfers: Transfers) -> None:
        session = transfers.session
        await self._list(session)
        session.tally.expect(len(self._by_name))
        if not self._missing:
            return
        items = [Item(self._source(file), name, None, file.size) for name, file in self._by_name.items()]
        async with self._destination.opened(), Flights(session, self._destination).beating() as flights:
            await transfers.run(one_batch(items), partial(self._fetch_file, session, flights))

    async def _list(self, session: CallSession) -> None:
        if self._settings.offline:
            return await run_io(self._use_cache, "local_files_only or HF_HUB_OFFLINE is set")
        session.stores.hub_store.hub.settings = self._settings
        client = await connect(session)
        try:
            self._pinned = await client.pin(self._where)
            tree = await run_io(self._layout.read_tree, self._pinned.revision)
            listed = await client.files(self._pinned) if tree is None or self._forced else None
        except SourceError as error:
            # A refusal is an answer. And once the Hub has named another commit, the earlier one is known to be old.
            if self._forced or error.status in (401, 403, 404) or await run_io(self._has_moved):
                raise
            return await self._fall_back(error)
        await run_io(self._plan, (tree or []) if listed is None else listed, is_new=listed is not None)

    def _has_moved(self) -> bool:
        return self._pinned != self._where and self._layout.read_ref(self._where.revision) != self._pinned.revision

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
        is_whole = False
        if commit is not None and tree is not None:
            missing = layout.missing(commit, self._selected(tree))
            if missing:
                lack = f"{layout.folder(commit)} lacks {len(missing):,} of its files, such as {quoted(missing[0].path)}"
            is_whole = not missing and os.path.isdir(layout.folder(commit))
        elif commit is not None and os.path.isdir(layout.folder(commit)):  # as after their hf_hub_download
            lack = f"{layout.folder(commit)} came with no list of its files, so it may lack some"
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
            self._refuse_clashes(files)
            layout.prepare()

    def _refuse_clashes(self, files: list[HubFile]) -> None:
        """The folder's disk, or a link in it, may make two names one."""
        taken = Names(self._layout.folder(self._pinned.revision))
        try:
            for file in files:
                taken.claim(file.path, self._source(file))
        except SourceError as error:
            raise SourceError(f"{error._problem} Leave one out with ignore_patterns.") from None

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

    def _source(self, file: HubFile) -> Source:
        if "/" in self._where.repo_id:
            return source_of(self._pinned, file)
        # An old name with no owner, which the Hub redirects, has no hf:// form.
        url = self._settings.endpoint + self._pinned._replace(path=file.path).content
        return Source(url, checksum=file.checksum, size=file.size, headers=self._settings.headers)

    async def _fetch_file(self, session: CallSession, flights: Flights, item: Item) -> Result:
        source, name = item.source, item.name
        assert name is not None
        file = self._by_name[name]
        resumable = file.size > _SMALL
        fetch = partial(
            fetch_file, session, self._destination, source, Shape(name), name=file.path, resumable=resumable
        )
        lock_path = self._layout.lock_path(file)
        if lock_path is None:
            if self._forced:
                return await fetch()
            return await flights.fetch_file(source, Shape(name), name=file.path, resumable=resumable)

        lock = _HubLock(lock_path, partial(self._layout.activity, file), partial(self._look, file))

        async def fetch_if_needed() -> Result:
            found = lock.found or await run_io(self._look, file)
            if found == "snapshot":
                return Result(source, None, "skipped", source.size, source.checksum)
            return await fetch(looks=found == "blob")

        return await flights.single_flight(name, source, fetch_if_needed, lock=lock)

    def _look(self, file: HubFile) -> _Whereabouts:
        """Where another process may have put the file since the plan. Blocks."""
        if os.path.lexists(self._destination.path(self._layout.name(file))):
            return "blob"  # the download checks it, and is skipped if it is right
        # Where there are no symlinks, a blob is moved into the snapshot.
        return "snapshot" if not self._forced and self._layout.holds(self._pinned.revision, file) else "nowhere"

    def commit(self) -> str | None:
        """The snapshot's folder, or None if another program has removed a file since it was fetched. Blocks."""
        commit, layout = self._pinned.revision, self._layout
        has_news = self._missing or not os.path.isdir(layout.folder(commit))
        if has_news and not layout.publish(commit, self._missing, overwrite=self._forced):
            return None
        if self._missing and not all(os.path.isfile(layout.path(commit, file)) for file in self._files):
            return None
        if not self._where.is_pinned:
            layout.write_ref(self._where.revision, commit)
        if self._files:
            layout.tidy(self._files)
        return layout.folder(commit)


class _HubLock:
    """huggingface_hub's lock on a blob. Its holder gives no heartbeat, so what it writes stands for one."""

    patience = 3  # times ours
    found: _Whereabouts | None = None  # looked up along with the lock, which spares a trip to a thread

    def __init__(self, path: str, activity: Callable[[], object], look: Callable[[], _Whereabouts]) -> None:
        self._lock = FileLock(path, mode=_LOCK_MODE)
        self._activity = activity
        self._look = look

    def try_acquire(self) -> bool:
        if not (self._lock.held or self._lock.try_acquire()):
            return False
        if os.chmod in os.supports_fd:
            with suppress(OSError):  # whatever the umask: their client, run by another user, opens it for writing
                os.chmod(self._lock.fd, _LOCK_MODE)
        self.found = self._look()
        return True

    def last_beat(self) -> object:
        return None if self._lock.try_acquire() else self._activity()

    def beat(self) -> None:
        pass

    def release(self) -> None:
        self._lock.release()
