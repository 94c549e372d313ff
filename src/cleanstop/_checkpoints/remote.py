"""Changes to the remote: send a checkpoint, fetch one, and remove old ones.

A bucket has no rename. So ``NAME.cleanstop-pending`` lies beside a folder while that is filled or emptied, and proves
it ours though it has no marker. Invariant: no file changes in a folder that has a marker.

One writer at a time may change it: the one that its record names. A later writer takes over by writing its own name.

Each operation has a session of its own, since hours of training may lie between two.
"""

from __future__ import annotations

import os
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import anyio

from .. import fs
from .._core.errors import ChecksumError, CleanstopError, ManifestError, SourceError, explain
from .._core.redact import redact
from .._core.run import one_batch
from .._core.tasks import reraise
from .._core.threads import run_io
from .._core.urls import is_local
from .._disk.locks import CLEANUP_GRACE, retry_if_locked
from .._formats.names import Shape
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
from .catalog import NO_MARKER, BucketCatalog, Contents, FolderCatalog, catalog_at, with_catalog, write_small_file
from .changes import Suspects
from .folder import create_folder, sweep
from .holdings import Holdings
from .layout import (
    MARKER,
    NAME,
    RECORD,
    Inventory,
    Lineage,
    Rollback,
    RunRecord,
    StepFolder,
    name_of,
    new_writer,
    newest_first,
)
from .lineage import Membership, has_strayed, is_of
from .settings import CheckpointSettings

_PENDING = ".cleanstop-pending"


