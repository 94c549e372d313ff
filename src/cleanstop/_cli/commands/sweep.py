"""``cleanstop sweep``."""

from __future__ import annotations

import warnings
from typing import Any

import click

import cleanstop

from ..._core.units import plural
from ..._disk.target import local_path
from .. import flags, output
from ..output import with_flags
from ..running import run


class _LocalFolder(click.Path):
    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        try:
            local_path(value, "it")  # first, or a URL would be called a folder that does not exist
        except ValueError as error:
            self.fail(str(error), param, ctx)
        return super().convert(value, param, ctx)


@click.command(short_help="Remove the temp files that dead processes left.")
@click.argument("folder", metavar="[DIR]", required=False, type=_LocalFolder(exists=True, file_okay=False))
@click.option(
    "--older-than",
    metavar="AGE",
    callback=flags.age,
    help="Also remove what other hosts and containers left, if unchanged for this long: seconds, 30m, 12h or 7d.",
)
@click.option("--partials", is_flag=True, help="Also remove partial downloads that were kept for resuming.")
@click.option("--dry-run", is_flag=True, help="Only list what would be removed.")
def sweep(folder: str | None, older_than: float | None, partials: bool, dry_run: bool) -> int:
    """Remove the temp files that dead processes left beneath DIR, or in the system's temp folder.

    Prints each path. A file whose process may still be running stays, and the reason is given.
    """
    # The library warns of what it cannot remove, and carries on.
    with warnings.catch_warnings(record=True, action="always", category=RuntimeWarning) as caught:
        paths = run(lambda: cleanstop.sweep(folder, older_than=older_than, partials=partials, dry_run=dry_run))
    failures = [warning.message for warning in caught if warning.category is RuntimeWarning]
    for path in paths:
        output.emit(str(path))
    for path, reason in paths.kept.items():
        output.say(f"Kept {path}: {with_flags(reason)}.")
    for failure in failures:
        output.say(f"error: {failure}")
    output.say(f"{'Would remove' if dry_run else 'Removed'} {plural(len(paths), 'leftover')}.")
    return 1 if failures else 0
