import gzip
import os
import subprocess
import sys
from pathlib import Path

from support import names_under
from support.ingestion import contents

from cleanstop.testing import Fault, FlakyServer

EXAMPLES = Path(__file__).parents[1] / "examples"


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
