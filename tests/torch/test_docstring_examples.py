"""Runs the examples in the docstrings of the torch and Lightning integrations."""

import subprocess
import sys

from support.docstring_examples import examples_in

GIVEN = """
import torch
import torch.distributed.checkpoint as dcp
from lightning import Trainer
from cleanstop.integrations.lightning import *
from cleanstop.integrations.torch import *
state = {"weights": torch.ones(2)}
"""


def test_the_examples_run(tmp_path):
    examples = [*examples_in("integrations/torch.py"), *examples_in("integrations/lightning.py")]
    script = "\n".join([GIVEN, *examples, "assert len(list(loader)) == 8"])
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert (tmp_path / "checkpoint/.metadata").exists()
