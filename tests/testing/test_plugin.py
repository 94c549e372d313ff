import subprocess
import sys

import pytest

PROJECT = """
import anyio, pytest
from cleanstop import download, retrying
from cleanstop.testing import Fault

@retrying(attempts=2, wait=0.01)
def refuse():
    raise ConnectionError

@pytest.fixture(scope="module")
async def older():
    yield

def test_sync(instant_retries):
    pytest.raises(ConnectionError, refuse)
    assert instant_retries == [0.01]

MARK
async def test_async(older, flaky_server, instant_retries, tmp_path):
    flaky_server.put("a.bin", b"content")
    flaky_server.script("a.bin", Fault(status=503))
    await download(flaky_server.url("a.bin"), tmp_path / "a.bin", retry=retrying(wait=0.02))
    assert instant_retries == [0.02]
    SEEN.append(instant_retries)

SEEN = []

MARK
async def test_later(older, cancel_everywhere):
    pytest.raises(ConnectionError, refuse)
    assert SEEN[-1] == [0.02]
    assert await cancel_everywhere(lambda: anyio.sleep(0), lambda: None) > 0
"""


@pytest.mark.parametrize(
    ("mark", "options"),
    [("@pytest.mark.anyio", ["-pno:asyncio"]), ("", ["-pno:anyio", "--asyncio-mode=auto"])],
    ids=["anyio", "pytest-asyncio"],
)
@pytest.mark.slow
def test_the_fixtures_work_in_another_project(tmp_path, mark, options):
    (tmp_path / "pytest.ini").write_text("[pytest]\n")
    (tmp_path / "test_project.py").write_text(PROJECT.replace("MARK", mark))
    done = subprocess.run([sys.executable, "-m", "pytest", *options], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_the_plugin_loads_nothing_heavy():
    code = "import sys, cleanstop.testing._plugin; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert "cleanstop.testing._plugin" in loaded
    assert not loaded & {"httpx", "cleanstop._transfer", "cleanstop.testing._server", "cleanstop.testing._cancel"}