class Remote:
    """The bucket or folder that a run's checkpoints are copied to."""

    def __init__(self, location: str, settings: CheckpointSettings) -> None:
        self.location = location
        self.settings = settings
        self.membership = Membership(settings)
        self.placement = Placement(if_exists="overwrite", min_free=settings.min_free)
        self.holdings = Holdings(settings.retention)
        self.suspects = Suspects()
        self.is_surveyed = False  # ``holdings`` is up to date, and nothing is unfinished
        self.rollbacks: frozenset[Rollback] = frozenset()  # the local folder's, which the remote must learn of
        self.may_claim = False  # the block has saved. Until then it only adds what the remote lacks
        self.may_delete = False
        self.writer = new_writer()
        self.has_claimed = False
        self.was_seen = False  # the block knew of its checkpoints before it saved
        self.run_at_home: Lineage | None = None  # the local folder's, if an earlier job has used this remote
        self._first_record: RunRecord | None = None

    async def contents(self) -> Contents:
        contents = await with_catalog(self.location, self.settings.session, lambda catalog: catalog.contents())
        self._first_record = self._first_record or contents.record
        return contents

    async def entry(self, name: str) -> StepFolder:
        return await with_catalog(self.location, self.settings.session, lambda catalog: catalog.entry(name))

    async def require_mounted(self) -> None:
        """A folder that is not mounted looks like an empty one. Raise where it cannot be just that."""
        if is_local(self.location):
            await run_io(self._require_mounted)

    def _require_mounted(self) -> None:
        folder = Path(self.location)
        run = self.run_at_home
        if run is None:
            # We make the local folder's parents ourselves, so a missing one of those tells nothing.
            if not (folder.parent.exists() or Path(self.settings.dir).is_relative_to(folder.parent)):
                raise CleanstopError(
                    f"{folder.parent} is not there, so the remote {folder} may hold checkpoints that cannot be seen. "
                    "Check that it is mounted. For a new remote, create that parent folder first."
                )
            return
        with suppress(FileNotFoundError):
            names = retry_if_locked(os.listdir, folder)
            if self.settings.run_id is not None or RECORD in names or any(map(NAME.fullmatch, names)):
                return
        raise CleanstopError(
            f"{folder} holds nothing of the run in {self.settings.dir}, whose remote it is. Check that it is mounted. "
            f"To fill it anew, create the folder and pass run_id={run.id!r}."
        )

    async def prepare(self) -> None:
        """Before a checkpoint first names a folder as its remote, so that a kill does not make that look unmounted."""
        if is_local(self.location):
            await run_io(self._prepare)

    def _prepare(self) -> None:
        record = os.path.join(self.location, RECORD)
        with suppress(OSError, CleanstopError):  # an outage must not cost a checkpoint. The first upload reports it
            if not os.path.lexists(record):
                self._require_mounted()
                create_folder(self.location, self.settings.lock_timeout)
                write_small_file(record, RunRecord().encode(), overwrite=False)

    def check_turn(self, record: RunRecord) -> None:
        """Raise if a later writer has the remote. The one that had it when we first looked is earlier, by any clock."""
        self._first_record = self._first_record or record
        if record.writer is None and self.has_claimed:
            raise CleanstopError(
                f"{redact(self.location)} has vanished or was emptied. Check that it is mounted; each save tries again."
            )
        if record.writer in (None, self.writer):
            return
        if self.has_claimed or (record.writer != self._first_record.writer and str(record.writer) > self.writer):
            raise CleanstopError(
                f"Another job has taken over {redact(self.location)}, or rolled it back, so this one uploads no more. "
                "Stop this one if it is a leftover; give each experiment a remote of its own."
            )

    def needs(self, local: StepFolder) -> bool:
        return not self.is_surveyed or (not self.holdings.copies_of(local) and self.holdings.would_keep(local))

    async def roll_back(self, target: StepFolder, rollback: Rollback) -> None:
        """Record it, in one write. The remote gets ``target`` first, if it lacks a whole copy."""

        async def record(transfers: Transfers) -> None:
            await _RemoteUpdate(self, transfers, target).roll_back(rollback)

        await self._transfer(record)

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

    async def send(self, local: StepFolder, *, hurried: Callable[[], bool]) -> None:
        """Upload a local checkpoint if the remote needs it, and then remove the expired ones."""

        async def update(transfers: Transfers) -> None:
            await _RemoteUpdate(self, transfers, local).run(hurried)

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
        self._holdings = remote.holdings
        self._lock_timeout = remote.settings.lock_timeout
        self._transfers = transfers
        self._session = transfers.session
        self._catalog = catalog_at(remote.location, transfers.session, remote.suspects)
        self._is_folder = is_local(remote.location)
        self._local = local

    async def run(self, hurried: Callable[[], bool]) -> None:
        await self._begin()
        local = self._local
        is_needed = self._remote.needs(local)
        self._remote.is_surveyed = False  # a failure may leave something unfinished
        name = await self._upload() if is_needed else None
        await self._remove_expired()
        # An earlier save of the step had the usual name. Once that is gone, a second copy can take it.
        if name not in (None, name_of(local.step)) and not hurried() and await self._is_free(name_of(local.step)):
            await self._upload()
            await self._remove_expired()
        self._remote.is_surveyed = True

    async def roll_back(self, rollback: Rollback) -> None:
        await self._begin()
        self._remote.is_surveyed = False
        await self._holdings.check(self._catalog, self._holdings.copies_of(self._local))
        if not self._holdings.copies_of(self._local):
            await self._upload()
        await self._claim(await self._catalog.record(), rollback)

    async def _is_free(self, name: str) -> bool:
        return self._remote.may_delete and await self._catalog.is_free(name)

    async def _begin(self) -> None:
        remote = self._remote
        record = await self._catalog.record()
        if remote.is_surveyed and (record.writer == remote.writer or not remote.may_claim):
            return
        remote.is_surveyed = False
        if remote.has_claimed:
            remote.check_turn(record)
        await remote.require_mounted()
        entries = await self._catalog.entries()
        run = remote.membership.to_read([self._local], entries)
        ours = newest_first(entry for entry in entries if is_of(run, entry) and not record.undoes(entry))
        if ours and not remote.was_seen and has_strayed(self._local, ours[0]):
            raise CleanstopError(
                f"{redact(remote.location)} has step {ours[0].step} from another job of this run, which this one has "
                "not restored, so it uploads nothing. Start it again, and load latest() first."
            )
        if self._is_folder:
            await run_io(create_folder, remote.location, self._lock_timeout)
            await run_io(sweep, remote.location)
        if remote.may_claim:
            record = await self._claim(record)
        await self._remove_unfinished(await self._catalog.names())
        self._holdings.reset(entry for entry in entries if is_of(run, entry) and not record.undoes(entry))
        remote.is_surveyed = True

    async def _claim(self, record: RunRecord, *rollbacks: Rollback) -> RunRecord:
        self._remote.check_turn(record)
        claimed = RunRecord(self._remote.writer, record.rollbacks.union(self._remote.rollbacks, rollbacks))
        if claimed != record:
            await self._catalog.write(RECORD, claimed.encode())
        self._remote.has_claimed = True
        return claimed

    async def _check_turn(self) -> None:
        if self._remote.has_claimed:
            self._remote.check_turn(await self._catalog.record())

    async def _upload(self) -> str:
        """Returns the name that it got."""
        assert self._local.inventory is not None
        name = await self._free_name()
        location = self._catalog.join(name)
        unusual_name = None if name == name_of(self._local.step) else name
        inventory = replace(self._local.inventory, name=unusual_name, fetched_by=None)
        try:
            await self._catalog.write(name + _PENDING, inventory.encode())
            if isinstance(self._catalog, BucketCatalog):
                await self._transfers.run(one_batch(_items(self._local)), partial(self._put, location))
            else:
                await _copy_to_folder(self._transfers, self._local, Path(location), self._remote.placement)
            await self._check_turn()
            await self._catalog.write(f"{name}/{MARKER}", inventory.encode())
            await self._remove_marker(location + _PENDING)
        except BaseException:
            with anyio.move_on_after(CLEANUP_GRACE, shield=True), suppress(Exception):  # or the next upload does it
                await self._check_turn()  # the writer after us may be filling that very folder
                await self._remove_unfinished([name + _PENDING])
            raise
        self._holdings.add_afresh(StepFolder(location, inventory.step, inventory))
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
        await content.measure(self._session, item.size)
        self._require_intact(item, content)
        result = await put(self._session, source, content, self._session.stores.at(url), url)
        self._require_intact(item, content)  # a file that changes on the way is measured again
        return result

    def _require_intact(self, item: Item, content: HashedFile) -> None:
        if content.checksum != item.source.checksum:
            problem = f"{item.name} does not have the checksum it was saved with"
            raise _damaged(self._local, problem)

    async def _remove_expired(self) -> None:
        if not self._remote.may_delete:
            return
        expired = await self._holdings.expired(self._catalog, self._local.step)
        if expired:
            await self._check_turn()
        for entry in expired:
            await self._catalog.write(entry.name + _PENDING, b"\n")  # only its name matters
            await self._remove_marker(f"{entry.location}/{MARKER}")
            await self._remove_folder(entry.location)
            await self._remove_marker(entry.location + _PENDING)
            self._holdings.drop(entry)
            self._remote.suspects.forget(entry)

    async def _remove_unfinished(self, names: list[str]) -> None:
        """Remove what an upload or a removal left, for each pending marker among ``names``."""
        for pending in names:
            name = pending.removesuffix(_PENDING)
            if name == pending or not NAME.fullmatch(name):
                continue
            if not await self._is_of_this_save(pending):
                if not self._remote.may_claim:  # its writer may be alive
                    continue
                self._holdings.distrusted.add(name)  # the writer before us may still have been filling it
            entry = await self._catalog.entry(name)
            if entry.problem == NO_MARKER:
                await self._remove_folder(entry.location)
            await self._remove_marker(self._catalog.join(pending))

    async def _is_of_this_save(self, pending: str) -> bool:
        with suppress(ManifestError):
            return Inventory.decode(await self._catalog.read(pending) or b"", self._local.step) == self._local.inventory
        return False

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
