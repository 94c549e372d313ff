import base64
import traceback
from urllib.parse import urlsplit

import pytest
from support.web import tunnel

from cleanstop import SourceError
from cleanstop._stores.http.environment import proxy_for
from cleanstop.testing import Fault, FlakyServer


@pytest.fixture
def secure(tls_server):
    tls_server.put("f.bin", b"data")
    return tls_server.url("f.bin")


def basic(login):
    return "Basic " + base64.b64encode(login).decode()


async def test_a_cut_over_tls_resumes(get, tls_server, secure):
    tls_server.always("f.bin", Fault(cut_after=2))
    assert await get(secure) == b"data"


async def test_an_unknown_authority_is_not_retried(get, secure, monkeypatch, caplog):
    monkeypatch.delenv("SSL_CERT_FILE")
    with pytest.raises(SourceError, match=f"{secure}: .*certificate is not trusted.*SSL_CERT_FILE"):
        await get(secure)
    assert "retrying" not in caplog.text


async def test_a_missing_certificate_file_is_named(get, secure, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", "missing.pem")
    with pytest.raises(SourceError, match=r"missing\.pem"):
        await get(secure)


@pytest.mark.parametrize(("no_proxy", "tunnels"), [("", 1), ("other.test", 1), ("other.test, 127.0.0.1", 0)])
async def test_https_proxy_is_used_unless_no_proxy_says_not(get, tls_server, secure, monkeypatch, no_proxy, tunnels):
    port = urlsplit(secure).port
    with tunnel(port) as (address, heads):
        monkeypatch.setenv("HTTPS_PROXY", f"me:pw@{address}")
        monkeypatch.setenv("NO_PROXY", no_proxy)
        assert await get(secure, headers={"X-Key": "k"}) == b"data"
    assert len(heads) == tunnels
    for head in heads:
        assert head.startswith(f"CONNECT 127.0.0.1:{port} ") and basic(b"me:pw") in head and "x-key" not in head.lower()
    assert "proxy-authorization" not in tls_server.requests[0].headers


async def test_a_proxy_that_wants_a_login_is_not_retried(get, secure, monkeypatch):
    with tunnel(urlsplit(secure).port, 407) as (address, heads):
        monkeypatch.setenv("HTTPS_PROXY", f"http://{address}")
        with pytest.raises(SourceError, match=r"407.*HTTPS_PROXY"):
            await get(secure)
    assert len(heads) == 1


async def test_http_proxy_gets_plain_requests(get, server, monkeypatch):
    with FlakyServer({"f.bin": b"by proxy"}) as proxy:
        monkeypatch.setenv("HTTP_PROXY", proxy.url())
        assert await get() == b"by proxy"
    assert not server.requests


@pytest.mark.parametrize("template", ["ftp://me:{}@127.0.0.1", "http://me:{}/x@127.0.0.1"])
async def test_a_proxy_that_cannot_be_used_is_named_without_its_password(get, monkeypatch, template):
    monkeypatch.setenv("HTTP_PROXY", template.format("hunter2"))
    with pytest.raises(SourceError, match=r"proxy .*127\.0\.0\.1 cannot be used") as caught:
        await get()
    assert "hunter2" not in "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize(
    ("entry", "host", "direct"),
    [
        ("*", "a.test", True),
        (".A.test", "b.a.test", True),
        ("a.test", "ba.test", False),
        ("a.test:443", "a.test", True),
        ("a.test:80", "a.test", False),
        ("127.0.0.0/8", "127.0.0.2", True),
        ("[::1]", "::1", True),
    ],
)
def test_no_proxy_covers_names_ports_and_networks(monkeypatch, entry, host, direct):
    monkeypatch.setenv("ALL_PROXY", "127.0.0.1:1")
    monkeypatch.setenv("NO_PROXY", entry)
    assert proxy_for(("https", host, 443)) == (None if direct else "http://127.0.0.1:1")


@pytest.fixture
def netrc(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("NETRC", str(path := tmp_path_factory.mktemp("home") / "netrc"))
    return path


async def test_netrc_logs_in_at_its_host_only_and_yields_to_headers(get, server, netrc):
    netrc.write_text("machine 127.0.0.1 login me password pw\ndefault login all password any\n")
    server.put("f.bin", b"data")
    server.script("f.bin", Fault(redirect=server.url("f.bin").replace("127.0.0.1", "localhost")))
    await get()
    await get(headers={"Authorization": "mine"})
    assert [request.headers.get("authorization") for request in server.requests] == [basic(b"me:pw"), None, "mine"]


async def test_a_broken_netrc_is_ignored_without_being_quoted(get, server, netrc, caplog):
    netrc.write_text("hunter2 what\n")
    server.put("f.bin", b"data")
    assert await get() == b"data"
    assert "is ignored" in caplog.text and "hunter2" not in caplog.text
