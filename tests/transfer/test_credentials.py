"""A secret is bound to the origin that it was given for. `tests/contract` has redirects, logs and written files."""

import base64
import pickle
import socketserver
import ssl
import threading
import traceback
from contextlib import ExitStack, suppress

import httpx
import pytest
import trustme
from support.ingestion import QUICK

from cleanstop import IngestError, Source, SourceError, ingest, read_manifest, run_in_thread, sync
from cleanstop.testing import Fault, FlakyServer

SECRET = "hunter2"
HEADERS = {"X-Own": SECRET}
ONCE = QUICK.replace(attempts=1)


@pytest.fixture
def other():
    with FlakyServer() as other:
        other.put("b.csv", b"b")
        yield other


def has_secret(server):
    sent = str([(request.query, request.headers) for request in server.requests])
    return SECRET in sent or base64.b64encode(f"me:{SECRET}".encode()).decode() in sent


def shown(error):
    """With its notes, where a mirror's failure is."""
    return "".join(traceback.format_exception(error))


def listing(server, *urls):
    server.put("list.txt", "\n".join(urls).encode())
    return read_manifest(server.url("list.txt"))


@pytest.fixture(params=["manifest", "pickled manifest", "mirror", "redirect", "no scheme"])
def leading_elsewhere(request, server, other):
    """The arguments of an `ingest` that fetches a.csv from `server`, and is led to `other` for b.csv."""
    server.put("a.csv", b"a")
    there = other.url("b.csv")
    if request.param == "redirect":
        server.script("b.csv", Fault(redirect=there))
    sources = {
        "manifest": lambda: listing(server, "a.csv", there),
        "pickled manifest": lambda: pickle.loads(pickle.dumps(listing(server, "a.csv", there))),
        "mirror": lambda: [server.url("a.csv"), Source(server.url("b.csv"), mirrors=[there])],
        "redirect": lambda: [server.url("a.csv"), server.url("b.csv")],
        "no scheme": lambda: ["a.csv", there.removeprefix("http:")],
    }[request.param]()
    return {"sources": sources, "base_url": server.url() if request.param == "no scheme" else None, "retry": ONCE}


@pytest.mark.parametrize("trusted", [False, True])
@pytest.mark.parametrize("via", ["headers", "client"])
async def test_only_a_trusted_host_gets_the_secret(server, other, leading_elsewhere, tmp_path, via, trusted):
    hosts = ["*.example.com", other.url().split("/")[2] if trusted else "localhost"]
    async with httpx.AsyncClient(auth=("me", SECRET), params={"k": SECRET}, cookies={"c": SECRET}) as client:
        login = {"headers": HEADERS} if via == "headers" else {"client": client}
        await ingest(dest=tmp_path, trusted_hosts=hosts, **leading_elsewhere, **login)
    assert (tmp_path / "b.csv").read_bytes() == b"b"
    assert has_secret(server) and has_secret(other) == trusted


@pytest.mark.parametrize("status", [401, 403])
def test_a_refusal_says_that_the_login_was_held_back(other, leading_elsewhere, tmp_path, status):
    other.script("b.csv", Fault(status=status))
    with pytest.raises(IngestError) as caught:
        sync.ingest(dest=tmp_path, headers=HEADERS, **leading_elsewhere)
    assert "were not sent. To send them, name 127.0.0.1 in trusted_hosts" in shown(caught.value)


def test_each_host_that_the_caller_lists_gets_the_secret(server, other, tmp_path):
    server.put("a.csv", b"a")
    sync.ingest([server.url("a.csv"), other.url("b.csv")], tmp_path, headers=HEADERS)
    assert has_secret(server) and has_secret(other)


@pytest.mark.parametrize(("pattern", "sent"), [("127.0.0.1", False), ("http://127.0.0.1", True)])
def test_plain_http_must_be_named_to_get_what_is_for_https(tls_server, other, tmp_path, pattern, sent):
    tls_server.script("b.csv", Fault(redirect=other.url("b.csv")))
    sync.download(tls_server.url("b.csv"), tmp_path / "b", headers=HEADERS, trusted_hosts=pattern)
    assert has_secret(other) == sent


def test_a_login_that_is_not_sent_is_no_part_of_the_identity(server, other, tmp_path):
    other.put("b.csv", b"b", etag=None, modified="Wed, 21 Oct 2015 07:28:00 GMT")
    sources = listing(server, other.url("b.csv"))
    sync.ingest(sources, tmp_path, headers={"X-Own": "ann"})
    assert sync.ingest(sources, tmp_path, headers={"X-Own": "bob"}).skipped
    assert not sync.ingest(sources, tmp_path, headers={"X-Own": "bob"}, trusted_hosts="127.*").skipped


