import importlib
import multiprocessing
import os
import pickle
import threading

import pytest
from support.cloud_servers import READER

from cleanstop import SourceError, SpaceError
from cleanstop.integrations.lightning import CheckpointIO

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture
def seen_bucket(bucket, monkeypatch):
    """Lightning's own s3fs can reach it too."""
    import s3fs

    for name, value in bucket.environment().items():
        monkeypatch.setenv(name, value)
    s3fs.S3FileSystem.clear_instance_cache()
    return bucket


def model_for(pl):
    import torch

    class Model(pl.LightningModule):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            self.layer = torch.nn.Linear(2, 1)

        def training_step(self, batch):
            self.log("epochs", float(self.current_epoch))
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


def test_a_killed_run_restores_from_s3_on_an_empty_disk(tmp_path, seen_bucket, monkeypatch):
    import pytorch_lightning as pl
    import torch

    url, plugin = seen_bucket.url("last.ckpt"), CheckpointIO(background=True)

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
    assert plugin.load_checkpoint(url)["global_step"] == 4
    assert torch.equal(fit(resume=url), fit())


def fit_with(plugin, saver, epochs, resume=None, hook=None):
    import pytorch_lightning as pl
    import torch

    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = pl.Trainer(max_epochs=epochs, plugins=[plugin], callbacks=[saver], accelerator="cpu", **quiet)
    model = model_for(pl)
    model.on_save_checkpoint = hook or model.on_save_checkpoint
    trainer.fit(model, torch.utils.data.DataLoader(torch.ones(2, 2)), ckpt_path=resume)


@pytest.mark.parametrize("background", [False, True])
def test_lightning_sees_what_was_saved_and_removed_in_a_bucket(seen_bucket, background):
    import fsspec
    from pytorch_lightning.callbacks import ModelCheckpoint

    seen_bucket.put("run/notes", b"so that Lightning lists the folder")
    saver = ModelCheckpoint(seen_bucket.url("run"), "best", monitor="epochs", save_top_k=2)
    fit_with(plugin := CheckpointIO(background=background), saver, 2)
    assert seen_bucket.names() == ["run/best-v1.ckpt", "run/best.ckpt", "run/notes"]

    def listed():
        return len(fsspec.filesystem("s3").ls(seen_bucket.url("run")))

    assert listed() == 3
    plugin.remove_checkpoint(saver.best_model_path)
    if background:
        plugin.teardown()
    assert listed() == 2


class Held:
    """Its save waits for an event."""

    def __init__(self, event):
        self.event = event

    def __deepcopy__(self, memo):
        return self

    def __reduce__(self):
        self.event.wait(0.5)  # the wait ends early only if Lightning has wrongly gone on
        return int, ()


def test_the_name_of_a_save_under_way_is_not_free(tmp_path):
    from pytorch_lightning.callbacks import ModelCheckpoint

    named_the_next = threading.Event()

    def hold_the_first(checkpoint):
        if checkpoint["epoch"] == 0:
            checkpoint["held"] = Held(named_the_next)
        else:
            named_the_next.set()

    saver = ModelCheckpoint(tmp_path, "best", monitor="epochs", save_top_k=2)
    fit_with(CheckpointIO(background=True), saver, 2, hook=hold_the_first)
    assert sorted(os.listdir(tmp_path)) == ["best-v1.ckpt", "best.ckpt"]


class Fatal:
    def __deepcopy__(self, memo):
        return self

    def __reduce__(self):
        threading.Event().wait(0.2)  # a slow disk
        os.kill(os.getpid(), 9)


class DiesAfterRemoving(CheckpointIO):
    def remove_checkpoint(self, path):
        super().remove_checkpoint(path)
        os.kill(os.getpid(), 9)


@pytest.mark.parametrize(("dies", "epoch"), [("saving", 0), ("after removing", 1)])
def test_the_link_to_the_last_survives_a_kill(tmp_path, dies, epoch):
    import torch
    from pytorch_lightning.callbacks import ModelCheckpoint

    def hook(checkpoint):
        if (dies, checkpoint["epoch"]) == ("saving", 1):
            checkpoint["fatal"] = Fatal()

    plugin = (CheckpointIO if dies == "saving" else DiesAfterRemoving)(background=True)
    arguments = plugin, ModelCheckpoint(tmp_path, save_last="link"), 2, None, hook
    killed = multiprocessing.get_context("fork").Process(target=fit_with, args=arguments, daemon=True)
    killed.start()
    killed.join(60)
    assert killed.exitcode == -9
    assert torch.load(tmp_path / "last.ckpt")["epoch"] == epoch


def test_a_resumed_run_does_not_overwrite_its_best_through_the_link(tmp_path):
    import torch
    from pytorch_lightning.callbacks import ModelCheckpoint

    for epochs, resume in (1, None), (2, tmp_path / "last.ckpt"):
        saver = ModelCheckpoint(tmp_path, "best", monitor="epochs", save_last="link", enable_version_counter=False)
        fit_with(CheckpointIO(), saver, epochs, resume)
    steps = {path.name: torch.load(path)["global_step"] for path in tmp_path.iterdir()}
    assert steps == {"best.ckpt": 2, "last.ckpt": 4}
