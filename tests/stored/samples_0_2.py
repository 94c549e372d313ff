"""Samples of what version 0.2.0 began to store. With that version on the path, this script prints what it writes:

PYTHONPATH=OLD/src:OLD/tests:tests python tests/stored/samples_0_2.py > tests/stored/7adba04.json
PYTHONPATH=OLD/src:OLD/tests python tests/stored/samples_0_2.py torch > tests/stored/7adba04-torch.json

The second needs torch. Run it where loopback is the only network.
"""

import asyncio
import base64
import gzip
import hashlib
import json
import os
import sys
import tempfile
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import httpx
from contract.store import serving
from support.cloud import large
from support.cloud_memory import memory_store
from support.cloud_mock import mock_store

import cleanstop
from cleanstop import Cache, IngestError, Source

FILES = {"plain.txt": b"alpha", "summed.txt": b"beta", "packed.txt.gz": gzip.compress(b"gamma", mtime=0)}
FETCHED = {"plain.txt": b"alpha", "summed.txt": b"beta", "packed.txt": b"gamma"}
# What is stored holds a hash of the URL, so the URL has no port. The client sends it to the server's.
SOURCES = [
    Source("http://127.0.0.1/plain.txt"),
    Source("http://127.0.0.1/summed.txt", checksum="sha256:" + hashlib.sha256(b"beta").hexdigest()),
    Source("http://127.0.0.1/packed.txt.gz"),
]
# The name of a kept upload's record is a hash of the file's path, so the path is the same on every machine.
UPLOADED = Path("/tmp/cleanstop-stored-upload/large.bin")
DATE = "Mon, 01 Jan 2024 00:00:00 GMT"


@asynccontextmanager
async def origin(tag="1"):
    """A client for `SOURCES`. With another `tag`, they have all changed. The server counts the bodies it offers."""

    def answer(request):
        headers = {"etag": f'"{tag}"', "last-modified": DATE}
        if request.headers.get("if-none-match") == headers["etag"]:
            return 304, b"", headers
        if request.method == "GET":
            client.bodies += 1
        return 200, FILES[request.path[1:]], headers

    class ToServer(httpx.AsyncHTTPTransport):
        async def handle_async_request(self, request):
            url = request.url.copy_with(port=server.server_port)
            return await super().handle_async_request(httpx.Request(request.method, url, headers=request.headers))

    with mock_store() as server:
        server.answer = answer
        async with httpx.AsyncClient(transport=ToServer(verify=False)) as client:
            client.bodies = 0
            yield client


async def fetch(client, dest, **options):
    return await cleanstop.ingest(SOURCES, dest, client=client, decompress=True, **options)


def snapshot(folder):
    files = {}
    for path in sorted(folder.rglob("*")):
        if path.is_file():
            info = path.stat()
            file = {"base64": base64.b64encode(path.read_bytes()).decode(), "mtime_ns": info.st_mtime_ns}
            file["mode"] = info.st_mode & 0o777
            with suppress(OSError):
                file["record"] = os.getxattr(path, "user.cleanstop").decode()
            files[path.relative_to(folder).as_posix()] = file
    return files


def restore(files, folder, *, records=False):
    for name, file in files.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(base64.b64decode(file["base64"]))
        if records:
            os.setxattr(path, "user.cleanstop", file["record"].encode())
        os.utime(path, ns=(file["mtime_ns"], file["mtime_ns"]))
        path.chmod(file["mode"])


async def _records(folder):
    async with origin() as client:
        await fetch(client, folder)
    return snapshot(folder)


async def _cache(folder):
    async with origin() as client:
        await fetch(client, folder / "out", cache=Cache(folder / "cache"))
    return snapshot(folder / "cache")


async def _checkpoints(folder):
    async with cleanstop.checkpoints(folder) as run:
        for step, loss in (1, 0.25), (2, 0.75), (3, 0.5):
            async with run.save(step, metrics={"loss": loss}) as saving:
                (saving / "rank 0").mkdir()
                (saving / "rank 0" / "state.txt").write_text(f"step {step}")
    return snapshot(folder)


async def _bucket_checkpoints(folder):
    with serving(pause=lambda: None) as store:
        for step, loss in (1, 0.25), (2, 0.75), (3, 0.5):  # a job for each, so that all are uploaded
            run = cleanstop.checkpoints(folder, remote="s3://bucket/run", store_options=options_for(store))
            async with run as opened, opened.save(step, metrics={"loss": loss}) as saving:
                (saving / "rank 0").mkdir()
                (saving / "rank 0" / "state.txt").write_text(f"step {step}")
    return {"dir": snapshot(folder), "objects": {key: content.decode() for key, content in store.objects.items()}}


def options_for(store):
    return {"endpoint": store.url, "region": "us-east-1", "access_key_id": "dummy", "secret_access_key": "dummy"}


async def _objects(folder):
    (folder / "uploaded.txt").write_bytes(b"delta")
    with memory_store() as store:
        options = store.options("s3")
        async with origin() as client:
            await fetch(client, "s3://bucket/", store_options=options)
        await cleanstop.upload(folder / "uploaded.txt", "s3://bucket/uploaded.txt", store_options=options)
    return {key: {"text": data.decode(), "metadata": metadata} for key, (data, metadata) in store.objects.items()}


async def _kept_upload(folder):
    os.environ["XDG_STATE_HOME"] = str(folder)
    UPLOADED.parent.mkdir(exist_ok=True)
    UPLOADED.write_bytes(large())
    with memory_store() as store, suppress(IngestError):
        store.faults["complete"].append(403)
        await cleanstop.upload(UPLOADED, "s3://bucket/large.bin", keep_partial=True, store_options=store.options("s3"))
    UPLOADED.unlink()
    UPLOADED.parent.rmdir()
    [upload_id] = store.begun
    parts = [{"size": len(data), "md5": hashlib.md5(data).hexdigest()} for _, data in sorted(store.parts.items())]
    return {"state": snapshot(folder), "id": upload_id, "parts": parts}


async def _distributed_checkpoint(folder):
    from support import torch_jobs

    torch_jobs.saves(0, folder, 7)
    return snapshot(folder)


def _written_by(write):
    with tempfile.TemporaryDirectory() as folder:
        return asyncio.run(write(Path(folder)))


if __name__ == "__main__":
    writers = [_records, _cache, _checkpoints, _bucket_checkpoints, _objects, _kept_upload]
    if sys.argv[1:] == ["torch"]:
        writers = [_distributed_checkpoint]
    print(json.dumps({write.__name__[1:]: _written_by(write) for write in writers}, indent=2))
