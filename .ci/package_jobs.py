"""Run the main job of an installed cleanstop, or of its extras: package_jobs.py JOB...

bed-package.sh starts this in an empty folder, which is also HOME, with no network but loopback.
"""

import asyncio
import importlib.metadata
import json
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import cleanstop
from cleanstop import sync
from cleanstop.testing import Fault, FlakyServer

DATA = b"id,label\n1,cat\n" * 1000


def fetch(source, name, **options):
    sync.download(source, name, **options)
    return Path(name).read_bytes()


def fetch_after_a_cut(name, **options):
    with FlakyServer({name: DATA}) as server:
        server.script(name, Fault(cut_after=100))
        assert fetch(server.url(name), name, **options) == DATA
        assert len(server.requests) == 2


def core():
    package = Path(cleanstop.__file__).parent
    assert package.is_relative_to(sys.prefix)
    assert (package / "py.typed").exists()
    assert cleanstop.__version__ == importlib.metadata.version("cleanstop")
    assert subprocess.check_output(["cleanstop", "--version"], text=True) == f"cleanstop {cleanstop.__version__}\n"
    for name in cleanstop.__all__:
        getattr(cleanstop, name)

    async def write():
        async with cleanstop.atomic_write("answer.txt", "w") as file:
            await file.write(await cleanstop.run_in_process(lambda: "42"))
        async with cleanstop.fs.open("answer.txt") as file:
            assert await file.read() == "42"

    asyncio.run(write())
    fetch_after_a_cut("core.csv", engine="httpx", progress=True)
    with FlakyServer({"command.csv": DATA}) as server:
        subprocess.run(["cleanstop", "fetch", "--quiet", server.url("command.csv"), "-o", "fetched"], check=True)
    assert Path("fetched/command.csv").read_bytes() == DATA


def demo():
    done = subprocess.run(["cleanstop", "demo"], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def authorization(scheme, **options):
    """What a request to a bucket is signed with."""
    with FlakyServer({"bucket/a.csv": DATA}) as server:
        options["endpoint"] = server.url("")
        assert fetch(f"{scheme}://bucket/a.csv", f"{scheme}.csv", store_options=options) == DATA
        return server.requests[-1].headers["authorization"]


def aws():
    Path("keys.json").write_text(json.dumps({"Version": 1, "AccessKeyId": "dummy", "SecretAccessKey": "dummy"}))
    Path(".aws").mkdir()
    Path(".aws/config").write_text("[profile process]\ncredential_process = cat keys.json\n")
    assert "Credential=dummy/" in authorization("s3", region="us-east-1", profile="process")


def azure():
    program = Path("bin/az").absolute()
    program.parent.mkdir()
    program.write_text("""#!/bin/sh\necho '{"accessToken": "dummy", "expires_on": 4000000000}'""")
    program.chmod(0o700)
    os.environ["PATH"] = f"{program.parent}:{os.environ['PATH']}"
    assert authorization("az", use_azure_cli=True) == "Bearer dummy"


def gcs():
    key = subprocess.check_output(["openssl", "genpkey", "-algorithm", "RSA"], text=True, stderr=subprocess.DEVNULL)
    account = {"type": "service_account", "client_email": "dummy@localhost", "private_key": key}
    assert authorization("gs", service_account_key=json.dumps(account)).startswith("Bearer ey")


def codecs():
    import inflate64
    import xxhash

    Path("plain").write_bytes(DATA)
    for codec, suffix in {"zstd": ".zst", "brotli": ".br", "snappy": ".sz"}.items():
        assert len(fetch("plain", f"packed{suffix}", compress=codec)) < len(DATA)
        assert fetch(f"packed{suffix}", codec, decompress=codec) == DATA
    assert fetch(cleanstop.Source("plain", checksum=f"xxh3_64:{xxhash.xxh3_64_hexdigest(DATA)}"), "hashed") == DATA

    # zipfile cannot write Deflate64, so the member is stored, and then described as what it is.
    deflater = inflate64.Deflater()
    with zipfile.ZipFile("deflate64.zip", "w") as archive:
        archive.writestr("a.csv", deflater.deflate(DATA) + deflater.flush())
        member = archive.getinfo("a.csv")
        member.compress_type, member.file_size, member.CRC = 9, len(DATA), zipfile.crc32(DATA)
    sync.download("deflate64.zip", "extracted", extract=True)
    assert Path("extracted/a.csv").read_bytes() == DATA


def fast():
    fetch_after_a_cut("fast.csv", engine="fast")


def fsspec():
    from fsspec import filesystem

    from cleanstop.integrations.fsspec import LocalFileSystem, install

    filesystem("memory").pipe("/folder/a.csv", DATA)
    sync.ingest(["memory://folder/"], "from-memory")
    assert Path("from-memory/a.csv").read_bytes() == DATA

    install()
    local = filesystem("file")
    assert isinstance(local, LocalFileSystem)
    with local.transaction:
        with local.open("first.ckpt", "wb") as file:
            file.write(DATA)
        assert not os.path.exists("first.ckpt")
    local.mv("first.ckpt", "last.ckpt")
    assert local.cat("last.ckpt") == DATA
    local.rm("last.ckpt")
    assert not os.path.exists("last.ckpt")


def otel():
    from unittest import mock

    from opentelemetry import metrics

    from cleanstop.integrations.otel import instrument, uninstrument

    provider = mock.create_autospec(metrics.MeterProvider, instance=True)  # the extra brings the API, and no SDK
    meter = provider.get_meter.return_value = mock.create_autospec(metrics.Meter, instance=True)
    counter = meter.create_counter.return_value = mock.create_autospec(metrics.Counter, instance=True)
    instrument(meter_provider=provider)
    fetch_after_a_cut("otel.csv")
    uninstrument()
    counter.add.assert_any_call(len(DATA))


def ray():
    """bed-ray.sh runs it on a cluster."""
    from cleanstop.integrations.ray import ingest

    assert callable(ingest)


def redis():
    command = ["redis-server", "--bind", "127.0.0.1", "--port", "6379", "--save", ""]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            assert any("Ready to accept connections" in line for line in server.stdout)
            one, other = (cleanstop.RateLimiter(2, 3600, shared="redis://127.0.0.1:6379", name="api") for _ in "ab")
            assert one.try_acquire(2)
            assert not other.try_acquire()
        finally:
            server.terminate()


if __name__ == "__main__":
    for job in sys.argv[1:]:
        globals()[job]()
