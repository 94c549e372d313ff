"""A small training job, as a user would write it, that can be stopped on the way."""

import json
import multiprocessing
import os
import runpy
import signal
import sys
import time

from cleanstop import CleanstopError, sync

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


def saves_in_the_background(rank, folder, executor, port):
    import pytest
    import torch
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType

    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), GLOO_SOCKET_IFNAME="lo")
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)

    def start(step, into, planner=None):
        kind = AsyncCheckpointerType[executor]
        state = {"weights": torch.full((4,), step)}
        return dcp.async_save(state, checkpoint_id=into, planner=planner, async_checkpointer_type=kind)

    def assert_only(step):
        state = {"weights": torch.full((4,), -1)}
        dcp.load(state, checkpoint_id=run.latest().path)
        assert state["weights"].tolist() == [step] * 4
        assert [name for name in os.listdir(folder) if "cleanstop-run" not in name] == [f"step-{step:08}"]

    with sync.checkpoints(folder, keep=1) as run:
        for step in range(1, 4):
            with run.save(step) as into:
                start(step, into).result()
            assert_only(step)
        for other_file in False, True:
            with pytest.raises(CleanstopError, match="publish_after"), run.save(4) as into:
                if other_file:
                    (into / "config.json").write_text("{}")
                forgotten = start(4, into, _slow_planner())
            forgotten.exception()  # whatever it was going to write is there by now
            assert_only(3)
        with run.save(5) as into:
            run.publish_after(start(5, into, _slow_planner()))
        assert_only(5)


def _slow_planner():
    """It lets the block end before the first file is opened. Another process can unpickle it."""
    import torch.distributed.checkpoint as dcp

    planner = dcp.DefaultSavePlanner()
    planner.finish_plan = _after_a_while
    return planner


def _after_a_while(plan):
    time.sleep(0.5)
    return plan


def exits_after_saving(rank, folder, bucket, first):
    """The rank `first` calls sys.exit() before the other has begun to write."""
    import torch

    remote = {"remote": bucket.url("run/"), "store_options": bucket.options()}
    with sync.checkpoints(folder, rank=rank, world_size=2, **remote) as run:
        if rank != first:
            torch.distributed.barrier()
        with run.save(1) as into:
            torch.save(rank, into / f"rank{rank}.pt")
        if rank == first:
            torch.distributed.barrier()
        sys.exit(3 + rank)


def exits_while_saving_in_the_background(rank, folder, bucket, first):
    import torch
    import torch.distributed.checkpoint as dcp

    remote = {"remote": bucket.url("run/"), "store_options": bucket.options()}
    with sync.checkpoints(folder, rank=rank, world_size=2, **remote) as run:
        with run.save(1) as into:
            planner = None if rank == first else _slow_planner()
            run.publish_after(dcp.async_save({f"shard{rank}": torch.ones(4)}, checkpoint_id=into, planner=planner))
        sys.exit(3 + rank)


def runs_example(rank, path, *arguments):
    import torch

    torch.distributed.init_process_group = lambda backend: None  # there is one already
    multiprocessing.set_start_method("fork", force=True)
    runpy.run_path(str(path))["main"](*arguments)
