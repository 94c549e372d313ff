"""``fetch --write-manifest``: finding the size and SHA-256 of each source of a finished run."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import click

import cleanstop

from .._core.errors import CleanstopError
from .._core.run import one_batch, run
from .._core.units import plural
from .._core.urls import scheme_of
from .._formats import checksums
from .._formats.manifests import stored
from .._stores.trust import Trust, origin_of, origins_of, shareable
from .._transfer.planning import names
from .._transfer.report import Report, Result
from . import contents, output
from .flags import Parts

_STREAM_KEYWORDS = ("headers", "trusted_hosts", "retry", "engine", "max_rate", "store_options", "allow_placeholders")


def check_target(path: str, dest: str) -> None:
    """Before the run, so that hours of fetching do not end in a mistyped name."""
    folder = os.path.dirname(os.path.abspath(path))
    if path in ("", "-") or os.path.isdir(path):
        raise click.UsageError("--write-manifest needs the name of a file")
    if not os.path.isdir(folder) and folder != os.path.abspath(dest):
        raise click.UsageError(f"--write-manifest: there is no folder {os.path.dirname(path)}; create it first")


async def record(path: str, report: Report, keywords: dict[str, Any], *, quiet: bool) -> None:
    parts, results = Parts(keywords), [*report.done, *report.skipped]
    if os.path.abspath(path) in {os.path.abspath(result.path or "") for result in results}:
        raise CleanstopError(f"{path} is one of the fetched files; give --write-manifest another name")
    known = await cleanstop.run_in_thread(lambda: [_known(result, parts) for result in results])
    unknown = [index for index, found in enumerate(known) if found is None]
    if unknown and not quiet:
        output.say(f"Reading {plural(len(unknown), 'source')} to hash: the files on disk may not have the same bytes.")

    async def hash_source(index: int) -> None:
        digest = checksums.Digest(None)
        given = {name: keywords[name] for name in _STREAM_KEYWORDS if name in keywords}
        async with cleanstop.stream(results[index].source, **given) as chunks:
            async for chunk in chunks:
                await cleanstop.run_in_thread(digest.update, chunk)
        known[index] = digest.size, digest.checksum

    concurrency = 1 if parts.session.max_rate else parts.session.concurrency  # each stream has its own limit
    await run(one_batch(unknown), hash_source, concurrency=concurrency)
    records = await cleanstop.run_in_thread(
        lambda: [_record(result, parts, *found) for result, found in zip(results, known, strict=True) if found]
    )
    if gone := await cleanstop.run_in_thread(_first_missing, results):
        raise CleanstopError(f"{gone} vanished during the run; run it again")
    await cleanstop.run_in_thread(stored.write, path, records)
    if await cleanstop.run_in_thread(_any_secret, results):
        output.say(
            f"note: passwords, tokens and signatures were left out of {path}. "
            "To fetch from it, give the login with -H, --store-option or .netrc."
        )


def _any_secret(results: list[Result]) -> bool:
    urls = (url for each in results for url in (each.source.url, *each.source.mirrors))
    return any(shareable(url) not in (url, url.partition("#")[0].removesuffix("?")) for url in urls)


def _first_missing(results: list[Result]) -> Path | None:
    return next((each.path for each in results if each.path and not os.path.lexists(each.path)), None)


def _known(result: Result, parts: Parts) -> tuple[int, str] | None:
    """The source's size and SHA-256, if they can be had without reading it. Blocks."""
    source = result.source
    shape = parts.steps.shape(names.name_of(source, parts.choice.base_url, parts.choice.keep_paths))
    size, checksum = (result.size, result.checksum) if result.checksum else (source.size, source.checksum)
    if size is not None and checksum and checksum.startswith("sha256:"):
        return size, checksum
    if shape.changes_bytes or shape.archive or result.path is None or (shape.sniff and result.path.is_dir()):
        return None
    unchecked = result.status == "skipped" and parts.placement.if_exists == "skip"
    if unchecked and not (source.checksum and checksums.of_file(result.path, source.checksum).checksum == checksum):
        return None
    digest = checksums.of_file(result.path)
    return digest.size, digest.checksum


def _record(result: Result, parts: Parts, size: int, checksum: str) -> stored.Record:
    source = result.source
    name = names.name_of(source, parts.choice.base_url, parts.choice.keep_paths)
    places = (source.url, *source.mirrors)
    url, *mirrors = (shareable(place) if scheme_of(place) else os.path.abspath(place) for place in places)
    digits, shape = checksum.removeprefix("sha256:"), parts.steps.shape(name)
    if shape.sniff and result.path is not None and result.path.is_dir():
        shape = shape._replace(archive="any")
    inside = None
    if (shape.archive or shape.codec) and result.path is not None:
        inside = contents.made_from({checksum, result.checksum, source.checksum}, str(result.path), shape)
        if inside is None:
            output.say(f"note: {result.path} may not be as it was fetched, so verify will not be able to check it.")
    trusted = None
    if source._homes is not None:
        trust = Trust(source._homes + origins_of(parts.choice.base_url))
        trusted = tuple(place for place in (url, *mirrors) if trust.allows(origin_of(place)))
    # An index that came from stdin has no URL.
    return stored.Record(
        None if source._stream else url, name, size, digits, tuple(mirrors), shape, source._last, inside, trusted
    )
