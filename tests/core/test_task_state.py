import asyncio

import anyio
import pytest
from support import on_every_loop, on_virtual_clock

from cleanstop import timeout
from cleanstop._core import task_state


@on_every_loop("asyncio", "uvloop", "eager")
async def test_the_private_state_that_time_outs_read_is_still_there():
    task = asyncio.current_task()
    with anyio.CancelScope(shield=True) as outer, anyio.CancelScope(shield=True), anyio.CancelScope() as inner:
        assert task_state.scope_of(task) is inner
        assert (len(task_state.shields(task)), len(task_state.shields(task, outer))) == (2, 1)
    event = asyncio.Event()
    children = [asyncio.create_task(event.wait()) for _ in range(2)]

    async def gather():
        await asyncio.gather(*children)

    parent = asyncio.create_task(gather())
    await asyncio.sleep(0)
    assert set(task_state.awaited_tasks(parent)) == set(children)
    event.set()
    await parent


@on_virtual_clock
async def test_the_scopes_that_a_child_is_started_in_can_be_read():
    start = anyio.current_time()
    with anyio.move_on_after(1), anyio.move_on_after(5, shield=True) as outer, anyio.move_on_after(9):
        position = task_state.Position()
        assert (position.deadline(), position.is_cancelled()) == (start + 5, False)
        outer.cancel()
        assert position.is_cancelled()


@on_virtual_clock("asyncio")
async def test_without_anyios_private_state_it_is_a_plain_cancel(monkeypatch):
    class Moved:
        def __getattr__(self, name):
            raise AttributeError(name)

    monkeypatch.setattr(task_state, "sys", type("sys", (), {"modules": {"anyio._backends._asyncio": Moved()}}))
    with pytest.raises(TimeoutError):
        async with timeout(1):
            with anyio.CancelScope(shield=True):
                await asyncio.sleep(2)
    assert anyio.current_time() == 1
