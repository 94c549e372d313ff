"""`allow=` against two servers of our own: one on 127.0.0.1, which is allowed, and one on 127.0.0.2, which is not."""

import hashlib
import socket
from contextlib import suppress

import anyio
import httpx
import pytest
from support.ingestion import QUICK, contents
from support.web import tunnel

from cleanstop import (
    Allow,
    Cache,
    IngestError,
    NotAllowed,
    Session,
    Source,
    SourceError,
    download,
    ingest,
    retrying,
    stream,
)
from cleanstop.testing import Fault

ALLOW = Allow(networks=["127.0.0.1"])
DATA = bytes(range(256)) * 1024
CHECKSUM = hashlib.sha256(DATA).hexdigest()


@pytest.fixture(autouse=True)
def _file(server):
    server.put("f.bin", DATA)


@pytest.fixture
def port(server):
    return httpx.URL(server.url()).port


@pytest.fixture
def inside(port):
    """The URL of a listener on the same port, which must see no connection."""
    try:
        listener = socket.create_server(("127.0.0.2", port))
    except OSError:
        pytest.skip("this system has only one loopback address")
    with listener:
        yield f"http://127.0.0.2:{port}/f.bin"
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()[0].close()


@pytest.fixture
def dns(monkeypatch):
    """Names with their answers in turn, of which the last stays. No other name is known."""
    answers = {}

    def look_up(host, port, family=0, type=0, proto=0, flags=0):
        name = host.decode() if isinstance(host, bytes) else host
        turns = [[name]] if name.startswith("127.0.0.") else answers.get(name)
        if not turns or (flags & socket.AI_NUMERICHOST and name in answers):
            raise socket.gaierror(socket.EAI_NONAME, "unknown")
        found = turns.pop(0) if len(turns) > 1 else turns[0]
        return [(socket.AF_INET, socket.SOCK_STREAM, 6, "", (address, port)) for address in found]

    monkeypatch.setattr(socket, "getaddrinfo", look_up)
    return answers


async def test_only_an_allowed_address_is_reached(get, server, inside, port):
    assert await get(allow=ALLOW) == DATA
    for host in [
        "127.0.0.2",
        "2130706434",
        "0x7f.2",
        "0177.0.0.2",
        "[::ffff:127.0.0.2]",
        "127.0.0.%32",
        "\uff1127.0.0.2",
    ]:
        with pytest.raises(NotAllowed):
            await get(f"http://{host}:{port}/f.bin", allow=ALLOW)
    with pytest.raises(NotAllowed):
        await get(allow=Allow())
    with pytest.raises(NotAllowed):
        await get(allow=Allow("example.com", ALLOW.networks))
    assert len(server.requests) == 1


async def test_https_checks_the_name_at_the_checked_address(get, tls_server, dns):
    tls_server.put("f.bin", DATA)
    dns["localhost"] = [["127.0.0.1"]]
    assert await get(tls_server.url("f.bin").replace("127.0.0.1", "localhost"), allow=ALLOW) == DATA


@pytest.mark.parametrize("target", ["file:///f.bin", "file://127.0.0.1/f.bin", "data:,x"])
async def test_a_redirect_out_of_http_is_refused_as_that(get, server, target):
    server.always("f.bin", Fault(redirect=target))
    with pytest.raises(NotAllowed, match="redirects to something that is no http or https URL"):
        await get(allow=ALLOW)


async def test_no_redirect_mirror_or_resumption_leads_inside_and_none_is_retried(get, server, inside):
    eager = retrying(on=Exception, attempts=3, wait=0)
    for target in [inside, "file:///f.bin"]:
        server.script("f.bin", Fault(redirect=target))
        with pytest.raises(NotAllowed):
            await get(allow=ALLOW, retry=eager)
    assert len(server.requests) == 2
    server.script("f.bin", Fault(cut_after=1000), Fault(redirect=inside))
    with pytest.raises(NotAllowed):
        await get(allow=ALLOW)
    with pytest.raises(SourceError, match="404"):
        await get(Source(server.url("missing"), mirrors=[inside]), allow=ALLOW)


