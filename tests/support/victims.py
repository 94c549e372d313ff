"""Processes that run a pipeline, for a test to cancel, interrupt or kill.

They are forked from this module run as a program, which has no threads and has imported what the last ones needed.
"""

import asyncio
import gc
import importlib
import json
import os
import runpy
import signal
import subprocess
import sys
import threading
import traceback
import warnings
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
import trustme

from cleanstop.testing import instant_retries
from support.checkpoint_storm import at_operation, die
from support.disk import Disk

STOPS = ("cancelled", "interrupted", "killed")


class Victims:
    def __init__(self, parent):
        self._parent = parent
        self._imports = []
        self._pid = None
        self._started = threading.Event()

    def start(self, script, *arguments, env=None, die_at=None, **keywords):
        """Begin `await main(*arguments, **keywords)` of a script. `die_at` is an operation's number and a naming."""
        order = {"script": str(script), "arguments": arguments, "keywords": keywords, "env": env or {}}
        self._started.clear()
        print(json.dumps(order | {"die_at": die_at, "imports": self._imports}), file=self._parent.stdin, flush=True)
        self._imports = []
        told = json.loads(self._parent.stdout.readline())
        assert "pid" in told, told["end"]
        self._pid = told["pid"]
        self._started.set()

    def stop(self, how):
        """Any thread may call it. The victim's id stays its own until the next start, even if it has ended."""
        self._started.wait()
        os.kill(self._pid, dict(zip(STOPS, (signal.SIGURG, signal.SIGINT, signal.SIGKILL), strict=True))[how])

    def wait(self):
        """How it ended: "done", one of `STOPS`, or a traceback."""
        told = {"end": "killed"}
        while "signal" not in told:
            with suppress(json.JSONDecodeError):
                told |= json.loads(self._parent.stdout.readline() or '{"signal": -1}')
        assert told["signal"] in (0, signal.SIGKILL), told
        self._imports = told.get("imports", [])
        return told["end"]

    def run(self, *arguments, **keywords):
        self.start(*arguments, **keywords)
        return self.wait()


@pytest.fixture(scope="module")
def victims(tmp_path_factory):
    if not (hasattr(os, "fork") and hasattr(os, "waitid")):
        pytest.skip("the victims are forked")
    command = [sys.executable, "-m", "support.victims"]
    authority = tmp_path_factory.mktemp("tls") / "ca.pem"  # loading the usual ones would be most of a victim's life
    trustme.CA().cert_pem.write_to_path(authority)
    options = {
        "stdin": subprocess.PIPE,
        "stdout": subprocess.PIPE,
        "env": os.environ | {"SSL_CERT_FILE": str(authority)},
    }
    with subprocess.Popen(command, cwd=Path(__file__).parents[1], text=True, **options) as parent:
        yield Victims(parent)


def _tell(**fields):
    print(json.dumps(fields), flush=True)


@contextmanager
def _stoppable():
    """SIGURG cancels the task. It is ignored by default, so one that comes too late does no harm."""
    asyncio.get_running_loop().add_signal_handler(signal.SIGURG, asyncio.current_task().cancel)
    _tell(pid=os.getpid())
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, signal.SIG_IGN)


async def _live(order):
    main = runpy.run_path(order["script"])["main"]
    if order["die_at"]:
        number, naming = order["die_at"]
        at_operation(number, die, named=naming == "named")(Disk(), lambda *_: None)
    with instant_retries(), _stoppable():
        await main(*order["arguments"], **order["keywords"])


def _be_victim(order):
    signal.alarm(120)
    warnings.simplefilter("ignore")
    os.environ.update(order["env"])
    known = set(sys.modules)
    try:
        asyncio.run(_live(order))
        _tell(end="done", imports=[name for name in list(sys.modules) if name not in known])
    except asyncio.CancelledError:
        _tell(end="cancelled")
    except KeyboardInterrupt:
        _tell(end="interrupted")
    except BaseException:
        _tell(end=traceback.format_exc())
    finally:
        os._exit(0)


def _serve():
    pid = None
    for order in map(json.loads, sys.stdin):
        if pid:
            os.waitpid(pid, 0)
        for name in order["imports"]:
            with suppress(ImportError):
                importlib.import_module(name)
        gc.freeze()  # or each victim's collections would copy all its memory
        if not (pid := os.fork()):
            _be_victim(order)
        status = os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT).si_status
        print()  # a kill may have cut a line
        _tell(signal=status)
    if pid:
        os.waitpid(pid, 0)


if __name__ == "__main__":
    _serve()
