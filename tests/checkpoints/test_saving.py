"""Saving, keeping and finding checkpoints, in a folder and in a remote that is a folder."""

import errno
import hashlib
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import anyio
import pytest
from support.checkpoints import listed, names, restored, save

import cleanstop
from cleanstop import sync

posix = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")


def beneath(folder):
    return lambda call: any(str(folder) in str(arg) for arg in call.args)


def test_the_newest_and_the_best_are_kept_in_both_places(tmp_path):
    with sync.checkpoints(tmp_path / "a", keep=2, best=("loss", "min"), remote=tmp_path / "r") as run:
        assert run.latest() is None
        for step, loss in enumerate([float("nan"), 1, 5, 4, 3]):
            save(run, step, loss=loss)
        assert run.latest() == cleanstop.Checkpoint(4, tmp_path / "a" / "step-00000004", {"loss": 3})
    assert listed(tmp_path / "a") == names(1, 3, 4)
    assert listed(tmp_path / "r") == names(1, 3, 4)
    assert restored(tmp_path / "b", remote=tmp_path / "r") == (4, "weights 4")
    assert listed(tmp_path / "b") == names(4)


@pytest.mark.parametrize("remote", [None, "r"])
def test_a_save_that_keeps_all_costs_the_same_however_many_there_are(tmp_path, monkeypatch, remote):
    touched = []
    listings = []

    def watch(owner, name, seen):
        real = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda path, *a, **k: seen.append(str(path)) or real(path, *a, **k))

    options = {"keep": None, "best": ("loss", "min"), "remote": remote and tmp_path / remote}
    for step in range(4):
        with sync.checkpoints(tmp_path / "a", **options) as run:
            save(run, step, loss=step)
    with sync.checkpoints(tmp_path / "a", **options) as run:
        save(run, 4, loss=4)  # the first of a run reads what is there
        while remote and not (tmp_path / remote / "step-00000004" / "DONE").exists():
            time.sleep(0.001)
        for owner, name in [(os, "stat"), (os, "lstat"), (Path, "read_bytes")]:
            watch(owner, name, touched)
        for name in ("listdir", "scandir"):
            watch(os, name, listings)
        save(run, 5, loss=5)
    monkeypatch.undo()
    assert any("step-00000005" in path for path in touched)
    assert [path for path in touched if any(name in path for name in names(1, 2, 3))] == []
    assert not {tmp_path / "a", tmp_path / "r"} & set(map(Path, listings))
    assert listed(tmp_path / (remote or "a")) == names(*range(6))


def test_with_all_kept_a_step_saved_again_still_replaces_the_remote_one(tmp_path):
    for content in ("first", "second"):
        with sync.checkpoints(tmp_path / "a", keep=None, remote=tmp_path / "r") as run:
            save(run, 1, content)
    assert listed(tmp_path / "r") == names(1)
    assert restored(tmp_path / "b", remote=tmp_path / "r") == (1, "second")


def test_a_damaged_checkpoint_is_not_uploaded(tmp_path, disk_faults):
    def damage(call):
        if beneath("cleanstop-pending")(call):
            (tmp_path / "a" / "step-00000001" / "model.pt").write_text("weights X")

    disk_faults.before("rename", damage)
    with (
        pytest.raises(cleanstop.ChecksumError, match="step-00000001 is damaged"),
        sync.checkpoints(tmp_path / "a", remote=tmp_path / "r") as run,
    ):
        save(run, 1)
    assert listed(tmp_path / "r") == []


def test_version_2_is_written_and_read(tmp_path):
    body = json.dumps({"path": "model.pt", "size": 1, "sha256": hashlib.sha256(b"w").hexdigest()}) + "\n"

    def marker(saved, jobs="[1]"):
        head = '{"cleanstop_manifest": 1, "count": 1, "cleanstop_checkpoint": 2, "step": 7, '
        head += f'"saved": {saved}, "metrics": {{"loss": 0.5}}, '
        head += '"run": {"id": "a", "remote": null, "adopted": false, "turns": [], '
        head += f'"jobs": {jobs}, "offline": true}}'
        checksum = hashlib.sha256(f"{head}}}\n{body}".encode()).hexdigest()
        return f'{head}, "checksum": "sha256:{checksum}"}}\n{body}'.encode()

    with sync.checkpoints(tmp_path, run_id="a") as run:
        save(run, 7, "w", loss=0.5)
    done = tmp_path / "step-00000007" / "DONE"
    header = json.loads(done.read_text().splitlines()[0])
    assert done.read_bytes() == marker(header["saved"], header["run"]["jobs"])
    done.write_bytes(marker(2**62))  # by a clock far ahead of ours
    assert restored(tmp_path) == (7, "w")
    with sync.checkpoints(tmp_path) as run:
        save(run, 8)
        assert run.latest().step == 8


