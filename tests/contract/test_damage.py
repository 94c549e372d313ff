"""One byte that is damaged on its way, down or up, is never kept."""

import math

import pytest
from contract import loop
from contract.cases import cases, each_pair, on_their_loops
from contract.store import DAMAGE
from contract.table import ROWS

from cleanstop import CleanstopError
from cleanstop.testing import instant_retries

# These move no file's content, or else only the user's own requests.
NO_CONTENT = ("fs.", "run_in_process", "integrations.httpx.", "CheckpointRun.latest")
MOVERS = [
    row
    for row in ROWS
    if {"server", "commit"} & set(row.at.split()) and not row.name.removeprefix("sync.").startswith(NO_CONTENT)
]


def run_with_damage(scene, row, loop_name, times):
    """The call's error, if it has one."""
    scene.damage = times

    async def main():
        scene.begin()
        try:
            await row.run(scene)
        except CleanstopError as error:
            return error
        finally:
            scene.assert_nothing_left()

    error = loop.run(loop_name, main)
    assert scene.transfers(), "the row has moved nothing that could be damaged"
    kept = [path.read_bytes() for path in scene.folder.rglob("*") if path.is_file()]
    assert not scene.store.damaged & {*kept, *scene.store.objects.values()}
    assert not any(DAMAGE in content for content in scene.store.objects.values())
    return error


@cases("row, loop_name", on_their_loops(MOVERS), each_pair)
def test_damage_to_the_first_try(scene_for, row, loop_name):
    scene = scene_for(row)
    error = run_with_damage(scene, row, loop_name, times=1)
    # A stream's consumer has had the bytes, and a web server's 400 does not say why.
    cannot_repeat = row.name.endswith("stream") or (row.name.endswith("upload") and not row.label)
    assert (error is not None) == cannot_repeat, error
    assert error or min(scene.transfers().values()) > 1, "a damaged file was not sent again"


@pytest.mark.filterwarnings("ignore:.*passed over the checkpoint")
@cases("row, loop_name", on_their_loops(MOVERS), each_pair)
def test_damage_to_every_try(scene_for, row, loop_name):
    with instant_retries():
        assert run_with_damage(scene_for(row), row, loop_name, times=math.inf) is not None
