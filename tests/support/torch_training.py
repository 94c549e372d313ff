"""A small training job, as a user would write it, that can be stopped on the way."""

import json
import os
import signal
import time

from cleanstop import sync

STEPS, EVERY = 9, 3


def train(rank, folder, result, bucket=None, stop=None):
    """Write the first step and the last weights to `result`. `stop` is a step, and the signal to get there."""
    import torch
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

    ranks = torch.distributed.get_world_size() if torch.distributed.is_initialized() else 1
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Dropout(0.2), torch.nn.Linear(16, 1))
    if ranks > 1:
        model = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    torch.manual_seed(1 + rank)

    def state():
        weights, moments = get_state_dict(model, optimizer)
        return {"model": weights, "optimizer": moments, f"random{rank}": torch.get_rng_state()}

    remote = {"remote": bucket.url("run/"), "store_options": bucket.options()} if bucket else {}
    with sync.checkpoints(folder, keep=2, rank=rank, world_size=ranks, **remote) as run:
        first = 1
        if found := run.latest():
            saved = torch.load(found.path / f"rank{rank}.pt")
            set_state_dict(model, optimizer, model_state_dict=saved["model"], optim_state_dict=saved["optimizer"])
            torch.set_rng_state(saved[f"random{rank}"])
            first = found.step + 1
        for step in range(first, STEPS + 1):
            batch = torch.randn(32, 8)
            loss = (model(batch) - batch.sum(1, keepdim=True)).square().mean()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            if stop == (step, signal.SIGTERM) and rank == ranks - 1:
                signal.raise_signal(signal.SIGTERM)
            stopping = torch.tensor(int(run.stopping))
            if ranks > 1:
                torch.distributed.all_reduce(stopping)  # the signal may have reached one rank only
            if step % EVERY == 0 or stopping:
                with run.save(step, metrics={"loss": loss.item()}) as into:
                    torch.save(state(), into / f"rank{rank}.pt")
                    if stop == (step, signal.SIGKILL):
                        die_once_uploaded(bucket, step - EVERY)
            if stopping:
                return
    weights = [each.tolist() for each in model.parameters()]
    result.with_suffix(f".{rank}").write_text(json.dumps({"first": first, "weights": weights}))


def die_once_uploaded(bucket, step):
    while f"run/step-{step:08}/DONE" not in bucket.names():
        time.sleep(0.02)
    os.kill(os.getpid(), signal.SIGKILL)


def save_and_load_sharded(rank, folder):
    import torch
    import torch.distributed.checkpoint as dcp

    with sync.checkpoints(folder, rank=rank, world_size=2) as run, run.save(1) as into:
        dcp.save({f"shard{rank}": torch.full((4,), rank + 1.0)}, checkpoint_id=into)
    with sync.checkpoints(folder, rank=rank, world_size=2) as run:
        state = {"shard0": torch.zeros(4), "shard1": torch.zeros(4)}
        dcp.load(state, checkpoint_id=run.latest().path)
    assert [each.tolist() for each in state.values()] == [[1] * 4, [2] * 4]
