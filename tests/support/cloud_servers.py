"""Real object stores on loopback, and requests to them that owe nothing to the code under test."""

import base64
import hashlib
import hmac
import http.client
import json
import os
import re
import socket
import subprocess
import time
from contextlib import ExitStack, closing, contextmanager, suppress
from email.utils import formatdate
from urllib.parse import quote, urlencode

import pytest

KEY, READER, SECRET = "test", "reader", "testsecret"
AZURE_SECRET = base64.b64encode(SECRET.encode()).decode()

on_each_s3_server = pytest.mark.parametrize("s3_port", ["seaweedfs", "minio"], indirect=True)


def request(port, method, target, headers=None, body=None):
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=60)) as connection:
        connection.request(method, target, body, headers or {})
        reply = connection.getresponse()
        return reply.status, reply.getheaders(), reply.read()


def program(variable):
    if not os.environ.get(variable):
        pytest.skip(f"testbed: {variable} names no program; .ci/bed-cloud.sh installs one")
    return os.environ[variable]


def free_ports(count):
    """SeaweedFS also takes each port + 10000. Both stay below those that the system hands to clients."""
    found = []
    with ExitStack() as held:
        for port in range(11000 + os.getpid() % 500 * 10, 22000):
            with suppress(OSError):
                for each in (port, port + 10000):
                    held.enter_context(socket.socket()).bind(("127.0.0.1", each))
                found.append(port)
            if len(found) == count:
                break
    return found


@contextmanager
def serving(command, folder, ready, **environment):
    """Run `command`, and wait until `ready()` no longer raises."""
    environment |= {"HOME": str(folder), "PATH": os.environ["PATH"], "AWS_EC2_METADATA_DISABLED": "true"}
    log = folder / "log"
    with log.open("wb") as out, subprocess.Popen(command, cwd=folder, env=environment, stdout=out, stderr=out) as child:
        try:
            deadline = time.monotonic() + 90
            while True:
                try:
                    ready()
                    break
                except (OSError, AssertionError):
                    assert child.poll() is None and time.monotonic() < deadline, log.read_text()[-2000:]
                    time.sleep(0.1)
            yield
        finally:
            child.kill()


class Bucket:
    """An S3 bucket."""

    def __init__(self, port, name):
        self.port, self.name = port, name

    def url(self, key=""):
        return f"s3://{self.name}/{key}"

    def options(self, port=None, **more):
        endpoint = f"http://127.0.0.1:{port or self.port}"
        return {"endpoint": endpoint, "region": "us-east-1", "access_key_id": KEY, "secret_access_key": SECRET} | more

    def environment(self):
        """The same as `options`, for a program that takes none."""
        names = {"endpoint": "ENDPOINT_URL"}
        return {f"AWS_{names.get(name, name.upper())}": value for name, value in self.options().items()}

    def call(self, method, key="", query="", body=b""):
        path, stamp = (
            quote(f"/{self.name}/{key}" if key else f"/{self.name}"),
            time.strftime("%Y%m%dT%H%M%SZ", time.gmtime()),
        )
        digest, scope = hashlib.sha256(body).hexdigest(), f"{stamp[:8]}/us-east-1/s3/aws4_request"
        headers = {"host": f"127.0.0.1:{self.port}", "x-amz-content-sha256": digest, "x-amz-date": stamp}
        signed = ";".join(headers)
        canonical = "\n".join([method, path, query, *map(":".join, headers.items()), "", signed, digest])
        text = "\n".join(["AWS4-HMAC-SHA256", stamp, scope, hashlib.sha256(canonical.encode()).hexdigest()])
        proof = f"AWS4{SECRET}".encode()
        for part in [*scope.split("/"), text]:
            proof = hmac.digest(proof, part.encode(), "sha256")
        headers["authorization"] = (
            f"AWS4-HMAC-SHA256 Credential={KEY}/{scope}, SignedHeaders={signed}, Signature={proof.hex()}"
        )
        status, _, content = request(self.port, method, f"{path}?{query}" if query else path, headers, body)
        assert status < 300, (status, content)
        return content

    def put(self, key, content):
        self.call("PUT", key, body=content)

    def get(self, key):
        return self.call("GET", key)

    def names(self, prefix=""):
        listing = self.call("GET", query=f"list-type=2&prefix={quote(prefix, safe='')}")
        return sorted(re.findall("<Key>([^<]*)", listing.decode()))

    def uploads(self):
        """The ids of its unfinished multipart uploads."""
        return re.findall("<UploadId>([^<]*)", self.call("GET", query="uploads=").decode())


