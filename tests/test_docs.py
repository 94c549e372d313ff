"""Runs each Python block of the README and docs as a script of its own."""

import re
import subprocess
import sys
import textwrap
from importlib.util import find_spec
from pathlib import Path

import pytest

from cleanstop import testing

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"^(?: *<!-- needs: (?P<needs>[\w.]+) -->\s*\n)? *```python\n(?P<code>.*?)^ *```$", re.M | re.S)

# What the examples find at https://example.com/.
SAMPLES = {
    "a.csv": b"id,label\n1,cat\n2,dog\n",
    "b.csv": b"id,label\n3,owl\n4,fox\n",
    "train.csv": b"id,label\n1,cat\n2,dog\n",
    "test.csv": b"id,label\n3,owl\n4,fox\n",
    "data.json": b'{"ok": true}\n',
    "model.bin": bytes(range(256)) * 64,
    **{f"shard-{number:03}.tar": bytes(10240) for number in range(4)},
}

RUNNER = """
import ast, asyncio, pathlib
source = pathlib.Path("example.py").read_text(encoding="utf-8")
code = compile(source, "example.py", "exec", flags=ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
if (coroutine := eval(code, globals())) is not None:
    asyncio.run(coroutine)
"""


def blocks():
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]:
        text = page.read_text(encoding="utf-8")
        for block in BLOCK.finditer(text):
            line = text.count("\n", 0, block.start("code"))
            yield pytest.param(textwrap.dedent(block["code"]), block["needs"], id=f"{page.name}:{line}")


def pytest_generate_tests(metafunc):
    """Each takes a process, so without --full only every third runs."""
    metafunc.parametrize(("code", "needs"), list(blocks())[:: 1 if metafunc.config.getoption("full") else 3])


def test_example_runs(code, needs, tmp_path):
    if needs and not find_spec(needs):
        pytest.skip(f"testbed: {needs} is not installed")
    with testing.FlakyServer(SAMPLES) as server:
        script = code.replace("https://example.com/", server.url(""))
        (tmp_path / "example.py").write_text(script, encoding="utf-8")
        command = [sys.executable, "-W", "error", "-c", RUNNER]
        done = subprocess.run(command, cwd=tmp_path, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    # A warning raised in a finalizer is printed, and leaves the exit status alone.
    assert "Exception ignored" not in done.stderr, done.stderr
