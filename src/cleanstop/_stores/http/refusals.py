"""Give an error the headers and the first bytes of the reply that caused it."""

from __future__ import annotations

from contextlib import suppress
from typing import TypeVar

import anyio

from ..._core.errors import BODY_KEPT, SourceError
from ..._formats.codecs import DecodeError
from ..encoding import undoing
from .engines.base import Response
from .session import dismiss

E = TypeVar("E", bound=Exception)

_PATIENCE = 1.0  # seconds; the status is what counts, so a body that stalls must not hold it up


async def with_reply(error: E, response: Response) -> E:
    """``error``, which the unread ``response`` has caused. That is closed, even when cancelled."""
    try:
        if isinstance(error, SourceError):
            error._keep_reply(response.headers, await _beginning(response))
    except BaseException:
        await response.aclose()
        raise
    await dismiss(response)
    return error


async def _beginning(response: Response) -> bytes:
    body = b""
    with anyio.move_on_after(_PATIENCE), suppress(SourceError, DecodeError, ImportError):
        read = undoing(response.read, response.headers.get("content-encoding", ""))
        while len(body) < BODY_KEPT and (chunk := await read()):
            body += chunk[:BODY_KEPT]
    return body
