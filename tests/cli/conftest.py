import os
import signal
import subprocess
import sys
from contextlib import ExitStack

import pytest

from cleanstop.testing import FlakyServer


@pytest.fixture
def server():
    with FlakyServer({"a.csv": b"id\n1\n", "b.csv": b"id\n2\n3\n"}) as running:
        yield running


@pytest.fixture
def start(tmp_path):
    """Starts the real command in `tmp_path`. It is killed if the test leaves it running."""

    def start(*arguments, env=None, **options):
        options = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **options}
        if sys.platform == "win32":
            options["creationflags"] = subprocess.CREATE_NEW_PROCESS_GROUP
        else:  # a suite that runs as a background job inherits an ignored SIGINT
            options.setdefault("preexec_fn", lambda: signal.signal(signal.SIGINT, signal.SIG_DFL))
        command = [sys.executable, "-W", "error", "-m", "cleanstop", *map(str, arguments)]
        env = {**os.environ, "PYTHONIOENCODING": "utf-8", **(env or {})}
        process = stack.enter_context(subprocess.Popen(command, cwd=tmp_path, env=env, encoding="utf-8", **options))
        stack.callback(process.kill)
        return process

    with ExitStack() as stack:
        yield start


@pytest.fixture
def finish():
    """Waits for a started command, which must show no traceback."""

    def finish(process, input=None):
        out, err = process.communicate(input, timeout=120)
        for sign in ("Traceback", "Exception ignored", "warning:"):
            assert sign not in (err or ""), err
        return subprocess.CompletedProcess(process.args, process.returncode, out, err)

    return finish


@pytest.fixture
def cli(start, finish):
    return lambda *arguments, **options: finish(start(*arguments, **options))
