"""No finished save is lost, `latest` returns no damaged checkpoint, and the disk does not grow."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(not hasattr(os, "fork"), reason="the victims are forked")


@pytest.fixture
def storm(tmp_path):
    def storm(kind, number, place="local", flaw="none"):
        command = [sys.executable, "-m", "support.checkpoint_storm", tmp_path, kind, str(number), place, flaw]
        return subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)

    return storm


def counts_of(done):
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.mark.parametrize(("place", "kills"), [("local", 300), ("remote", 200)])
@pytest.mark.slow
def test_checkpoints_survive_random_kills(storm, pytestconfig, place, kills):
    kills = kills if pytestconfig.getoption("full") else 10
    counts = counts_of(storm("kills", kills, place))
    assert counts["kills"] == kills
    assert counts.get("damaged", 0) + counts.get("disks lost", 0) == kills // 10


@pytest.mark.parametrize("place", ["local", "remote"])
@pytest.mark.slow
def test_checkpoints_survive_a_fault_at_each_file_operation(storm, pytestconfig, place):
    counts = counts_of(storm("faults", 1 if pytestconfig.getoption("full") else 23, place))
    assert counts["faults"] >= counts["errors"] + counts["kills"]
    assert counts["errors"] and counts["kills"]


@pytest.mark.parametrize(
    ("flaw", "complaint"),
    [("hasty", "a finished save was lost"), ("trusting", "returned a damaged"), ("littering", "the disk grew")],
)
@pytest.mark.slow
def test_the_storm_catches_a_careless_run(storm, flaw, complaint):
    done = storm("kills", 100, flaw=flaw)
    assert done.returncode == 1 and complaint in done.stderr.splitlines()[-1]
