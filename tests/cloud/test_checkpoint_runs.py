"""The rules of a run, where the remote is a real bucket."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from support.checkpoints import listed, names, restored, save, train, weights
from support.cloud_servers import on_each_s3_server

from cleanstop import CleanstopError, sync

BEST = ("loss", "min")


@pytest.fixture
def remote(bucket, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return {"remote": bucket.url("run"), "store_options": bucket.options()}


def folders(bucket):
    return sorted({key.split("/")[1] for key in bucket.names()} - {".cleanstop-run.json"})


@on_each_s3_server
def test_a_second_writer_takes_over(bucket, remote):
    def first_writer():
        with sync.checkpoints("a", **remote) as first:
            first.rollback(1)  # returns once it has the remote
            train("b", [2], "second", **remote)
            save(first, 3, "first")

    train("a", [1], **remote)
    with pytest.raises(CleanstopError, match="taken over"):
        first_writer()
    assert folders(bucket) == names(1, 2)
    assert restored("c", **remote) == (2, "second")


@on_each_s3_server
@pytest.mark.parametrize("by", ["method", "command"])
def test_a_rollback_holds_on_every_disk_and_deletes_nothing(bucket, remote, by):
    train("a", [1, 2, 3], **remote)
    if by == "method":
        with sync.checkpoints("laptop", **remote) as run:
            run.rollback(1)
    else:
        flags = [f"--store-option={key}={value}" for key, value in bucket.options().items()]
        command = [sys.executable, "-m", "cleanstop", "checkpoints", "rollback", bucket.url("run"), "1", *flags]
        subprocess.run(command, check=True)
    assert restored("a", **remote) == restored("empty", **remote) == (1, "weights 1")
    train("a", [2], "again", keep=1, **remote)
    assert restored("new", **remote) == (2, "again")
    assert folders(bucket) == ["step-00000002", "step-00000002.1", "step-00000003"]
    assert bucket.get("run/step-00000002/model.pt") == b"weights 2"


@on_each_s3_server
@pytest.mark.parametrize("name", ["model.pt", "eval.json"], ids=["edited", "added"])
def test_an_object_of_the_users_keeps_its_checkpoint(bucket, remote, name):
    train("a", [1], keep=1, **remote)
    bucket.put(f"run/step-00000001/{name}", b"weights X")
    with pytest.warns(RuntimeWarning, match="since it has changed"):
        train("a", [2, 3], keep=1, **remote)
    assert folders(bucket) == names(1, 3)
    assert bucket.get(f"run/step-00000001/{name}") == b"weights X"


@on_each_s3_server
def test_an_evaluator_gets_the_milestones_and_the_best_and_changes_nothing(bucket, remote):
    options = {"keep": 2, "keep_every": 4, "best": BEST, **remote}
    train("a", {step: abs(step - 5) for step in range(1, 11)}, **options)
    assert folders(bucket) == names(4, 5, 8, 9, 10)
    before = {key: bucket.get(key) for key in bucket.names()}
    with sync.checkpoints("e", read_only=True, **options) as run:
        found = [weights(run.get(4)), weights(run.best()), weights(run.latest())]
    assert found == [(step, f"weights {step}") for step in (4, 5, 10)]
    assert listed("e") == names(5, 10)
    assert {key: bucket.get(key) for key in bucket.names()} == before


@on_each_s3_server
def test_a_run_of_version_0_2_is_adopted(bucket, remote):
    stored = json.loads((Path(__file__).parents[1] / "stored/7adba04.json").read_bytes())
    for key, text in stored["bucket_checkpoints"]["objects"].items():
        bucket.put(key, text.encode())
    train("a", {4: 1.0}, keep=2, best=BEST, **remote)
    assert folders(bucket) == names(1, 3, 4)
