"""``cleanstop checkpoints``."""

from __future__ import annotations

import json
import math
import os
import time
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any, TypeVar

import click

from ..._core.redact import redact
from ..._core.units import format_size, plural
from .. import flags, output
from ..running import run

if TYPE_CHECKING:
    from ..._checkpoints.catalog import Catalog
    from ..._checkpoints.layout import StepFolder

T = TypeVar("T")

_location = click.argument("location", metavar="DIR_OR_URL", shell_complete=flags.folders)
_as_json = click.option("--json", "as_json", is_flag=True, help="Print one line of JSON per checkpoint on stdout.")


@click.group(short_help="List, verify or roll back a run's checkpoints.")
def checkpoints() -> None:
    """Work on the checkpoints in a folder or under a cloud prefix. Training may go on during ls and verify."""


@checkpoints.command(short_help="List the checkpoints.")
@_location
@flags.no_sign_request
@flags.store_option
@_as_json
@flags.no_summary
def ls(location: str, as_json: bool, quiet: bool, **store_flags: Any) -> int:
    """List the checkpoints, oldest first: name, time of saving, size and metrics. Nothing is verified."""
    entries = _with_catalog(location, store_flags, _oldest_first)
    for entry in entries:
        _show(entry, "unreadable" if entry.problem else "unchecked", entry.problem, as_json)
    if not quiet:
        whole = [entry for entry in entries if entry.inventory]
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
    statuses = _with_catalog(location, store_flags, lambda catalog: _verify(catalog, step, as_json))
    if not statuses:
        which = "" if step is None else f" of step {step}"
        output.say(f"error: there is no checkpoint{which} in {redact(location)}. Give the folder above step-NNNNNNNN.")
        return 1
    if not quiet:
        output.say(f"Verified {statuses.count('ok'):,} of {plural(len(statuses), 'checkpoint')} in {redact(location)}.")
    return 0 if set(statuses) == {"ok"} else 1


@checkpoints.command(short_help="Go back to a step, and set the later ones aside.")
@_location
@click.argument("step", type=click.IntRange(min=0))
@click.option("--remote", metavar="URL", help="The folder's remote, if not the one that it was last saved with.")
@flags.store_option
@flags.no_summary
def rollback(location: str, step: int, remote: str | None, quiet: bool, **store_flags: Any) -> int:
    """Make STEP the latest checkpoint, in a folder and its remote, or in a remote alone. Nothing is deleted."""
    from ..._checkpoints.rollback import roll_back

    options = flags.keywords(store_flags).get("store_options")
    places = _with_catalog(location, store_flags, lambda catalog: roll_back(catalog, step, remote, options))
    if not quiet:
        output.say(f"Step {step} is now the latest in {' and '.join(map(redact, places))}. Later ones are set aside.")
    return 0


def _with_catalog(location: str, store_flags: dict[str, Any], work: Callable[[Catalog], Awaitable[T]]) -> T:
    from ..._checkpoints.catalog import with_catalog
    from ..._core.urls import is_local, local_path, scheme_of
    from ..._stores.buckets.buckets import SCHEMES
    from ..._transfer.settings import SessionSettings

    if not (is_local(location) or scheme_of(location) in SCHEMES):
        raise click.UsageError("give a folder, or a bucket's URL such as s3://bucket/run")
    with flags.usage_errors():
        if is_local(location) and not os.path.isdir(local_path(location)):
            raise click.UsageError(f"there is no folder at {location}")
        store_options = flags.keywords(store_flags).get("store_options")
        settings = SessionSettings(store_options=store_options, allow_placeholders=True)
        return run(lambda: with_catalog(location, settings, work))


async def _oldest_first(catalog: Catalog) -> list[StepFolder]:
    entries, record = await catalog.contents()
    return sorted((entry for entry in entries if not record.undoes(entry)), key=lambda entry: (entry.saved, entry.step))


async def _verify(catalog: Catalog, step: int | None, as_json: bool) -> list[str]:
    from ..._core.errors import CleanstopError

    statuses = []
    for entry in await _oldest_first(catalog):
        if step not in (None, entry.step):
            continue
        try:
            problem = await catalog.verify(entry)
            status = "unreadable" if entry.problem else "damaged" if problem else "ok"
        except (OSError, CleanstopError) as error:
            status, problem = "failed", output.explained(error)
        if problem and entry not in await catalog.entries():  # a live run has removed or replaced it meanwhile
            continue
        _show(entry, status, problem, as_json)
        statuses.append(status)
    return statuses


def _size(entry: StepFolder) -> int:
    return sum(file.size or 0 for file in entry.inventory.files) if entry.inventory else 0


def _show(entry: StepFolder, status: str, problem: str | None, as_json: bool) -> None:
    inventory, name = entry.inventory, os.path.basename(entry.location)
    if as_json:
        fields: dict[str, Any] = dict.fromkeys(("saved", "files", "size", "metrics", "run"))
        if inventory:
            metrics = {key: _for_json(value) for key, value in inventory.metrics.items()}
            fields.update(saved=inventory.saved / 1e9, files=len(inventory.files), size=_size(entry), metrics=metrics)
            fields.update(run=inventory.run and inventory.run.id)
        head = {"step": entry.step, "location": redact(entry.location), "status": status, "detail": problem}
        output.emit(json.dumps(head | fields))
    elif inventory and status == "unchecked":
        saved = time.strftime("%Y-%m-%d %H:%M", time.localtime(inventory.saved / 1e9))
        shown = " ".join(f"{key}={value}" for key, value in inventory.metrics.items())
        output.emit(f"{name}  {saved}  {format_size(_size(entry)):>10}  {shown}".rstrip())
    else:
        output.emit(f"{name}  {status}: {problem}" if problem else f"{name}  {status}")


def _for_json(value: object) -> object:
    """JSON has no NaN and no infinity."""
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value
