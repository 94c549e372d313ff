"""pytest fixtures. pytest finds them by itself wherever cleanstop is installed."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Awaitable, Callable, Generator, Iterator
from typing import Any

import pytest

from cleanstop import testing
from cleanstop.testing._instant import recording

_WAITS = pytest.StashKey[list[float]]()


@pytest.fixture
def flaky_server() -> Iterator[testing.FlakyServer]:
    """A running ``FlakyServer`` with no files."""
    with testing.FlakyServer() as server:
        yield server


@pytest.fixture
def instant_retries(request: pytest.FixtureRequest) -> Iterator[list[float]]:
    """Skips the waits between attempts; this is the list of them."""
    with testing.instant_retries() as waits:
        request.node.stash[_WAITS] = waits
        yield waits


@pytest.hookimpl(wrapper=True)
def pytest_pyfunc_call(pyfuncitem: pytest.Function) -> Generator[None, object, object]:
    """anyio's plugin runs a test in a task that may be older than the fixture, and so not see its context."""
    test = pyfuncitem.obj
    waits = pyfuncitem.stash.get(_WAITS, None)
    if waits is None or not inspect.iscoroutinefunction(test):
        return (yield)

    @functools.wraps(test)
    async def instant(*args: Any, **kwargs: Any) -> Any:
        with recording(waits):
            return await test(*args, **kwargs)

    pyfuncitem.obj = instant
    try:
        return (yield)
    finally:
        pyfuncitem.obj = test


@pytest.fixture
def cancel_everywhere() -> Callable[[Callable[[], Awaitable[object]], Callable[[], object]], Awaitable[int]]:
    """``cleanstop.testing.cancel_everywhere``."""
    return testing.cancel_everywhere
