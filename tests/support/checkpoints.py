"""Small checkpoints, and looks at the folders that hold them."""

import os

from cleanstop import sync


def save(run, step, content=None, **metrics):
    with run.save(step, metrics) as folder:
        (folder / "model.pt").write_text(content or f"weights {step}")


def train(folder, steps, content=None, **options):
    """A job that resumes if it can, and saves `steps`: a list, or a mapping to each one's loss."""
    with sync.checkpoints(folder, **options) as run:
        run.latest()
        for step in steps:
            save(run, step, content, **({"loss": steps[step]} if isinstance(steps, dict) else {}))


def names(*steps):
    return [f"step-{step:08d}" for step in steps]


def listed(folder):
    return sorted(set(os.listdir(folder)) - {".cleanstop-run.json"})


def weights(found):
    return found and (found.step, (found.path / "model.pt").read_text())


def restored(folder, **options):
    with sync.checkpoints(folder, **options) as run:
        return weights(run.latest())


def tree(folder):
    return {str(path.relative_to(folder)): path.is_file() and path.read_bytes() for path in folder.rglob("*")}
