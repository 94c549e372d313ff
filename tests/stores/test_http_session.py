"""Redirects, credentials and cookies."""

import base64
import importlib
import itertools
import logging
import math
import traceback

import pytest
from support.ingestion import QUICK, noise
from support.web import PAGE, raw

from cleanstop import IngestError, Source, SourceError, ingest
from cleanstop.testing import Fault, FlakyServer

DATA = noise(5000)


@pytest.fixture
def elsewhere():
    with FlakyServer({"f.bin": DATA}) as elsewhere:
        yield elsewhere


def seen(server, header):
    return [request.headers.get(header) for request in server.requests]


async def test_when_a_redirects_target_expires_the_origin_is_asked_again(get_any, server, elsewhere):
    numbers, used = itertools.count(), set()

    def once(request):
        expired = request.query in used
        used.add(request.query)
        return Fault(status=403) if expired else Fault(cut_after=2000)

    server.always("f.bin", lambda _: Fault(redirect=f"{elsewhere.url('f.bin')}?sig={next(numbers)}"))
    elsewhere.always("f.bin", once)
    assert await get_any() == DATA
    assert seen(elsewhere, "range") == [None, "bytes=2000-", "bytes=2000-", "bytes=4000-", "bytes=4000-"]
    assert seen(server, "range") == [None, "bytes=2000-", "bytes=4000-"]


async def test_a_redirects_target_is_reused_and_gets_no_secrets(get_any, server, elsewhere):
    server.always("f.bin", Fault(redirect=elsewhere.url("f.bin")))
    elsewhere.always("f.bin", Fault(cut_after=2000))
    assert await get_any(server.url("f.bin").replace("://", "://me:pw@"), headers={"X-Key": "k"}) == DATA
    assert len(server.requests) == 1
    assert seen(elsewhere, "x-key") == seen(elsewhere, "authorization") == [None] * 3


@pytest.mark.parametrize("refusal", [Fault(status=400), Fault(status=403), Fault(status=404), Fault(redirect="/login")])
async def test_a_target_that_refuses_costs_no_attempt(get, server, elsewhere, refusal):
    server.always("f.bin", Fault(redirect=elsewhere.url("f.bin")))
    elsewhere.put("login", PAGE)
    elsewhere.script("f.bin", Fault(cut_after=2000), refusal)
    assert await get(retry=QUICK.replace(attempts=2)) == DATA
    assert seen(server, "range") == [None, "bytes=2000-"]


@pytest.mark.parametrize("failure", [Fault(status=503), Fault(drop=True)])
async def test_a_target_that_fails_is_not_asked_again(get, server, elsewhere, failure):
    server.put("f.bin", DATA)
    server.script("f.bin", Fault(redirect=elsewhere.url("f.bin")))
    elsewhere.script("f.bin", Fault(cut_after=2000), failure)
    assert await get() == DATA
    assert len(elsewhere.requests) == 2


@pytest.mark.parametrize("status", [301, 302, 303, 307, 308])
async def test_a_relative_redirect_keeps_the_credentials_and_its_query_as_written(get_any, server, status):
    server.put("é d/f.bin", DATA)
    server.always("f.bin", Fault(status=status, redirect="./é d/f.bin?s=a%2Fb+c%3D#part"))
    url = server.url("f.bin").replace("://", "://me:p%40%ff@")
    assert await get_any(url, headers={"X-Key": "k"}) == DATA
    assert server.requests[1].query == "s=a%2Fb+c%3D"
    assert seen(server, "x-key") == ["k", "k"]
    assert seen(server, "authorization") == ["Basic " + base64.b64encode(b"me:p@\xff").decode()] * 2


async def test_headers_and_credentials_stay_behind_at_another_origin(get_any, server, elsewhere):
    server.always("f.bin", Fault(redirect=elsewhere.url("f.bin")))
    source = Source(server.url("f.bin").replace("://", "://me:pw@"), headers={"Cookie": "a=b"})
    assert await get_any(source, headers=lambda: {"X-Key": "k"}) == DATA
    assert {"authorization", "cookie", "x-key"} <= server.requests[0].headers.keys()
    assert not {"authorization", "cookie", "x-key"} & elsewhere.requests[0].headers.keys()


@pytest.mark.parametrize("library", ["httpx", "httpx2"])
async def test_a_clients_own_credentials_stay_behind_too_and_it_stays_open(get, server, elsewhere, library):
    server.always("f.bin", Fault(redirect=elsewhere.url("f.bin")))
    options = {"auth": ("me", "pw"), "headers": {"X-Key": "k"}, "params": {"key": "k"}, "follow_redirects": True}
    async with importlib.import_module(library).AsyncClient(verify=False, **options) as client:
        assert await get(server.url("f.bin") + "?v=1", client=client) == DATA
        assert not client.is_closed
    assert (server.requests[0].query, elsewhere.requests[0].query) == ("v=1&key=k", "")
    assert {"authorization", "x-key"} <= server.requests[0].headers.keys()
    assert not {"authorization", "x-key"} & elsewhere.requests[0].headers.keys()


