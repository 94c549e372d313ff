import anyio
import pytest
from support import on_every_loop, on_virtual_clock

from cleanstop._core import tasks, user_code
from cleanstop.testing import cancel_everywhere


async def fail(error):
    raise error


@on_every_loop
async def test_a_group_raises_its_first_error_as_itself():
    error = ValueError()
    with pytest.raises(ValueError) as caught:
        async with tasks.TaskGroup() as group:
            group.start_soon(anyio.sleep_forever)
            group.start_soon(fail, error)
    assert caught.value is error
    assert error.__context__ is None


@on_every_loop
async def test_ctrl_c_comes_before_a_childs_error():
    with pytest.raises(KeyboardInterrupt):
        async with tasks.TaskGroup() as group:
            group.start_soon(fail, ValueError())
            try:
                await anyio.sleep_forever()
            finally:
                raise KeyboardInterrupt


@on_every_loop
async def test_a_shield_in_a_child_task_holds_against_every_cancellation():
    held = []

    async def work():
        held.append(1)
        try:
            await anyio.sleep(0)
        finally:
            with anyio.CancelScope(shield=True):
                await anyio.sleep(0)
                await anyio.sleep(0)
                held.pop()

    def check():
        assert not held

    async def in_a_child():
        async with tasks.TaskGroup() as group:
            group.start_soon(work)
        await anyio.sleep(0)

    assert await cancel_everywhere(in_a_child, check)


@on_virtual_clock
async def test_closing_an_iterator_survives_cancellation_for_the_grace_only():
    async def items():
        try:
            yield
        finally:
            await anyio.sleep_forever()

    await anext(iterator := items())
    with anyio.CancelScope() as scope:
        scope.cancel()
        start = anyio.current_time()
        await user_code.IteratorScope().close(iterator)
    assert anyio.current_time() - start == pytest.approx(tasks.REMOTE_GRACE)
