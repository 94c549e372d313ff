"""A run knows its own checkpoints, deletes only those, and can choose among them and go back."""

import os
import shutil
import subprocess
import sys
import threading
import traceback
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial

import anyio
import pytest
from support.checkpoints import listed, names, restored, save, train, tree, weights

import cleanstop
from cleanstop import ChecksumError, CleanstopError, sync

copy = partial(shutil.copytree, copy_function=shutil.copy)  # Wine 8 crashes in copy2
BEST = ("loss", "min")


@pytest.fixture(autouse=True)
def _in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save_without_restoring(folder, step, **options):
    with sync.checkpoints(folder, **options) as run:
        save(run, step)


@pytest.mark.parametrize("call", [restored, lambda folder, **options: save_without_restoring(folder, 9, **options)])
@pytest.mark.parametrize(
    ("first_remote", "options", "way_out"),
    [
        ("ra", {"remote": "rb"}, "start from an empty dir"),
        (None, {"remote": "rb"}, "start from an empty dir"),
        ("ra", {"remote": "empty"}, "run_id="),
        ("ra", {"run_id": "other"}, "of its own"),
    ],
)
def test_a_folder_that_another_experiment_left_is_refused(tmp_path, call, first_remote, options, way_out):
    train("b", [1], remote="rb")
    train("scratch", [5], remote=first_remote)
    before = tree(tmp_path)
    with pytest.raises(CleanstopError, match=way_out):
        call("scratch", **options)
    assert tree(tmp_path) == before


def test_an_empty_folder_joins_by_restoring_or_by_id():
    train("a", [1], remote="r", run_id="bert")
    with pytest.raises(CleanstopError, match=r"latest\(\) first, or pass run_id='bert'"):
        save_without_restoring("b", 2, remote="r")
    save_without_restoring("b", 2, remote="r", run_id="bert")
    train("c", [3], remote="r")
    assert listed("r") == names(1, 2, 3)


def test_a_run_moves_to_another_remote_by_its_id():
    train("a", [1], remote="r", run_id="bert")
    train("a", [2], remote="new", run_id="bert")
    train("a", [3], remote="new")
    assert listed("new") == names(1, 2, 3)


def test_a_job_that_began_afresh_does_not_join_a_run_that_came_later():
    with sync.checkpoints("a") as late:
        assert late.latest() is None
        train("a", [7])
        with pytest.raises(CleanstopError, match="has not restored"):
            save(late, 1)


def test_a_second_writer_takes_over_and_the_first_one_fails():
    def first_writer():
        with sync.checkpoints("a", remote="r") as first:
            first.rollback(1)  # returns once it has the remote
            train("b", [2], "second", remote="r")
            save(first, 3, "first")

    train("a", [1], remote="r")
    with pytest.raises(CleanstopError, match="taken over"):
        first_writer()
    assert restored("c", remote="r") == (2, "second")


@pytest.mark.parametrize("restores", [True, False])
def test_a_node_that_trained_on_without_knowing_of_another_does_not_win(restores):
    train("a", [10], remote="r")
    train("b", [20, 30], "b", remote="r")
    train("a", [15], "stale")
    if not restores:
        with pytest.raises(CleanstopError, match="has not restored"):
            save_without_restoring("a", 16, remote="r")
    with pytest.warns(RuntimeWarning, match="taken the run over"):
        assert restored("a", remote="r") == (30, "b")
    train("a", [40], remote="r")
    assert listed("r") == names(20, 30, 40)
    assert names(15)[0] in listed("a/.cleanstop-replaced")


def test_a_remote_that_vanishes_is_not_made_again():
    def job():
        with sync.checkpoints("a", remote="r") as run:
            run.rollback(1)  # returns once it has the remote
            os.rename("r", "unmounted")
            save(run, 2)

    train("a", [1], remote="r")
    with pytest.raises(CleanstopError, match="is mounted"):
        job()
    with pytest.raises(CleanstopError, match="is mounted"), sync.checkpoints("a", remote="r") as run:
        run.rollback(1)
    assert not os.path.exists("r")


