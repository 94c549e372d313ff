import time

import anyio
import pytest
from support.loops import on_every_loop

from cleanstop import Source, ingest, retrying
from cleanstop.testing import Fault, FlakyServer, instant_retries

ONCE = retrying(attempts=1)


def refuse(server, status, seconds):
    """The first file is refused, and with one attempt its own retry cannot be what delays the others."""
    server.script("first", Fault(status=status, headers={"Retry-After": str(seconds)}))
    for name in ("first", "b", "c"):
        server.put(name, b"content")
    return [server.url(name) for name in ("first", "b", "c")]


@on_every_loop("asyncio", "trio")
@pytest.mark.slow
async def test_a_429_holds_off_every_worker_for_that_host(server, tmp_path):
    first, *others = refuse(server, 429, 1)
    arrivals, refused = {}, anyio.Event()

    def arrive(request):
        arrivals[request.name] = time.monotonic()
        return Fault(status=429, headers={"Retry-After": "1"}) if request.name == "first" else None

    async def sources():
        yield first
        await refused.wait()
        for url in others:
            yield url

    def on_event(event):
        if event.kind == "failed":
            refused.set()

    for name in ("first", "b", "c"):
        server.script(name, arrive)
    await ingest(sources(), tmp_path, retry=ONCE, errors="continue", on_event=on_event)
    assert min(arrivals["b"], arrivals["c"]) - arrivals["first"] > 0.95


@on_every_loop("asyncio", "trio")
async def test_other_hosts_go_on_and_a_hold_off_can_be_cancelled(server, tmp_path):
    first, second, _ = refuse(server, 429, 300)
    refused = anyio.Event()

    async def sources():
        yield first
        await refused.wait()
        yield second
        yield Source(other.url("elsewhere"))

    def on_event(event):
        if event.kind == "failed":
            refused.set()
        elif event.kind == "done":
            scope.cancel()

    async with FlakyServer({"elsewhere": b"content"}) as other:
        with anyio.fail_after(60), anyio.CancelScope() as scope:
            await ingest(sources(), tmp_path, retry=ONCE, errors="continue", on_event=on_event)
    assert [request.name for request in server.requests] == ["first"]
    assert len(other.requests) == 1


@pytest.mark.parametrize(("status", "seconds"), [(404, 300), (429, 9999), (429, "soon")])
async def test_only_a_busy_reply_with_a_usable_retry_after_holds_others_off(server, tmp_path, status, seconds):
    with anyio.fail_after(60):
        await ingest(refuse(server, status, seconds), tmp_path, retry=ONCE, errors="continue", concurrency=1)
    assert len(server.requests) == 3


async def test_instant_retries_skip_the_hold_off(server, tmp_path):
    with anyio.fail_after(60), instant_retries():
        await ingest(refuse(server, 429, 300), tmp_path, retry=ONCE, errors="continue", concurrency=1)
    assert len(server.requests) == 3
