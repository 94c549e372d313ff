import os
from pathlib import Path

import pytest


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # Ray Data warns of its own defaults
def test_two_workers_merge_their_files_into_one_checkpoint(cluster, tmp_path):
    from ray.train import RunConfig, ScalingConfig
    from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

    def loop():
        from ray import train

        from cleanstop.integrations.ray_train import checkpoint_upload_fn

        rank = train.get_context().get_world_rank()
        (folder := tmp_path / f"local[{rank}]").mkdir()
        (folder / f"{rank}.bin").write_text(str(rank))
        upload = checkpoint_upload_fn(tmp_path / "run")
        train.report({}, train.Checkpoint.from_directory(folder), checkpoint_upload_fn=upload)

    config = RunConfig(name="run", storage_path=str(tmp_path))
    result = DataParallelTrainer(loop, scaling_config=ScalingConfig(num_workers=2), run_config=config).fit()
    saved = Path(result.checkpoint.path)
    assert sorted(os.listdir(saved)) == ["0.bin", "1.bin", "rank-0.manifest.json", "rank-1.manifest.json"]
    assert (saved / "1.bin").read_text() == "1"
