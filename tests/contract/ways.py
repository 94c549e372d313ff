"""The kinds of cancellation. Each awaits `call()`, cancels it once the scene holds it, and checks how it ends."""

import asyncio
import signal
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass

import anyio
import pytest
from support import LOOPS

from cleanstop import timeout

from . import loop
from .scene import OwnError

ASYNCIO = tuple(name for name in LOOPS if name != "trio")
_LIMIT = 8  # longer than any call takes to be held, and shorter than a transfer's own time limits


@dataclass(frozen=True)
class Way:
    """`clean_up` is what a plain task's `finally` can do under it: see `Scene`."""

    cancel: Callable
    loop_name: str
    clean_up: str

    def __str__(self):
        return f"{self.cancel.__name__}-{self.loop_name}"


async def task_cancel(scene, call):
    task = asyncio.current_task()
    scene.when_reached(task.cancel)
    with pytest.raises(asyncio.CancelledError):
        await call()
    assert task.cancelling() == 1, "Task.cancelling() is wrong"
    task.uncancel()


async def task_cancel_again_and_again(scene, call):
    task = asyncio.current_task()
    requests = 0
    ended = False

    def cancel():
        nonlocal requests
        if not ended:
            requests += 1
            task.cancel()
            # At every turn of the loop to begin with, and then slowly enough for threads to get on.
            task.get_loop().call_later(0 if requests < 20 else 0.001, cancel)

    scene.when_reached(cancel)
    try:
        with pytest.raises(asyncio.CancelledError):
            await call()
    finally:
        ended = True
    assert task.cancelling() == requests, "Task.cancelling() is wrong"
    for _ in range(requests):
        task.uncancel()


async def asyncio_timeout(scene, call):
    with pytest.raises(TimeoutError):
        async with asyncio.timeout(None) as limit:
            scene.when_reached(lambda: limit.reschedule(0))
            await _counted(call)


async def cleanstop_timeout(scene, call):
    jump = loop.clock_jumper()
    scene.when_reached(lambda: jump(_LIMIT))
    with pytest.raises(TimeoutError):
        async with timeout(_LIMIT):
            await call()


async def failing_sibling(scene, call):
    async def fail():
        await scene.until_reached()
        raise OwnError

    with pytest.raises(ExceptionGroup) as caught:
        async with asyncio.TaskGroup() as group:
            group.create_task(fail())
            await _counted(call)
    assert [type(error) for error in caught.value.exceptions] == [OwnError], caught.value.exceptions


async def cancel_scope(scene, call):
    with anyio.CancelScope() as scope:
        scene.when_reached(scope.cancel)
        await call()
    assert scope.cancelled_caught


async def ctrl_c(scene, call):
    if loop.running() == "asyncio":  # its runner turns the signal into a cancellation of the main task
        scene.when_reached(_press_ctrl_c)
        with pytest.raises(asyncio.CancelledError):
            await _counted(call)
        asyncio.current_task().uncancel()
        return
    # Pressed at once, it would not find the call in its wait. It is as valid if it comes too early.
    timer = threading.Timer(0.02, _press_ctrl_c)
    in_plain_wait = loop.running() == "plain" and scene.place == "queue"
    scene.when_reached(timer.start if in_plain_wait else _press_ctrl_c)
    with pytest.raises(KeyboardInterrupt):
        await call()
    if timer.is_alive():
        timer.join()


def _press_ctrl_c():
    if sys.platform == "win32":
        signal.raise_signal(signal.SIGINT)
    else:
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)


async def _counted(call):
    try:
        await call()
    except asyncio.CancelledError:
        assert loop.cancelling() == 1, "Task.cancelling() is wrong"
        raise


def _on(loops, clean_up, *cancels):
    return [Way(cancel, name, clean_up) for cancel in cancels for name in loops]


TASK_CANCEL = _on(ASYNCIO, "awaits", task_cancel)
ONCE = [
    *TASK_CANCEL,
    *_on(ASYNCIO, "awaits", asyncio_timeout, failing_sibling, ctrl_c),
    *_on([name for name in ASYNCIO if name != "uvloop"], "awaits", cleanstop_timeout),
]
INSISTENT = [
    *_on(ASYNCIO, "may be cut", task_cancel_again_and_again),
    # Code in the caller's task is cancelled again here, and code in a child task just once. A shield suits both.
    *_on(ASYNCIO, "shielded", cancel_scope),
    *_on(["trio"], "is cancelled", cancel_scope, cleanstop_timeout),
    *_on(["trio"], "shielded", ctrl_c),
]
PLAIN_CTRL_C = Way(ctrl_c, "plain", "awaits")