async def test_an_unknown_name_is_refused_as_a_private_one_is(get, server, inside, port, dns):
    dns["private.test"] = [["127.0.0.2"]]
    seen = set()
    for host in ["private.test", "unknown.test", "127.0.0.2"]:
        server.script("f.bin", Fault(redirect=f"http://{host}:{port}/f.bin"))
        with pytest.raises(NotAllowed) as caught:
            await get(allow=ALLOW)
        error = caught.value
        seen.add(repr((error, vars(error), error.__cause__, error.__context__)))
    assert len(seen) == 1
    assert "127." not in seen.pop()


async def test_a_name_whose_answer_changes_gains_nothing(get, server, inside, port, dns):
    url = f"http://moving.test:{port}/f.bin"
    dns["moving.test"] = [["127.0.0.2", "127.0.0.1"], ["127.0.0.2"]]
    assert await get(url, allow=ALLOW) == DATA
    dns["moving.test"] = [["127.0.0.1"], ["127.0.0.2"]]
    server.script("f.bin", Fault(drop=True))
    with pytest.raises(NotAllowed):
        await get(url, allow=ALLOW)


def test_on_trio(tmp_path, server, inside, port, dns):
    dns["both.test"] = [["127.0.0.2", "127.0.0.1"], ["127.0.0.2"]]

    async def main():
        await download(f"http://both.test:{port}/f.bin", tmp_path / "f.bin", allow=ALLOW)
        with pytest.raises(NotAllowed):
            await download(f"http://both.test:{port}/f.bin", tmp_path / "g.bin", allow=ALLOW)

    anyio.run(main, backend="trio")
    assert contents(tmp_path) == {"f.bin": DATA}


async def test_redirects_are_limited_by_allow_and_by_a_client(get, server):
    server.script("f.bin", *[Fault(redirect=server.url("f.bin"))] * 2)
    assert await get(allow=Allow(networks=ALLOW.networks, redirects=2)) == DATA
    server.script("f.bin", *[Fault(redirect=server.url("f.bin"))] * 2)
    with pytest.raises(NotAllowed, match="at most 1 time"):
        await get(allow=Allow(networks=ALLOW.networks, redirects=1))
    server.script("f.bin", Fault(redirect=server.url("f.bin")))
    async with httpx.AsyncClient(max_redirects=0, verify=False) as client:
        with pytest.raises(SourceError, match="max_redirects"):
            await get(client=client)
    assert len(server.requests) == 3 + 2 + 1


async def test_a_source_is_one_literal_url(tmp_path, server):
    secret = tmp_path / "secret.txt"
    secret.write_bytes(b"secret")
    sources = [
        *(secret, str(tmp_path), str(tmp_path / "absent"), str(tmp_path / "*.txt"), secret.as_uri()),
        *("s3://bucket/", "memory://a", server.url("f") + "{1..3}", server.url("f") + "{1..99999}"),
        Source(server.url("f.bin"), mirrors=[secret]),
        Source.from_stream(lambda offset: None, "a"),
    ]
    dest = tmp_path / "dest"

    async def read(source):
        async with stream(source, allow=ALLOW) as chunks:
            await anext(chunks)

    for source in sources:
        for call in [download(source, dest / "a", allow=ALLOW), read(source)]:
            with pytest.raises(NotAllowed):
                await call
        with pytest.raises(IngestError, match="not allowed"):
            await ingest(source, dest, marker="DONE", allow=ALLOW)
    for given in [list, iter]:
        for server_names in [False, True]:
            report = await ingest(given(sources), dest, allow=ALLOW, errors="continue", server_names=server_names)
            assert [type(result.error) for result in report.failed] == [NotAllowed] * len(sources)
    assert not server.requests
    assert contents(tmp_path) == {"secret.txt": b"secret"}


async def test_netrc_is_not_used(get, server, tmp_path_factory, monkeypatch):
    netrc = tmp_path_factory.mktemp("home") / "netrc"
    netrc.write_text("machine 127.0.0.1 login me password secret")
    monkeypatch.setenv("NETRC", str(netrc))
    await get()
    await get(allow=ALLOW)
    assert ["authorization" in request.headers for request in server.requests] == [True, False]


