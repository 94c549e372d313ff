"""``cleanstop verify``."""

from __future__ import annotations

import json
import os
import sys
from collections import Counter
from typing import TYPE_CHECKING, Any

import click

from ..._core.errors import ManifestError
from ..._core.units import plural
from .. import flags, output
from ..sources import listed

if TYPE_CHECKING:
    from cleanstop import Source

    from ..._formats.manifests.entries import Content, Entry, Output
    from ..._transfer.planning.items import Item
    from ..._transfer.settings import Steps
    from ..flags import Parts

_ONLY_THE_SOURCE = "and the manifest describes only its source. One from fetch --write-manifest can check it"


@click.command(short_help="Check the files in a folder against a manifest.")
@click.argument("folder", metavar="DIR", callback=flags.path, shell_complete=flags.folders)
@flags.manifest("The manifest to compare with. - is stdin.", required=True)
@click.option("--base-url", metavar="URL", help="Treat the manifest's sources as relative to URL.")
# These say how the files were fetched, which only a copy that has lost its records cannot show.
@click.option("--keep-paths", is_flag=True, hidden=True)
@click.option("--decompress", is_flag=True, hidden=True)
@click.option("--compress", type=click.Choice(["gzip", "zstd", "xz", "bz2", "brotli", "snappy"]), hidden=True)
@click.option("--extract", is_flag=True, hidden=True)
@flags.connection
@click.option("--json", "as_json", is_flag=True, help="Print one line of JSON per file on stdout.")
@click.option("-q", "--quiet", is_flag=True, help="Print no summary.")
def verify(folder: str, manifest: str, as_json: bool, quiet: bool, **given: Any) -> int:
    """Hash the files in DIR and compare them with a manifest. Fetches no source and changes nothing.

    Prints each file that is wrong, is missing or cannot be checked, and then exits with 1. It finds out by itself how
    the files were named and unpacked. The connection options are for a manifest that is a URL.
    """
    from ..flags import Parts
    from ..layout import made_of, placed

    if not os.path.isdir(folder):
        raise click.UsageError(f"DIR must be a folder, and there is none at {folder}")
    with flags.usage_errors():
        settings = Parts(flags.keywords(given))
    files = _files(manifest, settings)  # whole, so that a bad line comes before any hashing
    names = placed(folder, files)
    taken = set(names)
    counts: Counter[str] = Counter()
    for (entry, item), name in zip(files, names, strict=True):
        status, detail = "failed", item.error and output.explained(item.error)
        if name is not None:
            made = _output(folder, name, entry, settings.steps) or made_of(folder, name, taken)
            name = made.name if made else name
            status, detail = _check(os.path.join(folder, name), item.source, made, entry.inside)
        counts[status] += 1
        if as_json:
            output.emit(json.dumps({"source": str(item.source), "path": name, "status": status, "detail": detail}))
        elif status != "ok":
            output.emit(f"{status}: {name or item.source}: {detail}")
    if not quiet:
        rest = "".join(
            f", {counts[kind]:,} {kind}" for kind in ("wrong", "missing", "failed", "unchecked") if counts[kind]
        )
        output.say(f"Verified {counts['ok']:,} of {plural(counts.total(), 'file')} in {folder}{rest}.")
    return 1 if counts.keys() - {"ok"} else 0


def _files(manifest: str, parts: Parts) -> list[tuple[Entry, Item]]:
    from ..._transfer.planning.items import SourceExpander

    piped = sys.stdin.buffer.read() if manifest == "-" and sys.stdin is not None else None
    try:
        sources = list(listed(manifest, parts, piped))
    except ManifestError as error:
        if "keep_paths=True" not in str(error):
            raise
        parts.choice.keep_paths = True  # names clash, so the fetch must have kept their folders
        sources = list(listed(manifest, parts, piped))
    expander = SourceExpander(parts.choice, parts.steps)
    return [(entry, item) for entry, source in sources for item in expander.items(source)]


def _output(folder: str, name: str, entry: Entry, steps: Steps) -> Output | None:
    """What the source ``name`` became in ``folder``. None if it is there as it came."""
    from ..._formats.manifests.stored import output_of

    shape = steps.shape(name)
    if shape.sniff and os.path.isdir(os.path.join(folder, shape.name)):
        shape = shape._replace(archive="any")
    made = entry.output or output_of(shape)
    if made is None:
        return None
    path = os.path.join(folder, made.name)
    is_there = os.path.isdir(path) if made.name == name and "extracted" in made.steps else os.path.lexists(path)
    return None if not is_there and os.path.isfile(os.path.join(folder, name)) else made


def _check(path: str, source: Source, made: Output | None, inside: Content | None) -> tuple[str, str | None]:
    from ..._formats.codecs import DecodeError

    steps = made.steps if made else ()
    try:
        os.stat(path)
        if "extracted" in steps:
            return _check_folder(path, source, inside)
        return _check_file(path, source, steps, inside)
    except (FileNotFoundError, NotADirectoryError):
        return "missing", "it is not there"
    except DecodeError as error:
        return "wrong", str(error)
    except ImportError as error:
        return "failed", str(error)
    except OSError as error:
        return "failed", f"it cannot be read: {error.strerror}"


def _check_folder(path: str, source: Source, expected: Content | None) -> tuple[str, str | None]:
    from ..._datasets import contents

    if not os.path.isdir(path):
        return "wrong", "it is not a folder"
    if expected is None:
        is_intact = contents.is_as_extracted(source.checksum, path)
        if is_intact is None:
            return "unchecked", f"it was extracted, {_ONLY_THE_SOURCE}"
        return ("ok", None) if is_intact else ("wrong", "its files are not those that were extracted")
    actual = contents.of_folder(path)
    if actual.size != expected.size:
        return "wrong", f"it holds {plural(actual.size or 0, 'file')}, not {expected.size:,}"
    return ("ok", None) if actual == expected else ("wrong", "a file in it has another name or other bytes")


def _check_file(path: str, source: Source, steps: tuple[str, ...], inside: Content | None) -> tuple[str, str | None]:
    from ..._datasets import contents
    from ..._formats.manifests.entries import Content
    from ..._formats.names import SUFFIX_OF_CODEC

    if not os.path.isfile(path):
        return "wrong", "it is not a regular file"
    expected = inside if "decompressed" in steps else Content(source.checksum, source.size)
    codec = None
    if "compressed" in steps:
        codec = next((codec for codec, suffix in SUFFIX_OF_CODEC.items() if path.endswith(suffix)), None)
    # Only the file's record knows what a transform made, or what a publisher's file decompresses to.
    if not steps or expected is None or expected.checksum is None:
        recorded = contents.as_recorded(source.checksum, path)
        if recorded is not None:
            expected = recorded
            codec = None
    if expected is None:
        return "unchecked", f"it was decompressed, {_ONLY_THE_SOURCE}"
    size = os.path.getsize(path)
    actual = expected.checksum and contents.of_file(path, expected.checksum, codec).checksum
    if actual is not None and actual == expected.checksum:  # which outranks the size, as in a download
        return "ok", None
    if codec is None and expected.size not in (None, size):
        return "wrong", f"it has {size:,} bytes, not {expected.size:,}"
    if expected.checksum is None:
        return "unchecked", "it is there, but the manifest has no checksum for it"
    return "wrong", f"it has {actual}, not {expected.checksum}"
