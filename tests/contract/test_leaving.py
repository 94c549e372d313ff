"""However a block is left, that comes through unchanged, the user's code can clean up, and nothing remains."""

from contextlib import AsyncExitStack

import pytest
from contract import loop
from contract.cases import cases, each_place, each_row, on_their_loops
from contract.row import OUTSIDE
from contract.scene import OwnError
from contract.table import ROWS

BLOCKS = [row for row in ROWS if row.is_block]


async def _raising(error, enter):
    with pytest.raises(type(error)) as caught:
        async with AsyncExitStack() as stack:
            await enter(stack)
            raise error
    assert caught.value is error


async def an_error(enter):
    await _raising(OwnError(), enter)


async def system_exit(enter):
    await _raising(SystemExit(143), enter)


async def keyboard_interrupt(enter):
    await _raising(KeyboardInterrupt(), enter)


async def a_break(enter):
    async with AsyncExitStack() as stack:
        await enter(stack)


async def a_closed_generator(enter):
    async def generate():
        async with AsyncExitStack() as stack:
            await enter(stack)
            yield

    generator = generate()
    await anext(generator)
    await generator.aclose()


EXITS = [an_error, a_break, system_exit, keyboard_interrupt, a_closed_generator]


_LEFT_EARLY = [
    (*case, way_out) for case in on_their_loops(BLOCKS) for way_out in (a_break, keyboard_interrupt, a_closed_generator)
]


def leave(row, scene, loop_name, way_out, *, at_work=False):
    scene.leaving = True
    scene.clean_up = "shielded" if loop_name == "trio" else "awaits"

    async def enter(stack):
        given = await row.enter(scene, stack)
        await (scene.until_reached() if at_work else row.use_block(given, scene))

    async def main():
        scene.begin()
        await way_out(enter)
        assert not loop.cancelling(), "Task.cancelling() is wrong"
        scene.assert_nothing_left()

    loop.run(loop_name, main)


@cases("row, loop_name, way_out", _LEFT_EARLY, lambda row, loop_name, way_out: (row.pair, way_out))
def test_a_block_that_is_left_early_leaves_nothing(scene_for, row, loop_name, way_out):
    leave(row, scene_for(row), loop_name, way_out)


@cases("row, loop_name", on_their_loops(BLOCKS), each_row)
def test_system_exit_keeps_just_what_another_error_keeps(scene_for, row, loop_name):
    kept = {}
    for way_out in (an_error, system_exit):
        scene = scene_for(row)
        scene.count = 1  # with more, how far the work has come is a matter of luck
        leave(row, scene, loop_name, way_out)
        kept[way_out] = scene.stored()
    assert kept[system_exit] == kept[an_error]


_AT_WORK = [
    (row, place, loop_name, way_out)
    for row, loop_name in on_their_loops(BLOCKS)
    for way_out in EXITS
    for place in row.places
    if row.background and place != "body" and (place in ("server", "thread") or place not in OUTSIDE)
    if not row.opens_first or place in ("server", "from_stream", "transform")
]


@cases("row, place, loop_name, way_out", _AT_WORK, lambda row, *rest: each_place(row.pair, *rest))
def test_work_that_is_stopped_because_the_block_was_left_can_clean_up(scene_for, row, place, loop_name, way_out):
    leave(row, scene_for(row, place), loop_name, way_out, at_work=True)
