"""Many items and many calls leave no descriptor, thread, task or temp file, and none grows with their number."""

import itertools

from contract import loop
from contract.cases import cases, each_pair, on_their_loops
from contract.table import ROWS
from support import scaled

# Rows work on four items at a time. This allows for several of a kind for each, and is well under the number of items.
MOST = 40


def assert_few(added):
    too_many = {kind: len(found) for kind, found in added.items() if len(found) > MOST}
    assert not too_many, f"grows with the count: {too_many}"


@cases("row, loop_name", on_their_loops(row for row in ROWS if row.many), each_pair)
def test_many_items(scene_for, row, loop_name, sizes):
    sizes(commit_files=3)  # a whole batch would be nearly half of the items
    scene = scene_for(row)
    scene.count = scaled(300)
    arrivals = itertools.count(1)
    samples = []

    def sample_now_and_then():
        if next(arrivals) % (scene.count // 6) == 0:
            scene.schedule(lambda: samples.append(scene.added()))

    async def main():
        scene.begin()
        scene.on_arrival = sample_now_and_then
        await row.run(scene)
        scene.assert_nothing_left()
        for added in [*samples, scene.added()]:
            assert_few(added)

    loop.run(loop_name, main)


@cases("row, loop_name", on_their_loops(ROWS), each_pair)
def test_many_calls(scene_for, row, loop_name):
    scene = scene_for(row)
    scene.count = 1
    # Not one leftover is allowed, so two calls show a leak. The hundreds are for the pools.
    calls = scaled(5) if row.slow else scaled(200, by=100)

    async def main():
        scene.begin()
        for _ in range(calls):
            await row.run(scene)
        scene.assert_nothing_left()
        assert_few(scene.added())

    loop.run(loop_name, main)
