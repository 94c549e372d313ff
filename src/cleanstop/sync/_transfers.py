"""The blocking transfers."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Self

import cleanstop

from .. import hub
from .._core.threads.portal import Portal
from ._wrapping import blocking_function, blocking_manager


class Run:
    """What ``sync.ingesting`` gives. Iterate it for each file's ``Result``.

    A result that has not been taken holds its slot, so a slow consumer slows the run down.

    Attributes:
        report: The results so far. It is live, and still right after Ctrl-C.
    """

    def __init__(self, portal: Portal, run: cleanstop.Run) -> None:
        self.report = run.report
        self._portal = portal
        self._run = run
        self._results = portal.iterate(run)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> cleanstop.Result:
        return next(self._results)

    @property
    def progress(self) -> cleanstop.Progress:
        """How far the run has come. Any thread may read it, also after the block."""
        return self._run.progress

    def wait(self) -> cleanstop.Report:
        """Let the run finish without looking at each result, and return the report.

        Raises:
            IngestError: A file failed, with ``errors="raise"``.
        """
        return self._portal.call(self._run.wait)


download = blocking_function(cleanstop.download)
ingest = blocking_function(cleanstop.ingest)
snapshot_download = blocking_function(hub.snapshot_download)
upload = blocking_function(cleanstop.upload)

ingesting = blocking_manager(cleanstop.ingesting, Run, AbstractContextManager[Run])
prefetching = blocking_manager(
    cleanstop.prefetching, Portal.iterate, AbstractContextManager[Iterator[cleanstop.Result]]
)
stream = blocking_manager(cleanstop.stream, Portal.iterate, AbstractContextManager[Iterator[bytes]])
