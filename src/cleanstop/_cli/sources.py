"""From a command's arguments to the sources of a run."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING

import click

import cleanstop

from .._core.errors import ManifestError

if TYPE_CHECKING:
    from cleanstop import Source


def gather(arguments: Sequence[str], manifest: str | None, checksum: str | None) -> list[Source]:
    if not arguments and manifest is None:
        raise click.UsageError("nothing to fetch: give a SOURCE, or a list of them with -i")
    urls = [*arguments, *(_read_list(manifest) if manifest is not None else ())]
    sources = [cleanstop.Source(url, checksum=checksum) for url in urls]
    if checksum is not None and count_files(sources) != 1:
        raise click.UsageError("--checksum is for one file, so give exactly one source, not a folder or a range")
    return sources


def count_files(sources: Sequence[Source]) -> int | None:
    """How many files the sources stand for, or None if only the run can tell."""
    urls = {source.url for source in sources}  # a run fetches a repeated source once
    return None if any("{" in url or ("://" not in url and os.path.isdir(url)) for url in urls) else len(urls)


def _read_list(path: str) -> list[str]:
    """One source a line. Blank lines and those that begin with ``#`` are passed over."""
    try:
        with click.open_file(path, encoding="utf-8-sig") as file:
            lines = [line.strip() for line in file]
    except OSError as error:
        raise ManifestError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeError:
        raise ManifestError(f"{path} is not UTF-8 text; save it as that, with one URL a line") from None
    return [line for line in lines if line and not line.startswith("#")]