@pytest.mark.parametrize("call", [restored, partial(save_without_restoring, step=1)])
def test_a_new_machine_does_not_start_afresh_where_the_remotes_parent_is_missing(tmp_path, call):
    os.mkdir("mount")
    with pytest.raises(CleanstopError, match="is mounted"):
        call("a", remote="mount/runs/bert")
    assert tree(tmp_path) == {"a": False, "mount": False}
    os.mkdir("mount/runs")
    call("a", remote="mount/runs/bert")


def test_a_remote_beside_the_folder_needs_no_parent():
    assert restored("out/a", remote="out/r", read_only=True) is None
    train("out/a", [1], remote="out/r")


@pytest.mark.parametrize(("remote", "run_id"), [("mount", None), ("mount/run", None), ("mount/run", "bert")])
@pytest.mark.parametrize("folder", ["saved", "fetched"])
def test_a_folder_does_not_take_a_bare_mount_point_for_its_remote(tmp_path, remote, run_id, folder):
    os.mkdir("mount")
    train("saved", [1], remote=remote, run_id="bert")
    restored("fetched", remote=remote)
    os.rename("mount", "unmounted")
    os.mkdir("mount")
    before = tree(tmp_path)
    with pytest.raises(CleanstopError, match="is mounted"):
        restored(folder, remote=remote, run_id=run_id)
    assert tree(tmp_path) == before
    with pytest.raises(CleanstopError, match="create the folder and pass run_id='bert'"):
        save_without_restoring(folder, 2, remote=remote, run_id=run_id)
    assert (listed(folder), os.listdir("mount")) == (names(1, 2), [])
    os.makedirs(remote, exist_ok=True)
    train(folder, [3], remote=remote, run_id="bert")
    assert restored("new", remote=remote)[0] == 3


def test_a_job_that_ended_before_its_first_upload_is_caught_up_with():
    with sync.checkpoints("a", remote="r") as run, run.save(1) as folder:
        (folder / "model.pt").write_text("weights")
        copy("r", "as a kill leaves it")
    shutil.rmtree("r")
    os.rename("as a kill leaves it", "r")
    restored("a", remote="r")
    assert listed("r") == names(1)


def test_the_command_leaves_alone_the_remote_of_a_copy_that_was_trained_without_it(tmp_path):
    train("a", [1], remote="r")
    copy("a", "fork")
    train("fork", [2, 3])
    before = tree(tmp_path / "r")
    subprocess.run([sys.executable, "-m", "cleanstop", "checkpoints", "rollback", "fork", "2"], check=True)
    assert restored("fork")[0] == 2
    assert tree(tmp_path / "r") == before


@pytest.mark.filterwarnings("ignore:cleanstop could not finish")
def test_a_rank_of_an_earlier_launch_is_not_mixed_in():
    def launches():
        rank = partial(sync.checkpoints, "a", world_size=2)
        with rank(rank=1) as old, rank(rank=1), rank(rank=0) as new:
            save(old, 1)
            save(new, 1)

    with pytest.raises(CleanstopError) as raised:
        launches()
    assert "open as rank 1" in "".join(traceback.format_exception(raised.value))
    assert restored("a") is None


def test_a_reader_that_finishes_an_upload_does_not_take_over():
    train("a", [1])
    with sync.checkpoints("a", remote="r") as writer:
        writer.rollback(1)
        copy("a", "copy")
        train("copy", [2])
        assert restored("copy", remote="r")[0] == 2
        save(writer, 3)
    assert listed("r") == names(1, 2, 3)


