import asyncio
import threading
from contextlib import suppress

import anyio
import pytest
from support import LOOPS, ctrl_c_everywhere, on_every_loop, on_virtual_clock

from cleanstop import retrying, run_in_thread
from cleanstop.testing import cancel_everywhere

on_asyncio = on_every_loop("asyncio", "uvloop", "eager")
POLICY = retrying(on=BaseException, attempts=3, wait=0)


async def by_decorator(policy, fn):
    await policy(fn)()


async def by_lambda(policy, fn):
    await policy(lambda: fn())()


async def by_block(policy, fn):
    async with policy as retry:
        await retry(fn)


async def by_loop(policy, fn):
    async with policy as retry:
        async for attempt in retry:
            with attempt:
                await fn()


async def by_bare(policy, fn):
    async with policy:
        await retrying(fn)()


every_form = pytest.mark.parametrize("form", [by_decorator, by_lambda, by_block, by_loop, by_bare])
every_policy = pytest.mark.parametrize(
    "policy",
    [POLICY, POLICY.replace(on=lambda e: not isinstance(e, KeyError), timeout=99, attempt_timeout=99, cleanup=int)],
    ids=["plain", "timed"],
)


class Masking:
    """Fails twice, then succeeds. Turns any interruption into a ConnectionError."""

    def __init__(self, form, policy):
        self.form, self.policy, self.log = form, policy, []

    async def attempt(self):
        self.log.append("attempt")
        try:
            await anyio.sleep(0)
        except BaseException as error:
            self.log.append("masked")
            self.interruption = error
            raise ConnectionError from None
        if len(self.log) < 3:
            raise ConnectionError

    async def __call__(self):
        self.log = []
        with suppress(ConnectionError):
            return await self.form(self.policy, self.attempt)
        raise self.interruption

    def check(self):
        assert "masked" not in self.log[:-1]


@every_form
@every_policy
@on_every_loop
async def test_no_way_of_cancelling_is_retried(form, policy):
    call = Masking(form, policy)
    assert await cancel_everywhere(call, call.check)


@every_form
@pytest.mark.parametrize("loop_name", LOOPS)
def test_ctrl_c_is_not_retried(form, loop_name):
    call = Masking(form, POLICY)
    assert ctrl_c_everywhere(call, call.check, loop_name)


@every_form
@on_every_loop
async def test_the_error_that_replaced_a_cancellation_comes_through_untouched(form):
    calls = []

    async def attempt():
        calls.append("attempt")
        scope.cancel()
        try:
            await anyio.sleep_forever()
        finally:
            raise ConnectionError

    with pytest.raises(ConnectionError) as caught, anyio.CancelScope() as scope:
        await form(POLICY.replace(cleanup=lambda: calls.append("cleanup")), attempt)
    assert calls == ["attempt"]
    assert not hasattr(caught.value, "__notes__")


@every_form
@on_virtual_clock("asyncio")
async def test_a_scope_cancelled_just_as_the_wait_ends_stops_the_next_attempt(form):
    calls = []

    async def attempt():
        calls.append(1)
        asyncio.get_running_loop().call_later(1 + 1e-8, scope.cancel)
        raise ConnectionError

    with anyio.CancelScope() as scope:
        await form(POLICY.replace(wait=1), attempt)
    assert scope.cancelled_caught
    assert calls == [1]


@every_form
@on_virtual_clock("asyncio")
async def test_an_attempt_that_swallows_a_cancel_and_then_times_out_ends_the_call(form):
    async def attempt():
        asyncio.current_task().cancel()
        with suppress(asyncio.CancelledError):
            await asyncio.sleep(0)
        await asyncio.sleep(100)

    task = asyncio.create_task(form(POLICY.replace(wait=50, attempt_timeout=1), attempt))
    await asyncio.wait([task])
    assert task.cancelled() or isinstance(task.exception(), TimeoutError)
    assert anyio.current_time() == pytest.approx(1)


async def attempts_made(form, body):
    calls = []

    async def attempt():
        calls.append(1)
        await body()

    with pytest.raises((ConnectionError, ExceptionGroup)):
        await form(POLICY.replace(on=ConnectionError), attempt)
    return len(calls)


