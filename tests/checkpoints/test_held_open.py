"""Windows cannot rename or remove what another process holds open, as a virus scanner or a viewer does."""

from contextlib import ExitStack

import pytest
from support.locks import held, on_windows

from cleanstop import sync

pytestmark = on_windows


def save(run, step, data=b"weights"):
    with run.save(step) as folder:
        (folder / "model.pt").write_bytes(data)


def names(folder):
    return sorted(path.name for path in folder.iterdir() if path.is_dir())


@pytest.mark.parametrize("name", ["model.pt", "DONE"])
@pytest.mark.parametrize("place", ["local", "remote"])
def test_rotation_outlasts_a_hold_on_the_old_checkpoint(tmp_path, place, name):
    options = {"keep": 1, "remote": tmp_path / "remote"}
    with sync.checkpoints(tmp_path / "local", **options) as run:
        save(run, 1)
    with (
        held(tmp_path / place / "step-00000001" / name, seconds=1) as release_soon,
        sync.checkpoints(tmp_path / "local", **options) as run,
    ):
        release_soon()
        save(run, 2)
        assert run.latest().step == 2
    assert names(tmp_path / "local") == names(tmp_path / "remote") == ["step-00000002"]


def test_saving_a_step_again_outlasts_a_hold_on_it(tmp_path):
    with sync.checkpoints(tmp_path) as run:
        save(run, 1)
        with held(tmp_path / "step-00000001/model.pt", seconds=1) as release_soon:
            release_soon()
            save(run, 1, b"newer")
        assert (run.latest().path / "model.pt").read_bytes() == b"newer"
    assert names(tmp_path) == ["step-00000001"]


def test_a_save_outlasts_a_hold_on_the_file_just_written(tmp_path):
    with sync.checkpoints(tmp_path) as run, ExitStack() as holds:
        with run.save(1) as folder:
            (folder / "model.pt").write_bytes(b"weights")
            holds.enter_context(held(folder / "model.pt", exclusive=True, seconds=1))()
        assert run.latest().step == 1


def test_latest_does_not_take_a_held_checkpoint_for_a_damaged_one(tmp_path):
    with sync.checkpoints(tmp_path) as run:
        save(run, 1)
        save(run, 2)
    with (
        held(tmp_path / "step-00000002/model.pt", exclusive=True, seconds=1) as release_soon,
        sync.checkpoints(tmp_path) as run,
    ):
        release_soon()
        assert run.latest().step == 2
