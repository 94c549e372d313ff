import importlib
import multiprocessing
import os
import pickle

import pytest
from support.cloud_servers import READER

from cleanstop import SourceError, SpaceError
from cleanstop.integrations.lightning import CheckpointIO

pytestmark = pytest.mark.filterwarnings("ignore")


def model_for(pl):
    import torch

    class Model(pl.LightningModule):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            self.layer = torch.nn.Linear(2, 1)

        def training_step(self, batch):
            return self.layer(batch).square().sum()

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    return Model()


@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize("package", ["lightning.pytorch", "pytorch_lightning"])
def test_a_resumed_run_ends_with_the_same_weights(tmp_path, package, background):
    import torch

    pl = importlib.import_module(package)

    def fit(name, epochs, resume=None):
        plugin = pickle.loads(pickle.dumps(CheckpointIO(background=background)))
        keep = pl.callbacks.ModelCheckpoint(tmp_path / name, "{epoch}")
        trainer = pl.Trainer(max_epochs=epochs, plugins=[plugin], callbacks=[keep], logger=False, accelerator="cpu")
        trainer.fit(model := model_for(pl), torch.utils.data.DataLoader(torch.ones(2, 2)), ckpt_path=resume)
        assert trainer.strategy.checkpoint_io is plugin
        kept = {resume.name} if resume else set()  # Lightning never removes the one that it resumed from
        assert set(os.listdir(tmp_path / name)) == {f"epoch={epochs - 1}.ckpt", *kept}
        return model.layer.weight

    fit("stopped", 2)
    assert torch.equal(fit("stopped", 4, tmp_path / "stopped/epoch=1.ckpt"), fit("whole", 4))


@pytest.mark.parametrize("background", [False, True])
def test_a_failed_save_is_raised_and_keeps_the_old_checkpoint(tmp_path, background):
    import torch

    (old := tmp_path / "old.ckpt").write_bytes(b"old")
    plugin = CheckpointIO(background=background, min_free="1000TB")
    with pytest.raises(SpaceError):
        plugin.save_checkpoint({"weights": torch.ones(1 << 20)}, tmp_path / "new.ckpt")
        plugin.remove_checkpoint(old)
        plugin.teardown()
    assert os.listdir(tmp_path) == ["old.ckpt"]


def test_a_background_save_holds_the_values_at_the_call(tmp_path):
    import torch

    plugin, weights = CheckpointIO(background=True), torch.zeros(1 << 20)
    plugin.save_checkpoint({"weights": weights}, tmp_path / "a.ckpt")
    weights += 1
    assert not plugin.load_checkpoint(tmp_path / "a.ckpt")["weights"].any()
    plugin.teardown()


@pytest.mark.parametrize("background", [False, True])
def test_checkpoints_rotate_in_a_bucket(bucket, background):
    import torch

    for name in ("old.ckpt", "old.ckpt.keep", "sharded.ckpt/0", "sharded.ckpt/1"):
        bucket.put(name, b"old")
    plugin = pickle.loads(pickle.dumps(CheckpointIO(background=background, store_options=bucket.options())))
    plugin.save_checkpoint({"weights": torch.ones(3)}, bucket.url("new.ckpt"))
    for name in ("old.ckpt", "sharded.ckpt", "missing.ckpt"):
        plugin.remove_checkpoint(bucket.url(name))
    assert plugin.load_checkpoint(bucket.url("new.ckpt"))["weights"].tolist() == [1, 1, 1]
    assert bucket.names() == ["new.ckpt", "old.ckpt.keep"]
    with pytest.raises(FileNotFoundError):
        plugin.load_checkpoint(bucket.url("old.ckpt"))
    plugin.teardown()


@pytest.mark.parametrize("background", [False, True])
def test_a_store_that_refuses_a_save_or_a_removal_is_heard(bucket, background):
    import torch

    bucket.put("old.ckpt", b"old")
    plugin = CheckpointIO(background=background, store_options=bucket.options(access_key_id=READER))
    with pytest.raises(SourceError, match=r"old\.ckpt"):
        plugin.remove_checkpoint(bucket.url("old.ckpt"))
        plugin.teardown()
    with pytest.raises(SourceError, match=r"new\.ckpt"):
        plugin.save_checkpoint({"weights": torch.ones(5 << 20)}, bucket.url("new.ckpt"))
        plugin.teardown()
    plugin.remove_checkpoint(bucket.url("old.ckpt"))  # not even tried, after a failed save
    plugin.teardown()
    assert bucket.names() == ["old.ckpt"]


def test_a_killed_run_restores_from_s3_on_an_empty_disk(tmp_path, bucket, monkeypatch):
    import pytorch_lightning as pl
    import torch

    url, plugin = bucket.url("last.ckpt"), CheckpointIO(background=True, store_options=bucket.options())

    class SaveThenDie(pl.Callback):
        def on_train_epoch_end(self, trainer, model):
            trainer.save_checkpoint(url)

        def on_train_epoch_start(self, trainer, model):
            if trainer.current_epoch == 2:
                plugin.teardown()
                os.kill(os.getpid(), 9)

    def fit(callbacks=None, resume=None):
        quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        trainer = pl.Trainer(max_epochs=4, plugins=[plugin], callbacks=callbacks, accelerator="cpu", **quiet)
        trainer.fit(model := model_for(pl), torch.utils.data.DataLoader(torch.ones(2, 2)), ckpt_path=resume)
        return model.layer.weight

    monkeypatch.chdir(tmp_path)
    killed = multiprocessing.get_context("fork").Process(target=fit, args=[[SaveThenDie()]], daemon=True)
    killed.start()  # a fork, since importing Lightning again takes seconds
    killed.join(60)
    assert (killed.exitcode, os.listdir()) == (-9, [])
    torch.save(restored := plugin.load_checkpoint(url), "restored.ckpt")  # a URL as ckpt_path would need s3fs
    assert restored["global_step"] == 4
    assert torch.equal(fit(resume="restored.ckpt"), fit())
