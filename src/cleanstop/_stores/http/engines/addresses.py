"""Look a host up under ``allow``. An engine connects to these very addresses, and never looks the name up again."""

from __future__ import annotations

import asyncio
import socket
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import anyio

from ...._core.cancel import native_task
from ...allow import out_of_bounds


async def look_up(host: str, port: int) -> Sequence[Any]:
    getaddrinfo = anyio.getaddrinfo if native_task() is None else asyncio.get_running_loop().getaddrinfo
    return await getaddrinfo(host, port, type=socket.SOCK_STREAM)


async def permitted_addresses(host: str, port: int, permits: Callable[[str], bool]) -> list[Any]:
    """As ``getaddrinfo`` gives them. A name that has none is refused alike, whether it is unknown or private."""
    found: Sequence[Any] = ()
    with suppress(OSError, UnicodeError):
        found = await look_up(host, port)
    permitted = [each for each in found if permits(each[4][0])]
    if not permitted:
        raise out_of_bounds()
    return permitted
