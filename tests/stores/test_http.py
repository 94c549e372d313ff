"""What one reply may look like."""

import gzip
import socket
import subprocess
import sys
import zlib
from email.utils import formatdate

import httpx
import pytest
from support.ingestion import QUICK, noise, sha256
from support.web import PAGE, ranges, raw

from cleanstop import SourceError, transient
from cleanstop.testing import Fault, instant_retries

DATA = noise(5000)
LENGTH = "Content-Length: 5000"
PACKED = gzip.compress(DATA)


def interim(*heads):
    return Fault(raw=b"".join(b"HTTP/1.1 %s\r\n\r\n" % head for head in heads) + raw("200 OK", LENGTH, body=DATA).raw)


@pytest.mark.parametrize(
    "reply",
    [
        interim(b"100 Continue", b"102 Processing", b"103 Early Hints\r\nContent-Length: 3"),
        raw("203 Non-Authoritative Information", LENGTH, body=DATA),
        raw("200", "cOnTeNt-LeNgTh: \t 5000 ", "ETag:", "Last-Modified: never", body=DATA),
        raw("200 OK", LENGTH, "Content-Range: rubbish", body=DATA),
        raw("200 OK", LENGTH, "Content-Range: bytes 0-99/5000", body=DATA),
        raw("206 Partial Content", LENGTH, "Content-Range: bytes 0-4999/5000", body=DATA),
        Fault(raw=b"HTTP/1.0 200 OK\nContent-Length: 5000\n\n" + DATA),
        raw("200 OK", LENGTH, LENGTH, 'ETag: "a"', 'ETag: "b"', body=DATA),
        raw("200 OK", "Content-Length: 5000, 5000", 'ETag: "é"', "X-Folded: a", " b", body=DATA),
        raw(
            "200 OK",
            "Transfer-Encoding: Chunked",
            "Content-Length: 3",
            body=b"1388;a=b\r\n%s\r\n0\r\nX: y\r\n\r\n" % DATA,
        ),
    ],
)
async def test_an_unusual_reply_gives_the_file_in_one_request(get_any, server, reply):
    server.always("f.bin", reply)
    assert await get_any() == DATA
    assert ranges(server) == [None]
    assert server.requests[0].headers["accept-encoding"] == "identity"


@pytest.mark.parametrize(
    "reply",
    [
        raw("200 OK", LENGTH, "Content-Length: 4000", body=DATA),
        raw("200 OK", "Content-Length: -1", body=DATA),
        raw("200 OK", LENGTH, "Content-Range: bytes 0-4999/9000", body=DATA),
        raw("200 OK", LENGTH, "Content-Range: bytes 1-5000/5001", 'ETag: "a"', body=DATA),
        raw("206 Partial Content", LENGTH, body=DATA),
        raw("200 OK", LENGTH, "Content-Encoding: compress", body=DATA),
        raw("200 OK", LENGTH, "Content-Encoding: gzip", body=DATA),
        raw("200 OK", "Content-Encoding: gzip", body=PACKED[:-4]),
        raw("200 OK", "Content-Encoding: gzip", body=PACKED + PACKED[:20]),
        raw("200 OK", "Transfer-Encoding: chunked", body=b"5\r\nabcde\r\n"),
        raw("101 Switching Protocols", "Upgrade: other"),
        *(Fault(status=status) for status in (202, 204, 300, 302, 304, 416, 999)),
        Fault(raw=b"not HTTP\r\n\r\n"),
    ],
)
async def test_a_reply_that_is_not_the_whole_file_is_an_error(get_any, server, reply):
    server.always("f.bin", reply)
    with pytest.raises(SourceError, match=r"f\.bin"):
        await get_any(retry=QUICK.replace(attempts=2))


@pytest.mark.parametrize(
    ("codings", "body", "content"),
    [
        (["gzip"], PACKED * 3, DATA * 3),
        (["X-GZIP"], PACKED, DATA),
        (["deflate"], zlib.compress(DATA), DATA),
        (["deflate"], zlib.compress(DATA)[2:-4], DATA),
        (["deflate , identity,gzip"], gzip.compress(zlib.compress(DATA)), DATA),
        (["gzip", "gzip"], gzip.compress(PACKED), DATA),
        (["UTF-8"], DATA, DATA),
        (["gzip"], b"", b""),
    ],
    ids=range(8),
)
async def test_codings_that_were_not_asked_for_are_undone(get_any, server, codings, body, content):
    fields = [f"Content-Encoding: {coding}" for coding in codings]
    server.always("f.bin", raw("200 OK", f"Content-Length: {len(body)}", *fields, body=body))
    assert await get_any() == content


@pytest.mark.parametrize("status", [400, 401, 403, 404, 410])
async def test_a_refusal_is_not_retried_and_names_the_url(get_any, server, status):
    server.always("f.bin", Fault(status=status))
    with pytest.raises(SourceError, match=f"{server.url('f.bin')}: HTTP {status}") as caught:
        await get_any()
    assert (caught.value.status, len(server.requests), transient(caught.value)) == (status, 1, False)


