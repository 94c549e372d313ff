"""How credentials are found. The search may end at a metadata address, so these run only where there is no network."""

import base64
import hashlib
import json
import os
import socket
import ssl
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from pathlib import Path

import botocore.session
import pytest
import trustme
from support.cloud_mock import error, mock_store
from support.ingestion import QUICK

from cleanstop import SourceError, download, ingest, sync
from cleanstop._stores.buckets.buckets import Buckets

LATER = "2999-01-01T00:00:00Z"
ROLE = {"AccessKeyId": "ROLE", "SecretAccessKey": "hush", "Token": "session", "Expiration": LATER}
ARN = "arn:aws:iam::123456789012:role"
TOKEN = json.dumps({"access_token": "granted", "expires_in": 3600})


@pytest.fixture(autouse=True)
def _only_loopback():
    if sys.platform != "linux" or [name for _, name in socket.if_nameindex()] != ["lo"]:
        pytest.skip("testbed: needs a network namespace with only loopback; run .ci/bed-cloud.sh")


@pytest.fixture
def store():
    with mock_store() as server:
        yield server


@pytest.fixture
def service():
    with mock_store() as server:
        yield server


@pytest.fixture
def fetch(store, tmp_path):
    async def fetch(scheme="s3", **options):
        """The last request that the store saw."""
        options = {"endpoint": store.url} | ({"account_name": "acct"} if scheme == "az" else {}) | options
        await download(f"{scheme}://b/a", tmp_path / "a", store_options=options, retry=QUICK, if_exists="overwrite")
        return store.seen[-1]

    return fetch


def set_variables(monkeypatch, variables):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)


def at_home(name, text):
    path = Path.home() / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return str(path)


def key_of(request):
    return request.headers["authorization"].partition("Credential=")[2].partition("/")[0]


async def test_options_come_before_the_environment_and_that_before_a_profile(fetch, monkeypatch):
    keys = "[{0}]\naws_access_key_id = {0}\naws_secret_access_key = hush\n"
    at_home(".aws/credentials", keys.format("default") + keys.format("work"))
    assert key_of(await fetch()) == "default"
    monkeypatch.setenv("AWS_PROFILE", "work")
    assert key_of(await fetch()) == "work"
    for name in ("ACCESS_KEY_ID", "SECRET_ACCESS_KEY", "SESSION_TOKEN"):
        monkeypatch.setenv(f"AWS_{name}", "environment")
    assert key_of(await fetch()) == "environment"
    assert key_of(await fetch(profile="work")) == "work"
    request = await fetch(access_key_id="given", secret_access_key="hush")
    assert key_of(request) == "given" and "x-amz-security-token" not in request.headers


async def test_a_profile_gives_the_region_and_the_endpoint_without_boto3(fetch, store, monkeypatch):
    monkeypatch.setitem(sys.modules, "botocore.session", None)
    at_home(
        ".aws/config",
        "[profile lab]\nregion = eu-north-1\nservices = own\naws_access_key_id = a\naws_secret_access_key = b\n"
        f"[services own]\ns3 =\n  endpoint_url = {store.url}\n[profile sso]\nsso_session = s\n",
    )
    assert "/eu-north-1/" in (await fetch(profile="lab", endpoint=None)).headers["authorization"]
    with pytest.raises(SourceError, match=r"cleanstop\[aws\]"):
        await fetch(profile="sso")
    with pytest.raises(SourceError, match="profile 'typo'"):
        await fetch(profile="typo")


