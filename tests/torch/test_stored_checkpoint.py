"""What version 0.2.0 saved still loads. `stored/samples_0_2.py` made the sample."""

import json
from pathlib import Path

from stored import samples_0_2 as samples
from support import torch_jobs as jobs

STORED = json.loads(Path(samples.__file__).with_name("7adba04-torch.json").read_bytes())


def test_an_old_distributed_checkpoint_loads_and_the_next_save_replaces_it(tmp_path):
    path = tmp_path / "checkpoint"
    samples.restore(STORED["distributed_checkpoint"], path)
    [old] = path.glob("distcp-*")
    assert jobs.run(jobs.holds, path, 7, scratch=tmp_path) == [0]
    assert jobs.run(jobs.saves, path, 8, scratch=tmp_path) == [0]
    assert not old.exists()
