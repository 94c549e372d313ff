"""examples/api_gateway.py under uvicorn, with two workers."""

import math
import os
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest
from support.shared_limits import until

from cleanstop.testing import Fault, FlakyServer

for package in ("fastapi", "uvicorn"):
    pytest.importorskip(package, reason=f"testbed: {package} is not installed; .ci/bed-services.sh installs it")

EXAMPLES = Path(__file__).parents[2] / "examples"
RATE = 20


@pytest.fixture
def broken():
    with FlakyServer() as server:
        server.always("a", Fault(status=500))
        yield server


@pytest.fixture
def gateway(server, broken, tmp_path):
    """The uvicorn process, a function that gets a path from it, and its log."""
    upstreams = f"good={server.url('').rstrip('/')} broken={broken.url('').rstrip('/')}"
    env = os.environ | {"UPSTREAMS": upstreams, "RATE": str(RATE), "LIMIT": str(tmp_path / "limit")}
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    options = ["--app-dir", EXAMPLES, "--host", "127.0.0.1", "--port", str(port), "--workers", "2", "--no-access-log"]
    command = [sys.executable, "-m", "uvicorn", "api_gateway:app", *options, "--timeout-worker-healthcheck", "60"]
    log, limits = tmp_path / "log", httpx.Limits(max_keepalive_connections=0)
    with (
        log.open("w") as output,
        subprocess.Popen(command, env=env, stderr=output) as process,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", limits=limits, timeout=60) as client,
    ):
        try:
            until(lambda: log.read_text().count("startup complete") == 2 or "Traceback" in log.read_text())
            assert "Traceback" not in log.read_text()
            yield process, client.get, log
        finally:
            process.terminate()


def test_one_limit_a_breaker_for_each_host_and_a_graceful_shutdown(gateway, server, broken):
    process, get, log = gateway
    server.put("a", b"fine")
    with ThreadPoolExecutor(10) as threads:
        workers, sent, start = set(), 0, time.monotonic()
        while len(workers) < 2 or sent < 40:
            replies = list(threads.map(get, ["/good/a"] * 20))
            assert {reply.text for reply in replies} == {"fine"}
            workers, sent = workers | {reply.headers["x-worker"] for reply in replies}, sent + 20
        assert time.monotonic() - start >= (sent - 1) / RATE

        until(lambda: get("/broken/a").status_code == 503)
        assert len(broken.requests) <= 6  # three for each worker's breaker
        assert get("/good/a").text == "fine"

        server.put("slow", b"finished")
        server.always("slow", Fault(delay=math.inf))
        server.always("busy", Fault(status=429, headers={"Retry-After": "15"}))
        before = len(server.requests)
        slow, busy = threads.submit(get, "/good/slow"), threads.submit(get, "/good/busy")
        until(lambda: len(server.requests) == before + 2)
        process.terminate()
        assert busy.result().status_code == 429
        server.release()
        assert slow.result().text == "finished"
    process.wait()
    assert len(server.requests) == before + 2  # the wait was cut short, and no retry followed
    assert log.read_text().count("shutdown complete") == 2
    assert "Traceback" not in log.read_text()
