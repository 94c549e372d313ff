"""A run that version 0.2.0 wrote has no id, and is adopted whole: on a disk, in a bucket, or in both."""

import json
from pathlib import Path
from types import SimpleNamespace

import pytest
from contract.store import serving
from stored import samples_0_2 as samples
from support.checkpoints import names, restored, save, train

from cleanstop import CleanstopError, sync

STORED = json.loads(Path(__file__).with_name("7adba04.json").read_bytes())["bucket_checkpoints"]


@pytest.fixture(params=["disk", "bucket", "disk and bucket", "disk, then a new bucket"])
def old(request, tmp_path):
    """Steps 1, 2 and 3, with the losses 0.25, 0.75 and 0.5."""
    with serving(pause=lambda: None) as store:
        old = SimpleNamespace(dir=tmp_path / "run", options={"best": ("loss", "min")}, objects=store.objects)
        old.has_remote = "bucket" in request.param
        if "disk" in request.param:
            samples.restore(STORED["dir"], old.dir)
        if old.has_remote:
            old.options |= {"remote": "s3://bucket/run", "store_options": samples.options_for(store)}
        if old.has_remote and "new" not in request.param:
            store.objects.update({key: text.encode() for key, text in STORED["objects"].items()})
        old.next_dir = tmp_path / "next machine" if old.has_remote else old.dir
        yield old


def state(found):
    return (found.path / "rank 0" / "state.txt").read_text()


def in_its_home(old):
    if old.has_remote:
        return sorted({key.split("/")[1] for key in old.objects if key.startswith("run/step-")})
    return sorted(path.name for path in old.dir.glob("step-*"))


def test_its_checkpoints_can_be_listed_and_chosen(old):
    with sync.checkpoints(old.dir, **old.options) as run:
        assert [(each.step, each.metrics["loss"]) for each in run.list()] == [(1, 0.25), (2, 0.75), (3, 0.5)]
        assert [state(run.best()), state(run.get(2)), state(run.latest())] == ["step 1", "step 2", "step 3"]


def test_they_count_and_are_rotated_like_new_ones(old):
    train(old.dir, {4: 1.0}, keep=2, **old.options)
    assert in_its_home(old) == names(1, 3, 4)
    train(old.next_dir, {5: 1.0}, keep=2, **old.options)
    assert in_its_home(old) == names(1, 4, 5)
    with sync.checkpoints(old.next_dir, keep=2, **old.options) as run:
        assert state(run.best()) == "step 1"
        save(run, 6, loss=0.1)
    assert in_its_home(old) == names(5, 6)


@pytest.mark.parametrize("since", [{}, {4: 0.1}], ids=["at once", "after a save"])
def test_it_can_go_back_to_one_of_them(old, since):
    train(old.dir, since, keep=None, **old.options)
    with sync.checkpoints(old.dir, **old.options) as run:
        assert state(run.rollback(2)) == "step 2"
    with sync.checkpoints(old.next_dir, **old.options) as run:
        assert (state(run.latest()), state(run.best())) == ("step 2", "step 1")
        save(run, 3, "again", loss=1.0)
    assert restored(old.dir, **old.options) == (3, "again")


def test_it_is_not_mixed_with_a_new_run(old, tmp_path):
    train(tmp_path / "other", [9], remote=tmp_path / "remote")
    train(old.dir, [], **old.options)
    with pytest.raises(CleanstopError, match=r"a run of cleanstop 0\.2"):
        restored(old.dir, remote=tmp_path / "remote")