@pytest.mark.parametrize("status", [429, 503])
@pytest.mark.parametrize(
    ("value", "wait"),
    [
        ("7", 7),
        ("300", 300),
        ("Thu, 01 Jan 2015 00:00:09 GMT", 9),
        ("Thursday, 01-Jan-15 00:00:09 GMT", 9),
        ("Thu Jan  1 00:00:09 2015", 9),
        ("Wed, 31 Dec 2014 00:00:00 GMT", 2),
        ("soon", 2),
        ("-5", 2),
    ],
)
async def test_retry_after_sets_the_least_wait(get, server, status, value, wait):
    server.put("f.bin", DATA)
    date = formatdate(1_420_070_400, usegmt=True)
    server.script("f.bin", Fault(status=status, headers={"Retry-After": value, "Date": date}))
    with instant_retries() as waits:
        assert await get(retry=QUICK.replace(wait=2)) == DATA
    assert len(waits) == 1
    assert wait <= waits[0] <= wait * 1.1


@pytest.mark.parametrize(
    ("status", "headers"),
    [(429, {"RateLimit": '"resolvers";r=0;t=40'}), (409, {"x-should-retry": "true", "retry-after-ms": "40000"})],
)
async def test_other_ways_to_ask_for_a_wait_are_obeyed(get, server, status, headers):
    server.put("f.bin", DATA)
    server.script("f.bin", Fault(status=status, headers=headers))
    with instant_retries() as waits:
        assert await get() == DATA
    assert 40 <= sum(waits) <= 44


@pytest.mark.parametrize("value", ["301", "9999999999", "9" * 5000], ids=len)
async def test_too_long_a_retry_after_gives_up_and_says_why(get, server, value):
    server.always("f.bin", Fault(status=429, headers={"Retry-After": value}))
    with pytest.raises(SourceError, match="over the limit of 5 minutes") as caught:
        await get()
    assert (caught.value.status, len(server.requests)) == (429, 1)


@pytest.mark.parametrize("name", ["data.csv", "x.zip"])
@pytest.mark.parametrize(
    "reply",
    [
        Fault(body=PAGE),
        Fault(body=PAGE, gzip=True),
        Fault(body=b"\xef\xbb\xbf\n <!-- a --><HTML>", rate=200),
        Fault(body=b"<title>Warning</title>", headers={"Content-Type": "Text/HTML; charset=utf-8"}),
    ],
)
async def test_a_web_page_in_place_of_data_is_refused(get, server, name, reply):
    server.always(name, reply)
    with pytest.raises(SourceError, match="looks like a web page"):
        await get(name)
    assert len(server.requests) == 1


async def test_a_page_is_kept_if_its_name_or_checksum_asks_for_it(get, server):
    for name in ("a.html", "f.bin"):
        server.put(name, PAGE, headers={"Content-Type": "text/html"})
    assert await get("a.html") == await get(get.source(checksum=sha256(PAGE))) == PAGE
    with pytest.raises(SourceError, match="looks like a web page"):
        await get(get.source(checksum=sha256(DATA)))


async def test_data_that_is_only_labelled_html_is_kept(get, server):
    server.put("a.csv", b"a,b\n", headers={"Content-Type": "text/html"})
    assert await get("a.csv") == b"a,b\n"


@pytest.mark.parametrize("framing", ["length", "chunked"])
async def test_a_client_whose_hook_reads_the_body_still_gives_the_file(get, server, framing):
    server.put("f.bin", DATA)
    server.script("f.bin", Fault(framing=framing), Fault(gzip=True, framing="close", cut_after=100))
    async with httpx.AsyncClient(verify=False, event_hooks={"response": [httpx.Response.aread]}) as client:
        assert await get(client=client) == DATA
        with pytest.raises(SourceError, match="hooks do not read the body"):
            await get(client=client)


async def test_a_host_name_is_tried_at_each_of_its_addresses(get, server, monkeypatch):
    server.put("f.bin", DATA)
    port, real = int(server.url().rstrip("/").rpartition(":")[2]), socket.getaddrinfo

    def two_addresses(host, *args, **kwargs):
        assert host == "files.test"
        return [real(address, port, type=socket.SOCK_STREAM)[0] for address in ("127.0.0.2", "127.0.0.1")]

    monkeypatch.setattr(socket, "getaddrinfo", two_addresses)
    assert await get(f"http://files.test:{port}/f.bin", retry=QUICK.replace(attempts=1)) == DATA


@pytest.mark.parametrize(
    ("hidden", "engine_name", "printed"),
    [
        ("", "auto", "pycurl"),
        ("pycurl", "auto", "httpcore"),
        ("", "httpx", "httpcore"),
        ("pycurl", "fast", "[fast]"),
    ],
)
def test_auto_takes_libcurl_if_it_is_there_and_only_one_library_is_loaded(
    server, tmp_path, hidden, engine_name, printed
):
    server.put("f", b"x")
    code = f"""if True:
        import sys, cleanstop.sync
        sys.modules[{hidden!r}] = None
        try:
            cleanstop.sync.download(sys.argv[1], sys.argv[2], engine={engine_name!r})
            print(*[name for name in ("aiohttp", "pycurl", "httpcore", "httpx") if sys.modules.get(name)])
        except ImportError as error:
            print(str(error).partition("cleanstop")[2].strip("'"))
    """
    assert (
        subprocess.check_output([sys.executable, "-c", code, server.url("f"), tmp_path / "f"], text=True).strip()
        == printed
    )
