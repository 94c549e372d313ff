"""``cleanstop verify``."""

from __future__ import annotations

import json
import os
from collections import Counter
from typing import TYPE_CHECKING, Any

import click

from ..._core.units import plural
from .. import flags, output
from ..sources import listed

if TYPE_CHECKING:
    from cleanstop import Source


@click.command(short_help="Check the files in a folder against a manifest.")
@click.argument("folder", metavar="DIR", callback=flags.path, shell_complete=flags.folders)
@flags.manifest("The manifest to compare with. - is stdin.", required=True)
@click.option("--base-url", metavar="URL", help="The --base-url that was given to fetch.")
@click.option("--keep-paths", is_flag=True, help="The files were fetched with --keep-paths.")
@click.option("--decompress", is_flag=True, help="The files were fetched with --decompress.")
@click.option("--extract", is_flag=True, help="The files were fetched with --extract.")
@flags.connection
@click.option("--json", "as_json", is_flag=True, help="Print one line of JSON per file on stdout.")
@click.option("-q", "--quiet", is_flag=True, help="Print only the files that are wrong or missing.")
def verify(folder: str, manifest: str, as_json: bool, quiet: bool, **given: Any) -> int:
    """Hash the files in DIR and compare them with a manifest. Fetches no source and changes nothing.

    Prints each file that is wrong, is missing or cannot be checked. The connection options are for a manifest
    that is a URL.
    """
    from ..._transfer.planning.items import SourceExpander
    from ..flags import Parts

    if not os.path.isdir(folder):
        raise click.UsageError(f"DIR must be a folder, and there is none at {folder}")
    with flags.usage_errors():
        settings = Parts(flags.keywords(given))
    expander = SourceExpander(settings.choice, settings.steps)
    counts: Counter[str] = Counter()
    for entry, source in list(listed(manifest, settings)):  # whole, so that a bad line comes before any hashing
        for item in expander.items(source):
            name, status, detail = item.name, "failed", item.error and output.explained(item.error)
            if name is not None:
                shape, how = settings.steps.shape(name), None
                if shape.sniff and os.path.isdir(os.path.join(folder, shape.name)):
                    shape = shape._replace(archive="any")
                if entry.became or shape.archive or shape.codec:
                    how, name = entry.became or ("extracted" if shape.archive else "decompressed", shape.name)
                    if os.path.isfile(os.path.join(folder, item.name or name)) and name != item.name:
                        how, name = None, item.name or name  # this time it was fetched as it is
                expected = item.source
                if how == "decompressed" and entry.inside:
                    how, expected = None, expected._replace(checksum=entry.inside[0], size=entry.inside[1])
                status, detail = _check(os.path.join(folder, name), expected, how)
            counts[status] += 1
            if as_json:
                output.emit(json.dumps({"source": str(item.source), "path": name, "status": status, "detail": detail}))
            elif status != "ok" and not (quiet and status == "unchecked"):
                output.emit(f"{status}: {name or item.source}: {detail}")
    if not quiet:
        rest = "".join(
            f", {counts[kind]:,} {kind}" for kind in ("wrong", "missing", "failed", "unchecked") if counts[kind]
        )
        output.say(f"Verified {counts['ok']:,} of {plural(counts.total(), 'file')} in {folder}{rest}.")
    return 1 if counts.keys() - {"ok", "unchecked"} else 0


def _check(path: str, source: Source, how: str | None) -> tuple[str, str | None]:
    from ..._formats import checksums

    try:
        size = os.stat(path).st_size
        if not (os.path.isdir if how == "extracted" else os.path.isfile)(path):
            return "wrong", f"it is not a {'folder' if how == 'extracted' else 'regular file'}"
        if how:
            return "unchecked", f"it was {how}, so it cannot be checked against the source's checksum"
        if source.size not in (None, size):
            return "wrong", f"it has {size:,} bytes, not {source.size:,}"
        if source.checksum is None:
            return "unchecked", "it is there, but the manifest has no checksum for it"
        actual = checksums.of_file(path, source.checksum).checksum
    except (FileNotFoundError, NotADirectoryError):
        return "missing", "it is not there"
    except OSError as error:
        return "failed", f"it cannot be read: {error.strerror}"
    return ("ok", None) if actual == source.checksum else ("wrong", f"it has {actual}, not {source.checksum}")
