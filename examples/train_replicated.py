"""Read a sharded JSON Lines dataset that is larger than the disk with a torch DataLoader, and resume where it stopped.

torchrun --nproc-per-node 2 torch_loader.py 'https://example.com/part-{000..999}.jsonl' STATE_DIR --budget 5000000000
"""

import argparse
import json
import os
from itertools import islice
from pathlib import Path

from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from cleanstop import sync

WORKERS = 2


class Shards(IterableDataset):
    """Each sample, with the position that follows it. `positions` has a (shard, line) for each worker to start from."""

    def __init__(self, sources, positions, *, rank, world_size, budget, dir, seed):
        self.sources, self.positions = sources, positions
        self.rank, self.world_size = rank, world_size
        self.budget, self.dir, self.seed = budget, dir, seed

    def __iter__(self):
        worker = get_worker_info()
        first_shard, first_line = self.positions[worker.id]
        with sync.prefetching(
            self.sources,
            budget=self.budget // worker.num_workers,
            dir=self.dir,
            shuffle=self.seed,
            start=first_shard,
            rank=self.rank * worker.num_workers + worker.id,
            world_size=self.world_size * worker.num_workers,
        ) as files:
            for shard, result in enumerate(files, first_shard):
                with result.path.open("rb") as lines:
                    for number, line in islice(enumerate(lines, 1), first_line, None):
                        yield json.loads(line), worker.id, shard, number
                first_line = 0


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sources")
    parser.add_argument("state", type=Path, help="the folder for each rank's position")
    parser.add_argument("--budget", type=int, required=True, help="bytes of disk for each rank")
    parser.add_argument("--dir", help="where shards wait")
    parser.add_argument("--steps", type=int, help="stop after this many batches")
    parser.add_argument("--start-method", choices=["fork", "forkserver", "spawn"])
    given = parser.parse_args()
    rank, world_size = int(os.environ.get("RANK", "0")), int(os.environ.get("WORLD_SIZE", "1"))

    given.state.mkdir(parents=True, exist_ok=True)
    state = given.state / f"rank-{rank}.json"
    positions = json.loads(state.read_text()) if state.exists() else [(0, 0)] * WORKERS
    shards = Shards(
        given.sources, list(positions), rank=rank, world_size=world_size, budget=given.budget, dir=given.dir, seed=0
    )
    loader = DataLoader(shards, batch_size=6, num_workers=WORKERS, multiprocessing_context=given.start_method)
    for batch, workers, shard_numbers, line_numbers in islice(loader, given.steps):
        print(*batch["id"].tolist())  # the training step goes here
        # Workers read ahead, so only the batch that was used tells how far training has got.
        positions[int(workers[-1])] = int(shard_numbers[-1]), int(line_numbers[-1])
    with sync.atomic_write(state, "w") as file:  # in real training, with each checkpoint of the model
        json.dump(positions, file)


if __name__ == "__main__":
    main()