async def test_a_client_needs_hosts_and_keeps_to_them(get, server, inside):
    async with httpx.AsyncClient(verify=False, follow_redirects=True) as client:
        with pytest.raises(ValueError, match="hosts"):
            await ingest(server.url("f.bin"), get.folder, allow=ALLOW, client=client)
        assert await get(allow=Allow("127.0.0.1"), client=client) == DATA
        server.script("f.bin", Fault(redirect=inside))
        with pytest.raises(NotAllowed):
            await get(allow=Allow("127.0.0.1"), client=client)


async def test_a_proxy_needs_hosts_and_keeps_to_them(get, tls_server, monkeypatch):
    tls_server.put("f.bin", DATA)
    url = tls_server.url("f.bin").replace("127.0.0.1", "localhost")
    with tunnel(httpx.URL(url).port) as (proxy, heads):
        monkeypatch.setenv("HTTPS_PROXY", proxy)
        with pytest.raises(ValueError, match="hosts"):
            await ingest(url, get.folder, allow=ALLOW)
        with pytest.raises(NotAllowed):
            await get(url, allow=Allow("example.com"))
        assert await get(url, allow=Allow("localhost")) == DATA
    assert len(heads) == 1


@pytest.mark.parametrize("checksum", [None, CHECKSUM])
async def test_the_cache_gives_only_what_came_under_the_same_rules(tmp_path, server, checksum):
    options = {"cache": Cache(tmp_path / "cache"), "retry": QUICK, "durable": False}
    source = Source(server.url("f.bin"), checksum=checksum)
    await download(source, tmp_path / "ours", **options)
    with pytest.raises(NotAllowed):
        await download(source, tmp_path / "theirs", allow=Allow(), **options)
    with pytest.raises(SourceError, match="404"):
        await download(Source(server.url("missing"), checksum=checksum), tmp_path / "theirs", allow=ALLOW, **options)
    for name in ["first", "second"]:
        await download(source, tmp_path / name, allow=ALLOW, **options)
        assert (tmp_path / name).read_bytes() == DATA
    asked = ["if-none-match" in request.headers for request in server.requests[2:]]
    assert asked == ([False] if checksum else [False, True])
    with pytest.raises(NotAllowed):
        await download(source, tmp_path / "theirs", allow=Allow(), **options)
    assert not (tmp_path / "theirs").exists()


@pytest.mark.parametrize(("first", "second"), [(None, ALLOW), (ALLOW, None), (ALLOW, ALLOW)])
async def test_a_partial_is_resumed_only_under_the_same_rules(tmp_path, server, first, second):
    source = Source(server.url("f.bin"), checksum=CHECKSUM)
    server.script("f.bin", Fault(cut_after=100_000), Fault(status=404))
    with suppress(SourceError):
        await download(source, tmp_path / "f.bin", allow=first, keep_partial=True, retry=QUICK)
    await download(source, tmp_path / "f.bin", allow=second, keep_partial=True)
    assert ("range" in server.requests[-1].headers) is (first is second)
    assert (tmp_path / "f.bin").read_bytes() == DATA


async def test_a_call_can_add_to_its_sessions_rules_and_never_lift_them(tmp_path, server, inside, engine):
    url, path = server.url("f.bin"), tmp_path / "f.bin"
    async with Session(allow=ALLOW, engine=engine) as session:
        await session.download(url, path)
        for source, allow in [(inside, None), (path, None), (inside, Allow(networks="127.0.0.0/8")), (url, Allow())]:
            with pytest.raises(NotAllowed):
                await session.download(source, tmp_path / "g.bin", allow=allow)
        await session.upload(path, tmp_path / "copy.bin")  # both are the caller's
    assert contents(tmp_path) == {"f.bin": DATA, "copy.bin": DATA}


async def test_a_pooled_connection_is_no_way_around(tmp_path, server, port, dns, engine):
    dns["private.test"] = [["127.0.0.1"]]
    url = f"http://private.test:{port}/f.bin"
    async with Session(engine=engine) as session:
        await session.download(url, tmp_path / "f.bin")
        with pytest.raises(NotAllowed):
            await session.download(url, tmp_path / "g.bin", allow=Allow())
    assert len(server.requests) == 1


async def test_allow_must_be_an_allow(get):
    with pytest.raises(TypeError, match="allow must be"):
        await get(allow=["example.com"])
