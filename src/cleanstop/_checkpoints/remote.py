"""Changes to the remote: send a checkpoint, fetch one, and remove old ones.

A bucket has no rename. So ``NAME.cleanstop-pending`` lies beside a folder while that is filled or emptied, and proves
it ours though it has no marker. Invariant: no file changes in a folder that has a marker.

Each operation has a session of its own, since hours of training may lie between two.
"""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

import anyio

from .. import fs
from .._core.errors import ChecksumError, SourceError, explain
from .._core.run import one_batch
from .._core.tasks import reraise
from .._core.threads import run_io
from .._core.urls import is_local
from .._disk.locks import CLEANUP_GRACE
from .._formats.names import Shape
from .._stores.local import LocalStore
from .._stores.retries import gave_up
from .._transfer.destination.folder import Destination
from .._transfer.fetch import fetch_file
from .._transfer.marker import Marker
from .._transfer.planning.items import Item
from .._transfer.put import HashedFile, put
from .._transfer.report import IngestError, Result
from .._transfer.settings import Placement
from .._transfer.source import Source
from .._transfer.transfers import Transfers, finish, transferring
from .catalog import NO_MARKER, BucketCatalog, FolderCatalog, catalog_at, with_catalog
from .folder import create_folder
from .layout import MARKER, NAME, StepFolder, name_of, step_of
from .retention import Retention
from .settings import CheckpointSettings

_PENDING = ".cleanstop-pending"


class Remote:
    """The bucket or folder that a run's checkpoints are copied to. It has no other writer."""

    def __init__(self, location: str, settings: CheckpointSettings, retention: Retention) -> None:
        self.location = location
        self.settings = settings
        self.retention = retention
        self.placement = Placement(if_exists="overwrite", min_free=settings.min_free)
        # The names that each step has had. None until the remote is known to hold nothing unfinished.
        self.names_by_step: defaultdict[int, set[str]] | None = None

    async def entries(self) -> list[StepFolder]:
        return await with_catalog(self.location, self.settings.session, lambda catalog: catalog.entries())

    async def fetch(self, entry: StepFolder, folder: Path) -> str | None:
        """Put its files, verified, in ``folder``. Returns what is wrong with it, or None."""
        try:
            await self._transfer(lambda transfers: _copy_to_folder(transfers, entry, folder, self.placement))
        except IngestError as error:
            cause = error.__cause__ or error
        else:
            return None
        if isinstance(cause, ChecksumError) or (isinstance(cause, SourceError) and cause.status == 404):
            return explain(cause)
        # A file that cannot be read may be missing, which is damage, or only locked, which is not.
        if is_local(self.location) and (problem := await FolderCatalog(self.location).verify(entry)):
            return problem
        reraise(cause)

    async def send(self, local: StepFolder, *, only_if_best: bool, hurried: Callable[[], bool]) -> None:
        """Upload a local checkpoint unless it is there, and then remove the expired ones."""

        async def update(transfers: Transfers) -> None:
            await _RemoteUpdate(self, transfers, local).run(only_if_best=only_if_best, hurried=hurried)

        try:
            await self._transfer(update)
        except IngestError as error:
            if _may_be_damage(error.__cause__) and (problem := await FolderCatalog(self.settings.dir).verify(local)):
                raise _damaged(local, problem) from None
            raise

    async def _transfer(self, work: Callable[[Transfers], Awaitable[None]]) -> None:
        await finish(transferring(work, self.settings.session, "raise", self.placement))


