"""No job resumes from another's weights, and nothing that the rules keep or that the user made is lost."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(not hasattr(os, "fork"), reason="the jobs are forked")
EVENTS = ("train", "kills", "outage", "rollback", "go back", "evaluate", "wipe", "meddle", "refusals")
COMPLAINTS = {
    "mixes runs": "resumed from another's weights",
    "forgets milestones": "a checkpoint that is kept was lost",
    "deletes changed ones": "something of the user's was deleted",
    "skips old uploads": "the remote lacks one",
    "ignores rollbacks": "gave the wrong checkpoint",
}


def play(folder, seed, turns, *flaws):
    command = [sys.executable, "-m", "support.checkpoint_model", folder, str(seed), str(turns), *flaws]
    return subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)


@pytest.mark.slow
def test_two_experiments_an_evaluator_and_a_user_share_three_disks(tmp_path, pytestconfig):
    seeds, turns = ([1, 2], 100) if pytestconfig.getoption("full") else ([1], 45)
    for seed in seeds:
        done = play(tmp_path / str(seed), seed, turns)
        assert done.returncode == 0, f"seed {seed}: {done.stderr}"
        counts = json.loads(done.stdout)
        assert [event for event in EVENTS if not counts.get(event)] == []


@pytest.mark.slow
def test_the_model_catches_a_rule_that_is_switched_off(tmp_path, pytestconfig):
    for flaw in COMPLAINTS if pytestconfig.getoption("full") else ["mixes runs"]:
        done = play(tmp_path / flaw, 1, 300, flaw)
        assert done.returncode == 1 and COMPLAINTS[flaw] in done.stderr.splitlines()[-1]
