import gzip
from email.utils import formatdate

import pytest
from support.ingestion import QUICK, noise, sha256
from support.web import PAGE, ranges, raw

from cleanstop import ChecksumError, SourceChanged, SourceError
from cleanstop.testing import Fault

OLD, NEW = noise(10_000, 1), noise(10_000, 2)
CUT = Fault(cut_after=4000)
DATE = "Wed, 01 Jan 2020 00:00:00 GMT"


def unknown_total(limit=None, block=None, size_in_416=False):
    """A server that never says how large the file is."""

    def answer(request):
        start = int(request.headers.get("range", "bytes=0-")[6:].partition("-")[0])
        end = min(len(OLD), (start // block + 1) * block if block else start + limit)
        if start >= len(OLD):
            return raw("416 No", *[f"Content-Range: bytes */{len(OLD)}"] * size_in_416)
        return raw("206 OK", 'ETag: "a"', f"Content-Range: bytes {start}-{end - 1}/*", body=OLD[start:end])

    return answer


@pytest.mark.parametrize("framing", ["length", "chunked", "close"])
async def test_many_cuts_resume_and_fetch_few_bytes_twice(get_any, server, framing):
    server.put("f.bin", OLD, etag='"a"')
    server.always("f.bin", Fault(cut_after=700, framing=framing))
    assert await get_any() == OLD
    assert sum(request.sent for request in server.requests) <= len(OLD) + 1
    assert {request.headers["if-range"] for request in server.requests[1:]} == {'"a"'}
    assert {request.method for request in server.requests} == {"GET"}


async def test_an_ignored_range_starts_again_from_that_reply(get_any, server):
    server.put("f.bin", OLD)
    server.script("f.bin", CUT, Fault(ignore_range=True))
    assert await get_any() == OLD
    assert ranges(server) == [None, "bytes=4000-"]


@pytest.mark.parametrize(
    "fault",
    [
        Fault(status=200),
        Fault(status=203),
        Fault(range_from=0),
        Fault(range_from=1234),
        Fault(range_limit=1000),
        Fault(framing="chunked"),
        Fault(framing="close"),
        Fault(headers={"Content-Range": "BYTES  4000-9999/10000 "}),
        Fault(headers={"Content-Range": "bytes=4000-9999/10000"}),
        Fault(headers={"Content-Range": "bytes 4000-9999/*"}),
        Fault(headers={"Last-Modified": None}),
        Fault(headers={"Last-Modified": "Thu, 02 Jan 2020 00:00:00 GMT"}),
    ],
)
async def test_an_unusual_but_clear_reply_continues_the_file(get, server, fault):
    server.put("f.bin", OLD)
    server.script("f.bin", CUT, fault)
    assert await get() == OLD
    assert None not in ranges(server)[1:]


MULTIPART = b"--b\r\nContent-Range: bytes 4000-9999/10000\r\n\r\n" + OLD[4000:] + b"\r\n--b--\r\n"


@pytest.mark.parametrize("validator", [{"etag": '"a"'}, {"etag": None}], ids=["tag", "date"])
@pytest.mark.parametrize(
    "fault",
    [
        Fault(range_from=5000),
        Fault(status=200, headers={"Content-Range": None}),
        Fault(status=200, headers={"Content-Range": None}, framing="chunked"),
        Fault(headers={"Content-Range": None}),
        Fault(headers={"Content-Range": "bytes 4000-9998/10000"}),
        Fault(headers={"Content-Range": "bytes 4000-9998/10000"}, framing="chunked"),
        Fault(headers={"Content-Range": "items 4000-9999/10000"}),
        Fault(status=206, body=MULTIPART, headers={"Content-Type": "multipart/byteranges; boundary=b"}),
        Fault(status=206, body=NEW[3999:], headers={"Content-Range": "bytes 4000-10000/*"}),
        Fault(body=b'{"error": "slow down"}'),
        Fault(body=PAGE),
        Fault(status=412),
        Fault(status=416),
        Fault(status=416, headers={"Content-Range": "bytes */4000"}),
        Fault(gzip=True),
    ],
)
async def test_a_reply_that_cannot_be_placed_starts_the_file_again(get, server, fault, validator):
    server.put("f.bin", OLD, **validator)
    server.script("f.bin", CUT, fault)
    assert await get() == OLD
    assert ranges(server) == [None, "bytes=4000-", None]


@pytest.mark.parametrize("new", [NEW, NEW[:4000], NEW[:10], NEW * 2, b""], ids=len)
@pytest.mark.parametrize("framing", ["length", "chunked"])
@pytest.mark.parametrize("if_range", [True, False])
@pytest.mark.parametrize("etag", [..., None], ids=["tag", "date"])
async def test_a_file_that_changes_between_attempts_comes_as_the_new_version(get, server, etag, if_range, framing, new):
    server.put("f.bin", OLD, etag=etag)
    change = lambda _: server.put("f.bin", new, etag=etag, if_range=if_range)  # noqa: E731
    server.script("f.bin", Fault(cut_after=4000, framing=framing), change)
    assert await get() == new


@pytest.mark.parametrize("fault", [Fault(framing="close"), Fault(range_limit=10, status=206)])
async def test_a_file_that_never_stops_changing_is_given_up(get, server, fault):
    def answer(request):
        server.put("f.bin", noise(100, len(server.requests)), if_range=False)
        if fault.status and "range" not in request.headers:
            return raw("206 OK", f'ETag: "{len(server.requests)}"', "Content-Range: bytes 0-0/100", body=b"x")
        return fault if fault.status else Fault(framing="close", ignore_range=True)

    server.always("f.bin", answer)
    with pytest.raises(SourceChanged, match="changed while it was read"):
        await get()


@pytest.mark.parametrize(
    "validators",
    [
        {"etag": None, "modified": None},
        {"etag": 'W/"a"', "modified": DATE},
        {"etag": '""', "modified": None},
        {"etag": None, "modified": DATE, "headers": {"Date": DATE}},
        {"etag": None, "modified": formatdate(0, usegmt=True)},
    ],
    ids=["none", "weak", "empty", "this second", "epoch"],
)
async def test_without_a_strong_validator_only_a_checksum_allows_a_resume(get, server, validators):
    server.put("f.bin", OLD, **validators)
    server.script("f.bin", CUT, lambda _: server.put("f.bin", NEW, **validators))
    assert await get() == NEW
    assert ranges(server) == [None, None]

    server.requests.clear()
    server.script("f.bin", CUT)
    assert await get(get.source(checksum=sha256(NEW))) == NEW
    assert ranges(server) == [None, "bytes=4000-"]
    assert "if-range" not in server.requests[1].headers

    server.script("f.bin", CUT, lambda _: server.put("f.bin", OLD, **validators))
    assert await get(get.source(checksum=sha256(OLD))) == OLD


@pytest.mark.parametrize("date", [DATE, "Wednesday, 01-Jan-20 00:00:00 GMT", "Wed Jan  1 00:00:00 2020"])
async def test_each_form_of_date_proves_a_version_and_is_sent_back_as_it_came(get, server, date):
    server.put("f.bin", OLD, etag=None, modified=date)
    server.script("f.bin", CUT, Fault(headers={"Last-Modified": None}))
    assert await get() == OLD
    assert [request.headers.get("if-range") for request in server.requests] == [None, date]


@pytest.mark.parametrize("size_in_416", [True, False])
@pytest.mark.parametrize("shape", [{"limit": 3000}, {"block": 2500}], ids=["limit", "blocks"])
async def test_parts_of_an_unknown_total_are_asked_for_until_there_are_no_more(get, server, shape, size_in_416):
    server.always("f.bin", unknown_total(**shape, size_in_416=size_in_416))
    assert await get() == OLD


@pytest.mark.parametrize("total", ["*", "10000"])
async def test_a_server_that_only_ever_sends_the_first_part_is_an_error(get, server, total):
    server.always("f.bin", raw("206 OK", 'ETag: "a"', f"Content-Range: bytes 0-99/{total}", body=OLD[:100]))
    with pytest.raises(SourceError, match="keeps sending bytes that we have"):
        await get()


async def test_a_cut_after_the_last_byte_costs_one_byte(get, server):
    server.put("f.bin", OLD, etag='"a"')
    server.script("f.bin", raw("200 OK", 'ETag: "a"', "Transfer-Encoding: chunked", body=b"2710\r\n" + OLD + b"\r\n"))
    assert await get() == OLD
    assert ranges(server) == [None, "bytes=9999-"]


def closed(after=None):
    return Fault(framing="close", cut_after=after, ignore_range=True)


@pytest.mark.parametrize(
    "script",
    [
        [closed(0)],
        [closed(4000), closed(5000), closed(6000)],
        [CUT, closed(), closed(5000), closed(), closed(5000)],
        [CUT, Fault(status=416), Fault(framing="close", cut_after=5000, headers={"Accept-Ranges": None})],
    ],
)
async def test_a_closed_connection_is_not_taken_for_the_end_when_that_can_be_checked(get, server, script):
    server.put("f.bin", OLD)
    server.script("f.bin", *script)
    server.always("f.bin", closed())
    assert await get(retry=QUICK.replace(attempts=9)) == OLD


@pytest.mark.parametrize("content", [OLD, b""], ids=len)
@pytest.mark.parametrize("ranged", [True, False])
async def test_a_server_that_marks_the_end_only_by_closing_needs_no_retry(get, server, content, ranged):
    server.put("f.bin", content, ranges=ranged)
    server.always("f.bin", closed())
    assert await get(retry=QUICK.replace(attempts=1)) == content


async def test_a_cut_compressed_reply_starts_again_and_is_never_resumed(get_any, server):
    server.put("f.bin", OLD)
    server.script("f.bin", *(Fault(gzip=True, cut_after=4000, framing=each) for each in ("length", "close")))
    server.always("f.bin", Fault(gzip=True))
    assert await get_any(get_any.source(checksum=sha256(OLD))) == OLD
    assert ranges(server) == [None] * 3


@pytest.mark.parametrize("name", ["f.gz", "f.tgz"])
async def test_gzip_on_a_gzip_name_is_kept_and_resumed_as_sent(get_any, server, name):
    server.put(name, packed := gzip.compress(OLD), headers={"Content-Encoding": "gzip"})
    server.script(name, CUT)
    assert await get_any(name) == packed
    assert ranges(server) == [None, "bytes=4000-"]


async def test_attempts_that_get_no_further_are_counted(get, server):
    server.put("f.bin", OLD, ranges=False)
    server.always("f.bin", CUT)
    with pytest.raises(SourceError, match="Gave up after 3 attempts"):
        await get(retry=QUICK.replace(attempts=3))


async def test_a_wrong_size_is_refused_before_the_body(get, server):
    server.put("f.bin", OLD)
    server.always("f.bin", Fault(stall_after=10))
    with pytest.raises(ChecksumError, match="10000 bytes, but its size was given as 5"):
        await get(get.source(size=5))