class _RemoteUpdate:
    """Brings the remote up to date with one local checkpoint."""

    def __init__(self, remote: Remote, transfers: Transfers, local: StepFolder) -> None:
        self._remote = remote
        self._retention = remote.retention
        self._lock_timeout = remote.settings.lock_timeout
        self._transfers = transfers
        self._session = transfers.session
        self._catalog = catalog_at(remote.location, transfers.session)
        self._is_folder = is_local(remote.location)
        self._local = local
        self._names: set[str] = set()  # that its step has had in the remote

    async def run(self, *, only_if_best: bool, hurried: Callable[[], bool]) -> None:
        names_by_step = self._remote.names_by_step
        self._remote.names_by_step = None  # a failure may leave something unfinished
        if names_by_step is None:
            names_by_step = await self._survey()
        self._names = names_by_step[self._local.step]
        await self._update(only_if_best=only_if_best, hurried=hurried)
        self._remote.names_by_step = names_by_step

    async def _survey(self) -> defaultdict[int, set[str]]:
        if self._is_folder:
            await run_io(create_folder, self._remote.location, self._lock_timeout)
        names_by_step = defaultdict[int, set[str]](set)
        names = await self._catalog.names()
        await self._remove_unfinished(names)
        for name in filter(NAME.fullmatch, names):
            names_by_step[step_of(name)].add(name)
        return names_by_step

    async def _update(self, *, only_if_best: bool, hurried: Callable[[], bool]) -> None:
        local = self._local
        rivals = await self._rivals()
        if only_if_best and self._retention.best([*rivals, local]) != local:
            return
        if not any(entry.inventory == local.inventory for entry in self._retention.whole(rivals)):
            name = await self._upload()
            usual = name_of(local.step)
            if name != usual:
                # An earlier save of the step has the usual name. Once that is gone, a second copy can take it.
                await self._remove_expired()
                if not hurried() and await self._catalog.is_free(usual):
                    await self._upload()
        await self._remove_expired()

    async def _rivals(self) -> list[StepFolder]:
        """The remote's checkpoints that this one may replace, or be replaced by."""
        if self._retention.keeps_all:
            return [await self._catalog.entry(name) for name in sorted(self._names)]
        return await self._catalog.entries()

    async def _upload(self) -> str:
        """Returns the name that it got."""
        name = await self._free_name()
        self._names.add(name)
        location = self._catalog.join(name)
        try:
            await self._write_marker(location + _PENDING)
            if isinstance(self._catalog, BucketCatalog):
                await self._transfers.run(one_batch(_items(self._local)), partial(self._put, location))
            else:
                await _copy_to_folder(self._transfers, self._local, Path(location), self._remote.placement)
            await self._write_marker(f"{location}/{MARKER}")
            await self._remove_marker(location + _PENDING)
        except BaseException:
            with anyio.move_on_after(CLEANUP_GRACE, shield=True), suppress(Exception):  # or the next upload does it
                await self._remove_unfinished([name + _PENDING])
            raise
        return name

    async def _free_name(self) -> str:
        usual = name_of(self._local.step)
        name = usual
        number = 0
        while not await self._catalog.is_free(name):
            number += 1
            name = f"{usual}.{number}"
        return name

    async def _put(self, prefix: str, item: Item) -> Result:
        source = item.source
        url = f"{prefix}/{item.name}"
        content = HashedFile(source)
        await run_io(content.measure)
        self._require_intact(item, content)
        result = await put(self._session, source, content, self._session.stores.at(url), url)
        self._require_intact(item, content)  # a file that changes on the way is measured again
        return result

    def _require_intact(self, item: Item, content: HashedFile) -> None:
        if content.checksum != item.source.checksum:
            problem = f"{item.name} does not have the checksum it was saved with"
            raise _damaged(self._local, problem)

    async def _remove_expired(self) -> None:
        for entry in self._retention.expired(await self._rivals()):
            if self._is_folder and await run_io(os.path.islink, entry.location):
                continue  # the user made it
            await self._write_marker(entry.location + _PENDING)  # only its name matters
            await self._remove_marker(f"{entry.location}/{MARKER}")
            await self._remove_folder(entry.location)
            await self._remove_marker(entry.location + _PENDING)

    async def _remove_unfinished(self, names: list[str]) -> None:
        """Remove what an upload or a removal left, for each pending marker among ``names``."""
        for pending in names:
            name = pending.removesuffix(_PENDING)
            if name == pending or not NAME.fullmatch(name):
                continue
            entry = await self._catalog.entry(name)
            if entry.problem == NO_MARKER:
                await self._remove_folder(entry.location)
            await self._remove_marker(self._catalog.join(pending))

    async def _write_marker(self, url: str) -> None:
        assert self._local.inventory is not None
        # No floor for free space: on a full disk, it takes a marker to remove anything.
        store = LocalStore(min_free=None) if self._is_folder else None
        await Marker(self._session, url, store=store).write(self._local.inventory.encode())

    async def _remove_marker(self, url: str) -> None:
        if self._is_folder:
            await fs.remove(url, missing_ok=True, lock_timeout=self._lock_timeout)
        else:
            await Marker(self._session, url).remove()

    async def _remove_folder(self, url: str) -> None:
        if isinstance(self._catalog, BucketCatalog):
            with suppress(FileNotFoundError):
                await self._catalog.folders.rmtree(url, None)
        else:
            await fs.rmtree(url, missing_ok=True, lock_timeout=self._lock_timeout)


def _may_be_damage(error: BaseException | None) -> bool:
    """Could a local file be to blame? A refusal or an outage is not worth reading a whole checkpoint for."""
    if isinstance(error, SourceError):
        return error.status is None and not gave_up(error)
    return isinstance(error, ChecksumError)


def _damaged(local: StepFolder, problem: str) -> ChecksumError:
    return ChecksumError(f"{local.location} is damaged: {problem}. Check the disk, and save again.")


def _items(entry: StepFolder) -> list[Item]:
    """A checkpoint's files, each with the size and checksum that it must have."""
    assert entry.inventory is not None
    items = []
    for file in entry.inventory.files:
        url = Path(entry.location, file.path) if is_local(entry.location) else f"{entry.location}/{file.path}"
        source = Source(url, checksum=f"sha256:{file.sha256}", size=file.size)
        items.append(Item(source, file.path, size=file.size))
    return items


async def _copy_to_folder(transfers: Transfers, entry: StepFolder, folder: Path, placement: Placement) -> None:
    destination = Destination(folder, placement)

    async def fetch(item: Item) -> Result:
        assert item.name is not None
        return await fetch_file(transfers.session, destination, item.source, Shape(item.name))

    earlier = len(transfers.report.done)  # one update may upload twice
    async with destination.opened(transfers.report):
        await transfers.run(one_batch(_items(entry)), fetch)
        # No marker may vouch for a file that has vanished.
        await run_io(destination.check_present, transfers.report.done[earlier:])
