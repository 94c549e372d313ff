import importlib
import os
import pickle
import subprocess
import sys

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


TRAIN = """
import os, sys, torch, pytorch_lightning as pl
from cleanstop.integrations.lightning import CheckpointIO
url, role = sys.argv[1:]
plugin = CheckpointIO(background=True)

class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layer = torch.nn.Linear(2, 1)
    def training_step(self, batch):
        if role == "killed" and self.current_epoch == 2:
            plugin.teardown()
            os.kill(os.getpid(), 9)
        return self.layer(batch).square().sum()
    def on_train_epoch_end(self):
        if role == "killed":
            self.trainer.save_checkpoint(url)
    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())

def fit(resume=None):
    trainer = pl.Trainer(max_epochs=4, plugins=[plugin], logger=False, enable_checkpointing=False, accelerator="cpu")
    trainer.fit(model := Model(), torch.utils.data.DataLoader(torch.ones(2, 2)), ckpt_path=resume)
    return model.layer.weight

if role == "killed":
    fit()
torch.save(plugin.load_checkpoint(url), "restored.ckpt")  # a URL as ckpt_path would need s3fs
assert torch.equal(fit("restored.ckpt"), fit())
try:
    plugin.load_checkpoint(url + ".missing")
except FileNotFoundError:
    sys.exit(0)
sys.exit(1)
"""


def test_a_killed_run_restores_from_s3_on_an_empty_disk(tmp_path, bucket):
    env = os.environ | {f"AWS_{name.upper()}": value for name, value in bucket.options().items()}
    env |= {"AWS_ENDPOINT_URL": env["AWS_ENDPOINT"], "AWS_ALLOW_HTTP": "true"}
    for role, status in [("killed", -9), ("restored", 0)]:
        (tmp_path / role).mkdir()
        command = [sys.executable, "-c", TRAIN, bucket.url("last.ckpt"), role]
        done = subprocess.run(command, cwd=tmp_path / role, env=env, capture_output=True, text=True, check=False)
        assert done.returncode == status, done.stderr
