"""``cleanstop sweep``."""

from __future__ import annotations

import warnings

import click

import cleanstop

from .._core.units import plural
from . import output
from .running import run


@click.command(short_help="Remove the temp files that dead processes left.")
@click.argument("folder", metavar="[DIR]", required=False, type=click.Path(exists=True, file_okay=False))
@click.option("--partials", is_flag=True, help="Also remove partial downloads that were kept for resuming.")
@click.option("--dry-run", is_flag=True, help="List them, and remove nothing.")
def sweep(folder: str | None, partials: bool, dry_run: bool) -> int:
    """Remove the temp files that dead processes left beneath DIR, or in the system's temp folder.

    Prints each path. A file whose owner may be alive stays.
    """
    # The library warns of what it cannot remove, and carries on.
    with warnings.catch_warnings(record=True, action="always", category=RuntimeWarning) as caught:
        paths = run(lambda: cleanstop.sweep(folder, partials=partials, dry_run=dry_run))
    failures = [warning.message for warning in caught if warning.category is RuntimeWarning]
    for path in paths:
        output.emit(str(path))
    for failure in failures:
        output.say(f"error: {failure}")
    output.say(f"{'Would remove' if dry_run else 'Removed'} {plural(len(paths), 'leftover')}.")
    return 1 if failures else 0
