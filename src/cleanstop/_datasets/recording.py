"""``write_manifest``: finding the size and SHA-256 of each source of a finished run."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from .._core.errors import CleanstopError, add_note
from .._core.run import one_batch, run
from .._core.signals import logger
from .._core.threads import run_in_thread, run_io
from .._core.units import plural
from .._core.urls import scheme_of
from .._formats import checksums
from .._formats.manifests import stored
from .._stores.trust import Trust, origin_of, origins_of, shareable
from .._transfer.planning import names
from .._transfer.report import Report, Result
from .._transfer.settings import Choice, Placement, SessionSettings, Steps
from . import contents
from .streaming import streaming


class Recording:
    """Takes the keywords of ``ingest``, and the report of its complete run."""

    def __init__(self, keywords: Mapping[str, Any], report: Report) -> None:
        self._settings = SessionSettings.pick(keywords, progress=False, on_event=None)
        self._choice = Choice.pick(keywords)
        self._steps = Steps.pick(keywords)
        self._placement = Placement.pick(keywords)
        self._report = report
        self._results = [*report.done, *report.skipped]

    async def write(self, path: str) -> None:
        try:
            await run_io(self._check_apart, path)
            hashed = zip(self._results, await self._hashes(), strict=True)
            records = await run_in_thread(lambda: [self._record(result, *found) for result, found in hashed])
            await run_io(self._check_present)
            await run_io(stored.write, path, records)
        except Exception as error:
            add_note(error, f"cleanstop: the files are in, but {path} was not written")
            raise
        if await run_io(self._any_secret):
            self._note(
                f"passwords, tokens and signatures were left out of {path}. "
                "To fetch from it, give the login with headers=, store_options= or .netrc."
            )

    def _note(self, note: str) -> None:
        self._report._notes.append(note)
        logger.warning("%s", note)

    def _check_apart(self, path: str) -> None:
        if os.path.abspath(path) in {os.path.abspath(result.path or "") for result in self._results}:
            raise CleanstopError(f"{path} is one of the fetched files; give write_manifest another name")

    def _check_present(self) -> None:
        paths: list[Path] = [result.path for result in self._results if result.path]
        if gone := next((path for path in paths if not os.path.lexists(path)), None):
            raise CleanstopError(f"{gone} vanished during the run; run it again")

    def _any_secret(self) -> bool:
        urls = (url for each in self._results for url in (each.source.url, *each.source.mirrors))
        return any(shareable(url) not in (url, url.partition("#")[0].removesuffix("?")) for url in urls)

    async def _hashes(self) -> list[tuple[int, str]]:
        """The size and SHA-256 of each source."""
        known = await run_in_thread(lambda: [self._known(result) for result in self._results])
        unknown = [index for index, found in enumerate(known) if found is None]
        if unknown:
            self._note(f"{plural(len(unknown), 'source')} had to be read to hash: the files may have other bytes.")

        async def hash_source(index: int) -> None:
            digest = checksums.Digest(None)
            async with streaming(self._results[index].source, Steps(), self._settings) as chunks:
                async for chunk in chunks:
                    await run_io(digest.update, chunk)
            known[index] = digest.size, digest.checksum

        concurrency = 1 if self._settings.max_rate else self._settings.concurrency  # each stream has its own limit
        await run(one_batch(unknown), hash_source, concurrency=concurrency)
        return [found for found in known if found]

    def _name(self, result: Result) -> str:
        return names.name_of(result.source, self._choice.base_url, self._choice.keep_paths)

    def _known(self, result: Result) -> tuple[int, str] | None:
        """The source's size and SHA-256, if they can be had without reading it. Blocks."""
        source = result.source
        shape = self._steps.shape(self._name(result))
        size, checksum = (result.size, result.checksum) if result.checksum else (source.size, source.checksum)
        if size is not None and checksum and checksum.startswith("sha256:"):
            return size, checksum
        if shape.changes_bytes or shape.archive or result.path is None or (shape.sniff and result.path.is_dir()):
            return None
        unchecked = result.status == "skipped" and self._placement.if_exists == "skip"
        if unchecked and not (source.checksum and checksums.of_file(result.path, source.checksum).checksum == checksum):
            return None
        digest = checksums.of_file(result.path)
        return digest.size, digest.checksum

    def _record(self, result: Result, size: int, checksum: str) -> stored.Record:
        source = result.source
        name = self._name(result)
        places = (source.url, *source.mirrors)
        url, *mirrors = (shareable(place) if scheme_of(place) else os.path.abspath(place) for place in places)
        digits, shape = checksum.removeprefix("sha256:"), self._steps.shape(name)
        if shape.sniff and result.path is not None and result.path.is_dir():
            shape = shape._replace(archive="any")
        inside = None
        if (shape.archive or shape.codec) and result.path is not None:
            inside = contents.made_from({checksum, result.checksum, source.checksum}, str(result.path), shape)
            if inside is None:
                self._note(f"{result.path} may not be as it was fetched, so verify will not be able to check it.")
        trusted = None
        if source._homes is not None:
            trust = Trust(source._homes + origins_of(self._choice.base_url))
            trusted = tuple(place for place in (url, *mirrors) if trust.allows(origin_of(place)))
        # A stream has no URL, as when an index came from stdin.
        return stored.Record(
            None if source._stream else url, name, size, digits, tuple(mirrors), shape, source._last, inside, trusted
        )
