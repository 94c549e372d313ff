"""Train a model that is sharded over the ranks. Each saves its part in the background.

torchrun --nproc-per-node 2 train_sharded.py SAMPLES_DIR DIR s3://bucket/run STEPS

Each file in SAMPLES_DIR is {"x": [four numbers], "y": a number}. All ranks share DIR. After SIGTERM it saves and ends.
Run it again, here or on another machine, and it goes on where it stopped.
"""

import json
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, Dataset

from cleanstop import sync
from cleanstop.integrations.torch import worker_init_fn

BATCH = 2


class Samples(Dataset):
    def __init__(self, folder):
        self.paths = sorted(Path(folder).iterdir())

    def __getitem__(self, index):
        sample = json.loads(self.paths[index % len(self.paths)].read_text())
        return torch.tensor(sample["x"]), torch.tensor([sample["y"]])


def main(samples, folder, remote, steps):
    dist.init_process_group("gloo")
    saving = dist.new_group(backend="gloo")  # a background save's collectives must not mix with training's
    rank, world_size = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.ReLU(), torch.nn.Linear(8, 1))
    fully_shard(model, mesh=dist.init_device_mesh("cpu", (world_size,)))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)

    def state():
        weights, moments = get_state_dict(model, optimizer)
        return {"model": weights, "optimizer": moments}

    with sync.checkpoints(folder, keep=2, remote=remote, rank=rank, world_size=world_size) as run:
        step = 0
        if found := run.latest():
            saved = state()
            dcp.load(saved, checkpoint_id=found.path)
            set_state_dict(model, optimizer, model_state_dict=saved["model"], optim_state_dict=saved["optimizer"])
            step = found.step
        print(f"Rank {rank} starts from step {step}", flush=True)

        order = range(rank, steps * BATCH * world_size, world_size)[step * BATCH :]
        for x, y in DataLoader(Samples(samples), BATCH, sampler=order, num_workers=2, worker_init_fn=worker_init_fn):
            torch.nn.functional.mse_loss(model(x), y).backward()
            optimizer.step()
            optimizer.zero_grad()
            step += 1

            stop = run.should_stop()
            if step % 10 == 0 or step == steps or stop:
                with run.save(step) as staging:
                    run.publish_after(dcp.async_save(state(), checkpoint_id=staging, process_group=saving))
            if stop:
                break
    print(f"Rank {rank} ended at step {step}", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:4], int(sys.argv[4]))
