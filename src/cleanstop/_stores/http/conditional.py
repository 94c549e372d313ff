"""Conditional requests: ask for a file only if it is no longer the version that the destination has."""

from __future__ import annotations

from collections.abc import Awaitable, Callable

from ..base import TransientError, Version, compare
from . import rules
from .engines.base import Response
from .session import dismiss

_CONDITION_REFUSED = (400, 412, 501)


async def get_if_changed(
    request: Callable[..., Awaitable[Response]], headers: dict[str, str], cached: Version
) -> Response | None:
    """The reply to a GET, or None if the file is still ``cached``. ``request`` takes a method and headers."""
    if condition := _condition(cached):
        response = await request("GET", headers | condition)
        if response.status != 304 and response.status not in _CONDITION_REFUSED:
            return response
        await dismiss(response)
        if response.status == 304 and await _confirmed(request, headers, cached, response):
            return None
    return await request("GET", headers)


def _condition(cached: Version) -> dict[str, str]:
    # Never both: a server that knows only dates would hide a change that the ETag shows.
    if cached.tag is not None:
        return {"if-none-match": cached.tag} if cached.tag.isascii() and cached.tag.isprintable() else {}
    if cached.mtime_ns is None or not 0 < cached.mtime_ns < 10**9 << 33:
        return {}
    from email.utils import formatdate

    return {"if-modified-since": formatdate(cached.mtime_ns // 10**9, usegmt=True)}


async def _confirmed(
    request: Callable[..., Awaitable[Response]], headers: dict[str, str], cached: Version, reply: Response
) -> bool:
    """Does a 304 mean ``cached``? By date it may also mean an older file put back, or a change within the second."""
    seen = rules.version_of(reply.headers, None)
    if compare(Version(None, None if cached.tag else cached.mtime_ns, cached.tag), seen) == "changed":
        return False
    if cached.tag is not None or (cached.proof is not None and seen.mtime_ns is not None):
        return True
    try:
        head = await request("HEAD", headers, target=reply.request.url)
    except TransientError:  # some servers hang up on a HEAD
        return False
    await head.aclose()
    if head.status != 200:  # as for a URL that is signed for GET
        return cached.proof is not None
    length = head.headers.get("content-length", "") if "content-encoding" not in head.headers else ""
    same_size = not length or cached.size is None or length == str(cached.size)
    return same_size and rules.version_of(head.headers, None).mtime_ns == cached.mtime_ns
