import importlib
import os
import pickle

import pytest

from cleanstop import SpaceError
from cleanstop.integrations.lightning import CheckpointIO

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize("package", ["lightning.pytorch", "pytorch_lightning"])
def test_a_resumed_run_ends_with_the_same_weights(tmp_path, package, background):
    import torch

    pl = importlib.import_module(package)

    class Model(pl.LightningModule):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            self.layer = torch.nn.Linear(2, 1)

        def training_step(self, batch):
            return self.layer(batch).square().sum()

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    def fit(name, epochs, resume=None):
        plugin = pickle.loads(pickle.dumps(CheckpointIO(background=background)))
        keep = pl.callbacks.ModelCheckpoint(tmp_path / name, "{epoch}")
        trainer = pl.Trainer(max_epochs=epochs, plugins=[plugin], callbacks=[keep], logger=False, accelerator="cpu")
        trainer.fit(model := Model(), torch.utils.data.DataLoader(torch.ones(2, 2)), ckpt_path=resume)
        assert trainer.strategy.checkpoint_io is plugin
        assert os.listdir(tmp_path / name) == [f"epoch={epochs - 1}.ckpt"]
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
