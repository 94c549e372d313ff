"""`sync.concurrently`, and with it the way in which every async block becomes a blocking one."""

import _thread
import asyncio
import itertools
import os
import subprocess
import sys
import threading
import time

import pytest
from support import on_every_loop

from cleanstop import check_cancelled, sync


class Stuck:
    """Item 0 returns once item 1 has begun. The others run until they are cancelled."""

    def __init__(self):
        self.running, self.begun = set(), threading.Event()

    def __call__(self, item):
        if item == 0:
            return self.begun.wait(60)
        self.running.add(item)
        self.begun.set()
        try:
            while True:
                check_cancelled()
                time.sleep(0.002)
        finally:
            time.sleep(0.02)
            self.running.remove(item)


def values(*args, **options):
    with sync.concurrently(*args, **options) as outcomes:
        return [outcome.value for outcome in outcomes]


@on_every_loop
async def test_it_works_under_a_running_loop():
    async def double(n):
        return n * 2

    assert values(double, range(50), limit=3) == list(range(0, 100, 2))


def test_an_error_comes_through_as_itself():
    with pytest.raises(ZeroDivisionError):
        values(lambda n: 1 / n, [1, 0])


@pytest.mark.parametrize("error", [None, KeyError(), StopIteration(), KeyboardInterrupt(), SystemExit()])
def test_leaving_the_block_ends_the_calls(error):
    raised = None
    try:
        with sync.concurrently(fn := Stuck(), itertools.count(), limit=3) as outcomes:
            next(outcomes)
            if error:
                raise error
    except BaseException as caught:
        raised = caught
    assert (raised, fn.running) == (error, set())
    with pytest.raises(RuntimeError, match="inside it"):
        next(outcomes)


def test_a_block_can_go_on_after_ctrl_c():
    asking, go = threading.Event(), threading.Event()

    def slow(item):
        asking.wait(60)
        _thread.interrupt_main()
        return go.wait(60)

    with sync.concurrently(slow, [1]) as outcomes:
        with pytest.raises(KeyboardInterrupt):
            asking.set()
            next(outcomes)
        go.set()
        assert [outcome.value for outcome in outcomes] == [True]


def test_ctrl_c_under_asyncio_run_is_seen_between_outcomes():
    async def main():
        with sync.concurrently(abs, itertools.count()) as outcomes:
            for _ in outcomes:
                asyncio.current_task().cancel()

    with pytest.raises(asyncio.CancelledError):
        asyncio.run(main())


def test_a_block_left_open_does_not_hold_up_the_exit():
    script = """if True:
        import asyncio, cleanstop
        async def call(n):
            try:
                await asyncio.sleep(n)
            finally:
                print(n)
        def results():
            with cleanstop.sync.concurrently(call, [0.01, 600]) as outcomes:
                yield from outcomes
        next(left_open := results())
    """
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=100)
    assert (done.stdout.split(), done.stderr) == (["0.01", "600"], "")


@pytest.mark.skipif(not hasattr(os, "fork"), reason="there is no fork")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_leaves_the_block_to_its_parent():
    pid, status = None, 1
    try:
        with sync.concurrently(abs, range(9), limit=1) as outcomes:
            if (pid := os.fork()) == 0:
                with pytest.raises(RuntimeError, match="forked"):
                    next(outcomes)
            else:
                assert os.waitpid(pid, 0)[1] == 0
                assert len(list(outcomes)) == 9
        status = values(abs, [0])[0]
    finally:
        if pid == 0:
            os._exit(status)
