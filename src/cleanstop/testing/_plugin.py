"""pytest fixtures. pytest finds them by itself wherever cleanstop is installed."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterator

import pytest

from cleanstop import testing


@pytest.fixture
def flaky_server() -> Iterator[testing.FlakyServer]:
    """A running ``FlakyServer`` with no files."""
    with testing.FlakyServer() as server:
        yield server


@pytest.fixture
def instant_retries() -> Iterator[list[float]]:
    """Skips the waits between attempts; this is the list of them."""
    with testing.instant_retries() as waits:
        yield waits


@pytest.fixture
def cancel_everywhere() -> Callable[[Callable[[], Awaitable[object]], Callable[[], object]], Awaitable[int]]:
    """``cleanstop.testing.cancel_everywhere``."""
    return testing.cancel_everywhere
