import os

import pytest
from support import torch_training as jobs
from support.cloud_servers import free_ports
from support.torch_jobs import run


@pytest.mark.parametrize("executor", ["THREAD", "PROCESS"])
def test_async_save_is_published_only_if_it_was_waited_for(executor, tmp_path):
    assert run(jobs.saves_in_the_background, tmp_path / "run", executor, *free_ports(1), scratch=tmp_path) == [0]
    assert os.listdir(tmp_path / "run") == ["step-00000005"]


@pytest.mark.parametrize("first", [0, 1])
@pytest.mark.parametrize(
    ("job", "files"),
    [
        (jobs.exits_after_saving, ["DONE", "rank0.pt", "rank1.pt"]),
        (jobs.exits_while_saving_in_the_background, [".metadata", "DONE", "__0_0.distcp", "__1_0.distcp"]),
    ],
)
def test_an_exit_after_a_save_loses_nothing(job, files, first, bucket, tmp_path):
    assert run(job, tmp_path / "run", bucket, first, ranks=2, scratch=tmp_path) == [3, 4]
    assert sorted(os.listdir(tmp_path / "run/step-00000001")) == files
    assert [name for name in bucket.names() if "/step-" in name] == [f"run/step-00000001/{name}" for name in files]