async def fail(kind=ConnectionError):
    await anyio.sleep(0)
    raise kind


@every_form
@on_asyncio
async def test_clean_up_after_a_native_cancel_is_retried(form):
    counts = []

    async def main():
        try:
            asyncio.current_task().cancel()
            await asyncio.sleep(0)
        finally:
            counts.append(await attempts_made(form, fail))

    await asyncio.wait([task := asyncio.create_task(main())])
    assert task.cancelled()
    assert counts == [3]


@every_form
@on_every_loop
async def test_clean_up_in_a_shield_is_retried(form):
    with anyio.CancelScope() as scope:
        scope.cancel()
        with anyio.CancelScope(shield=True):
            count = await attempts_made(form, fail)
    assert count == 3


async def group_of(*children):
    async with asyncio.TaskGroup() as group:
        for child in children:
            group.create_task(child())


async def one_group():
    await group_of(fail, anyio.sleep_forever)


async def groups_in_one_task():
    async with asyncio.TaskGroup() as group:
        group.create_task(anyio.sleep_forever())
        await one_group()


async def groups_in_two_tasks():
    await group_of(one_group)


async def failing_during_the_body():
    async with asyncio.TaskGroup() as group:
        group.create_task(fail())
        await anyio.sleep_forever()


async def unwrapped_group():
    try:
        await one_group()
    except* ConnectionError:
        raise ConnectionError from None


@every_form
@pytest.mark.parametrize(
    "body", [one_group, groups_in_one_task, groups_in_two_tasks, failing_during_the_body, unwrapped_group]
)
@on_asyncio
async def test_a_task_groups_retryable_error_is_retried(form, body):
    assert await attempts_made(form, body) == 3
    assert asyncio.current_task().cancelling() == 0


@on_asyncio
async def test_nested_policies_both_retry_a_task_group():
    assert await attempts_made(by_decorator, POLICY(one_group)) == 3
    assert asyncio.current_task().cancelling() == 0


@on_asyncio
async def test_a_group_with_one_fatal_leaf_is_not_retried():
    assert await attempts_made(by_decorator, lambda: group_of(fail, lambda: fail(KeyError))) == 1


async def directly(body):
    await body()


async def in_a_group(body):
    async with asyncio.TaskGroup():
        await body()


async def in_a_task(body):
    await asyncio.create_task(body())


@every_form
@pytest.mark.parametrize("place", [directly, in_a_group, group_of, in_a_task])
@pytest.mark.parametrize("first", ["cancel", "failure"])
@on_asyncio
async def test_a_real_cancel_that_a_task_group_hides_is_not_retried(form, place, first):
    async def main():
        task = asyncio.current_task()

        async def child():
            try:
                if first == "cancel":
                    await asyncio.sleep(0)
                    task.cancel()
                await anyio.sleep_forever()
            finally:
                if first == "failure":
                    task.cancel()
                    await asyncio.sleep(0)
                raise ConnectionError

        children = [child] if first == "cancel" else [child, fail]
        counts.append(await attempts_made(form, lambda: place(lambda: group_of(*children))))

    counts = []
    await asyncio.wait([task := asyncio.create_task(main())])
    assert counts == [1]
    assert task.cancelling() >= 1


@pytest.mark.parametrize("run", [run_in_thread, anyio.to_thread.run_sync])
@on_every_loop
async def test_a_plain_function_in_a_thread_stops_waiting_when_cancelled(run):
    waiting, calls = threading.Event(), []

    @retrying(wait=1000, on_retry=lambda event: waiting.set())
    def attempt():
        calls.append(1)
        raise ConnectionError

    async with anyio.create_task_group() as group:
        group.start_soon(run, attempt)
        while not waiting.is_set():
            await anyio.sleep(0.001)
        group.cancel_scope.cancel()
    assert calls == [1]


@pytest.mark.parametrize("stop", [KeyboardInterrupt, SystemExit])
def test_a_plain_function_that_masks_ctrl_c_is_not_retried(stop):
    calls = []

    @POLICY
    def attempt():
        calls.append(1)
        try:
            raise stop
        finally:
            raise ConnectionError

    with pytest.raises(ConnectionError):
        attempt()
    assert calls == [1]
