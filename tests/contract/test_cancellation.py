"""A cancelled call ends as `asyncio.sleep` would, and the user's code in it is cancelled as in a plain task."""

import asyncio

import anyio
import pytest
from contract import loop
from contract.cases import cases, each_place, each_row, on_their_loops
from contract.row import call
from contract.scene import PATIENCE, POLICY_HOOKS, OwnError
from contract.table import ROWS
from contract.ways import INSISTENT, ONCE, PLAIN_CTRL_C, TASK_CANCEL, cleanstop_timeout
from support import LOOPS

from cleanstop import IngestError, hedge, retrying

# With no cleanstop in it, this row shows that the checks ask for just what a plain task does.
[CONTROL] = call("Attempt.__enter__", None, lambda f, s: s.function(), at="function", label="control")
ASYNC = [row for row in [CONTROL, *ROWS] if not row.blocking]
BLOCKING = [row for row in ROWS if row.blocking]


def cancel(row, scene, way, around=lambda call: call()):
    """Cancel the row where the scene holds it. It must leave nothing, and work when it is called again."""
    scene.clean_up = way.clean_up
    if row.blocking and way.clean_up == "is cancelled":
        scene.clean_up = "shielded"  # its hooks run on another loop, outside the scope

    async def held_call():
        await row.run(scene)
        assert scene.reached.is_set(), f"the call never came to {scene.place}"
        # Only these holds end by themselves, so the call may be over before the cancellation arrives.
        assert scene.place in ("start", "disk", "commit"), "the call returned, though it was cancelled"
        if loop.running() == "plain":
            scene.wait_in_thread()
        else:
            await anyio.sleep(PATIENCE)
        pytest.fail("the cancellation was lost")

    async def main():
        scene.begin()
        await way.cancel(scene, lambda: around(held_call))
        assert scene.reached.is_set(), f"the call never came to {scene.place}"
        assert not loop.cancelling(), "Task.cancelling() is wrong"
        scene.assert_nothing_left()
        if row.of and scene.place not in ("queue", *POLICY_HOOKS):  # a guard, say, has its slot back
            scene.released.set()
            await row.run(scene)

    loop.run(way.loop_name, main)


def held(rows, ways):
    return [
        (row, place, way)
        for row in rows
        for place in row.places
        for way in ways
        if not (row.heeds_deadlines and way.cancel is cleanstop_timeout)
    ]


@cases("row, place, way", held(ASYNC, ONCE), each_place)
def test_one_cancellation_is_counted_and_lets_clean_up_await(scene_for, row, place, way):
    cancel(row, scene_for(row, place), way)


@cases("row, place, way", held(ASYNC, INSISTENT), each_row)
def test_scopes_and_repeated_cancellations_act_as_in_a_plain_task(scene_for, row, place, way):
    cancel(row, scene_for(row, place), way)


@cases("row, place, way", [case for case in held(BLOCKING, [PLAIN_CTRL_C]) if case[1] != "start"], each_row)
def test_ctrl_c_stops_a_blocking_call(scene_for, row, place, way):
    cancel(row, scene_for(row, place), way)


@cases("row, place, way", held(BLOCKING, ONCE + INSISTENT), each_row)
def test_a_blocking_call_in_a_thread_stops_with_its_task(scene_for, row, place, way):
    cancel(row, scene_for(row, place), way)


@cases("row, place, way", held(ASYNC, ONCE + INSISTENT), each_row)
def test_a_cancelled_attempt_that_raises_another_error_is_not_retried(scene_for, row, place, way):
    cancellations = []

    @retrying(attempts=2, wait=0)
    async def attempt(call):
        assert not cancellations, "the cancelled attempt was retried"
        try:
            await call()
        except (anyio.get_cancelled_exc_class(), KeyboardInterrupt) as cancellation:
            cancellations.append(cancellation)
            raise ConnectionResetError("while closing the user's own connection")  # noqa: B904

    async def retried(call):
        try:
            await attempt(call)
        except ConnectionResetError:
            raise cancellations[0] from None

    cancel(row, scene_for(row, place), way, retried)


@cases("row, place, way", held(ASYNC, TASK_CANCEL), each_row)
def test_a_time_out_during_clean_up_does_not_swallow_the_cancellation(scene_for, row, place, way):
    async def under_timeout(call):
        async with asyncio.timeout(None) as limit:
            try:
                await call()
            except asyncio.CancelledError:
                limit.reschedule(0)
                await asyncio.sleep(PATIENCE)

    cancel(row, scene_for(row, place), way, under_timeout)


_FOR_EACH_ITEM = ("from_stream", "transform", "function")
_WITH_SIBLINGS = [
    (row, place, loop_name)
    for row, loop_name in on_their_loops(ROWS)
    for place in row.places
    if place in _FOR_EACH_ITEM and {"sources", "items"} & set(row.places)
    if "prefetching" not in row.name  # it raises a failure in the body, in its turn, and so the block is left
]


@cases("row, place, loop_name", _WITH_SIBLINGS, each_place)
def test_code_that_is_stopped_because_another_item_failed_can_clean_up(scene_for, row, place, loop_name):
    scene = scene_for(row, place)
    scene.sibling_fails = True
    scene.clean_up = "shielded" if loop_name == "trio" else "awaits"

    async def main():
        scene.begin()
        with pytest.raises((OwnError, IngestError)):
            await row.run(scene)
        assert scene.reached.is_set()
        assert not loop.cancelling(), "Task.cancelling() is wrong"
        scene.assert_nothing_left()

    loop.run(loop_name, main)


@pytest.mark.parametrize("loop_name", LOOPS)
def test_the_losing_copy_of_a_hedge_can_clean_up(scene_for, loop_name):
    scene = scene_for(CONTROL, "function")
    scene.armed = True
    scene.clean_up = "shielded" if loop_name == "trio" else "awaits"

    async def main():
        scene.begin()
        await hedge(0.001)(scene.function)()
        assert scene.reached.is_set()
        assert not loop.cancelling(), "Task.cancelling() is wrong"
        scene.assert_nothing_left()

    loop.run(loop_name, main)