@pytest.mark.parametrize("trusted", [None, "private"])
def test_a_server_does_not_choose_what_our_keys_open(server, other, tmp_path, trusted):
    other.put("private/b.csv", b"b")
    options = {"endpoint": other.url(), "region": "us-east-1", "access_key_id": SECRET, "secret_access_key": "dummy"}
    sync.ingest(listing(server, "s3://private/b.csv"), tmp_path, store_options=options, trusted_hosts=trusted)
    assert has_secret(other) == bool(trusted)


@pytest.mark.parametrize(("mirror", "sent"), [("copy@ours", True), ("copy@theirs", False)])
def test_a_signature_stays_in_its_azure_account(server, monkeypatch, tmp_path, mirror, sent):
    monkeypatch.delenv("AZURE_STORAGE_SERVICE_ENDPOINT")
    options = {"sas_key": f"sig={SECRET}", "endpoint": server.url()}
    with pytest.raises(SourceError):
        sync.download(Source("az://set@ours/a", mirrors=[f"az://{mirror}/a"]), tmp_path / "a", store_options=options)
    assert [SECRET in request.query for request in server.requests] == [True, sent]


async def test_the_hub_gets_its_own_token_and_not_a_manifests(server, hub, monkeypatch, tmp_path):
    hub.commit("org/set", {"b.csv": b"b"}, private=True)
    monkeypatch.setenv("HF_TOKEN", hub.token)
    sources = await run_in_thread(listing, server, "hf://org/set/b.csv", "hf://org/set/")
    await ingest(sources, tmp_path, headers=HEADERS)
    assert (tmp_path / "b.csv").read_bytes() == b"b" and SECRET not in str(hub.requests)


@pytest.mark.parametrize("hosts", ["example.com/path", "a,b", [""], [1], 1])
def test_bad_hosts_are_refused(server, tmp_path, hosts):
    with pytest.raises((TypeError, ValueError), match="trusted_hosts"):
        sync.download(server.url("a.csv"), tmp_path / "a", trusted_hosts=hosts)


@pytest.fixture
def ftp():
    """`ftp()` starts a server that refuses every login, and gives a URL on it and the commands that it hears."""
    pytest.importorskip("fsspec")

    def start(context=None, *, implicit=False):
        heard = []

        def talk(connection, *_):
            with suppress(OSError), ExitStack() as held:
                if implicit:
                    connection = held.enter_context(context.wrap_socket(connection, server_side=True))
                connection.sendall(b"220 hello\r\n")
                while command := connection.recv(999).decode().strip():
                    heard.append(command)
                    code = {"AUTH": 234, "USER": 331}.get(command[:4], 530)
                    connection.sendall(b"%d -\r\n" % code)
                    if code == 234:
                        connection = held.enter_context(context.wrap_socket(connection, server_side=True))

        server = servers.enter_context(socketserver.TCPServer(("127.0.0.1", 0), talk))
        threading.Thread(target=server.serve_forever, args=[0.002]).start()
        servers.callback(server.shutdown)
        return f"ftp://127.0.0.1:{server.server_address[1]}/a.csv", heard

    with ExitStack() as servers:
        yield start


@pytest.mark.parametrize("trusted", [None, "127.0.0.1"])
def test_an_ftp_mirror_gets_no_password(ftp, tmp_path, trusted):
    (own, heard), (mirror, overheard) = ftp(), ftp()
    options = {"store_options": {"username": "me", "password": SECRET}, "trusted_hosts": trusted, "retry": ONCE}
    with pytest.raises(SourceError) as caught:
        sync.download(Source(own, mirrors=[mirror]), tmp_path / "a", **options)
    assert f"PASS {SECRET}" in heard and overheard
    assert (f"PASS {SECRET}" in overheard) == bool(trusted)
    assert ("in trusted_hosts" in shown(caught.value)) != bool(trusted)


@pytest.mark.parametrize("tls", [True, "tls"])
@pytest.mark.parametrize("certificate", ["good", "for another name", "of a stranger", "not checked"])
def test_ftps_checks_the_certificate_before_the_login(ftp, tmp_path, monkeypatch, tls, certificate):
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
    issuer = authority if certificate in ("good", "for another name") else trustme.CA()
    issuer.issue_cert("example.com" if certificate == "for another name" else "127.0.0.1").configure_cert(context)
    url, heard = ftp(context, implicit=tls == "tls")
    options = {"username": "me", "password": SECRET, "tls": tls}
    if certificate == "not checked":
        options["tls_verify"] = "false"
    accepted = certificate in ("good", "not checked")
    with pytest.raises(SourceError, match="530" if accepted else "has not proved who it is.*SSL_CERT_FILE"):
        sync.download(url, tmp_path / "a", store_options=options, retry=ONCE)
    assert (f"PASS {SECRET}" in heard) == accepted
