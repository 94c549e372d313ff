"""Runs the manual's examples that need torch. They are fenced as `py`, which tests/test_docs.py leaves alone."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

PAGE = (Path(__file__).parents[2] / "docs" / "checkpoints.md").read_text(encoding="utf-8")


def example(heading):
    section = PAGE.partition(f"\n## {heading}\n")[2].partition("\n## ")[0]
    [code] = re.findall(r"^```py\n(.*?)^```$", section, re.M | re.S)
    return code


@pytest.mark.parametrize(
    ("heading", "saved"),
    [
        ("With Lightning", "run/last.ckpt"),
        ("Save from several ranks", "run/step-00000003/DONE"),
        ("Replace one sharded checkpoint", "checkpoint/.metadata"),
    ],
)
def test_the_examples_save_and_then_resume(heading, saved, tmp_path):
    script = example(heading) * 2
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert (tmp_path / saved).exists()


# Runs the example three times in one process, since importing transformers takes seconds.
STOP_AND_RESUME = """
import itertools, os, shutil, signal, sys
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

def train(folder, signal_at=None):
    os.makedirs(folder, exist_ok=True)
    os.chdir(folder)
    steps = itertools.count(1)
    def count(*_):
        if next(steps) == signal_at:
            signal.raise_signal(signal.SIGTERM)
    with register_optimizer_step_post_hook(count):
        exec(sys.argv[1], names := {})
    shutil.rmtree("scratch")
    print("took", next(steps) - 1, "steps and kept", *sorted(os.listdir("run")))
    os.chdir("..")
    return names["model"].state_dict()

unbroken = train("unbroken")
train("stopped", signal_at=7)
torch.testing.assert_close(train("stopped"), unbroken, rtol=0, atol=0)
"""


def test_the_callback_for_transformers_stops_on_sigterm_and_resumes(tmp_path):
    command = [sys.executable, "-c", STOP_AND_RESUME, example("With transformers")]
    offline = os.environ | {"HF_HUB_OFFLINE": "1"}
    done = subprocess.run(command, cwd=tmp_path, env=offline, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert re.findall("took .*", done.stdout) == [
        "took 20 steps and kept step-00000015 step-00000020",
        "took 7 steps and kept step-00000005 step-00000007",
        "took 13 steps and kept step-00000015 step-00000020",
    ]
