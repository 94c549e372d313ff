"""A training loop that is not async: python examples/checkpoints.py FOLDER

Each checkpoint is whole or not there, and the old one goes only once the new one is safe. On Windows, neither step
fails because a virus scanner is looking at the file.
"""

import pickle
import sys
from pathlib import Path

import cleanstop.sync
from cleanstop.fs.sync import makedirs, remove


def save(state, path):
    """Stands for `torch.save`."""
    with open(path, "wb") as file:
        pickle.dump(state, file)


def main(folder):
    makedirs(folder, exist_ok=True)
    for epoch in range(1, 4):
        with cleanstop.sync.atomic_path(folder / f"epoch-{epoch}.pt") as path:
            save({"epoch": epoch}, path)
        remove(folder / f"epoch-{epoch - 1}.pt", missing_ok=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