CHANGES = {
    "edited": lambda folder: (folder / "model.pt").write_text("weights X"),
    "added": lambda folder: (folder / "eval.json").write_text("{}"),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("place", ["a", "r"])
@pytest.mark.parametrize("step", [1, 2])
def test_one_that_has_changed_stays_and_does_not_count(tmp_path, change, place, step):
    train("a", [1, 2], keep=2, remote="r")
    CHANGES[change](tmp_path / place / names(step)[0])
    with pytest.warns(RuntimeWarning, match="since it has changed"):
        save_without_restoring("a", 3, keep=2, remote="r")
    is_sent_again = (place, step) == ("r", 2)
    assert listed(place) == (sorted([*names(2, 3), "step-00000002.1"]) if is_sent_again else names(1, 2, 3))


def test_a_large_file_edited_before_the_folder_was_copied_is_noticed(tmp_path):
    train("a", [1], "w" * 300_000)
    (tmp_path / "a" / names(1)[0] / "model.pt").write_text("x" * 300_000)
    copy("a", "b")
    os.utime(tmp_path / "b" / names(1)[0] / "DONE")
    with pytest.warns(RuntimeWarning, match="since it has changed"):
        save_without_restoring("b", 2, keep=1)
    assert listed("b") == names(1, 2)


def test_a_changed_one_is_set_aside_when_its_step_is_saved_again(tmp_path):
    train("a", [1])
    CHANGES["added"](tmp_path / "a" / names(1)[0])
    with pytest.warns(RuntimeWarning, match=r"eval\.json was added"):
        train("a", [1], "again")
    assert (tmp_path / "a" / ".cleanstop-replaced" / names(1)[0] / "eval.json").exists()
    assert restored("a") == (1, "again")


@pytest.mark.parametrize("place", ["a", "r"])
def test_a_users_copy_of_a_step_stays(place):
    train("a", [1], keep=1, remote="r")
    copy(f"{place}/step-00000001", f"{place}/step-00000001.1")
    train("a", [2], keep=1, remote="r")
    assert listed(place) == ["step-00000001.1", *names(2)]


def test_latest_raises_if_none_verifies(tmp_path):
    train("a", [1, 2])
    CHANGES["edited"](tmp_path / "a" / names(1)[0])
    (tmp_path / "a" / names(2)[0] / "DONE").write_text("")
    with pytest.warns(RuntimeWarning), pytest.raises(ChecksumError, match="No checkpoint verifies"):
        restored("a")


def test_list_and_best_tell_of_a_damaged_marker(tmp_path):
    train("a", {1: 0.1, 2: 0.2}, best=BEST)
    (tmp_path / "a" / names(1)[0] / "DONE").write_text("")
    with sync.checkpoints("a", best=BEST) as run:
        for call in run.best, lambda: run.list()[0]:
            with pytest.warns(RuntimeWarning, match="passed over .*step-00000001"):
                assert call().step == 2


def test_milestones_and_the_best_reach_the_remote_and_can_be_chosen(tmp_path):
    options = {"keep": 2, "keep_every": 4, "best": BEST, "remote": "r"}
    train("a", {step: abs(step - 5) for step in range(1, 11)}, **options)
    assert listed("a") == listed("r") == names(4, 5, 8, 9, 10)
    with sync.checkpoints("b", **options) as run:
        assert weights(run.best()) == (5, "weights 5")
        assert weights(run.get(8)) == (8, "weights 8")
        assert [(each.step, each.path, each.metrics["loss"]) for each in run.list()][:3] == [
            (4, None, 1),
            (5, tmp_path / "b" / names(5)[0], 0),
            (8, tmp_path / "b" / names(8)[0], 3),
        ]
        with pytest.raises(FileNotFoundError, match=r"step 7 .*4, 5, 8, 9, 10"):
            run.get(7)


def test_steps_that_the_run_went_back_behind_do_not_compete():
    options = {"keep": 1, "best": BEST, "remote": "r"}
    train("a", {100: 0.1, 200: 0.2}, **options)
    train("a", {10: 2.0, 20: 1.5}, keep=1, best=BEST)  # the remote never sees the turn
    assert listed("a") == names(20, 100, 200)
    train("a", {250: 1.0, 260: 1.1}, **options)
    assert listed("a") == listed("r") == names(250, 260)


def test_a_misspelt_metric_fails_the_first_save():
    with (
        pytest.raises(CleanstopError, match=r"'val_loss'.*'val/loss'"),
        sync.checkpoints("a", best=("val_loss", "min")) as run,
    ):
        save(run, 1, **{"val/loss": 1})
    assert listed("a") == names(1)


def test_nothing_goes_until_the_metric_is_reported():
    options = {"keep": 1, "best": BEST, "remote": "r"}
    with pytest.warns(RuntimeWarning, match="deletes no"), pytest.raises(CleanstopError, match="best names 'loss'"):
        train("a", [1, 2, 3], **options)
    assert listed("a") == names(1, 2, 3)
    train("a", {4: None}, **options)
    assert listed("a") == listed("r") == names(4)


def test_a_rollback_holds_on_every_disk_and_deletes_nothing(tmp_path):
    options = {"keep": None, "best": BEST, "remote": "r"}
    train("a", {1: 3, 2: 2, 3: 1}, **options)
    copy("a", "stale")
    train("stale", {4: 0}, keep=None)
    with sync.checkpoints("a", **options) as run:
        assert weights(run.rollback(2)) == weights(run.latest()) == weights(run.best()) == (2, "weights 2")
        assert [each.step for each in run.list()] == [1, 2]
    assert listed("a/.cleanstop-replaced") == names(3)
    assert restored("stale", **options) == restored("empty", **options) == (2, "weights 2")
    train("stale", {3: 5}, "again", **options)
    assert restored("new", **options) == (3, "again")
    assert listed("stale/.cleanstop-replaced") == names(3, 4)
    assert (tmp_path / "r" / names(3)[0] / "model.pt").read_text() == "weights 3"


def test_a_job_that_ran_on_after_a_rollback_does_not_bring_the_undone_back():
    def running_job():
        with sync.checkpoints("a", remote="r") as run:
            run.latest()
            with sync.checkpoints("laptop", remote="r") as other:
                other.rollback(1)
            save(run, 3)

    train("a", [1, 2], remote="r")
    with pytest.raises(CleanstopError, match="rolled it back"):
        running_job()
    assert restored("a", remote="r") == (1, "weights 1")
    train("a", [2], "again", remote="r")
    assert listed("a/.cleanstop-replaced") == names(2, 3)
    train("a", [3], "not uploaded")
    assert restored("a", remote="r") == (3, "not uploaded")


def test_a_rollback_does_not_reach_the_next_run_in_that_folder():
    train("b", [1, 2, 3], remote="rb")
    train("scratch", [1, 2])
    with sync.checkpoints("scratch") as run:
        run.rollback(1)
    shutil.rmtree("scratch/step-00000001")
    assert restored("scratch", remote="rb") == (3, "weights 3")


def test_a_rollback_gives_the_remote_a_whole_copy(tmp_path):
    train("a", [1, 2], remote="r")
    CHANGES["edited"](tmp_path / "r" / names(1)[0])
    with pytest.warns(RuntimeWarning), sync.checkpoints("a", remote="r") as run:
        run.rollback(1)
    with pytest.warns(RuntimeWarning, match="passed over"):
        assert restored("b", remote="r") == (1, "weights 1")


def test_a_download_does_not_replace_another_runs(tmp_path):
    train("a", [1], "ours", remote="ra", run_id="a")
    train("b", [1], "theirs", remote="rb")
    train("a", [2], remote="ra")
    restored("scratch", remote="rb")
    copy("a/step-00000002", "scratch/step-00000002")
    with (
        pytest.warns(RuntimeWarning, match="another run's"),
        sync.checkpoints("scratch", remote="ra", run_id="a") as run,
    ):
        assert weights(run.get(1)) == (1, "ours")
    assert (tmp_path / "scratch/.cleanstop-replaced" / names(1)[0] / "model.pt").read_text() == "theirs"


@pytest.mark.parametrize("place", ["a", "r"])
def test_the_command_rolls_back_a_folder_with_its_remote_or_a_remote_alone(place):
    train("a", [1, 2, 3], remote="r")
    command = partial(subprocess.run, capture_output=True, text=True)
    cli = [sys.executable, "-m", "cleanstop", "checkpoints"]
    missing = command([*cli, "rollback", place, "7"])
    assert missing.returncode == 1 and "no checkpoint of step 7" in missing.stderr
    done = command([*cli, "rollback", place, "1"])
    assert done.returncode == 0, done.stderr
    assert restored("a", remote="r")[0] == restored("b", remote="r")[0] == 1
    assert len(command([*cli, "ls", "r"]).stdout.splitlines()) == 1


def test_an_evaluator_keeps_its_last_downloads_and_changes_nothing_else(tmp_path):
    with sync.checkpoints("e", remote="r", keep=2, read_only=True) as evaluator:
        assert evaluator.latest() is None
        assert os.listdir() == []
        for step in range(1, 5):
            train("a", [step], keep=None, remote="r")
            before = tree(tmp_path / "r")
            assert evaluator.latest().step == step
        assert listed("e") == names(3, 4)
        assert evaluator.get(1).step == 1
        assert listed("e") == names(1, 4)
        with pytest.raises(RuntimeError, match="read_only"):
            save(evaluator, 9)
    assert tree(tmp_path / "r") == before
    assert restored("a", remote="r", keep=1, read_only=True)[0] == 4
    assert listed("a") == names(1, 2, 3, 4)


@pytest.mark.skipif(sys.platform == "win32", reason="a file in a path is no error there")
def test_uploads_that_failed_are_made_before_a_clean_end(tmp_path):
    def next_error(run):
        with pytest.raises(OSError) as raised:
            run.list()
        return str(getattr(raised.value, "__notes__", ""))

    os.mkdir("r")
    with sync.checkpoints("a", remote="r/run", keep=None) as run:
        run.latest()
        os.rmdir("r")
        (tmp_path / "r").write_text("in the way")
        save(run, 1)
        while "while updating the remote" not in next_error(run):
            pass
        (tmp_path / "r").unlink()
        os.mkdir("r")
    assert listed("r/run") == names(1)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux says which files are open")
def test_a_file_that_is_still_open_fails_the_save():
    with sync.checkpoints("a", keep=1) as run:
        save(run, 1)
        with pytest.raises(CleanstopError, match=r"model\.pt was still open"), run.save(2) as folder:
            file = open(folder / "model.pt", "w")  # noqa: SIM115
        file.close()
    assert listed("a") == names(1)


def test_a_background_writer_is_waited_for():
    go = threading.Event()
    with ThreadPoolExecutor() as pool, sync.checkpoints("a", keep=1) as run:
        save(run, 1)
        with run.save(2) as folder:
            run.publish_after(pool.submit(lambda: go.wait(30) and (folder / "model.pt").write_text("late")))
        assert names(1)[0] in listed("a")
        go.set()
        assert weights(run.latest()) == (2, "late")
        with run.save(3) as folder:
            run.publish_after(pool.submit(lambda: (folder / "model.pt").write_text("half") / 0))
        with pytest.raises(ZeroDivisionError):
            run.latest()
    assert listed("a") == names(2)


def test_a_cancellation_waits_for_a_background_writer_and_removes_its_files(tmp_path):
    future = Future()

    def write(folder):
        folder.mkdir(exist_ok=True)
        (folder / "model.pt").touch()
        future.set_result(None)

    async def main():
        with anyio.CancelScope() as scope:
            async with cleanstop.checkpoints(tmp_path / "a") as run:
                async with run.save(1) as folder:
                    run.publish_after(future)
                    scope.cancel()
                threading.Timer(0.02, write, [folder]).start()
                await anyio.sleep_forever()

    anyio.run(main)
    assert future.done()
    assert listed("a") == []
