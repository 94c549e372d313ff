import os
import uuid

import pytest
from support.cloud import large
from support.cloud_proxy import proxying
from support.cloud_servers import Bucket, azurite, minio, seaweedfs
from support.ingestion import QUICK


@pytest.fixture(autouse=True)
def _no_real_account(monkeypatch, tmp_path_factory):
    for name in list(os.environ):
        if name.startswith(("AWS_", "AZURE_", "GOOGLE_", "CLOUDSDK_", "IDENTITY_", "STORAGE_EMULATOR")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("AZURE_POD_IDENTITY_AUTHORITY_HOST", "http://127.0.0.1:1")
    monkeypatch.setenv("HOME", str(tmp_path_factory.mktemp("home")))


@pytest.fixture(scope="session")
def seaweedfs_port(tmp_path_factory):
    with seaweedfs(tmp_path_factory.mktemp("weed")) as port:
        yield port


@pytest.fixture(scope="session")
def minio_port(tmp_path_factory):
    with minio(tmp_path_factory.mktemp("minio")) as port:
        yield port


@pytest.fixture(scope="session")
def container(tmp_path_factory):
    with azurite(tmp_path_factory.mktemp("azurite")) as found:
        yield found


@pytest.fixture
def s3_port(request):
    """SeaweedFS's, unless `on_each_s3_server` chooses."""
    return request.getfixturevalue(getattr(request, "param", "seaweedfs") + "_port")


@pytest.fixture
def bucket(s3_port):
    bucket = Bucket(s3_port, uuid.uuid4().hex)
    bucket.call("PUT")
    return bucket


@pytest.fixture
def proxy(s3_port):
    with proxying(s3_port) as proxy:
        yield proxy


@pytest.fixture
def via(bucket, proxy):
    """The keywords for a run through the proxy."""
    return {"store_options": bucket.options(proxy.port), "retry": QUICK}


@pytest.fixture
def big(tmp_path):
    (path := tmp_path / "big").write_bytes(large())
    return path
