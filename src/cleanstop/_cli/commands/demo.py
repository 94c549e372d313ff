"""``cleanstop demo``: each claim that it prints is checked first."""

from __future__ import annotations

import hashlib
import random
from pathlib import Path
from typing import TYPE_CHECKING

import anyio
import click

import cleanstop

from ..._core.errors import CleanstopError
from ..._core.units import format_size
from .. import output
from ..running import run

if TYPE_CHECKING:
    from cleanstop import Event, Source
    from cleanstop.testing import FlakyServer

_SIZE = 2 * 2**20
_NAMES = [f"shard-{number}.bin" for number in range(6)]
_FINISHED, _STALLED = _NAMES[:3], _NAMES[3:]
_PATIENCE = 60


@click.command(short_help="Watch a flaky download be cancelled and finished.")
def demo() -> None:
    """Fetch a small dataset from a flaky local server, cancel midway, and finish the job.

    It needs no network, works in a temp folder and removes it.
    """
    run(_demo)


async def _demo() -> None:
    from cleanstop.testing import FlakyServer

    files = {name: random.Random(name).randbytes(_SIZE) for name in _NAMES}
    digests = {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}
    async with FlakyServer(files) as server, cleanstop.temp_dir() as root:
        sources = [cleanstop.Source(server.url(name), checksum=f"sha256:{digests[name]}") for name in _NAMES]
        folder = root / "dataset"

        output.emit(f"1. Fetch {len(files)} files of {format_size(_SIZE)} from a flaky local server.")
        await _fetch_and_cancel(server, sources, folder)

        _step("2. List the folder, hidden files included.")
        found = await cleanstop.run_in_thread(_survey, folder)
        _confirm(
            found == {name: digests[name] for name in _FINISHED},
            f"{len(_FINISHED)} whole files, and no partial file.",
            listing=found,
        )

        _step("3. Run it again.")
        report = await cleanstop.ingest(sources, folder, min_free=0, progress=output.wants_bar())
        _confirm(
            (len(report.skipped), len(report.done)) == (len(_FINISHED), len(_STALLED)),
            f"{len(_FINISHED)} files were there already, and {len(_STALLED)} were fetched.",
        )

        _step("4. Hash the files on disk.")
        found = await cleanstop.run_in_thread(_survey, folder)
        _confirm(found == digests, f"All {len(files)} checksums match.", listing=found)


async def _fetch_and_cancel(server: FlakyServer, sources: list[Source], folder: Path) -> None:
    """Cancel once the first files are whole and the others are partly in."""
    from cleanstop.testing import Fault

    troubles = {
        _NAMES[0]: ("the server answered 503", Fault(status=503)),
        _NAMES[1]: ("the connection was cut", Fault(cut_after=_SIZE // 3, rate=_SIZE)),
    }
    for name, (_, fault) in troubles.items():
        server.script(name, fault)
    for name in _STALLED:
        server.script(name, Fault(stall_after=_SIZE * 3 // 4, rate=_SIZE))
    for name in _NAMES:
        server.always(name, Fault(rate=_SIZE))
    names = {source.url: name for source, name in zip(sources, _NAMES, strict=True)}
    awaited = {(name, "done") for name in _FINISHED} | {(name, "progress") for name in _STALLED}
    awaited |= {(name, "retry") for name in troubles}

    with anyio.move_on_after(_PATIENCE) as scope:

        def watch(event: Event) -> None:
            name = names[event.source.url]
            if event.kind == "retry" and (name, "retry") in awaited:
                output.emit(f"   {name}: {troubles[name][0]}; retrying")
            elif event.kind == "done":
                output.emit(f"   {name}: done")
            if event.kind != "progress" or event.bytes_done:
                awaited.discard((name, event.kind))
            if not awaited:
                scope.cancel()

        await cleanstop.ingest(sources, folder, min_free=0, on_event=watch, progress=output.wants_bar())
    _confirm(scope.cancelled_caught and not awaited, f"Cancelled, as by Ctrl-C, with {len(_STALLED)} files partly in.")


def _survey(folder: Path) -> dict[str, str]:
    return {path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in sorted(folder.iterdir())}


def _step(title: str) -> None:
    output.emit("")
    output.emit(title)


def _confirm(holds: bool, claim: str, listing: dict[str, str] | None = None) -> None:
    for name, digest in (listing or {}).items():
        output.emit(f"   {name}  sha256:{digest[:16]}...")
    if not holds:
        raise CleanstopError(f"the demo expected this, and found otherwise: {claim}")
    output.emit(f"   {claim}")
