"""Programs that use torch, each forked from one server that has imported it."""

import multiprocessing
import os
import signal
import sys
import time
from contextlib import contextmanager
from datetime import timedelta

import cleanstop

FORKS = multiprocessing.get_context("forkserver") if sys.platform == "linux" else None


def run(job, *args, ranks=1, scratch):
    """Run `job(rank, *args)` in each rank, and return their exit codes."""
    FORKS.set_forkserver_preload(["torch.distributed.checkpoint", "torch._dynamo"])
    meeting = scratch / f"meeting-{time.monotonic_ns()}"
    children = [FORKS.Process(target=_rank, args=(job, args, rank, ranks, meeting)) for rank in range(ranks)]
    try:
        for child in children:
            child.start()
        for child in children:
            child.join(120)
        return [child.exitcode for child in children]
    finally:
        for child in children:
            if child.is_alive():
                child.kill()
                child.join()


def _rank(job, args, rank, ranks, meeting):
    import torch

    torch.set_num_threads(1)
    if ranks > 1:
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        torch.distributed.init_process_group(
            "gloo", init_method=meeting.as_uri(), rank=rank, world_size=ranks, timeout=timedelta(seconds=60)
        )
    job(rank, *args)
    barrier()


def barrier():
    import torch

    if torch.distributed.is_initialized():
        torch.distributed.barrier()


def state(rank, value, size=1000):
    import torch

    return {f"rank{rank}.{n}": torch.full([size], float(value + n)) for n in range(4)} | {"step": value}


def save(content, path, planner=None, **options):
    import torch.distributed.checkpoint as dcp

    from cleanstop.integrations.torch import CheckpointWriter

    dcp.save(content, storage_writer=CheckpointWriter(path, **options), planner=planner)


def assert_holds(path, rank, value):
    import torch.distributed.checkpoint as dcp

    from cleanstop.integrations.torch import CheckpointReader

    for reader in CheckpointReader, dcp.FileSystemReader:
        loaded = state(rank, -1)
        dcp.load(loaded, storage_reader=reader(path))
        assert str(loaded) == str(state(rank, value))


def contents(path):
    return {each: each.is_file() and each.read_bytes() for each in path.rglob("*")}


@contextmanager
def fails(kind, text=""):
    from torch.distributed.checkpoint import CheckpointException

    try:
        yield
    except CheckpointException as error:
        assert any(isinstance(each, kind) and text in str(each) for each, _ in error.failures.values()), error
    else:
        raise AssertionError("it did not fail")


def planner_that(action):
    """It calls `action(item)` before each item is written."""
    from torch.distributed.checkpoint import DefaultSavePlanner

    class Planner(DefaultSavePlanner):
        def resolve_data(self, item):
            action(item)
            return super().resolve_data(item)

    return Planner()


def replaces(rank, path):
    import torch.distributed.checkpoint as dcp

    from cleanstop.integrations.torch import CheckpointWriter

    dcp.save(state(rank, 1), checkpoint_id=path)
    (path / "notes").touch()
    assert_holds(path, rank, 1)
    for value in 2, 3:
        save(state(rank, value), path, thread_count=value)
        assert_holds(path, rank, value)
    for value in 4, 5, 6:
        save(state(rank, value), path, dcp.DefaultSavePlanner(enable_plan_caching=True))
        assert_holds(path, rank, value)
    writer = CheckpointWriter(path)
    for value in 7, 8:
        content = state(rank, value)
        saving = dcp.async_save(content, storage_writer=writer)
        content[f"rank{rank}.0"].zero_()
        saving.result()
        assert_holds(path, rank, value)
    with fails(FileExistsError):
        save(state(rank, 9), path, overwrite=False)
    assert sorted(each.name[:9] for each in path.iterdir()) == [".metadata", "distcp-1-", "notes"]


def saves_in_a_process(rank, path, port):
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType

    from cleanstop.integrations.torch import CheckpointWriter

    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    kind = AsyncCheckpointerType.PROCESS
    dcp.async_save(state(rank, 1), storage_writer=CheckpointWriter(path), async_checkpointer_type=kind).result()
    assert_holds(path, rank, 1)


def refuses(rank, path):
    import pytest
    import torch.distributed.checkpoint as dcp

    from cleanstop.integrations.torch import CheckpointReader, CheckpointWriter

    for kind in CheckpointReader, CheckpointWriter:
        with pytest.raises(ValueError, match="not a URL"):
            kind("s3://bucket/run")
    with pytest.raises(ValueError, match="thread_count"):
        CheckpointWriter(path, thread_count=0)
    with pytest.raises(ValueError, match="use_collectives"):
        dcp.save(state(rank, 1), storage_writer=CheckpointWriter(path), use_collectives=False)
    assert not path.exists()


def one_rank_fails(rank, path, thread_count):
    save(state(rank, 1), path)
    before = contents(path)
    for kind in OSError, KeyboardInterrupt:
        for name in "rank0.0", "rank1.1", "rank1.3":

            def fail(item, kind=kind, name=name):
                if item.index.fqn == name:
                    raise kind("broken")

            with fails(kind, "broken"):
                save(state(rank, 2), path, planner_that(fail), thread_count=thread_count)
            assert contents(path) == before
    with fails(cleanstop.SpaceError):
        save(state(rank, 2, 1 << 20), path, thread_count=thread_count, min_free=1 << 60 if rank else None)
    assert contents(path) == before
    assert_holds(path, rank, 1)


def one_rank_finishes_after_the_other_failed(rank, path):
    save(state(rank, 1), path)
    before = contents(path)
    if rank == 1:  # as if rank 0's file had come just after the folder was listed
        os.rmdir = lambda *args, **options: None

    def take_turns(item):
        if item.index.fqn == f"rank{rank}.3":
            barrier()
            if rank == 1:
                raise OSError("broken")
            while any(path.glob("*/pending")):
                time.sleep(0.01)

    with fails(OSError, "broken"):
        save(state(rank, 2), path, planner_that(take_turns))
    assert contents(path) == before


def dies_saving(rank, path):
    def die(item):
        if item.index.fqn == "rank0.3":
            os.kill(os.getpid(), signal.SIGKILL)

    save(state(rank, 2), path, planner_that(die))


def saves(rank, path, value):
    save(state(rank, value), path)


def holds(rank, path, value):
    assert_holds(path, rank, value)


def overtaken(rank, path):
    def overtake(item):
        if item.index.fqn == "rank0.3":
            save(state(rank, 2), path)

    with fails(cleanstop.CleanstopError, "a newer save"):
        save(state(rank, 1), path, planner_that(overtake))
    assert_holds(path, rank, 2)


def notices_damage(rank, path):
    import torch.distributed.checkpoint as dcp

    from cleanstop.integrations.torch import CheckpointReader

    save(state(rank, 1), path)
    (data,) = path.glob("*/__1_0.distcp")
    for file, kind in (data, cleanstop.ChecksumError), (path / ".metadata", AssertionError):
        good = file.read_bytes()
        flipped = [good[:at] + bytes([good[at] ^ 1]) + good[at + 1 :] for at in (0, len(good) // 2, len(good) - 1)]
        for bad in *flipped, good[:-1], good[: len(good) // 2], b"", good:
            barrier()
            if rank == 0:
                file.write_bytes(bad)
            barrier()
            if bad is not good:
                loaded = state(rank, -1)
                with fails(kind, "is damaged"):
                    dcp.load(loaded, storage_reader=CheckpointReader(path))
                assert str(loaded) == str(state(rank, -1))
    assert_holds(path, rank, 1)
