"""The training examples: stopped by SIGTERM, and resumed from S3 on an empty disk."""

import json
import os
import random
import re
import signal
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from pathlib import Path

import pytest
from support.cloud_servers import free_ports
from support.torch_jobs import run
from support.torch_training import runs_example

from cleanstop import sync

EXAMPLES = Path(__file__).parents[2] / "examples"
STEPS = 30
LAST = f"step-{STEPS:08}"

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def sample(seed):
    numbers = random.Random(seed)
    x = [numbers.random() for _ in range(4)]
    return json.dumps({"x": x, "y": sum(x)}) + "\n"


class Job:
    def __init__(self, example, data, bucket, scratch):
        self.command = [EXAMPLES / example, data]
        self.bucket, self.scratch = bucket, scratch
        self.output = ""

    @contextmanager
    def running(self, disk):
        (port,) = free_ports(1)
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", f"--master-port={port}"]
        command = [*torchrun, "--master-addr=127.0.0.1", *self.command, disk, self.bucket.url("run"), str(STEPS)]
        env = os.environ | self.bucket.environment() | {"GLOO_SOCKET_IFNAME": "lo"}
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        self.output = ""
        with subprocess.Popen(command, cwd=self.scratch, env=env, process_group=0, **pipes) as self.process:
            try:
                yield
                self.output += self.process.stdout.read()
                self.process.wait()
            finally:
                self.process.terminate()
                print(self.output)

    def signal_after_step_10(self):
        """torchrun passes it on to the group of each rank, which has the rank's workers."""
        while "run/step-00000010/DONE" not in self.bucket.names():
            assert self.process.poll() is None, self.process.stdout.read()
            time.sleep(0.02)
        os.killpg(self.process.pid, signal.SIGTERM)
        while self.output.count("closing signal SIGTERM") < 2 and (line := self.process.stdout.readline()):
            self.output += line

    def step(self, words):
        first, second = re.findall(rf"Rank \d {words} step (\d+)", self.output)
        assert first == second
        return int(first)

    def unbroken(self):
        """In forked ranks, which start seconds sooner than torchrun's."""
        disk = self.scratch / "unbroken"
        assert run(runs_example, *self.command, disk, None, STEPS, ranks=2, scratch=self.scratch) == [0, 0]
        return disk / LAST

    def resume(self):
        stopped_at = self.step("ended at")
        assert 10 < stopped_at <= 13
        with self.running("empty"):
            pass
        assert (self.process.returncode, self.step("starts from"), self.step("ended at")) == (0, stopped_at, STEPS)
        assert "RuntimeWarning" not in self.output
        last = self.scratch / "empty" / LAST
        kept = sorted(path.name for path in last.parent.iterdir())
        assert len(kept) == 2
        assert [name.split("/")[1] for name in self.bucket.names() if re.fullmatch("run/.*/DONE", name)] == kept
        assert self.bucket.uploads() == []
        return last


def test_rank_0_saves_and_all_load(server, bucket, tmp_path):
    import torch

    job = Job("train_replicated.py", sources := server.url("") + "{00..63}.jsonl", bucket, tmp_path)
    for shard in range(64):
        server.put(f"{shard:02}.jsonl", "".join(sample(shard * 8 + line) for line in range(8)).encode())
    unbroken = job.unbroken()

    with sync.prefetching(sources, budget="1MB", shuffle=0, start=20) as files:
        needed_for_step_13 = next(files).path.name
    signalled = threading.Event()
    server.always(needed_for_step_13, lambda request: signalled.wait(60) and None)
    with job.running("lost"):
        job.signal_after_step_10()
        signalled.set()

    expected, resumed = (torch.load(folder / "state.pt") for folder in (unbroken, job.resume()))
    assert resumed.pop("positions") == expected.pop("positions")
    torch.testing.assert_close(resumed["model"], expected["model"], rtol=0, atol=0)


def test_each_rank_saves_its_shard_in_the_background(bucket, tmp_path):
    import torch
    from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

    (samples := tmp_path / "samples").mkdir()
    for number in range(STEPS * 4):
        (samples / f"{number:03}.json").write_text(sample(number))
    job = Job("train_sharded.py", samples, bucket, tmp_path)
    unbroken = job.unbroken()

    needed_for_step_13 = samples / "048.json"
    original = needed_for_step_13.rename(tmp_path / "original")
    os.mkfifo(needed_for_step_13)
    with job.running("lost"), needed_for_step_13.open("w") as pipe:
        job.signal_after_step_10()
        pipe.write(original.read_text())
    original.replace(needed_for_step_13)

    def weights(folder):
        assert sorted(path.name for path in folder.glob("*.distcp")) == ["__0_0.distcp", "__1_0.distcp"]
        dcp_to_torch_save(folder, tmp_path / "whole.pt")
        return torch.load(tmp_path / "whole.pt")["model"]

    torch.testing.assert_close(weights(job.resume()), weights(unbroken), rtol=0, atol=0)
