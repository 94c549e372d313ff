"""The assertions about tensors are in the jobs, which run in processes of their own."""

import signal
from functools import partial

import pytest
from support import torch_jobs as jobs


@pytest.fixture
def run(tmp_path):
    return partial(jobs.run, scratch=tmp_path)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "runs" / "checkpoint"


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_save_replaces_the_checkpoint_and_both_readers_load_it(run, path, ranks):
    assert run(jobs.replaces, path, ranks=ranks) == [0] * ranks


@pytest.mark.parametrize("thread_count", [1, 3])
def test_if_one_rank_fails_the_folder_is_as_it_was(run, path, thread_count):
    assert run(jobs.one_rank_fails, path, thread_count, ranks=2) == [0, 0]


def test_a_rank_that_finishes_after_another_has_failed_removes_its_files(run, path):
    assert run(jobs.one_rank_finishes_after_the_other_failed, path, ranks=2) == [0, 0]


def test_kills_keep_the_last_checkpoint_and_leave_nothing_that_piles_up(run, path):
    assert run(jobs.saves, path, 1) == [0]
    for _ in range(2):
        assert run(jobs.dies_saving, path) == [-signal.SIGKILL]
        assert len(list(path.glob("distcp-*"))) == 2
    assert run(jobs.holds, path, 1) == [0]
    assert run(jobs.saves, path, 3) == [0]
    assert len(list(path.glob("distcp-*"))) == 1


def test_a_save_that_a_newer_one_overtakes_fails_and_leaves_it_whole(run, path):
    assert run(jobs.overtaken, path) == [0]


def test_damage_is_noticed_before_any_rank_changes_its_state(run, path):
    assert run(jobs.notices_damage, path, ranks=2) == [0, 0]


def test_what_cannot_work_is_refused(run, path):
    assert run(jobs.refuses, path) == [0]


def test_async_save_can_send_the_writer_to_another_process(run, path):
    assert run(jobs.saves_in_a_process, path, 29500, ranks=2) == [0, 0]
