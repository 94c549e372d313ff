"""Samples of all that cleanstop stores. With an earlier version on the path, this script prints what that one writes:

PYTHONPATH=OLD/src python tests/stored/samples.py > tests/stored/COMMIT.json
"""

import asyncio
import hashlib
import json
import os
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import httpx

import cleanstop
from cleanstop import Source, SourceError, retrying
from cleanstop.testing import Fault, FlakyServer

CONTENT = b"0123456789" * 30
CHECKSUM = "sha256:" + hashlib.sha256(CONTENT).hexdigest()
KEPT = 120
FILES = {"a.txt": b"alpha", "sub/b.txt": b"beta"}

_DIES = """
import asyncio, os, cleanstop

async def main():
    async with cleanstop.temp_file(dir=".", suffix=".csv"), cleanstop.atomic_dir("new") as folder:
        (folder / "part").write_text("x")
        os._exit(0)

asyncio.run(main())
"""


async def fetch(server, folder, checksum=None):
    """A record holds a hash of its URL, so the URL has no port, and the client sends it to the server's."""

    class ToServer(httpx.AsyncHTTPTransport):
        async def handle_async_request(self, request):
            request.url = httpx.URL(server.url("f.bin"))
            return await super().handle_async_request(request)

    async with httpx.AsyncClient(transport=ToServer()) as client:
        source, once = Source("http://127.0.0.1/f.bin", checksum=checksum), retrying(attempts=1)
        await cleanstop.download(source, folder / "f.bin", client=client, keep_partial=True, retry=once)


def _partial(folder, checksum=None):
    with FlakyServer({"f.bin": CONTENT}) as server, suppress(SourceError):
        server.script("f.bin", Fault(cut_after=KEPT))
        server.always("f.bin", Fault(status=404))
        asyncio.run(fetch(server, folder, checksum))


def _manifest(folder):
    with FlakyServer(FILES) as server, tempfile.TemporaryDirectory() as out:
        command = ["fetch", "-q", *FILES, "--base-url", server.url(), "-o", out, "--write-manifest", folder / "lock"]
        subprocess.run([sys.executable, "-m", "cleanstop", *command], check=True)


def _upload(folder):
    with tempfile.TemporaryDirectory() as source:
        for name, data in FILES.items():
            os.makedirs(Path(source, name).parent, exist_ok=True)
            Path(source, name).write_bytes(data)
        asyncio.run(cleanstop.upload(source, folder.as_uri() + "/", marker="DONE"))


def _written_by(write):
    with tempfile.TemporaryDirectory() as name:
        write(folder := Path(name))
        paths = sorted(path for path in folder.rglob("*") if path.is_file())
        return {path.relative_to(folder).as_posix(): path.read_bytes().decode() for path in paths}


if __name__ == "__main__":
    stored = {
        "partial": _written_by(_partial),
        "partial with a checksum": _written_by(lambda folder: _partial(folder, checksum=CHECKSUM)),
        "leftovers": _written_by(lambda folder: subprocess.run([sys.executable, "-c", _DIES], cwd=folder, check=True)),
        "manifest": _written_by(_manifest),
        "upload": _written_by(_upload),
    }
    print(json.dumps(stored, indent=2))
