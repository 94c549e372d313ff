"""Does an S3 server refuse a put that must not overwrite? Some ignore ``If-None-Match``, and say nothing."""

from __future__ import annotations

import os
from collections.abc import Awaitable, Callable
from functools import partial

import anyio

from ..._core.errors import SourceError, add_note
from ..._core.tasks import despite_cancellation
from ..._disk.leftovers import warn
from ..base import AlreadyExists
from ..stall import StallTimer
from ..writing import STEP_GRACE
from .multipart import MultipartUpload, ObjectRequests, insist

Retried = Callable[[Callable[[StallTimer], Awaitable[None]]], Awaitable[None]]


async def require_conditions(target: ObjectRequests, retried: Retried) -> None:
    """Raise unless the store of ``target`` can be told not to overwrite. A run asks each bucket once."""
    bucket = target.bucket
    async with bucket.probing:
        if bucket.heeds_conditions is None:
            bucket.heeds_conditions = await _probe(target, retried)
    if not bucket.heeds_conditions:
        raise SourceError(
            f"{target.label} was not sent: this store cannot be told not to overwrite. Allow overwriting, as with "
            'if_exists="overwrite".'
        )


async def _probe(target: ObjectRequests, retried: Retried) -> bool:
    """Put an empty object twice. It goes beside the target, since credentials may be good for one prefix only."""
    folder, slash, _ = target.key.rpartition("/")
    requests = ObjectRequests(target.bucket, f"{folder}{slash}.cleanstop-probe-{os.urandom(8).hex()}", target.label)
    upload = MultipartUpload(requests, {}, overwrite=False)

    async def put(timer: StallTimer) -> None:
        await despite_cancellation(partial(upload.put, [], timer), lambda: STEP_GRACE)  # or it might outlast the delete

    may_be_there = True
    try:
        await retried(put)
        await retried(put)
    except AlreadyExists:
        return True
    except SourceError as error:
        may_be_there = error.status not in (401, 403, 404, 501)
        add_note(error, 'that was a test of If-None-Match; store_options={"conditional_put": "etag"} leaves it out')
        raise
    finally:
        if may_be_there:
            with anyio.CancelScope(shield=True):
                await _remove(requests)
    return False


async def _remove(requests: ObjectRequests) -> None:
    if not await insist(requests, {}, anyio.current_time() + STEP_GRACE):
        warn(
            f"could not remove the empty object {requests.key}, a test of If-None-Match for {requests.label}. "
            'store_options={"conditional_put": "etag"} leaves that test out.'
        )
