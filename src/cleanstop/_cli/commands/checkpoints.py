"""``cleanstop checkpoints``."""

from __future__ import annotations

import json
import math
import os
import time
from typing import TYPE_CHECKING, Any

import click

from ..._core.redact import redact
from ..._core.units import format_size, plural
from .. import flags, output
from ..running import run

if TYPE_CHECKING:
    from ..._checkpoints.layout import Entry
    from ..._checkpoints.reading import Reader

_location = click.argument("location", metavar="DIR_OR_URL", shell_complete=flags.folders)
_as_json = click.option("--json", "as_json", is_flag=True, help="Print one line of JSON per checkpoint on stdout.")


@click.group(short_help="List or verify a run's checkpoints.")
def checkpoints() -> None:
    """Look at the checkpoints in a folder or under a cloud prefix. Nothing is changed, so training may go on."""


@checkpoints.command(short_help="List the checkpoints.")
@_location
@flags.no_sign_request
@flags.store_option
@_as_json
@flags.no_summary
def ls(location: str, as_json: bool, quiet: bool, **store_flags: Any) -> int:
    """List the checkpoints, oldest first: name, time of saving, size and metrics. Nothing is verified."""
    _, entries = _find(location, store_flags)
    for entry in entries:
        _show(entry, "unreadable" if entry.problem else "unchecked", entry.problem, as_json)
    if not quiet:
        whole = [entry for entry in entries if entry.marker]
        size = format_size(sum(map(_size, whole)))
        output.say(f"{plural(len(whole), 'checkpoint')} ({size}) in {redact(location)}.")
    return 0


@checkpoints.command(short_help="Check every file against its checksum.")
@_location
@click.option("--step", metavar="N", type=click.IntRange(min=0), help="Verify only the checkpoint of this step.")
@flags.no_sign_request
@flags.store_option
@_as_json
@flags.no_summary
def verify(location: str, step: int | None, as_json: bool, quiet: bool, **store_flags: Any) -> int:
    """Read every file of each checkpoint, and check its size and checksum. Fails if one is damaged or none exists."""
    reader, entries = _find(location, store_flags)
    entries = [entry for entry in entries if step in (None, entry.step)]
    statuses = run(lambda: _verify(reader, entries, as_json))
    if not statuses:
        which = "" if step is None else f" of step {step}"
        output.say(f"error: there is no checkpoint{which} in {redact(location)}. Give the folder above step-NNNNNNNN.")
        return 1
    if not quiet:
        output.say(f"Verified {statuses.count('ok'):,} of {plural(len(statuses), 'checkpoint')} in {redact(location)}.")
    return 0 if set(statuses) == {"ok"} else 1


def _find(location: str, store_flags: dict[str, Any]) -> tuple[Reader, list[Entry]]:
    from ..._checkpoints.reading import Reader
    from ..._core.urls import scheme_of

    if scheme_of(location) in ("http", "https", "hf"):
        raise click.UsageError("give a folder, or a bucket's URL such as s3://bucket/run")
    with flags.usage_errors():
        reader = Reader(location, flags.keywords(store_flags).get("store_options"))
        if reader.local and not os.path.isdir(reader.location):
            raise click.UsageError(f"there is no folder at {location}")
        return reader, sorted(run(reader.entries), key=lambda entry: (entry.saved, entry.step))


async def _verify(reader: Reader, entries: list[Entry], as_json: bool) -> list[str]:
    from ..._core.errors import CleanstopError

    statuses = []
    for entry in entries:
        try:
            problem = await reader.verify(entry)
            status = "unreadable" if entry.problem else "damaged" if problem else "ok"
        except (OSError, CleanstopError) as error:
            status, problem = "failed", output.explained(error)
        if problem and entry not in await reader.entries():  # a live run has removed or replaced it meanwhile
            continue
        _show(entry, status, problem, as_json)
        statuses.append(status)
    return statuses


def _size(entry: Entry) -> int:
    return sum(file.size or 0 for file in entry.marker.files) if entry.marker else 0


def _show(entry: Entry, status: str, problem: str | None, as_json: bool) -> None:
    marker, name = entry.marker, os.path.basename(entry.location)
    if as_json:
        fields: dict[str, Any] = dict.fromkeys(("saved", "files", "size", "metrics"))
        if marker:
            metrics = {key: _for_json(value) for key, value in marker.metrics.items()}
            fields.update(saved=marker.saved / 1e9, files=len(marker.files), size=_size(entry), metrics=metrics)
        head = {"step": entry.step, "location": redact(entry.location), "status": status, "detail": problem}
        output.emit(json.dumps(head | fields))
    elif marker and status == "unchecked":
        saved = time.strftime("%Y-%m-%d %H:%M", time.localtime(marker.saved / 1e9))
        shown = " ".join(f"{key}={value}" for key, value in marker.metrics.items())
        output.emit(f"{name}  {saved}  {format_size(_size(entry)):>10}  {shown}".rstrip())
    else:
        output.emit(f"{name}  {status}: {problem}" if problem else f"{name}  {status}")


def _for_json(value: object) -> object:
    """JSON has no NaN and no infinity."""
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value
