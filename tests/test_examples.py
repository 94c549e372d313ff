import asyncio
import gzip
import os
import runpy
import subprocess
import sys
from contextlib import asynccontextmanager
from pathlib import Path

import pytest
from aiohttp.test_utils import TestClient, TestServer
from support import names_under
from support.ingestion import contents, noise

from cleanstop.testing import Fault, FlakyServer

EXAMPLES = Path(__file__).parents[1] / "examples"
ROWS = b"id,text\n" + b"".join(b"%d,%s\n" % (n, noise(20, n).hex().encode()) for n in range(20_000))


def run(name, *arguments, **env):
    command = [sys.executable, "-W", "error", EXAMPLES / name, *arguments]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | env)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


def test_own_client_keeps_its_token_from_a_redirect(server, tmp_path):
    with FlakyServer({"f": b"data"}) as elsewhere:
        server.always("f", Fault(redirect=elsewhere.url("f")))
        assert "1 done" in run("own_client.py", tmp_path, server.url("f"), TOKEN="t0ken")
    assert server.requests[0].headers["authorization"] == "Bearer t0ken"
    assert "authorization" not in elsewhere.requests[0].headers
    assert contents(tmp_path) == {"f": b"data"}


def test_as_they_land(server, tmp_path):
    for number in range(6):
        server.put(f"{number}.txt.gz", gzip.compress(b"line\n" * number))
    printed = run("as_they_land.py", tmp_path, *map(server.url, server.files))
    assert sorted(printed.splitlines()) == [f"{number}.txt {number} lines" for number in range(6)]
    assert names_under(tmp_path) == []


@asynccontextmanager
async def job(server, folder, epochs=1, **options):
    """Start a job, and give its client and a way to wait for a state."""
    server.put("rows.csv.gz", gzip.compress(ROWS))
    app = runpy.run_path(str(EXAMPLES / "training_service.py"))["make_app"](folder, shard_bytes=100_000, **options)
    async with TestClient(TestServer(app)) as client:
        await client.post("/jobs", json={"url": server.url("rows.csv.gz"), "epochs": epochs})

        async def until(reached):
            while not reached(status := await (await client.get("/jobs/1")).json()):
                assert status["state"] != "failed", status
                await asyncio.sleep(0.01)
            return status

        yield client, until


async def test_the_service_trains_on_every_row_and_removes_its_shards(server, tmp_path):
    server.script("rows.csv.gz", Fault(cut_after=100_000))
    async with job(server, tmp_path) as (_, until):
        status = await until(lambda status: status["state"] == "done")
        assert (status["rows"], status["shards"], names_under(tmp_path)) == (20_000, 10, [])


@pytest.mark.parametrize("state", ["splitting", "training"])
async def test_the_service_cancels_a_job_and_removes_its_shards(server, tmp_path, state):
    server.always("rows.csv.gz", Fault(stall_after=300_000) if state == "splitting" else None)
    async with job(server, tmp_path, epochs=10**9) as (client, until):
        await until(lambda status: status["shards"] and status["state"] == state)
        assert names_under(tmp_path)
        assert (await (await client.post("/jobs/1/cancel")).json())["state"] == "cancelled"
        assert names_under(tmp_path) == []


async def test_the_service_stops_a_job_at_its_quota(server, tmp_path):
    async with job(server, tmp_path, quota="300kB") as (_, until):
        assert "quota" in (await until(lambda status: status["state"] == "failed"))["error"]
        assert names_under(tmp_path) == []