class Container:
    """An Azure container, with the calls of a `Bucket`."""

    def __init__(self, port):
        self.port = port

    def url(self, key=""):
        return f"az://box/{key}"

    def options(self):
        return {"endpoint": f"http://127.0.0.1:{self.port}/{KEY}", "account_name": KEY, "account_key": AZURE_SECRET}

    def call(self, method, key="", body=b"", **query):
        path = quote(f"/{KEY}/box/{key}".removesuffix("/"))
        headers = {"x-ms-blob-type": "BlockBlob", "x-ms-date": formatdate(usegmt=True), "x-ms-version": "2021-08-06"}
        standard = ["", "", str(len(body) or ""), *[""] * 8]
        lines = [method, *standard, *map(":".join, headers.items()), f"/{KEY}{path}"]
        lines += map(":".join, sorted(query.items()))
        proof = base64.b64encode(hmac.digest(SECRET.encode(), "\n".join(lines).encode(), "sha256")).decode()
        headers["authorization"] = f"SharedKey {KEY}:{proof}"
        status, _, content = request(self.port, method, f"{path}?{urlencode(query)}", headers, body)
        assert status < 300, (status, content)
        return content

    def put(self, key, content):
        self.call("PUT", key, content)

    def get(self, key):
        return self.call("GET", key)

    def names(self, prefix):
        listing = self.call("GET", restype="container", comp="list", prefix=prefix)
        return sorted(re.findall("<Name>([^<]*)", listing.decode()))


@contextmanager
def seaweedfs(folder):
    """Yields the port of its S3 interface."""
    weed, (master, volume, filer, s3) = program("CLEANSTOP_TEST_WEED"), free_ports(4)
    rights = {KEY: ["Admin", "Read", "Write", "List"], READER: ["Read", "List"]}
    identities = [
        {"name": key, "credentials": [{"accessKey": key, "secretKey": SECRET}], "actions": actions}
        for key, actions in rights.items()
    ]
    (folder / "s3.json").write_text(json.dumps({"identities": identities}))
    flags = (
        f"-dir=. -ip=127.0.0.1 -ip.bind=127.0.0.1 -master.telemetry=false -master.peers=none "
        f"-master.port={master} -volume.port={volume} "
        f"-filer.port={filer} -master.volumeSizeLimitMB=1024 -volume.max=1000 -filer.localSocket=f.sock "
        f"-s3 -s3.port={s3} -s3.port.iceberg=0 -s3.localSocket=s.sock -s3.config=s3.json"
    )
    with serving([weed, "server", *flags.split()], folder, lambda: Bucket(s3, "ready").put("probe", bytes(1 << 20))):
        yield s3


@contextmanager
def minio(folder):
    """Yields its port. It is stricter than SeaweedFS about signatures, conditions and parts."""
    server, (port,) = program("CLEANSTOP_TEST_MINIO"), free_ports(1)
    command = [server, "server", "--quiet", "--address", f"127.0.0.1:{port}", "data"]
    settings = {"MINIO_ROOT_USER": KEY, "MINIO_ROOT_PASSWORD": SECRET, "MINIO_BROWSER": "off", "MINIO_UPDATE": "off"}
    with serving(command, folder, lambda: Bucket(port, "ready").call("PUT"), **settings):
        yield port


@contextmanager
def azurite(folder):
    """Yields a `Container`."""
    blob, (port,) = program("CLEANSTOP_TEST_AZURITE"), free_ports(1)
    container = Container(port)

    def create():
        container.call("PUT", restype="container")

    flags = f"--blobHost 127.0.0.1 --blobPort {port} --disableTelemetry --inMemoryPersistence --skipApiVersionCheck"
    with serving([blob, *flags.split()], folder, create, AZURITE_ACCOUNTS=f"{KEY}:{AZURE_SECRET}"):
        yield container
