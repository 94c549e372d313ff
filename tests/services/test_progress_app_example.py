"""examples/progress_app.py under uvicorn."""

import json
import os
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import httpx
import pytest
from support.ingestion import contents, noise
from support.shared_limits import until

from cleanstop.testing import Fault

for package in ("fastapi", "uvicorn"):
    pytest.importorskip(package, reason=f"testbed: {package} is not installed; .ci/bed-services.sh installs it")

EXAMPLES = Path(__file__).parents[2] / "examples"
FILES = {"a": noise(1000), "b": noise(500_000)}


@pytest.fixture
def client(server, tmp_path):
    for name, content in FILES.items():
        server.put(name, content)
    (tmp_path / "urls.txt").write_text("\n".join(map(server.url, FILES)))
    env = os.environ | {"MANIFEST": str(tmp_path / "urls.txt"), "DEST": str(tmp_path / "data")}
    log = tmp_path / "log"
    with socket.create_server(("127.0.0.1", 0)) as listener, log.open("w") as output:
        options = ["--app-dir", EXAMPLES, "--fd", str(listener.fileno()), "--no-access-log"]
        command = [sys.executable, "-m", "uvicorn", "progress_app:app", *options]
        with (
            subprocess.Popen(command, env=env, stderr=output, pass_fds=[listener.fileno()]) as process,
            httpx.Client(base_url=f"http://127.0.0.1:{listener.getsockname()[1]}", timeout=60) as client,
        ):
            try:
                yield client
            finally:
                process.terminate()
    assert "Traceback" not in log.read_text()


@contextmanager
def job(client):
    with client.stream("GET", "/jobs/1") as reply:
        yield (json.loads(line.removeprefix("data: ")) for line in reply.iter_lines() if line)


def test_it_shows_progress_stops_for_the_button_or_a_client_that_leaves_and_then_finishes(client, server, tmp_path):
    assert "Cancel" in client.get("/").text
    server.always("b", Fault(stall_after=100_000))
    for leaves in (False, True):
        with job(client) as events:
            now = next(each for each in events if (each["files_done"], each["bytes_done"]) == (1, 101_000))
            assert (now["state"], now["files_total"], now["bytes_total"]) == ("running", 2, 501_000)
            if not leaves:
                assert client.delete("/jobs/1").status_code == 204
                assert list(events)[-1]["state"] == "cancelled"
        until(lambda: server.connections == 0)
        until(lambda: client.delete("/jobs/1").status_code == 404)
        assert contents(tmp_path / "data") == {"a": FILES["a"]}

    server.always("b", Fault(status=404))
    with job(client) as events:
        assert "404" in list(events)[-1]["error"]

    server.always("b", None)
    with job(client) as events:
        last = list(events)[-1]
    assert (last["state"], last["bytes_done"], last["seconds_left"]) == ("done", 501_000, 0)
    assert contents(tmp_path / "data") == FILES
