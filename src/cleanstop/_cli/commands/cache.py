"""``cleanstop cache``."""

from __future__ import annotations

import json
import time

import click

import cleanstop

from ..._core.units import format_size, plural
from .. import flags, output
from ..running import run

_folder = click.argument("folder", metavar="[DIR]", required=False, callback=flags.path, shell_complete=flags.folders)


@click.group(short_help="List or prune the cache of downloads.")
def cache() -> None:
    """List or prune the cache of fetch --cache. DIR defaults to $CLEANSTOP_CACHE, or the user's cache folder."""


@cache.command(short_help="List the cached files.")
@_folder
@flags.as_json
def ls(folder: str | None, as_json: bool) -> int:
    """List the files in the cache, least recently used first: last use, size, checksum and source."""
    chosen = cleanstop.Cache(folder)
    entries = run(chosen.entries)
    _show(entries, as_json)
    output.say(f"{_total(entries)} in {chosen.dir}.")
    return 0


@cache.command(short_help="Remove cached files that are not in use.")
@_folder
@click.option(
    "--max-size",
    metavar="SIZE",
    callback=flags.size,
    help="Remove the least recently used files until the cache fits in SIZE.",
)
@click.option(
    "--older-than", metavar="AGE", callback=flags.age, help="Remove files unused for this long: 30m, 12h or 7d."
)
@click.option("--all", "everything", is_flag=True, help="Remove every file.")
@click.option("--dry-run", is_flag=True, help="Only list what would be removed.")
@flags.as_json
def prune(
    folder: str | None, max_size: str | None, older_than: float | None, everything: bool, dry_run: bool, as_json: bool
) -> int:
    """Remove files from the cache, and what dead processes left there. Files in use stay."""
    chosen = cleanstop.Cache(folder)
    removed = run(lambda: chosen.prune(max_size=0 if everything else max_size, older_than=older_than, dry_run=dry_run))
    _show(removed, as_json)
    chose = everything or max_size is not None or older_than is not None
    advice = "" if chose else " To choose files, give --max-size, --older-than or --all."
    output.say(f"{'Would remove' if dry_run else 'Removed'} {_total(removed)} from {chosen.dir}.{advice}")
    return 0


def _show(entries: list[cleanstop.CacheEntry], as_json: bool) -> None:
    for entry in entries:
        if as_json:
            fields = {name: getattr(entry, name) for name in ("size", "checksum", "source", "last_used")}
            output.emit(json.dumps({"path": str(entry.path)} | fields))
        else:
            used = time.strftime("%Y-%m-%d %H:%M", time.localtime(entry.last_used))
            output.emit(f"{used}  {format_size(entry.size):>10}  {entry.checksum[:19]}  {entry.source or '-'}")


def _total(entries: list[cleanstop.CacheEntry]) -> str:
    return f"{plural(len(entries), 'file')} ({format_size(sum(entry.size for entry in entries))})"
