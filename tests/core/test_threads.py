import asyncio
import contextvars
import os
import subprocess
import sys
import threading
import time
from contextlib import contextmanager

import anyio
import pytest
from support import LOOPS, ctrl_c_everywhere, on_every_loop

from cleanstop import atomic_write, check_cancelled, run_in_thread
from cleanstop._core import pool
from cleanstop._core.portal import run_blocking
from cleanstop._core.threads import ThreadCall, cleaning_up, entered_in_thread, pause, run_to_completion
from cleanstop.testing import cancel_everywhere

on_asyncio = on_every_loop("asyncio", "uvloop", "eager")


async def reached(event):
    while not event.is_set():
        await anyio.sleep(0.001)


class Work:
    running = 0

    def body(self):
        self.running += 1
        time.sleep(0.005)
        self.running -= 1

    @contextmanager
    def held(self):
        self.running += 1
        try:
            yield
        finally:
            self.running -= 1

    async def __call__(self):
        async with entered_in_thread(self.held()):
            await run_in_thread(self.body)

    def check(self):
        assert not self.running
        assert not pool.pool.running


@on_every_loop
async def test_arguments_results_and_errors_pass_through():
    assert await run_in_thread(dict, [("a", 1)], fn=2) == {"a": 1, "fn": 2}
    assert await run_in_thread(threading.get_ident) != threading.get_ident()
    with pytest.raises(ValueError, match="invalid literal"):
        await run_in_thread(int, "x")


@on_every_loop
async def test_the_thread_gets_a_copy_of_the_context():
    variable = contextvars.ContextVar("variable")
    variable.set("task")
    assert await run_in_thread(variable.get) == "task"
    await run_in_thread(variable.set, "thread")
    assert variable.get() == "task"


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_the_thread_may_run_a_loop_of_its_own(backend):
    async def answer():
        return await run_in_thread(int, "42")

    assert anyio.run(run_in_thread, anyio.run, answer, backend=backend) == 42


@on_every_loop
async def test_no_cancellation_orphans_a_thread_or_an_entered_manager():
    work = Work()
    assert await cancel_everywhere(work, work.check)


@pytest.mark.parametrize("loop_name", LOOPS)
def test_ctrl_c_orphans_no_thread(loop_name):
    work = Work()
    assert ctrl_c_everywhere(work, work.check, loop_name)


@on_every_loop
async def test_only_clean_up_starts_in_a_cancelled_task():
    ran = []
    for run in (run_in_thread, run_to_completion):
        with anyio.CancelScope() as scope:
            scope.cancel()
            await run(ran.append, run)
    assert ran == [run_to_completion]


@pytest.mark.parametrize("run", [run_in_thread, anyio.to_thread.run_sync])
@on_every_loop
async def test_check_cancelled_ends_a_thread_early(run):
    started, ended = threading.Event(), []

    def spin():
        started.set()
        try:
            while True:
                check_cancelled()
                time.sleep(0.001)
        except BaseException as error:
            ended.append(isinstance(error, Exception))
            raise

    async with anyio.create_task_group() as group:
        group.start_soon(run, spin)
        await reached(started)
        group.cancel_scope.cancel()
    assert ended == [False]


def test_check_cancelled_does_nothing_elsewhere():
    results = [check_cancelled()]
    thread = threading.Thread(target=lambda: results.append(check_cancelled()))
    thread.start()
    thread.join()
    assert results == [None, None]


@pytest.mark.parametrize("order", [("scope", "task"), ("task", "scope")])
@on_asyncio
async def test_a_scope_does_not_swallow_a_task_cancel_during_the_same_call(order):
    started, release = threading.Event(), threading.Event()
    scope = anyio.CancelScope()

    async def main():
        with scope:
            await run_in_thread(lambda: (started.set(), release.wait()))

    task = asyncio.create_task(main())
    await reached(started)
    for way in order:
        {"scope": scope, "task": task}[way].cancel()
        await anyio.wait_all_tasks_blocked()
    release.set()
    await asyncio.wait([task])
    assert task.cancelled()


@on_every_loop
async def test_a_full_pool_queues_calls_but_not_clean_up(monkeypatch):
    monkeypatch.setattr(pool, "MAX_THREADS", 2)
    monkeypatch.setattr("cleanstop._core.threads.pool", pool.Pool())
    release, ran = threading.Event(), []
    busy = [ThreadCall(release.wait) for _ in range(2)]
    withdrawn, queued = ThreadCall(lambda: ran.append("withdrawn")), ThreadCall(lambda: ran.append("queued"))
    await withdrawn.stop()
    assert ran == []
    await run_to_completion(ran.append, "clean-up")
    release.set()
    for call in (*busy, queued):
        await call.result()
    assert ran == ["clean-up", "queued"]


@on_every_loop
async def test_clean_up_runs_even_when_no_thread_can_start(monkeypatch):
    def refuse(self):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr("cleanstop._core.threads.pool", pool.Pool())
    with monkeypatch.context() as patch:
        patch.setattr(threading.Thread, "start", refuse)
        assert await run_to_completion(int, "1") == 1
        with pytest.raises(RuntimeError, match="can't start"):
            await run_in_thread(int, "1")


