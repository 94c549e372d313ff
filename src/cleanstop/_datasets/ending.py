"""What follows a run in which no file has failed: the extras are deleted, and then the manifest is written."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from .._core.threads import run_io
from .._disk.target import StrPath, local_path
from .._transfer.destination.folder import Destination
from .._transfer.planning.plan import Plan
from .._transfer.settings import Choice, Placement
from .._transfer.transfers import Transfers

if TYPE_CHECKING:
    from .mirror import Mirror


class Ending:
    """Takes the keywords of ``ingest``, and checks them. ``place`` is the folder, or a prefix in a bucket."""

    def __init__(self, place: Destination | str, keywords: Mapping[str, Any]) -> None:
        choice = Choice.pick(keywords)
        manifest = keywords.get("write_manifest")
        self.mirror: Mirror | None = None
        self._place = place
        self._keywords = dict(keywords)
        self._deletes = choice.delete
        self._manifest = None if manifest is None else local_path(manifest, "write_manifest")
        if choice.delete and choice.world_size > 1:
            raise ValueError("delete needs a whole run, and a rank has only its share. Run it once more without ranks")
        if choice.delete and Placement.pick(keywords).all_or_nothing:
            raise ValueError("delete would find nothing: all_or_nothing makes the whole folder anew. Leave one out")
        if manifest is not None and choice.world_size > 1:
            raise ValueError("write_manifest needs world_size=1: a rank has only its share")
        if manifest is not None and isinstance(place, str):
            raise ValueError("write_manifest needs a local destination. Fetch into a folder, then upload that")

    async def check(self) -> None:
        """Before the run, so that hours of fetching do not end in a mistyped name."""
        if self._manifest is not None:
            assert isinstance(self._place, Destination)
            await run_io(check_manifest_path, self._manifest, self._place.shown)

    def follow(self, plan: Plan) -> None:
        """With a marker, there is a plan only once that has been read."""
        if self._deletes:
            from .mirror import Mirror

            self.mirror = Mirror(self._place, plan.expander)

    async def run(self, transfers: Transfers) -> None:
        if self.mirror is not None:
            await self.mirror.delete(transfers)
        if self._manifest is not None and not transfers.report.failed:
            from .recording import Recording

            await Recording(self._keywords, transfers.report).write(self._manifest)


def check_manifest_path(path: str, dest: StrPath) -> None:
    """Blocks."""
    folder = os.path.dirname(os.path.abspath(path))
    if os.path.basename(path) == "" or path == "-" or os.path.isdir(path):
        raise ValueError("write_manifest needs the name of a file")
    if not os.path.isdir(folder) and folder != os.path.abspath(dest):
        raise ValueError(f"write_manifest has no folder {os.path.dirname(path)} to write in; create it first")
