"""Two requests are for the same thing only with one checksum, or one URL and one login."""

import os
from pathlib import Path

import httpx
import pytest
from support.ingestion import QUICK, contents

from cleanstop import Cache, SourceError, download
from cleanstop.testing import Fault, FlakyServer

DATE = "Wed, 21 Oct 2015 07:28:00 GMT"
ONCE = QUICK.replace(attempts=1)


@pytest.fixture(params=["header", "function", "query", "password", "client", "netrc"])
def fetch_as(request, tmp_path, monkeypatch):
    async def fetch(user, url, path, **options):
        secret = f"{user}-secret"
        headers = {"Authorization": secret}
        if request.param == "client":
            async with httpx.AsyncClient(auth=("me", secret)) as client:
                return await download(url, path, client=client, **options)
        if request.param == "header":
            options["headers"] = headers
        elif request.param == "function":
            options["headers"] = lambda: headers
        elif request.param == "query":
            url += f"?token={secret}"
        elif request.param == "password":
            url = url.replace("//", f"//me:{secret}@")
        else:
            (tmp_path / "netrc").write_text(f"machine 127.0.0.1 login me password {secret}\n")
            monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
        return await download(url, path, **options)

    return fetch


@pytest.mark.parametrize("etag", [None, 'W/"1"'])
@pytest.mark.parametrize("through", ["record", "cache"])
async def test_a_size_and_a_date_do_not_pass_between_logins(server, tmp_path, fetch_as, etag, through):
    cache = Cache(tmp_path / "cache") if through == "cache" else None
    for user in ("ann", "bob"):
        path = tmp_path / (user if cache else "shared")
        server.put("a.csv", user.encode(), modified=DATE, etag=etag)
        await fetch_as(user, server.url("a.csv"), path, cache=cache)
        assert path.read_text() == user
    assert (await fetch_as("bob", server.url("a.csv"), path, cache=cache)).status == "skipped"


async def test_a_renewed_token_costs_a_request_where_a_strong_etag_is_confirmed(server, tmp_path, fetch_as):
    cache = Cache(tmp_path / "cache")
    server.put("a.csv", b"data", etag='"1"')
    await fetch_as("old", server.url("a.csv"), tmp_path / "one", cache=cache)
    await fetch_as("new", server.url("a.csv"), tmp_path / "two", cache=cache)
    assert (await fetch_as("newer", server.url("a.csv"), tmp_path / "one")).status == "skipped"
    assert [request.headers.get("if-none-match") for request in server.requests] == [None, '"1"', '"1"']
    written = contents(cache.dir) | contents(Path(os.environ["XDG_STATE_HOME"]))
    assert not any(b"-secret" in data for data in written.values())


async def test_offline_the_cache_serves_only_the_login_that_fetched(tmp_path, fetch_as):
    options = {"cache": Cache(tmp_path / "cache"), "retry": ONCE}
    async with FlakyServer({"a.csv": b"private"}) as server:
        url = server.url("a.csv")
        await fetch_as("ann", url, tmp_path / "first", **options)
    with pytest.raises(SourceError):
        await download(url.replace("//", "//nobody:x@"), tmp_path / "nobody", **options)
    with pytest.raises(SourceError):
        await fetch_as("bob", url, tmp_path / "bob", **options)
    await fetch_as("ann", url, tmp_path / "again", **options)
    assert (tmp_path / "again").read_bytes() == b"private"


@pytest.mark.parametrize(("directive", "conditions"), [("private", [None, '"1"', None]), ("no-store", [None] * 3)])
async def test_the_cache_shares_no_reply_that_forbids_it(server, tmp_path, directive, conditions):
    cache = Cache(tmp_path / "cache")
    server.put("a.csv", b"data", etag='"1"', headers={"Cache-Control": directive})
    for number, user in enumerate(["ann", "ann", "bob"]):
        await download(server.url("a.csv"), tmp_path / str(number), cache=cache, headers={"Authorization": user})
    assert [request.headers.get("if-none-match") for request in server.requests] == conditions
    assert len(await cache.entries()) == (directive == "private")


async def leave_partial(server, fetch):
    server.put("a.csv", b"A" * 200_000, modified=DATE, etag=None)
    server.script("a.csv", Fault(cut_after=100_000))
    with pytest.raises(SourceError):
        await fetch()
    server.put("a.csv", b"B" * 200_000, modified=DATE, etag=None)


async def test_a_partial_is_not_resumed_for_another_login(server, tmp_path, fetch_as):
    arguments = server.url("a.csv"), tmp_path / "a"
    await leave_partial(server, lambda: fetch_as("ann", *arguments, keep_partial=True, retry=ONCE))
    await fetch_as("bob", *arguments, keep_partial=True)
    assert (tmp_path / "a").read_bytes() == b"B" * 200_000


@pytest.mark.parametrize("field", ["st", "se", "policy", "expires", "token"])
async def test_a_field_is_no_part_of_a_signature_where_there_is_none(server, tmp_path, field):
    url = f"{server.url('a.csv')}?{field}="
    await leave_partial(server, lambda: download(url + "CA", tmp_path / "a", keep_partial=True, retry=ONCE))
    await download(url + "NY", tmp_path / "a", keep_partial=True)
    assert (tmp_path / "a").read_bytes() == b"B" * 200_000


@pytest.mark.parametrize("through", ["record", "cache"])
async def test_a_login_that_only_a_redirect_picks_up_counts(server, tmp_path, monkeypatch, through):
    cache = Cache(tmp_path / "cache") if through == "cache" else None
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    server.always("front", Fault(redirect=server.url("a.csv")))
    for user in ("ann", "bob"):
        (tmp_path / "netrc").write_text(f"machine 127.0.0.1 login {user} password secret\n")
        server.put("a.csv", user.encode(), modified=DATE, etag=None)
        path = tmp_path / (user if cache else "shared")
        await download(server.url("front").replace("127.0.0.1", "localhost"), path, cache=cache)
        assert path.read_text() == user


@pytest.mark.parametrize("query", ["sig={}", "signature={}", "sig=1&st={}", "signature=1&policy={}"])
async def test_a_field_that_is_only_named_like_a_signature_tells_files_apart(server, tmp_path, query):
    for user in ("ann", "bob"):
        server.put("export", user.encode(), modified=DATE, etag=None)
        await download(f"{server.url('export')}?{query.format(user)}", tmp_path / user, cache=Cache(tmp_path / "cache"))
        assert (tmp_path / user).read_text() == user