async def test_twenty_redirects_are_followed_and_no_more(get_any, server):
    server.put("f.bin", DATA)
    server.script("f.bin", *[Fault(redirect="/f.bin")] * 20, None, *[Fault(redirect="/f.bin")] * 21)
    assert await get_any() == DATA
    with pytest.raises(SourceError, match="more than 20 times"):
        await get_any()


@pytest.mark.parametrize("target", ["file:///f.bin", "ftp://127.0.0.1/f", "data:,x", "http://[", "//127.0.0.1:x/"])
async def test_a_redirect_out_of_http_is_refused(get_any, server, target):
    server.always("f.bin", Fault(redirect=target))
    with pytest.raises(SourceError, match="redirects to"):
        await get_any()
    assert len(server.requests) == 1


@pytest.mark.parametrize("is_async", [False, True])
async def test_a_headers_function_is_asked_for_each_request_and_again_after_a_401(get_any, server, is_async):
    numbers = itertools.count()

    def token():
        return {"Authorization": str(next(numbers))}

    async def async_token():
        return token()

    server.put("f.bin", DATA)
    server.script("f.bin", Fault(status=401), Fault(cut_after=100), Fault(status=401))
    assert await get_any(headers=async_token if is_async else token) == DATA
    assert seen(server, "authorization") == ["0", "1", "2", "3"]


@pytest.mark.parametrize(("tokens", "sent"), [("aaa", ["a"]), ("abc", ["a", "b"])])
async def test_only_a_new_token_gets_one_more_try(get, server, tokens, sent):
    server.always("f.bin", Fault(status=401))
    tokens = iter(tokens)
    with pytest.raises(SourceError, match="401"):
        await get(headers=lambda: {"Authorization": next(tokens)})
    assert seen(server, "authorization") == sent


async def test_an_error_of_the_headers_function_comes_through(get):
    with pytest.raises(KeyError, match="token"):
        await get(headers=lambda: {}["token"])


@pytest.mark.parametrize("value", ["hunter2\r\nX: y", "hunter2\0", "hunter2\udc80", b"hunter2"])
async def test_a_bad_header_value_is_refused_without_being_quoted(get, server, value):
    with pytest.raises(ValueError, match="one line of text") as caught:
        await get(headers=lambda: {"X-Key": value})
    assert "hunter2" not in repr(caught.value) and not server.requests


async def test_cookies_come_back_where_they_belong(get_any, server):
    cookies = ["a=1", "other=2; Path=/other", "tls=3; Secure", "old=4; Max-Age=0", "b=5"]
    server.put("f.bin", DATA)
    server.script("f.bin", raw("302 Found", "Location: /f.bin", *(f"Set-Cookie: {each}" for each in cookies)))
    assert await get_any() == DATA
    assert seen(server, "cookie") == [None, "a=1; b=5"]


async def test_a_cookie_returns_byte_for_byte_after_the_users_own(get, server):
    server.put("f.bin", DATA)
    server.script("f.bin", Fault(redirect="/f.bin", headers={"Set-Cookie": "a=é"}))
    assert await get(headers={"Cookie": "mine=1"}) == DATA
    assert seen(server, "cookie")[1] == "mine=1; a=é".encode().decode("latin-1")


async def test_a_cookie_is_not_sent_to_another_host(get, server, elsewhere):
    target = elsewhere.url("f.bin").replace("127.0.0.1", "localhost")
    server.always("f.bin", Fault(redirect=target, headers={"Set-Cookie": "a=1"}))
    assert await get() == DATA
    assert seen(elsewhere, "cookie") == [None]


@pytest.mark.parametrize(
    "fault",
    [
        Fault(status=404),
        Fault(status=503),
        Fault(drop=True),
        Fault(delay=math.inf),
        Fault(body=PAGE),
        Fault(cut_after=0),
        Fault(redirect="/f.bin?sig=hunter2"),
        Fault(redirect="ftp://me:hunter2@127.0.0.1/"),
        raw("302 Found", "Location : /f.bin?sig=hunter2"),
        None,
    ],
)
async def test_secrets_are_in_no_log_error_or_repr(server, tmp_path, engine, caplog, sizes, fault):
    sizes(stall_window=0.1 if fault and fault.delay else 30)
    caplog.set_level(logging.DEBUG, "cleanstop")
    caplog.set_level(logging.INFO, "httpx")
    server.put("f.bin", DATA)
    server.always("f.bin", fault)
    url = server.url("f.bin").replace("://", "://me:hunter2@") + "?sig=hunter2&hunter2==#hunter2"
    mirrors = [url.replace("http", "htp"), "missing/f.bin?sig=hunter2", "http://me:hunter2@127.0.0.1:x/"]
    source = Source(url, checksum="0" * 64, mirrors=mirrors, headers={"X-Key": "hunter2"})
    events = []
    with pytest.raises(IngestError) as caught:
        await ingest(source, tmp_path, retry=QUICK.replace(attempts=2), on_event=events.append, engine=engine)
    shown = [caplog.text, *traceback.format_exception(caught.value), repr((source, events, caught.value.report.failed))]
    assert "f.bin?sig=***" in "".join(shown)
    assert [text for text in shown if "hunter2" in text] == []
