"""The sample that `make test` takes, tried on a small suite."""

import os
import subprocess
import sys
from pathlib import Path

SUITE = """
import pytest
from support import scaled

loops = pytest.mark.parametrize("loop_name", ["asyncio", "uvloop"])

@loops
def test_plain(loop_name):
    print("RAN plain", loop_name)

@loops
@pytest.mark.parametrize("scene", [["a"], ["b"]])
def test_found(scene, loop_name):
    print("RAN found", *scene, loop_name, (lambda: scaled(11))())

@loops
@pytest.mark.storm
def test_marked(loop_name):
    print("RAN marked", loop_name)
"""


def run(folder, *options):
    (folder / "test_suite.py").write_text(SUITE)
    env = {**os.environ, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_ADDOPTS": ""}
    env["PYTHONPATH"] = os.pathsep.join([str(Path(__file__).parent), *sys.path])
    command = [sys.executable, "-m", "pytest", "-s", "-p", "support.matrix", *options]
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    ran = {"plain": [], "found": [], "marked": []}
    for line in done.stdout.splitlines():
        if "RAN" in line:
            name, *details = line.partition("RAN")[2].split()
            ran[name].append(tuple(details))
    return {name: sorted(runs) for name, runs in ran.items()}


def test_each_case_runs_once_and_the_cases_share_out_the_loops(tmp_path):
    ran = run(tmp_path)
    assert len(ran["plain"]) == len(ran["marked"]) == 1
    scenes, loops, trials = zip(*ran["found"], strict=True)
    assert (scenes, sorted(loops), trials) == (("a", "b"), ["asyncio", "uvloop"], ("3", "3"))


def test_the_sample_is_taken_from_what_was_asked_for(tmp_path):
    assert run(tmp_path, "-k", "uvloop")["found"] == [("a", "uvloop", "3"), ("b", "uvloop", "3")]


def test_full_runs_every_combination_with_every_trial(tmp_path):
    assert run(tmp_path, "--full", "-m", "storm") == {
        "plain": [],
        "found": [(scene, loop, "11") for scene in "ab" for loop in ("asyncio", "uvloop")],
        "marked": [("asyncio",), ("uvloop",)],
    }
