"""A training loop that can be stopped at any moment: python examples/checkpoints.py FOLDER STEPS

Run it again, and it goes on from the newest whole checkpoint. After SIGTERM it saves once more and ends.
"""

import pickle
import sys

from cleanstop import sync


def main(folder, steps):
    with sync.checkpoints(folder, keep=2) as run:
        found = run.latest()
        state = pickle.loads((found.path / "model.pkl").read_bytes()) if found else {"step": 0}
        print(f"Starting from step {state['step']}")
        while state["step"] < steps and not run.stopping:
            state["step"] += 1  # your training step
            if state["step"] % 10 == 0 or run.stopping:
                with run.save(state["step"]) as staging:
                    (staging / "model.pkl").write_bytes(pickle.dumps(state))  # or torch.save


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