DAMAGE = {
    "changed": lambda folder: (folder / "model.pt").write_text("weights X"),
    "cut": lambda folder: (folder / "model.pt").write_text("w"),
    "missing": lambda folder: (folder / "model.pt").unlink(),
    "empty marker": lambda folder: (folder / "DONE").write_text(""),
    "edited marker": lambda folder: (folder / "DONE").write_text(
        (folder / "DONE").read_text().replace("{}", '{"a":1}')
    ),
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("place", ["here", "remote"])
@pytest.mark.filterwarnings("ignore:cleanstop moved")
def test_a_damaged_one_is_passed_over_and_can_be_saved_again(tmp_path, damage, place):
    with sync.checkpoints(tmp_path / place) as run:
        save(run, 1)
        save(run, 2)
    DAMAGE[damage](tmp_path / place / "step-00000002")
    remote = tmp_path / "remote" if place == "remote" else None
    with sync.checkpoints(tmp_path / "here", remote=remote) as run:
        with pytest.warns(RuntimeWarning, match="passed over .*step-00000002"):
            assert run.latest().step == 1
        save(run, 2, "again")
    assert restored(tmp_path / ("new" if remote else "here"), remote=remote) == (2, "again")


def test_a_rollback_keeps_the_higher_steps_until_they_are_passed(tmp_path):
    with sync.checkpoints(tmp_path, keep=2) as run:
        for step in (20, 30, 5):
            save(run, step)
        assert run.latest().step == 5
        assert listed(tmp_path)[-3:] == names(5, 20, 30)
        save(run, 40)
    assert listed(tmp_path) == names(5, 40)


def test_a_step_saved_again_replaces_the_remote_one_only_when_whole(tmp_path, disk_faults):
    options = {"keep": 1, "remote": tmp_path / "r"}
    for content in ("first", "second"):
        with sync.checkpoints(tmp_path / "a", **options) as run:
            save(run, 1, content)
    assert listed(tmp_path / "r") == names(1)
    refused = beneath(os.path.join("step-00000001.1", "model.pt"))
    disk_faults.fail("rename", lambda call: OSError(errno.EROFS, "read-only"), when=refused)
    with pytest.raises(cleanstop.IngestError, match="read-only"), sync.checkpoints(tmp_path / "a", **options) as run:
        save(run, 1, "third")
    assert listed(tmp_path / "r") == names(1)
    assert restored(tmp_path / "b", **options) == (1, "second")


def test_folders_of_others_are_never_deleted(tmp_path):
    for place in ("a", "r"):
        (tmp_path / place / "step-00000001").mkdir(parents=True)
        (tmp_path / place / "step-00000001" / "mine").write_text("mine")
    with sync.checkpoints(tmp_path / "a", keep=1, remote=tmp_path / "r") as run:
        with pytest.raises(FileExistsError, match="move or delete"):
            save(run, 1)
        save(run, 2)
        saved = tmp_path / "a" / "step-00000002"
        shutil.copytree(saved, saved.with_name("step-00000000"), copy_function=shutil.copy)  # Wine 8 crashes in copy2
        save(run, 3)
    assert listed(tmp_path / "a") == names(0, 1, 3)
    assert listed(tmp_path / "r") == names(1, 3)


def test_the_next_run_finishes_an_upload_and_removes_its_remains(tmp_path):
    with sync.checkpoints(tmp_path / "a") as run:
        save(run, 2)
    (tmp_path / "r" / "step-00000001").mkdir(parents=True)
    (tmp_path / "r" / "step-00000001" / "model.pt").touch()
    (tmp_path / "r" / "step-00000001.cleanstop-pending").touch()
    restored(tmp_path / "a", remote=tmp_path / "r")
    assert names(2)[0] in listed(tmp_path / "r")
    with sync.checkpoints(tmp_path / "a", remote=tmp_path / "r") as run:
        save(run, 3)
    assert listed(tmp_path / "r") == names(2, 3)


def test_opening_removes_what_a_dead_container_left_but_not_live_work(tmp_path):
    dead, other = "00000000_00000000_1_1-000000000000", "11111111_00000000_1_1-000000000000"
    with sync.checkpoints(tmp_path) as run, run.save(1) as folder:
        (folder / "model.pt").write_text("live")
        (tmp_path / f".cleanstop-run-1-{dead}-rank-0").touch()
        (tmp_path / f".cleanstop-1-t-{dead}").mkdir()
        (tmp_path / f".cleanstop-1-t-{other}").mkdir()
        assert restored(tmp_path) is None
    assert listed(tmp_path) == [f".cleanstop-1-t-{other}", *names(1)]


@pytest.mark.parametrize(
    ("operation", "error", "raised"),
    [
        ("sync", OSError(errno.ENOSPC, "full"), cleanstop.SpaceError),
        ("rename", PermissionError(errno.EACCES, "held"), PermissionError),
    ],
)
def test_a_failed_save_leaves_the_last_good_one(tmp_path, disk_faults, operation, error, raised):
    with sync.checkpoints(tmp_path, keep=1, lock_timeout=0.01) as run:
        save(run, 1)
        disk_faults.fail(
            operation, lambda call: error, when=lambda call: "step-" in str(call.args) or operation == "sync"
        )
        with pytest.raises(raised):
            save(run, 2)
    assert listed(tmp_path) == names(1)


@pytest.mark.parametrize("name", [None, "DONE"])
def test_a_folder_that_is_no_checkpoint_is_refused(tmp_path, name):
    with sync.checkpoints(tmp_path) as run, pytest.raises(ValueError, match=name or "no files"), run.save(1) as folder:
        name and (folder / name).touch()
    assert listed(tmp_path) == []


@pytest.mark.parametrize(
    "options", [{"keep": 0}, {"best": "loss"}, {"rank": 1}, {"grace": -1}, {"remote": "https://example.com/"}]
)
def test_bad_arguments_are_named(tmp_path, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        sync.checkpoints(tmp_path, **options)


def test_save_later_does_not_hold_the_caller_and_outlasts_an_error(tmp_path):
    go = threading.Event()

    def train():
        with sync.checkpoints(tmp_path) as run:
            run.save_later(1, lambda folder: go.wait(30) and (folder / "model.pt").write_text("late"))
            go.set()
            raise KeyError

    with pytest.raises(KeyError):
        train()
    assert restored(tmp_path) == (1, "late")


def test_a_background_failure_is_raised_once_by_the_next_call_or_the_end(tmp_path):
    with sync.checkpoints(tmp_path) as run:
        run.save_later(1, lambda folder: 1 / 0)
        with pytest.raises(ZeroDivisionError, match="step 1"):
            run.latest()
    with pytest.raises(SystemExit), sync.checkpoints(tmp_path) as run:
        run.save_later(1, sys.exit)
    assert listed(tmp_path) == []


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_a_cancellation_stops_a_background_save(tmp_path, backend):
    if backend == "trio" and sys.platform == "win32":
        pytest.skip("trio does not run under Wine")
    started = threading.Event()

    def endless(folder):
        (folder / "model.pt").touch()
        started.set()
        while True:
            cleanstop.check_cancelled()
            time.sleep(0.001)

    async def main():
        with anyio.CancelScope() as scope:
            async with cleanstop.checkpoints(tmp_path / "a", remote=tmp_path / "r") as run:
                await run.save_later(1, lambda folder: (folder / "model.pt").touch())
                await run.save_later(2, endless)
                await cleanstop.run_in_thread(started.wait)
                scope.cancel()
        assert scope.cancelled_caught

    anyio.run(main, backend=backend)
    assert listed(tmp_path / "a") == names(1)


@posix
def test_sigterm_lets_the_save_finish_and_reaches_the_old_handler(tmp_path):
    calls = []
    before = signal.signal(signal.SIGTERM, handler := lambda number, frame: calls.append(number))
    try:
        with sync.checkpoints(tmp_path / "a", remote=tmp_path / "r") as run, run.save(1) as folder:
            assert not run.stopping
            signal.raise_signal(signal.SIGTERM)
            (folder / "model.pt").write_text("last")
        assert run.stopping
        assert signal.getsignal(signal.SIGTERM) is handler
    finally:
        signal.signal(signal.SIGTERM, before)
    assert calls == [signal.SIGTERM]
    assert listed(tmp_path / "r") == names(1)


@posix
def test_after_sigterm_an_upload_gives_way_to_the_newest(tmp_path, disk_faults):
    held = hold_upload(disk_faults, tmp_path / "r" / "step-00000001" / "model.pt")
    with sync.checkpoints(tmp_path / "a", keep=1, remote=tmp_path / "r") as run:
        save(run, 1)
        assert held.wait(30)
        save(run, 2)
        save(run, 3)
        assert listed(tmp_path / "a")[1:] == names(1, 3)
        signal.raise_signal(signal.SIGTERM)
        assert run.stopping
    assert listed(tmp_path / "a") == listed(tmp_path / "r") == names(3)


@posix
def test_an_upload_that_outlasts_the_grace_leaves_nothing(tmp_path, disk_faults):
    held = hold_upload(disk_faults, tmp_path / "r" / "step-00000001" / "model.pt")

    def train():
        with sync.checkpoints(tmp_path / "a", remote=tmp_path / "r", grace=0.01) as run:
            save(run, 1)
            assert held.wait(30)
            signal.raise_signal(signal.SIGTERM)
            assert run.stopping

    with pytest.warns(RuntimeWarning, match="grace"):
        train()
    assert listed(tmp_path / "r") == []


def hold_upload(disk_faults, path):
    held = threading.Event()

    def hook(call):
        while beneath(path)(call):
            held.set()
            cleanstop.check_cancelled()
            time.sleep(0.001)

    disk_faults.before("rename", hook)
    return held


def rank(folder, number, **options):
    return sync.checkpoints(folder, rank=number, world_size=2, **options)


def save_part(run, step, name, content="part"):
    with run.save(step) as folder:
        (folder / "shards").mkdir()
        (folder / "shards" / name).write_text(content)


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_ranks_make_one_checkpoint_once_all_have_finished(tmp_path, order):
    options = {"keep": 1, "remote": tmp_path / "r"}
    with rank(tmp_path / "a", order[0], **options) as first:
        save_part(first, 1, "a")
        with rank(tmp_path / "a", order[1], **options) as second:
            assert first.latest() is None
            save_part(second, 1, "b")
            save_part(first, 2, "a")
            save_part(second, 2, "b")
    assert listed(tmp_path / "a") == listed(tmp_path / "r") == names(2)
    assert listed(tmp_path / "r" / "step-00000002" / "shards") == ["a", "b"]


def test_a_rank_that_ends_without_its_part_fails_the_save(tmp_path):
    def train():
        with rank(tmp_path, 0) as first, rank(tmp_path, 1):
            save_part(first, 1, "a")

    with pytest.raises(cleanstop.CleanstopError, match="rank 1 failed"):
        train()
    assert restored(tmp_path) is None
    assert listed(tmp_path) == []


def test_the_part_of_a_killed_run_is_not_mixed_in(tmp_path):
    script = (
        "import os, sys, cleanstop.sync\n"
        "with cleanstop.sync.checkpoints(sys.argv[1], rank=0, world_size=2) as run:\n"
        "    with run.save(1) as folder: (folder / 'old').touch()\n"
        "    os._exit(0)"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True)
    with pytest.raises(cleanstop.CleanstopError, match="rank_timeout"), rank(tmp_path, 1, rank_timeout=0.05) as run:
        save_part(run, 1, "b")
    assert restored(tmp_path) is None
    assert listed(tmp_path) == []


@pytest.mark.filterwarnings("ignore:cleanstop could not finish")
def test_ranks_may_not_write_different_files_of_one_name(tmp_path):
    def train():
        with rank(tmp_path, 0) as first, rank(tmp_path, 1) as second:
            save_part(first, 1, "a", "one")
            save_part(second, 1, "a", "other")

    with pytest.raises((ValueError, cleanstop.CleanstopError), match="several ranks wrote shards/a"):
        train()
    assert restored(tmp_path) is None
