import signal
import sys

import pytest


@pytest.mark.slow
def test_the_demo_passes_its_own_checks_and_leaves_nothing(cli, tmp_path):
    done = cli("demo", env={"TMPDIR": str(tmp_path), "PYTHONIOENCODING": "ascii"})
    assert (done.returncode, done.stderr) == (0, "")
    assert "no partial file" in done.stdout and "All 6 checksums match" in done.stdout
    assert list(tmp_path.iterdir()) == []


@pytest.mark.skipif(sys.platform == "win32", reason="Windows cannot send SIGINT to one process")
def test_an_interrupted_demo_leaves_nothing(start, finish, tmp_path):
    process = start("demo", env={"TMPDIR": str(tmp_path)})
    process.stdout.readline()
    process.send_signal(signal.SIGINT)
    assert finish(process).returncode == 130
    assert list(tmp_path.iterdir()) == []
