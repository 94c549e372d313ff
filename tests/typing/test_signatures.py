import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
def test_decorators_keep_signatures_and_wrong_calls_are_caught(tmp_path):
    pytest.importorskip("mypy", reason="testbed: mypy is not installed")
    sample = Path(__file__).with_name("signatures.py")
    command = [sys.executable, "-m", "mypy", "--strict", "--follow-imports=silent", sample]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
