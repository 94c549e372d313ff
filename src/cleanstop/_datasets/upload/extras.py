"""The files at an upload's target that its source does not have."""

from __future__ import annotations

import os
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from ..._core.redact import redact
from ..._core.tasks import TaskGroup
from ..._core.threads import check_cancelled, run_io
from ..._disk.locks import retry_if_locked
from ..._formats.patterns import NameFilter
from ..._transfer.context import Context
from ..._transfer.options import Options
from ..._transfer.planning import remote
from .target import UploadTarget


class Extras:
    """Making one blocks. Raises ``ValueError`` where deleting cannot work, or would harm the source."""

    def __init__(self, source: str, target: UploadTarget, options: Options) -> None:
        if not os.path.isdir(source):
            raise ValueError("delete needs a folder to compare with, not a file or a glob; choose files with include")
        if target.http:
            raise ValueError("delete needs a cloud store or a local folder: an HTTP server's files cannot be listed")
        if target.local and Path(source).resolve().is_relative_to(Path(target.folder).resolve()):
            raise ValueError(f"delete would remove {source} itself, which is inside the target; choose another target")
        self._source, self._target = source, target
        self._filter = NameFilter(options.include, options.exclude)
        self._concurrency = options.concurrency

    async def find(self, context: Context, kept: Collection[str | None]) -> list[str]:
        """Their relative names. What ``include`` and ``exclude`` leave out is not among them."""
        if self._target.local:
            names = await run_io(self._local_names)
        else:
            listed = await remote.files_beneath(self._target.folder, context, lambda name: True, may_be_absent=True)
            names = [name for _, name, _ in listed]

        def is_extra(name: str) -> bool:
            check_cancelled()
            if name in kept or not self._filter.matches(name):
                return False
            own = f"{self._source}/{name}"  # it may be there in another case, or be new since the plan
            return os.path.isdir(own) or not os.path.lexists(own)

        return await run_io(lambda: sorted(filter(is_extra, names)))

    def _local_names(self) -> list[str]:
        """Links to folders are not followed, and other runs' temp files are left out."""
        top, names = self._target.folder, []
        for folder, subfolders, files in os.walk(top):
            check_cancelled()
            subfolders[:] = [name for name in subfolders if not name.startswith(".cleanstop-")]
            names += [Path(folder, name).relative_to(top) for name in files if not name.startswith(".cleanstop-")]
        return [name.as_posix() for name in names]

    def shown(self, name: str) -> str:
        return redact(self._target.url_of(name))

    async def delete(self, context: Context, names: list[str], deleted: list[str]) -> None:
        """Each is added to ``deleted`` once it is gone. The first failure stops the rest."""
        remaining = iter(names)

        async def work() -> None:
            for name in remaining:
                url = self._target.url_of(name)
                if self._target.local:
                    with suppress(FileNotFoundError):
                        await run_io(retry_if_locked, os.remove, url)
                else:
                    outlet = context.backends.outlet(url, [])
                    await context.request(outlet.host, outlet.label, outlet.remove)
                deleted.append(self.shown(name))

        async with TaskGroup() as group:
            for _ in range(min(self._concurrency, len(names))):
                group.start_soon(work)
