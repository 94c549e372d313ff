"""From a command's arguments to the sources of a run."""

from __future__ import annotations

import gc
import os
import sys
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import click

import cleanstop

from ..._core.errors import ManifestError
from ..._core.urls import is_local, local_path, scheme_of

if TYPE_CHECKING:
    from cleanstop import Source

    from ..._formats.manifests.entries import Entry
    from ..parsing.parts import Parts


def listed(manifest: str, parts: Parts) -> Iterator[tuple[Entry, Source]]:
    from ..._transfer.planning.manifest.reader import read

    if manifest == "-" and sys.stdin is None:
        raise ManifestError("cannot read stdin: it is closed")
    if manifest == "-":
        return read("stdin", parts.choice.base_url, sys.stdin.buffer, choice=parts.choice)
    return read(manifest, parts.choice.base_url, choice=parts.choice, access=parts.session)


def gather(
    arguments: Sequence[str], manifest: str | None, checksum: str | None, parts: Parts
) -> tuple[list[Source], set[str]]:
    """The sources, and which of "decompressed" and "extracted" the manifest says of any."""
    from ..._formats import checksums

    if not arguments and manifest is None:
        raise click.UsageError("nothing to fetch: give a SOURCE, or a list of them with -i")
    sources, marks = [cleanstop.Source(url) for url in arguments], set()
    count_files(sources)  # refuses a bad range
    gc.disable()  # all that is made here lives to the end
    try:
        for entry, source in listed(manifest, parts) if manifest is not None else ():
            if not hasattr(source, "_plain_name") and _is_nowhere(source):
                raise ManifestError(
                    f"{'stdin' if manifest == '-' else manifest}, line {entry.line}: {str(source)[:200]!r} is neither "
                    "a URL nor a file here. If it is on a server, give --base-url; if it is a remark, begin it with #"
                )
            sources.append(source)
            if entry.became:
                marks.add(entry.became[0])
    finally:
        gc.freeze()
        gc.enable()
    if checksum is not None:
        if count_files(sources) != 1 or sources[0].checksum:
            raise click.UsageError("--checksum is for one file that has none yet, not several, a folder or a range")
        sources = [sources[0]._replace(checksum=checksums.parse(checksum))]
    return sources, marks


def _is_nowhere(source: Source) -> bool:
    from ..._transfer.planning import braces, globs

    relative = not (source._stream or scheme_of(source.url) or os.path.isabs(source.url))
    return relative and not os.path.lexists(source.url) and not (braces.is_range(source) or globs.local_glob(source))


def first_file(sources: Sequence[Source]) -> Source:
    from ..._transfer.planning import braces

    return next(iter(braces.expand(sources[0]))) if braces.is_range(sources[0]) else sources[0]


def count_files(sources: Sequence[Source]) -> int | None:
    """How many files the sources stand for, or None if only the run can tell."""
    from ..._transfer.planning import braces, globs
    from ..._transfer.planning.items import is_prefix

    total, known = 0, True
    for source in set(sources):  # a run fetches a repeated source once
        try:
            total += braces.count(source) if braces.is_range(source) else 1
            local = is_local(source.url)
            known &= not (os.path.isdir(local_path(source.url)) if local else is_prefix(source))
            known &= globs.local_glob(source) is None
        except ValueError as error:
            raise click.UsageError(f"{source}: {error}") from None
    return total if known else None
