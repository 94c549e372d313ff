"""Runs the manual's examples that need torch. They are fenced as `py`, which tests/test_docs.py leaves alone."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

DOCS = Path(__file__).parents[2] / "docs"


def examples(page):
    return re.findall(r"^```py\n(.*?)^```$", (DOCS / page).read_text(encoding="utf-8"), re.M | re.S)


@pytest.mark.parametrize(
    ("page", "saved"),
    [
        ("lightning.md", ["run/last.ckpt"]),
        ("torch-distributed.md", ["run/step-00000001/DONE", "checkpoint/.metadata"]),
    ],
)
def test_the_examples_save_and_then_resume(page, saved, tmp_path):
    script = "\n".join(examples(page) * 2)
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert [name for name in saved if not (tmp_path / name).exists()] == []