async def test_an_sso_login_is_used_and_a_missing_one_is_named(fetch, service, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL_SSO", service.url)
    # botocore looked for the home folder as it was imported.
    monkeypatch.setattr("botocore.tokens.SSOTokenProvider._SSO_TOKEN_CACHE_DIR", str(Path.home() / ".aws/sso/cache"))
    at_home(
        ".aws/config",
        "[default]\nsso_session = s\nsso_account_id = 1\nsso_role_name = r\n"
        f"[sso-session s]\nsso_region = us-east-1\nsso_start_url = {service.url}\n",
    )
    with pytest.raises(SourceError, match="aws sso login"):
        await fetch()
    at_home(
        f".aws/sso/cache/{hashlib.sha1(b's').hexdigest()}.json", json.dumps({"accessToken": "t", "expiresAt": LATER})
    )
    role = {"accessKeyId": "SSO", "secretAccessKey": "hush", "sessionToken": "t", "expiration": 4 * 10**12}
    service.answer = lambda request: (200, json.dumps({"roleCredentials": role}))
    assert key_of(await fetch()) == "SSO"


def grant(key, action="CreateSession", expires=LATER):
    return (
        f"<{action}Response><{action}Result><Credentials><AccessKeyId>{key}</AccessKeyId><SecretAccessKey>hush"
        f"</SecretAccessKey><SessionToken>session</SessionToken><Expiration>{expires}</Expiration></Credentials>"
        f"</{action}Result></{action}Response>"
    )


def as_aws(request):
    """STS, a container's service and an instance's. A key is named after where it came from."""
    if request.method == "POST":
        return 200, grant(request.form["RoleArn"].rpartition("/")[2], request.form["Action"])
    if request.path.endswith(("/token", "/security-credentials/")):
        return 200, "instance"
    return 200, json.dumps(ROLE | {"AccessKeyId": request.path.rpartition("/")[2]})


@pytest.fixture
def aws(service, monkeypatch):
    """Sets up any of the places that AWS credentials may be in."""
    service.answer = as_aws
    monkeypatch.delenv("AWS_EC2_METADATA_DISABLED")
    monkeypatch.setenv("AWS_EC2_METADATA_SERVICE_ENDPOINT", service.url)
    monkeypatch.setenv("AWS_ENDPOINT_URL_STS", service.url)
    monkeypatch.setenv("AWS_DEFAULT_REGION", "eu-west-1")
    token = at_home("token", "proof")
    printed = at_home("printed", json.dumps({"Version": 1, "AccessKeyId": "process", "SecretAccessKey": "hush"}))
    keys = "aws_access_key_id = {}\naws_secret_access_key = hush\n".format
    variables = {
        "variables": {"AWS_ACCESS_KEY_ID": "variables", "AWS_SECRET_ACCESS_KEY": "hush"},
        "tokens": {"AWS_SESSION_TOKEN": "newer", "AWS_SECURITY_TOKEN": "older"},
        "pod": {"AWS_WEB_IDENTITY_TOKEN_FILE": token, "AWS_ROLE_ARN": f"{ARN}/pod"},
        "container": {"AWS_CONTAINER_CREDENTIALS_FULL_URI": f"{service.url}/container"},
        "AWS_PROFILE": {"AWS_PROFILE": "base"},
        "AWS_DEFAULT_PROFILE": {"AWS_DEFAULT_PROFILE": "default"},
    }
    lines = {
        "config": keys("config") + "aws_session_token = config\n",
        "role": f"role_arn = {ARN}/role\nsource_profile = base\n",
        "instance-role": f"role_arn = {ARN}/other\ncredential_source = Ec2InstanceMetadata\n",
        "web": f"role_arn = {ARN}/web\nweb_identity_token_file = {token}\n",
        "process": f"credential_process = cat {printed}\n",
    }

    def set_up(*places):
        for place in places:
            set_variables(monkeypatch, variables.get(place, {}))
        at_home(".aws/config", "[default]\n" + "".join(lines.get(place, "") for place in places))
        at_home(".aws/credentials", f"[base]\n{keys('base')}" + f"[default]\n{keys('file')}" * ("file" in places))

    return set_up


IN_ENVIRONMENT = ["", "variables", "variables tokens", "pod", "container", "AWS_PROFILE", "pod AWS_PROFILE"]
IN_FILES = ["", "file", "config", "file config", "role", "file role", "instance-role", "web", "process", "file process"]


@pytest.mark.parametrize("in_files", [*IN_FILES, "config process", "file AWS_DEFAULT_PROFILE"])
@pytest.mark.parametrize("in_environment", IN_ENVIRONMENT)
def test_the_identity_is_the_one_that_botocore_chooses(aws, store, tmp_path, in_environment, in_files):
    aws(*in_environment.split(), *in_files.split())
    for profile in (None, "default"):
        theirs = botocore.session.Session(profile=profile).get_credentials().get_frozen_credentials()
        sync.download("s3://b/a", tmp_path / str(profile), store_options={"endpoint": store.url, "profile": profile})
        request = store.seen[-1]
        assert (key_of(request), request.headers.get("x-amz-security-token")) == (theirs.access_key, theirs.token)


ONE = "http://one.localhost:9000"
OTHER = "https://other.localhost"
VIRTUAL = "s3 =\n  addressing_style = virtual\n"
SERVICES = f"services = own\n[services own]\ns3 =\n  endpoint_url = {OTHER}\n"


@pytest.mark.parametrize(
    ("variables", "config"),
    [
        ({}, ""),
        ({"AWS_DEFAULT_REGION": "cn-north-1"}, ""),
        ({"AWS_USE_FIPS_ENDPOINT": "true"}, ""),
        ({"AWS_USE_DUALSTACK_ENDPOINT": "true"}, "use_fips_endpoint = true"),
        ({}, "s3 =\n  use_dualstack_endpoint = true"),
        ({}, "s3 =\n  addressing_style = path"),
        ({"AWS_ENDPOINT": ONE, "AWS_VIRTUAL_HOSTED_STYLE_REQUEST": "false"}, ""),
        ({"AWS_ENDPOINT_URL": ONE}, ""),
        ({"AWS_ENDPOINT_URL": f"{ONE}/gateway/"}, VIRTUAL),
        ({"AWS_ENDPOINT_URL": OTHER}, VIRTUAL),
        ({"AWS_ENDPOINT_URL": "https://127.0.0.1:9000"}, VIRTUAL),
        ({"AWS_ENDPOINT_URL": ONE, "AWS_ENDPOINT_URL_S3": OTHER}, ""),
        ({"AWS_ENDPOINT_URL": ONE}, SERVICES),
        ({}, f"endpoint_url = {ONE}"),
        ({}, f"endpoint_url = {ONE}\n{SERVICES}"),
        ({"AWS_IGNORE_CONFIGURED_ENDPOINT_URLS": "true"}, f"endpoint_url = {ONE}"),
        ({"AWS_ENDPOINT_URL": ONE}, "ignore_configured_endpoint_urls = true"),
    ],
    ids=str,
)
async def test_the_endpoint_is_the_one_that_botocore_chooses(monkeypatch, variables, config):
    """Neither side sends anything."""
    set_variables(monkeypatch, {"AWS_ACCESS_KEY_ID": "dummy", "AWS_SECRET_ACCESS_KEY": "dummy"} | variables)
    at_home(".aws/config", f"[default]\nregion = us-west-2\n{config}")
    for name in ("bucket", "with.dots", "Old_Style"):
        assert (await Buckets({}, "httpx").open(f"s3://{name}", name))._url("key", {}).text == botocores_url(name)


def botocores_url(bucket):
    urls = []

    def answer(request, **_):
        urls.append(request.url)
        raise InterruptedError

    client = botocore.session.Session().create_client("s3")
    client.meta.events.register("request-created", answer)
    with pytest.raises(InterruptedError):
        client.head_object(Bucket=bucket, Key="key")
    return urls[0]


def test_a_process_logs_in_once_for_all_its_calls_and_threads(aws, store, service, tmp_path, monkeypatch):
    def identity(number):
        sync.download("s3://b/a", tmp_path / str(number), store_options={"endpoint": store.url})
        return key_of(store.seen[-1])

    aws("pod")
    with ThreadPoolExecutor(4) as threads:
        assert set(threads.map(identity, range(8))) == {"pod"}
    assert len(service.seen) == 1
    monkeypatch.setenv("AWS_ROLE_ARN", f"{ARN}/next")
    assert identity(8) == "next"


FORKING = """
import os, signal, sys, threading
from cleanstop import sync
options = {"endpoint": sys.argv[1]}
threading.Thread(target=sync.download, args=["s3://b/a", "parent"], kwargs={"store_options": options}).start()
sys.stdin.readline()
if os.fork():
    sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
signal.alarm(20)
sync.download("s3://b/a", "child", store_options=options)
os._exit(0)
"""


def test_a_child_that_is_forked_during_a_login_does_not_wait_for_it(aws, store, service, tmp_path):
    both = threading.Barrier(2, timeout=20)

    def answer(request):
        if len(service.seen) == 1:
            print(file=parent.stdin, flush=True)
        both.wait()
        return as_aws(request)

    aws("pod")
    service.answer = answer
    command = [sys.executable, "-c", FORKING, store.url]
    with subprocess.Popen(command, cwd=tmp_path, stdin=subprocess.PIPE, text=True) as parent:
        assert parent.wait() == 0
    assert [key_of(request) for request in store.seen] == ["pod", "pod"]


async def test_a_login_is_renewed_in_time_and_serves_while_that_fails(aws, fetch, service, monkeypatch):
    aws("pod")
    now = time.time()
    expires = datetime.fromtimestamp(now + 3600, UTC).isoformat()
    service.answer = lambda request: (200, grant("first", request.form["Action"], expires))
    assert key_of(await fetch()) == "first"
    monkeypatch.setattr(time, "time", lambda: now + 3500)
    service.answer = lambda request: error(403, "AccessDenied")
    assert (key_of(await fetch()), len(service.seen)) == ("first", 2)
    monkeypatch.setattr(time, "time", lambda: now + 3550)
    service.answer = as_aws
    assert key_of(await fetch()) == "pod"


@pytest.mark.parametrize(("place", "requests"), [("container", 4), ("instance", 7)])
async def test_a_throttled_aws_service_is_retried_and_asked_once_for_all_files(
    aws, store, service, tmp_path, monkeypatch, place, requests
):
    aws(place)
    monkeypatch.setattr("botocore.utils.ContainerMetadataFetcher.SLEEP_TIME", 0)
    service.answer = lambda request: (429, "") if len(service.seen) <= 3 else as_aws(request)
    urls = [f"s3://b/{number}" for number in range(8)]
    await ingest(urls, tmp_path, store_options={"endpoint": store.url}, retry=QUICK)
    assert {key_of(request) for request in store.seen} == {place}
    assert len(service.seen) <= requests


@pytest.mark.parametrize("scheme", ["s3", "az"])
async def test_without_credentials_the_error_says_how_to_give_them_or_go_without(fetch, monkeypatch, scheme):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(SourceError, match=r"no credentials were found.*--no-sign-request"):
        await fetch(scheme)


@pytest.mark.parametrize(
    ("scheme", "module", "extra"),
    [
        ("s3", "botocore.session", "aws"),
        ("gs", "google.auth.transport.requests", "gcs"),
        ("az", "azure.identity", "azure"),
    ],
)
async def test_a_missing_extra_is_named(fetch, monkeypatch, scheme, module, extra):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(SourceError, match=rf"pip install 'cleanstop\[{extra}\]'"):
        await fetch(scheme)


@pytest.mark.parametrize(("scheme", "name"), [("gs", "GOOGLE_SERVICE_ACCOUNT"), ("az", "AZURE_STORAGE_ACCOUNT_KEY")])
async def test_a_key_in_a_variable_that_is_not_read_is_not_passed_over(fetch, monkeypatch, scheme, name):
    monkeypatch.setenv(name, "hush")
    with pytest.raises(SourceError, match=f"{name} is not read"):
        await fetch(scheme)


@pytest.mark.parametrize("is_async", [False, True])
async def test_a_provider_is_asked_again_when_the_store_says_that_its_credentials_expired(fetch, store, is_async):
    keys = iter(["old", "new"])

    def provide():
        return {"access_key_id": next(keys), "secret_access_key": "s", "expires_at": datetime.now(UTC) + timedelta(1)}

    async def provide_async():
        return provide()

    store.answer = lambda request: key_of(request) == "old" and error(400, "ExpiredToken")
    assert key_of(await fetch(credential_provider=provide_async if is_async else provide)) == "new"


async def test_s3_express_signs_with_a_session(fetch, store):
    store.answer = lambda request: "session" in request.query and (200, grant("ROLE"))
    request = await fetch(s3_express=True, access_key_id="a", secret_access_key="b")
    assert (key_of(request), request.headers["x-amz-s3session-token"]) == ("ROLE", "session")


@pytest.mark.parametrize("on_google", [False, True])
def test_a_google_machines_own_account_is_used(store, service, tmp_path, monkeypatch, on_google):
    """In a process of its own, since google-auth reads these variables as it is imported."""
    about = json.dumps({"email": "default", "scopes": []})
    headers = {"metadata-flavor": "Google", "content-type": "application/json"} if on_google else {}
    service.answer = lambda request: (200, TOKEN if request.path.endswith("/token") else about, headers)
    site = service.url.removeprefix("http://")
    set_variables(monkeypatch, {"GCE_METADATA_HOST": site, "GCE_METADATA_IP": site})
    command = [sys.executable, "-m", "cleanstop", "fetch", "gs://b/a", "--store-option", f"endpoint={store.url}"]
    said = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stderr
    assert [request.headers["authorization"] for request in store.seen] == ["Bearer granted"] * on_google, said
    assert ("no credentials were found" in said) is not on_google


@pytest.mark.parametrize("option", [None, "service_account"])
async def test_a_google_service_account_signs_its_own_token(fetch, service, monkeypatch, option):
    key = trustme.CA(key_type=trustme.KeyType.RSA).private_key_pem.bytes().decode()
    account = {"type": "service_account", "client_email": "me@example.com", "private_key": key}
    path = at_home("key.json", json.dumps(account | {"token_uri": service.url}))
    if not option:
        monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", path)
    token = (await fetch("gs", **{option: path} if option else {})).headers["authorization"]
    claims = json.loads(base64.urlsafe_b64decode(token.split(".")[1] + "=="))
    assert claims["iss"] == "me@example.com" and claims["scope"].endswith("/cloud-platform")
    assert not service.seen


async def test_google_workload_identity_federation_is_asked_once(fetch, service, monkeypatch):
    service.answer = lambda request: (200, TOKEN)
    account = {"type": "external_account", "audience": "pool", "subject_token_type": "jwt", "token_url": service.url}
    account["credential_source"] = {"file": at_home("token", "proof")}
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", at_home("pool.json", json.dumps(account)))
    for _ in range(2):
        assert (await fetch("gs")).headers["authorization"] == "Bearer granted"
    assert [request.form["subject_token"] for request in service.seen] == ["proof"]


@pytest.mark.parametrize("kind", ["auto", "managed_identity"])
async def test_an_azure_managed_identity_is_asked_once(fetch, service, monkeypatch, kind):
    token = {"access_token": "granted", "expires_on": 4 * 10**9, "resource": "https://storage.azure.com"}
    service.answer = lambda request: (200, json.dumps(token), {"content-type": "application/json"})
    set_variables(monkeypatch, {"IDENTITY_ENDPOINT": service.url, "IDENTITY_HEADER": "proof", "AZURE_CLIENT_ID": "me"})
    for _ in range(2):
        assert (await fetch("az", credential_type=kind)).headers["authorization"] == "Bearer granted"
    assert [request.query["client_id"] for request in service.seen] == ["me"]


@pytest.mark.parametrize("kind", ["auto", "workload_identity"])
async def test_an_azure_workload_identity_is_used(fetch, monkeypatch, kind):
    authority = trustme.CA()
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    with mock_store(context) as service:
        service.answer = lambda request: (200, TOKEN, {"content-type": "application/json"})
        monkeypatch.setenv("REQUESTS_CA_BUNDLE", at_home("ca.pem", authority.cert_pem.bytes().decode()))
        monkeypatch.setenv("AZURE_FEDERATED_TOKEN_FILE", at_home("token", "proof"))
        set_variables(
            monkeypatch, {"AZURE_AUTHORITY_HOST": service.url, "AZURE_CLIENT_ID": "i", "AZURE_TENANT_ID": "t"}
        )
        assert (await fetch("az", credential_type=kind)).headers["authorization"] == "Bearer granted"
    assert service.seen[-1].form["client_assertion"] == "proof"


async def test_the_login_of_the_azure_cli_is_used(fetch, monkeypatch):
    os.chmod(at_home("bin/az", """#!/bin/sh\necho '{"accessToken": "mine", "expires_on": 4000000000}'"""), 0o700)
    monkeypatch.setenv("PATH", str(Path.home() / "bin"))
    assert (await fetch("az", use_azure_cli=True)).headers["authorization"] == "Bearer mine"


async def test_an_azure_connection_string_gives_the_endpoint_and_the_signature(fetch, store, monkeypatch):
    monkeypatch.setenv(
        "AZURE_STORAGE_CONNECTION_STRING", f"BlobEndpoint={store.url};SharedAccessSignature=sv=1&sig=a%2Bb="
    )
    assert (await fetch("az", endpoint=None, account_name=None)).query == {"sv": "1", "sig": "a+b="}
