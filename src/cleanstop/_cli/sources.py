"""From a command's arguments to the sources of a run, and to where they go.

curl and wget give ``-o`` and ``-O`` other meanings, so slips with them are pointed out.
"""

from __future__ import annotations

import gc
import io
import os
import re
import stat
import sys
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import click

import cleanstop

from .._core.errors import ManifestError
from .._core.urls import is_local, local_path, scheme_of
from . import output

if TYPE_CHECKING:
    from cleanstop import Source

    from .._formats.manifests.entries import Entry
    from .flags import Parts


def listed(manifest: str, parts: Parts, piped: bytes | None = None) -> Iterator[tuple[Entry, Source]]:
    """``piped`` is what stdin held, if that has been read already."""
    from .._transfer.planning.manifest import read

    if manifest == "-" and sys.stdin is None:
        raise ManifestError("cannot read stdin: it is closed")
    if manifest == "-":
        file = sys.stdin.buffer if piped is None else io.BytesIO(piped)
        return read("stdin", parts.choice.base_url, file, choice=parts.choice)
    return read(manifest, parts.choice.base_url, choice=parts.choice, access=parts.session)


def gather(
    arguments: Sequence[str], manifest: str | None, checksum: str | None, parts: Parts
) -> tuple[list[Source], set[str]]:
    """The sources, and which of "decompressed", "compressed" and "extracted" the manifest says of any."""
    from .._formats import checksums

    if not arguments and manifest is None:
        raise click.UsageError("nothing to fetch: give a SOURCE, or a list of them with -i")
    sources = [cleanstop.Source(url) for url in arguments]
    marks: set[str] = set()
    count_files(sources)  # refuses a bad range
    gc.disable()  # all that is made here lives to the end
    try:
        for entry, source in listed(manifest, parts) if manifest is not None else ():
            if not hasattr(source, "_plain_name") and _is_nowhere(source):
                error = ManifestError(
                    f"{'stdin' if manifest == '-' else manifest}, line {entry.line}: {str(source)[:200]!r} is neither "
                    "a URL nor a file here. If it is on a server, give --base-url; if it is a remark, begin it with #"
                )
                if parts.choice.errors == "raise":
                    raise error
                from .._transfer.planning.manifest import stray

                source = stray(entry, error)
            sources.append(source)
            if entry.output:
                marks.update(entry.output.steps)
    finally:
        gc.freeze()
        gc.enable()
    if checksum is not None:
        if count_files(sources) != 1 or sources[0].checksum:
            raise click.UsageError("--checksum is for one file that has none yet, not several, a folder or a range")
        sources = [sources[0]._replace(checksum=checksums.parse(checksum))]
    return sources, marks


def _is_nowhere(source: Source) -> bool:
    from .._transfer.planning import braces, remote

    relative = not (source._stream or source._problem or scheme_of(source.url) or os.path.isabs(source.url))
    return relative and not os.path.lexists(source.url) and not (braces.is_range(source) or remote.local_glob(source))


def first_file(sources: Sequence[Source]) -> Source:
    from .._transfer.planning import braces

    return next(iter(braces.expand(sources[0]))) if braces.is_range(sources[0]) else sources[0]


def count_files(sources: Sequence[Source]) -> int | None:
    """How many files the sources stand for, or None if only the run can tell."""
    from .._transfer.planning import braces, remote
    from .._transfer.planning.items import is_prefix

    total, known = 0, True
    for source in set(sources):  # a run fetches a repeated source once
        try:
            total += braces.count(source) if braces.is_range(source) else 1
            local = is_local(source.url)
            known &= not (os.path.isdir(local_path(source.url)) if local else is_prefix(source))
            known &= remote.local_glob(source) is None
        except ValueError as error:
            raise click.UsageError(f"{source}: {error}") from None
    return total if known else None


if TYPE_CHECKING:
    from cleanstop import Source

_FILE_SUFFIX = r"(?i)[^/\\.]\.(?!v\d+$|d$)(\d?[a-z][a-z0-9]{0,6}|safetensors)$"
_NOT_WITH_A_NAME = {"all_or_nothing", "include", "exclude", "keep_paths", "server_names", "delete", "write_manifest"}
_NOT_WITH_A_NAME |= {"rank", "world_size", "ray"}
_NOT_WITH_A_STREAM = {"as_json", "extract", "keep_going", "keep_partial", "quota"}


def warn_if_file_like(dest: str, sources: Sequence[Source]) -> None:
    if dest == "-":
        output.say("warning: -o names a folder, so this makes one called -. For standard output, use -O -.")
    elif re.search(_FILE_SUFFIX, dest) and not os.path.lexists(dest) and count_files(sources) == 1:
        output.say(
            f"warning: -o names a folder, so the file goes inside {dest}{os.sep}. To name the file, use -O {dest}."
        )


def may_be_source(word: str, base_url: str | None) -> bool:
    """For the word after ``--cache``, whose folder may be left out."""
    if scheme_of(word):
        return True
    path = os.path.expanduser(word)
    if os.path.isdir(path):
        names = os.listdir(path)
        if any(name.startswith("cleanstop-cache-") for name in names):
            return False
        return not set(names) <= {"lost+found"}  # a new volume has that
    if os.path.lexists(path) or (base_url is not None and not os.path.isabs(path)):
        return True
    return bool(re.search(_FILE_SUFFIX, word) or re.search(r"[*?\[{]", word))


def named_file(name: str, dest: str, sources: Sequence[Source]) -> tuple[str, bool]:
    """The path that ``-O name`` stands for, and whether it is a stream. Standard output is ``-``."""
    path = "-" if name in ("-", "/dev/stdout") else name if dest == "." else os.path.join(dest, name)
    streams = path == "-" or _is_pipe_or_device(path)
    context = click.get_current_context()
    for option in context.command.params:
        unusable = option.name in _NOT_WITH_A_NAME or (streams and option.name in _NOT_WITH_A_STREAM)
        value = context.params.get(option.name or "")
        if unusable and value is not None and value is not False:
            raise click.UsageError(f"give -O {name} or {option.opts[-1]}, not both")
    if not streams and (os.path.basename(path) in ("", ".", "..") or _is_folder(path, context.params["extract"])):
        raise click.UsageError(f"-O needs the name of a file, and {path} is a folder; to fetch into it, use -o")
    files = count_files(sources)
    if files is None or (files != 1 and not streams):
        raise click.UsageError("-O is for one file; for several, a folder or a prefix, use -o DIR")
    return path, streams


def _is_folder(path: str, extracting: bool) -> bool:
    """With ``--extract``, the name is that of the archive's folder."""
    return not extracting and os.path.isdir(path)


def _is_pipe_or_device(path: str) -> bool:
    try:
        mode = os.stat(path).st_mode
    except OSError:
        return False
    return stat.S_ISFIFO(mode) or stat.S_ISCHR(mode)
