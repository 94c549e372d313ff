import errno
import math
import os
import sys
import threading

import pytest
from support import cancel_at_random, on_every_loop
from support.ingestion import QUICK, noise, sha256
from support.scenes import leaves_only_whole_files
from support.web import PAGE, ranges

from cleanstop import download
from cleanstop.testing import Fault

OLD, NEW = noise((4 << 20) + 7, 1), noise((4 << 20) + 7, 2)


def after_the_first(server, fault):
    """Hold the first reply until a second request has met `fault`."""

    def second(request):
        answer = fault(request) if callable(fault) else fault
        server.release()
        return answer

    server.script("f.bin", Fault(stall_after=1000), second)


async def test_a_large_file_comes_over_several_connections_at_once(get_any, server):
    together = threading.Barrier(3, action=server.release, timeout=30)

    def meet(request):
        together.wait()

    server.put("f.bin", OLD)
    server.script("f.bin", Fault(stall_after=1000), meet, meet, meet)
    assert sha256(await get_any(segments=4)) == get_any.result.checksum == sha256(OLD)
    assert get_any.result.attempts == 1


@pytest.mark.parametrize(
    ("size", "segments", "served"),
    [
        (0, 8, {}),
        (100_000, 8, {}),
        (len(OLD), "auto", {}),
        (len(OLD), 1, {}),
        (len(OLD), 4, {"ranges": False}),
        (len(OLD), 4, {"etag": 'W/"a"'}),
    ],
)
async def test_a_small_or_indivisible_file_costs_exactly_one_request(get, server, size, segments, served):
    server.put("f.bin", OLD[:size], **served)
    assert sha256(await get(segments=segments)) == sha256(OLD[:size])
    assert ranges(server) == [None]


async def test_auto_divides_a_file_of_16_mib(get, server):
    server.put("f.bin", OLD * 4)
    after_the_first(server, None)
    assert sha256(await get()) == get.result.checksum == sha256(OLD * 4)


@pytest.mark.parametrize("fault", [Fault(status=429), Fault(status=403), Fault(drop=True), Fault(ignore_range=True)])
async def test_a_server_that_allows_one_connection_costs_no_attempt(get, server, fault):
    server.put("f.bin", OLD)
    after_the_first(server, fault)
    assert sha256(await get(segments=2, retry=QUICK.replace(attempts=1))) == sha256(OLD)


@pytest.mark.parametrize(
    "fault",
    [
        Fault(body=PAGE),
        Fault(body=PAGE, headers={"ETag": '"page"'}),
        Fault(body=PAGE, status=206),
        Fault(body=b"x" * (1 << 20)),
        Fault(status=200, headers={"Content-Range": None}),
        Fault(cut_after=5000),
        Fault(range_limit=5000),
        Fault(range_from=0),
        Fault(range_from=len(OLD) - 5),
        Fault(gzip=True),
    ],
)
async def test_a_bad_reply_to_one_segment_is_never_inside_the_file(get, server, fault):
    server.put("f.bin", OLD)
    after_the_first(server, fault)
    assert sha256(await get(segments=4)) == get.result.checksum == sha256(OLD)


@pytest.mark.parametrize("if_range", [True, False])
async def test_a_file_that_changes_between_segments_comes_as_the_new_version(get, server, if_range):
    server.put("f.bin", OLD)
    after_the_first(server, lambda _: server.put("f.bin", NEW, if_range=if_range))
    server.always("f.bin", lambda _: server.put("f.bin", NEW, if_range=if_range))
    assert sha256(await get(segments=4)) == get.result.checksum == sha256(NEW)


async def test_servers_that_each_have_their_own_tag_are_read_over_one_connection(get, server):
    server.always("f.bin", lambda _: server.put("f.bin", OLD, etag=f'"{len(server.requests)}"'))
    assert sha256(await get(segments=4)) == sha256(OLD)


@on_every_loop
async def test_cancelled_at_random_instants_segments_leave_nothing(server, tmp_path, engine, sizes):
    sizes(least_segment=10_000)
    server.put("f", content := OLD[:60_000])
    server.always("f", lambda request: Fault(cut_after=9000) if len(server.requests) == 3 else None)

    async def fn():
        await download(server.url("f"), tmp_path / "f", segments=3, retry=QUICK, durable=False, engine=engine)

    assert await cancel_at_random(fn, leaves_only_whole_files(tmp_path, server, {"f": content}), trials=80) > 10


@pytest.mark.parametrize("segments", ["auto", 8])
@pytest.mark.parametrize("accepted", [1, 2, 3])
async def test_a_url_that_expires_midway_does_not_fail_a_healthy_download(get, server, sizes, segments, accepted):
    def expired(request):
        server.release()
        return Fault(status=403)

    sizes(least_segment=10_000)
    server.put("f.bin", OLD)
    server.script("f.bin", Fault(stall_after=1000), *[None] * (accepted - 1))
    server.always("f.bin", expired)
    assert sha256(await get(segments=segments, retry=QUICK.replace(attempts=1))) == sha256(OLD)


async def test_a_segment_that_is_never_answered_does_not_hold_up_the_file(get, server):
    server.put("f.bin", OLD)
    server.script("f.bin", Fault(rate=20e6), Fault(delay=math.inf))
    assert sha256(await get(segments=2, min_rate=None)) == sha256(OLD)


@pytest.mark.skipif(sys.platform == "win32", reason="it writes without pwrite")
async def test_a_filesystem_that_takes_only_sequential_writes_gets_one_connection(get, server, disk_faults):
    def seeks(call):
        fd, _, offset = call.args
        return offset != os.fstat(fd).st_size

    disk_faults.fail("write", lambda call: OSError(errno.ESPIPE, "Illegal seek"), when=seeks)
    server.put("f.bin", OLD)
    assert sha256(await get(segments=4)) == sha256(OLD)
    assert ranges(server) == [None]
