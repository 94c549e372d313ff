"""Cancellation at seeded random instants, and by a real Ctrl-C."""

import asyncio
import itertools
import random
import signal
import time
from contextlib import contextmanager

import trio

from cleanstop.testing._cancel import Trial, available_ways, each_point, on_asyncio

from .loops import run_on


async def cancel_at_random(fn, check, trials=1000, seed=0):
    """Like `cancel_everywhere`, at `trials` random instants in all, the ways taking turns.

    Returns how many runs the cancellation reached before they ended.
    """
    duration = await _measure(fn, check)
    ways = itertools.cycle(available_ways().items())
    cancelled = 0
    for delay, (name, way) in zip(_instants(duration, trials, seed), ways, strict=False):
        trial = Trial(fn, check, _never, f"{name} after {delay:.6f} s (seed {seed})")
        with _firing_after(delay, trial):
            await way(trial)
        await trial.conclude()
        cancelled += trial.started and trial.cancelled
    assert cancelled, "every run ended before its cancellation, so nothing was tested"
    return cancelled


def ctrl_c_everywhere(fn, check, loop_name="asyncio"):
    """From a sync test: run `fn()` on a new loop for each point, and raise SIGINT there.

    Returns how many runs were interrupted.
    """
    return sum(_interrupt(trial, loop_name) for trial in each_point(fn, check, f"Ctrl-C on {loop_name}"))


def ctrl_c_at_random(fn, check, loop_name="asyncio", trials=1000, seed=0):
    """Like `ctrl_c_everywhere`, at seeded random instants."""
    duration = run_on(loop_name, lambda: _measure(fn, check))
    cancelled = 0
    for delay in _instants(duration, trials, seed):
        trial = Trial(fn, check, _never, f"Ctrl-C on {loop_name} after {delay:.6f} s (seed {seed})")
        cancelled += _interrupt(trial, loop_name, delay)
    assert cancelled, "every run ended before its Ctrl-C, so nothing was tested"
    return cancelled


def _never(moment):
    return False


def _instants(duration, trials, seed):
    rng = random.Random(seed)
    return [rng.uniform(0, duration) for _ in range(trials)]


async def _measure(fn, check):
    """Time an uncancelled run: the quickest of three, as the first pays for imports and threads."""
    durations = []

    async def timed():
        start = time.perf_counter()
        await fn()
        durations.append(time.perf_counter() - start)

    for _ in range(3):
        trial = Trial(timed, check, _never, "any cancellation")
        await trial.call(lambda: None)
        await trial.conclude()
    return min(durations)


@contextmanager
def _firing_after(delay, trial):
    """Fire by a timer or at the first step past the instant, since timers are as coarse as 15 ms."""
    instant = None

    def due(moment):
        nonlocal instant
        if not trial.started:
            return False
        if instant is None:
            instant = time.perf_counter() + delay
            start_timer()
        return time.perf_counter() >= instant

    timers = []
    if on_asyncio():
        loop = asyncio.get_running_loop()

        def start_timer():
            timers.append(loop.call_later(delay, trial.fire))
    else:

        async def wait(scope):
            with scope:
                await trio.sleep(delay)
                trial.fire()

        def start_timer():
            timers.append(trio.CancelScope())
            # A system task is protected from KeyboardInterrupt, which so goes to the main task.
            trio.lowlevel.spawn_system_task(wait, timers[0])

    trial.due = due
    try:
        yield
    finally:
        for timer in timers:
            timer.cancel()


def _interrupt(trial, loop_name, delay=None):
    def press():
        signal.raise_signal(signal.SIGINT)
        if loop_name != "trio":  # trio holds it back until the next checkpoint, and there may be none
            trial.deliver()

    async def main():
        if delay is None:
            await trial.call(press)
        else:
            with _firing_after(delay, trial):
                await trial.call(press)

    interrupted = False
    # The loops take over SIGINT only from the default handler, which background jobs do not have.
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        run_on(loop_name, main)
    except* KeyboardInterrupt:
        interrupted = True
    finally:
        signal.signal(signal.SIGINT, previous)
    if trial.fired and not interrupted:
        trial.delivered = True
    run_on(loop_name, trial.conclude)
    return trial.started and trial.cancelled
