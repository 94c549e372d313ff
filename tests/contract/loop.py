"""The running event loop, as the checks need it on asyncio and trio alike."""

import asyncio
from contextlib import suppress

import trio
import trio.testing
from support import run_on


def run(loop_name, main):
    """Run `main()` on a new loop. With "plain" there is no loop, and `main` must never suspend."""
    if loop_name == "plain":
        return without_loop(main())
    if loop_name == "trio":
        return trio.run(main, clock=trio.testing.MockClock(rate=1))
    return run_on(loop_name, main)


def without_loop(coroutine):
    """Run a coroutine that only makes blocking calls. So one check serves an async function and its blocking twin."""
    try:
        coroutine.send(None)
    except StopIteration as end:
        return end.value
    raise AssertionError("a blocking row has suspended")


def running():
    """What this thread runs: "asyncio", "trio", or "plain" code."""
    if trio.lowlevel.in_trio_run():
        return "trio"
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return "plain"
    return "asyncio"


def scheduler():
    """A function with which any thread can have this loop call a function. In plain code it calls at once."""
    if running() == "plain":
        return lambda fn: fn()
    if running() == "trio":
        call_soon = trio.lowlevel.current_trio_token().run_sync_soon
    else:
        call_soon = asyncio.get_running_loop().call_soon_threadsafe

    def schedule(fn):
        with suppress(RuntimeError):  # the loop has ended
            call_soon(fn)

    return schedule


def clock_jumper():
    """A function that puts this loop's clock forward. uvloop's clock cannot be moved."""
    if running() == "trio":
        return trio.lowlevel.current_clock().jump
    loop = asyncio.get_running_loop()

    def jump(seconds):
        time = loop.time
        loop.time = lambda: time() + seconds

    return jump


def cancelling():
    """`Task.cancelling()`, or None where there is no such count."""
    return asyncio.current_task().cancelling() if running() == "asyncio" else None


def tasks():
    if running() == "plain":
        return set()
    if running() == "asyncio":
        return asyncio.all_tasks()
    found = [trio.lowlevel.current_root_task()]
    for task in found:
        for nursery in task.child_nurseries:
            found.extend(nursery.child_tasks)
    return set(found)
