"""How credentials are found. The search may end at a metadata address, so these run only where there is no network."""

import base64
import hashlib
import json
import os
import socket
import sys
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest
import trustme
from support.cloud_mock import error, mock_store
from support.ingestion import QUICK

from cleanstop import SourceError, download, ingest

LATER = "2999-01-01T00:00:00Z"
ROLE = {"AccessKeyId": "ROLE", "SecretAccessKey": "hush", "Token": "session", "Expiration": LATER}
STS = (
    "<AssumeRoleResponse><AssumeRoleResult><Credentials><AccessKeyId>ROLE</AccessKeyId><SecretAccessKey>hush"
    f"</SecretAccessKey><SessionToken>session</SessionToken><Expiration>{LATER}</Expiration></Credentials>"
    "</AssumeRoleResult></AssumeRoleResponse>"
)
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
    with pytest.raises(SourceError, match="pip install boto3"):
        await fetch(profile="sso")
    with pytest.raises(SourceError, match="profile 'typo'"):
        await fetch(profile="typo")


async def test_an_sso_login_is_used_and_a_missing_one_is_named(fetch, service, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL_SSO", service.url)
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


async def test_a_profile_may_assume_a_role(fetch, service, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL_STS", service.url)
    at_home(".aws/credentials", "[base]\naws_access_key_id = a\naws_secret_access_key = b\n")
    at_home(
        ".aws/config", "[default]\nregion = us-east-1\nsource_profile = base\nrole_arn = arn:aws:iam::1:role/reader\n"
    )
    service.answer = lambda request: (200, STS)
    assert key_of(await fetch()) == "ROLE"


@pytest.mark.parametrize("kind", ["instance", "container", "web identity"])
async def test_a_throttled_aws_service_is_retried_and_asked_once_for_all_files(store, service, tmp_path, kind):
    def answer(request):
        if len(service.seen) <= 2:
            return error(400, "Throttling") if kind == "web identity" else (429, "")
        if request.method == "POST":
            return (200, STS) if request.form["WebIdentityToken"] == "proof" else (403, "")
        if request.path.endswith(("/token", "/security-credentials/")):
            return 200, "proof"
        return (200, json.dumps(ROLE)) if "proof" in request.headers.values() else (401, "")

    service.answer, file = answer, at_home("token", "proof\n")
    options = {
        "instance": {"metadata_endpoint": service.url},
        "container": {"container_credentials_full_uri": service.url, "container_authorization_token_file": file},
        "web identity": {"sts_endpoint": service.url, "web_identity_token_file": file, "role_arn": "role"},
    }[kind]
    urls = [f"s3://b/{number}" for number in range(8)]
    await ingest(urls, tmp_path, store_options=options | {"endpoint": store.url}, retry=QUICK)
    assert {(key_of(each), each.headers["x-amz-security-token"]) for each in store.seen} == {("ROLE", "session")}
    assert len(service.seen) == (5 if kind == "instance" else 3)


@pytest.mark.parametrize("scheme", ["s3", "gs", "az"])
async def test_without_credentials_the_error_says_how_to_give_them_or_go_without(fetch, service, monkeypatch, scheme):
    service.answer = lambda request: (404, "")
    monkeypatch.setenv("AWS_METADATA_ENDPOINT", service.url)
    monkeypatch.setenv("GCE_METADATA_HOST", service.url.removeprefix("http://"))
    monkeypatch.setenv("AZURE_USE_AZURE_CLI", "true")
    monkeypatch.setenv("PATH", "")
    with pytest.raises(SourceError, match=r"no credentials were found.*(skip_signature|--no-sign-request)"):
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
    store.answer = lambda request: "session" in request.query and (200, STS)
    request = await fetch(s3_express=True, access_key_id="a", secret_access_key="b")
    assert (key_of(request), request.headers["x-amz-s3session-token"]) == ("ROLE", "session")


@pytest.mark.parametrize("kind", ["gcloud", "gce", "client_secret", "workload_identity", "managed_identity"])
async def test_a_throttled_token_service_is_retried(fetch, service, monkeypatch, kind):
    service.answer = lambda request: (200, TOKEN) if len(service.seen) > 2 else (429, "")
    monkeypatch.setenv("GCE_METADATA_HOST", service.url.removeprefix("http://"))
    if kind == "gcloud":
        user = {"type": "authorized_user", "client_id": "i", "client_secret": "s", "refresh_token": "r"}
        at_home(".config/gcloud/application_default_credentials.json", json.dumps(user | {"token_uri": service.url}))
    if kind in ("gcloud", "gce"):
        request = await fetch("gs")
    else:
        options = {"authority_host": service.url, "msi_endpoint": service.url, "client_id": "i", "tenant_id": "t"}
        options |= {"client_secret": "s", "federated_token_file": at_home("token", "proof")}
        request = await fetch("az", credential_type=kind, **options)
    assert request.headers["authorization"] == "Bearer granted"
    grants = {
        "gcloud": "refresh_token",
        "client_secret": "client_credentials",
        "workload_identity": "client_credentials",
    }
    assert service.seen[-1].form.get("grant_type") == grants.get(kind)


async def test_a_google_service_account_signs_its_own_token(fetch, monkeypatch):
    key = trustme.CA(key_type=trustme.KeyType.RSA).private_key_pem.bytes().decode()
    account = json.dumps({"type": "service_account", "client_email": "me@example.com", "private_key": key})
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", at_home("key.json", account))
    claims = json.loads(base64.urlsafe_b64decode((await fetch("gs")).headers["authorization"].split(".")[1] + "=="))
    assert claims["iss"] == "me@example.com" and claims["scope"].endswith("/cloud-platform")
    monkeypatch.setitem(sys.modules, "google.auth.jwt", None)
    with pytest.raises(ImportError, match=r"pip install 'cleanstop\[cloud\]'"):
        await fetch("gs")


async def test_google_workload_identity_federation_goes_through_google_auth(fetch, service):
    service.answer = lambda request: (200, TOKEN)
    account = {"type": "external_account", "audience": "pool", "subject_token_type": "jwt", "token_url": service.url}
    account["credential_source"] = {"file": at_home("token", "proof")}
    assert (await fetch("gs", service_account_key=json.dumps(account))).headers["authorization"] == "Bearer granted"


async def test_the_login_of_the_azure_cli_is_used(fetch, monkeypatch):
    os.chmod(at_home("bin/az", """#!/bin/sh\necho '{"accessToken": "mine", "expires_on": 4000000000}'"""), 0o700)
    monkeypatch.setenv("PATH", str(Path.home() / "bin"))
    assert (await fetch("az", use_azure_cli=True)).headers["authorization"] == "Bearer mine"


async def test_an_azure_connection_string_gives_the_endpoint_and_the_signature(fetch, store, monkeypatch):
    monkeypatch.setenv(
        "AZURE_STORAGE_CONNECTION_STRING", f"BlobEndpoint={store.url};SharedAccessSignature=sv=1&sig=a%2Bb="
    )
    assert (await fetch("az", endpoint=None, account_name=None)).query == {"sv": "1", "sig": "a+b="}
