import pytest
from support.ingestion import QUICK, noise, sha256
from support.web import PAGE, ranges

from cleanstop import ChecksumError, SourceError
from cleanstop.testing import Fault, FlakyServer

RIGHT, WRONG = noise(10_000, 1), noise(10_000, 2)


@pytest.fixture
def mirror():
    with FlakyServer() as mirror:
        mirror.put("f.bin", RIGHT, etag='"same"')
        yield mirror


@pytest.mark.parametrize("fault", [Fault(status=404), Fault(status=503), Fault(drop=True), Fault(body=PAGE)])
async def test_a_mirror_takes_over_and_sees_no_credentials(get_any, server, mirror, fault):
    server.always("f.bin", fault)
    source = get_any.source(mirrors=[mirror.url("f.bin")], headers={"X-Key": "k"})
    assert await get_any(source, headers=lambda: {"Authorization": "Bearer t"}) == RIGHT
    assert server.requests[0].headers["x-key"] == "k"
    assert not {"x-key", "authorization"} & mirror.requests[0].headers.keys()


async def test_a_tag_from_one_server_proves_nothing_at_another(get, server, mirror):
    server.put("f.bin", WRONG, etag='"same"')
    server.script("f.bin", Fault(cut_after=4000), Fault(status=404))
    assert await get(get.source(mirrors=[mirror.url("f.bin")])) == RIGHT
    assert ranges(mirror) == [None]


@pytest.mark.parametrize(("first", "asked"), [(RIGHT, []), (WRONG, [None])], ids=["right", "wrong"])
async def test_with_a_checksum_a_mirror_continues_the_file(get, server, mirror, first, asked):
    server.put("f.bin", first)
    server.script("f.bin", Fault(cut_after=4000), Fault(status=404))
    assert await get(get.source(mirrors=[mirror.url("f.bin")], checksum=sha256(RIGHT))) == RIGHT
    assert ranges(mirror) == ["bytes=4000-", *asked]


async def test_wrong_bytes_are_fetched_once_more_before_the_mirror(get, server, mirror):
    server.put("f.bin", WRONG)
    assert await get(get.source(mirrors=[mirror.url("f.bin")], checksum=sha256(RIGHT))) == RIGHT
    assert (ranges(server), ranges(mirror)) == ([None, None], [None])


async def test_wrong_bytes_everywhere_give_both_checksums_and_every_failure(get, server, mirror):
    source = get.source(mirrors=[mirror.url("f.bin"), "htps://127.0.0.1/f.bin"], checksum=sha256(WRONG))
    with pytest.raises(ChecksumError) as caught:
        await get(source)
    assert (caught.value.expected, caught.value.actual) == (sha256(WRONG), sha256(RIGHT))
    assert "404" in caught.value.__notes__[-2] and "htps://" in caught.value.__notes__[-1]


async def test_each_location_gets_its_own_attempts_and_the_first_error_is_raised(get, server, mirror):
    server.always("f.bin", Fault(status=503))
    mirror.always("f.bin", Fault(status=500))
    with pytest.raises(SourceError) as caught:
        await get(get.source(mirrors=[mirror.url("f.bin")]), retry=QUICK.replace(attempts=3))
    assert (caught.value.status, len(server.requests), len(mirror.requests)) == (503, 3, 3)


async def test_a_local_file_can_be_the_mirror(get, server, tmp_path_factory):
    (path := tmp_path_factory.mktemp("mirror") / "f.bin").write_bytes(RIGHT)
    server.put("f.bin", RIGHT)
    server.script("f.bin", Fault(cut_after=4000), Fault(status=403))
    assert await get(get.source(mirrors=[path], checksum=sha256(RIGHT))) == RIGHT


async def test_a_source_that_ignores_ranges_does_not_cost_the_mirror_its_segments(get, server, mirror):
    server.put("f.bin", big := noise(3 << 20), ranges=False)
    server.script("f.bin", Fault(cut_after=10), Fault(cut_after=10), Fault(status=404))
    mirror.put("f.bin", big)
    assert await get(get.source(mirrors=[mirror.url("f.bin")]), segments=3) == big
    assert len(mirror.requests) > 1
