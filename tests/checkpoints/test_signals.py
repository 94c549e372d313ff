"""Every way in which a job is told to stop."""

import os
import signal
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.checkpoints import listed, names, save

from cleanstop import CleanstopError, sync

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")

PRELUDE = """
import asyncio, itertools, os, signal, sys, time
import cleanstop
from cleanstop import sync

def save(run, step, during=None):
    with run.save(step) as folder:
        (folder / f"model-{os.getpid()}").write_text("weights")
        if during:
            signal.raise_signal(during)
"""


def start(folder, program, *args):
    command = [sys.executable, "-c", PRELUDE + textwrap.dedent(program), *map(str, args)]
    return subprocess.Popen(command, cwd=folder)


UNASKED = {
    "during a save": """
        with sync.checkpoints("a", remote="r", grace=600) as run:
            save(run, 1, signal.SIGTERM)
            time.sleep(600)
    """,
    "between endless saves": """
        with sync.checkpoints("a", remote="r", keep=None, grace=600) as run:
            for step in itertools.count(1):
                save(run, step, step == 1 and signal.SIGTERM)
                time.sleep(0.1)
    """,
    "with a blocked loop": """
        async def main():
            async with cleanstop.checkpoints("r", grace=0.1) as run:
                async with run.save(1) as folder:
                    (folder / "model").touch()
                signal.raise_signal(signal.SIGTERM)
                time.sleep(600)
        asyncio.run(main())
    """,
    "after the last look, in two blocks": """
        with sync.checkpoints("a", remote="r") as run, sync.checkpoints("b"):
            assert not run.stopping and not run.stopping
            save(run, 1, signal.SIGTERM)
    """,
}


@pytest.mark.parametrize("when", UNASKED)
@pytest.mark.slow
def test_a_signal_that_is_never_asked_about_ends_the_job_after_its_save(tmp_path, when):
    assert start(tmp_path, UNASKED[when]).wait(60) == -signal.SIGTERM
    assert (tmp_path / "r" / names(1)[0] / "DONE").exists()


@pytest.mark.parametrize("number", [signal.SIGINT, getattr(signal, "SIGUSR1", None)])
def test_other_signals_can_be_chosen(tmp_path, number):
    before = signal.getsignal(number)
    with sync.checkpoints(tmp_path, signals=[number]) as run:
        assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
        assert not run.should_stop()
        signal.raise_signal(number)
        assert run.should_stop()
        save(run, 1)
    assert signal.getsignal(number) == before


def test_ranks_that_get_the_signal_a_step_apart_save_one_step_and_may_exit(tmp_path):
    program = """
        rank = int(sys.argv[1])
        with sync.checkpoints("a", remote="r", rank=rank, world_size=3) as run:
            for step in itertools.count():
                if step == 3 + (rank != 1):
                    signal.raise_signal(signal.SIGTERM)
                if run.should_stop():
                    save(run, step)
                    sys.exit(7)
    """
    ranks = [start(tmp_path, program, rank) for rank in range(3)]
    assert [rank.wait(60) for rank in ranks] == [7, 7, 7]
    assert listed(tmp_path / "r") == names(3)
    assert len(os.listdir(tmp_path / "r" / names(3)[0])) == 4
    with sync.checkpoints(tmp_path / "a"):
        pass
    assert listed(tmp_path / "a") == names(3)


def test_a_rank_does_not_wait_for_one_that_has_ended(tmp_path):
    def ask(rank, times):
        with sync.checkpoints(tmp_path, rank=rank, world_size=2) as run:
            return [run.should_stop() for _ in range(times)]

    with ThreadPoolExecutor() as pool:
        shorter = pool.submit(ask, 1, 1)
        with pytest.raises(CleanstopError, match="Rank 1 has ended"):
            ask(0, 2)
    assert shorter.result() == [False]
