"""What needs no real store."""

import gzip
import os
import ssl
import subprocess
import sys
import threading
from datetime import timedelta

import anyio
import pytest
import trustme
from support.cloud_mock import STORED, error, is_listing, mock_store, page
from support.ingestion import QUICK, contents, sha256
from support.loops import on_every_loop

from cleanstop import CleanstopError, IngestError, Source, SourceError, download, ingest, mds, retrying, upload

every_store = pytest.mark.parametrize("scheme", ["s3", "gs", "az"])


@pytest.fixture
def store(monkeypatch, tmp_path):
    for name in list(os.environ):
        if name.startswith(("AWS_", "AZURE_", "GOOGLE_")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("CLOUDSDK_CONFIG", str(tmp_path / "none"))
    with mock_store() as server:
        yield server


def via(store, scheme="s3", **more):
    return {"store_options": store.options[scheme] | more, "retry": QUICK, "durable": False}


@pytest.mark.parametrize("how", ["download", "list", "upload", "merge"])
@pytest.mark.parametrize("url", ["s3://id:hush@data/a", "s3://id:hush/hush@data/a", "s3://data/a?sig=hush"])
async def test_no_error_shows_a_secret_in_a_cloud_url(store, tmp_path, how, url):
    (file := tmp_path / "file").write_bytes(b"1")
    store.answer = lambda request: error(403, "AccessDenied")
    options = {"store_options": store.options["s3"]}
    with pytest.raises(CleanstopError, match="s3://data/a") as caught:
        await {
            "download": lambda: download(url, tmp_path / "out", **options),
            "list": lambda: ingest(f"{url}/", tmp_path / "out", **options),
            "upload": lambda: upload(file, url, **options),
            "merge": lambda: mds.merge_index(url, **options),
        }[how]()
    assert "hush" not in str(caught.value)


@every_store
async def test_a_listing_goes_on_from_the_page_that_failed(store, tmp_path, scheme):
    asked = []

    def answer(request):
        if is_listing(request):
            asked.append(number := int(request.query.get("continuation-token") or request.query.get("marker") or 0))
            good = page(scheme, [f"d/{number}"], number < 6 and number + 1)
            cut = 200, good[1][:-30]
            return good if asked.count(number) > 1 else [error(503, "SlowDown"), cut][number % 2]

    store.answer = answer
    await ingest(f"{scheme}://b/d/", tmp_path, **via(store, scheme) | {"retry": retrying(attempts=2, wait=0)})
    assert asked == sorted([*range(7)] * 2)
    assert contents(tmp_path) == {str(number): b"data" for number in range(7)}


@every_store
async def test_an_odd_key_fails_alone(store, tmp_path, scheme):
    keys = ["d/a&amp;b+%41", "d/logs//run", "d/./b", "d/Icon&#13;", "d/&#x1;", "d/../up", "d//root", "d/z"]
    store.answer = lambda request: is_listing(request) and page(scheme, keys)
    report = await ingest(f"{scheme}://b/d/", tmp_path / "out", errors="continue", **via(store, scheme))
    assert contents(tmp_path).keys() >= {"out/a&b+%41", "out/logs/run", "out/b", "out/z"}
    assert {each.source.url[7:] for each in report.failed} >= {"d/../up", "d//root"}
    assert len(report.done) + len(report.failed) == len(keys)
    assert {"/b/d/logs//run", "/b/d/./b", "/b/d/a&b+%41"} < {request.path for request in store.seen}


@every_store
async def test_a_rerun_asks_only_for_the_listing(store, tmp_path, scheme):
    store.answer = lambda request: is_listing(request) and page(scheme, ["d/a", "d/b"])
    await ingest(f"{scheme}://b/d/", tmp_path, **via(store, scheme))
    store.seen.clear()
    assert len((await ingest(f"{scheme}://b/d/", tmp_path, **via(store, scheme))).skipped) == 2
    assert len(store.seen) == 1


@pytest.mark.parametrize(
    ("reply", "message"),
    [(page("s3", ["d/a"], "again"), "same page"), ((200, "<html>Log in</html>"), "not a listing")],
)
async def test_a_broken_listing_is_an_error(store, tmp_path, reply, message):
    store.answer = lambda request: reply
    with pytest.raises(IngestError, match=message):
        await ingest("s3://b/d/", tmp_path, **via(store))


async def test_a_server_that_knows_only_the_first_kind_of_listing_is_read_to_the_end(store, tmp_path):
    def answer(request):
        if "marker" in request.query:
            return page("s3", ["d/b"])
        if is_listing(request):
            return 200, page("s3", ["d/a"])[1].replace("<Contents>", "<IsTruncated>true</IsTruncated><Contents>")

    store.answer = answer
    await ingest("s3://b/d/", tmp_path, **via(store))
    assert contents(tmp_path).keys() == {"a", "b"}


@pytest.mark.parametrize(
    "refusal",
    [
        error(301, "PermanentRedirect", {"x-amz-bucket-region": "eu-west-1"}),
        (400, "<Error><Code>AuthorizationHeaderMalformed</Code><Region>eu-west-1</Region></Error>"),
        error(400, "IllegalLocationConstraintException"),
    ],
)
async def test_the_region_is_found_once(store, tmp_path, refusal):
    def answer(request):
        if request.method == "HEAD":
            return 403, "", {"x-amz-bucket-region": "eu-west-1"}
        return None if "/eu-west-1/" in request.headers["authorization"] else refusal

    store.answer = answer
    await ingest(["s3://b/a", "s3://b/b"], tmp_path, concurrency=1, **via(store))
    assert contents(tmp_path) == {"a": b"data", "b": b"data"}
    assert [request.path for request in store.seen if request.method == "GET"] == ["/b/a", "/b/a", "/b/b"]


@pytest.mark.parametrize(
    ("reply", "advice"),
    [
        (error(301, "PermanentRedirect"), "AWS_REGION"),
        (error(403, "InvalidObjectState"), "restore it"),
        (error(409, "BlobArchived"), "restore it"),
        (error(403, "RequestTimeTooSkewed"), "clock"),
        (error(400, "ExpiredToken"), "Log in again"),
    ],
)
async def test_a_refusal_names_the_way_out(store, tmp_path, reply, advice):
    store.answer = lambda request: reply
    with pytest.raises(SourceError, match=advice):
        await download("s3://b/a", tmp_path / "a", **via(store))


async def test_a_gateways_redirect_is_followed_without_the_credentials(store, tmp_path):
    with mock_store() as other:
        store.answer = lambda request: (307, "", {"location": f"{other.url}/signed"})
        await download("s3://b/a", tmp_path / "a", **via(store, session_token="hush"))
    assert contents(tmp_path) == {"a": b"data"}
    assert not any(name.startswith(("x-amz", "authorization")) for name in other.seen[0].headers)


@every_store
@pytest.mark.parametrize(("name", "checksum_of"), [("t.csv", None), ("t.csv.gz", None), ("t.csv", "packed")])
async def test_an_encoded_object_arrives_as_its_name_and_checksum_say(store, tmp_path, scheme, name, checksum_of):
    packed = gzip.compress(b"a,b\n" * 100)
    store.answer = lambda request: (200, packed, STORED | {"content-encoding": "gzip"})
    await ingest(
        Source(f"{scheme}://b/{name}", checksum=checksum_of and sha256(packed)), tmp_path, **via(store, scheme)
    )
    assert contents(tmp_path) == {name: packed if checksum_of or name.endswith(".gz") else b"a,b\n" * 100}
    assert store.seen[0].headers["accept-encoding"] == ("gzip" if scheme == "gs" else "identity")


@every_store
async def test_an_unsigned_request_carries_no_credentials(store, tmp_path, scheme):
    await download(f"{scheme}://b/a", tmp_path / "a", **via(store, scheme, skip_signature="true"))
    assert "authorization" not in store.seen[0].headers


@pytest.mark.parametrize("host", ["acct", "acct.blob.core.windows.net", "acct.dfs.core.windows.net"])
async def test_an_azure_url_may_name_its_account(store, tmp_path, host):
    result = await download(f"az://box@{host}/a", tmp_path / "a", **via(store, "az", account_name=None))
    assert store.seen[0].path == "/box/a" and store.seen[0].headers["authorization"].startswith("SharedKey acct:")
    assert str(result.source) == f"az://box@{host}/a"


OTHER_ACCOUNTS = {
    "an endpoint": "BlobEndpoint={url}/dev;SharedAccessSignature=sig=x",
    "a name": "BlobEndpoint={url};AccountName=dev;AccountKey=ZHVtbXk=",
    "a name that its endpoint belies": "BlobEndpoint={url}/dev;AccountName=prod;SharedAccessSignature=sig=x",
}


@pytest.mark.parametrize("text", OTHER_ACCOUNTS.values(), ids=OTHER_ACCOUNTS)
@pytest.mark.parametrize("in_environment", [False, True])
async def test_an_azure_url_is_refused_with_another_accounts_endpoint(
    store, tmp_path, monkeypatch, text, in_environment
):
    options = {"connection_string": text.format(url=store.url)}
    if in_environment:
        monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", options.pop("connection_string"))
    with pytest.raises(SourceError, match=r"prod.*dev"):
        await download("az://box@prod/a", tmp_path / "a", store_options=options)
    assert not store.seen


async def test_the_signature_of_another_azure_account_is_not_sent(store, tmp_path, monkeypatch):
    monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", "AccountName=dev;SharedAccessSignature=sig=x")
    options = {"endpoint": f"{store.url}/prod", "credential_type": "sas_token"}
    with pytest.raises(SourceError, match="need the option sas_key"):
        await download("az://box@prod/a", tmp_path / "a", store_options=options)


async def test_the_variables_of_other_azure_services_are_left_alone(store, tmp_path, monkeypatch, server):
    monkeypatch.setenv("AZURE_ENDPOINT", server.url(""))
    monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", f"BlobEndpoint={store.url}/acct;SharedAccessSignature=sig=x")
    await download("az://box@acct/a", tmp_path / "a")
    assert (store.seen[0].path, server.requests) == ("/acct/box/a", [])


@pytest.mark.parametrize("endpoint", ["http://store.localhost", "http://mine.store.localhost"])
async def test_a_virtual_host_has_the_buckets_name_once(store, tmp_path, endpoint):
    options = via(store, endpoint=endpoint, virtual_hosted_style_request=True, proxy_url=store.url)
    await download("s3://mine/other/key", tmp_path / "a", **options)
    assert store.seen[0].path.replace(":80/", "/") == "http://mine.store.localhost/other/key"


async def test_options_reach_the_request(store, tmp_path):
    options = store.options["s3"] | {
        "access_key_id": "id",
        "client_options": {"timeout": timedelta(minutes=1)},
        "read_timeout": "1m 30s",
        "default_headers": {"X-A": b"1"},
        "request_payer": True,
        "server_side_encryption": "sse-c",
        "sse_customer_key_base64": "a2V5",
    }
    await download("s3://b/a", tmp_path / "a", store_options=options)
    sent = store.seen[0].headers
    assert "Credential=id/" in sent["authorization"]
    assert (sent["x-a"], sent["x-amz-request-payer"]) == ("1", "requester")
    assert sent["x-amz-server-side-encryption-customer-key"] == "a2V5"


@pytest.mark.parametrize(
    "bad",
    [
        {"colour": 1},
        {"timeout": "soon"},
        {"skip_signature": "maybe"},
        {"allow_http": False},
        {"config": {"region": "eu-west-1"}},
        {"client_options": {"user_agent": "me"}},
        {"retry_config": {}},
        {"connect_timeout": "1s"},
        {"aws_region": "eu-west-1"},
        {"endpoint_url": "http://127.0.0.1:1"},
    ],
)
async def test_a_bad_option_is_named_before_any_request(store, tmp_path, bad):
    with pytest.raises(SourceError, match=next(iter(bad))):
        await download("s3://b/a", tmp_path / "a", **via(store, **bad))
    assert not store.seen


async def test_a_refusal_has_the_stores_error_code(store, tmp_path):
    store.answer = lambda request: error(404, "NoSuchKey")
    with pytest.raises(SourceError) as caught:
        await download("s3://b/a", tmp_path / "a", **via(store))
    assert (caught.value.status, caught.value.code) == (404, "NoSuchKey")


async def test_a_private_authority_can_be_trusted(tmp_path):
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    with mock_store(context) as store:
        with pytest.raises(SourceError, match="not trusted"):
            await download("s3://b/a", tmp_path / "a", **via(store))
        for name, value in {"root_certificate": authority.cert_pem.bytes(), "allow_invalid_certificates": True}.items():
            result = await download("s3://b/a", tmp_path / name, **via(store, **{name: value}))
            assert result.size == 4


@on_every_loop()
@pytest.mark.parametrize("key", ["a", "a/"])
async def test_a_cancellation_ends_a_stalled_request(store, tmp_path, key):
    released = threading.Event()
    store.answer = lambda request: released.wait() and None
    try:
        async with anyio.create_task_group() as group:
            group.start_soon(lambda: ingest(f"s3://b/{key}", tmp_path, **via(store)))
            while not store.seen:
                await anyio.sleep(0.002)
            group.cancel_scope.cancel()
    finally:
        released.set()
    assert contents(tmp_path) == {}


FORKING = """
import os, signal, sys
from cleanstop import sync
options = {"endpoint": sys.argv[1], "access_key_id": "dummy", "secret_access_key": "dummy"}
sync.download("s3://b/a", "parent", store_options=options)
if os.fork():
    sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
signal.alarm(20)
sync.download("s3://b/a", "child", store_options=options)
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="there is no fork")
def test_a_forked_child_can_use_a_store_that_its_parent_used(store, tmp_path):
    subprocess.run([sys.executable, "-c", FORKING, store.url], cwd=tmp_path, check=True)
    assert contents(tmp_path) == {"parent": b"data", "child": b"data"}