@on_every_loop
async def test_clean_up_outlives_a_cancellation_but_its_waits_end_after_the_grace():
    started, steps = threading.Event(), []

    def work():
        try:
            started.set()
            pause(1000)
        except BaseException as error:
            with cleaning_up(error, grace=0.01):
                check_cancelled()
                steps.append("cleaned")
                pause(1000)
                steps.append("waited")

    call = ThreadCall(work)
    await reached(started)
    await call.stop()
    assert steps == ["cleaned"]


def output_of(script):
    prelude = "import asyncio, atexit, os, signal, time\nfrom cleanstop import check_cancelled, run_in_thread\n"
    done = subprocess.run([sys.executable, "-c", prelude + script], capture_output=True, text=True, timeout=60)
    return done.stdout.split() or done.stderr


def test_an_exit_hook_may_use_a_thread():
    assert output_of("atexit.register(lambda: asyncio.run(run_in_thread(print, 1)))") == ["1"]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_does_not_wait_for_its_parents_threads():
    script = """
asyncio.run(run_in_thread(int))
if os.fork() == 0:
    signal.alarm(30)
    asyncio.run(run_in_thread(print, "child", flush=True))
    os._exit(0)
os.wait()
"""
    assert output_of(script) == ["child"]


FORK_DURING_AN_IMPORT = """
import sys, threading
importing, go_on = threading.Event(), threading.Event()
sys.path.insert(0, {folder!r})
caller = threading.Thread(target=asyncio.run, args=[run_in_thread(__import__, "slow")])
caller.start()
importing.wait()
{before}
if os.fork() == 0:
    signal.alarm(30)
    asyncio.run(run_in_thread(lambda: print(__import__({in_child!r}).__name__, flush=True)))
    os._exit(0)
os.wait()
go_on.set()
caller.join()
asyncio.run(run_in_thread(lambda: print(__import__("colorsys").__name__)))
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.parametrize(
    ("before", "in_child"),
    [
        ("os.register_at_fork(before=go_on.set)", "slow"),
        ("sys.modules['cleanstop._core.pool']._MAX_WAIT = 0.1", "netrc"),
    ],
    ids=["the import ends", "the import waits for the fork"],
)
def test_a_fork_waits_for_an_import_in_one_of_our_threads(tmp_path, before, in_child):
    (tmp_path / "slow.py").write_text("from __main__ import *\nimporting.set()\ngo_on.wait()\ntime.sleep(0.1)")
    script = FORK_DURING_AN_IMPORT.format(folder=str(tmp_path), before=before, in_child=in_child)
    assert output_of(script) == [in_child, "colorsys"]


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
def test_the_process_outlives_its_thread_after_three_ctrl_cs():
    script = """
def work():
    for _ in range(3):
        os.kill(os.getpid(), signal.SIGINT)
        time.sleep(0.1)
    print("finished", flush=True)
signal.signal(signal.SIGINT, signal.default_int_handler)
asyncio.run(run_in_thread(work))
"""
    assert output_of(script) == ["finished"]


@pytest.mark.parametrize("way_back", ["its own loop", "the caller's loop"])
async def test_calls_that_wait_for_calls_of_their_own_cannot_take_every_thread(monkeypatch, way_back):
    monkeypatch.setattr(pool, "MAX_THREADS", 2)
    monkeypatch.setattr("cleanstop._core.threads.pool", pool.Pool())
    loop, both_running = asyncio.get_running_loop(), threading.Barrier(2)

    def outer():
        both_running.wait(30)
        inner = run_in_thread(int, "7")
        if way_back == "its own loop":
            return asyncio.run(asyncio.wait_for(inner, 30))
        return asyncio.run_coroutine_threadsafe(inner, loop).result(30)

    assert await asyncio.gather(*(run_in_thread(outer) for _ in range(6))) == [7] * 6


def test_withdrawing_a_queued_call_does_not_look_at_the_others(monkeypatch):
    monkeypatch.setattr(pool, "MAX_THREADS", 0)
    comparisons = []

    class Job:
        lane = (0, False)
        __hash__ = object.__hash__

        def __eq__(self, other):
            comparisons.append(other)
            return self is other

    threads, jobs = pool.Pool(), [Job() for _ in range(100)]
    for job in jobs:
        threads.submit(job, urgent=False)
    assert all(threads.withdraw(job) for job in reversed(jobs))
    assert not threads.withdraw(jobs[0])
    assert not comparisons


def test_a_signal_handler_can_wait_for_a_call_at_any_line_of_the_pool(monkeypatch):
    monkeypatch.setattr("cleanstop._core.threads.pool", fresh := pool.Pool())
    monkeypatch.setattr("cleanstop._core.portal.pool", fresh)
    answers = []

    def as_a_handler_would(frame, event, argument):
        if frame.f_code.co_filename != pool.__file__:
            return None
        answers.append(run_blocking(lambda: run_in_thread(int, "7")))
        return as_a_handler_would

    before = sys.gettrace()
    sys.settrace(as_a_handler_would)
    try:
        assert asyncio.run(run_in_thread(int, "1")) == 1
    finally:
        sys.settrace(before)
    assert len(answers) > 5
    assert set(answers) == {7}


@on_every_loop
async def test_our_file_io_does_not_queue_behind_users_functions(tmp_path):
    written = threading.Event()
    async with anyio.create_task_group() as group:
        for _ in range(pool.MAX_THREADS + 1):
            group.start_soon(run_in_thread, written.wait)
        await anyio.wait_all_tasks_blocked()
        async with atomic_write(tmp_path / "a", durable=False) as file:
            await file.write(b"a")
        written.set()
