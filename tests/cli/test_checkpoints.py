import json

import pytest

from cleanstop import sync


@pytest.fixture
def folder(tmp_path):
    with sync.checkpoints(tmp_path / "run") as run:
        for step, loss in (1, 0.5), (2, float("nan")):
            with run.save(step, {"loss": loss}) as folder:
                (folder / "model.pt").write_bytes(b"weights")
    return tmp_path / "run"


def test_ls_shows_sizes_and_metrics(cli, folder):
    done = cli("checkpoints", "ls", "run")
    first, second = done.stdout.splitlines()
    assert first.startswith("step-00000001") and first.endswith("7 B  loss=0.5") and second.endswith("loss=nan")
    assert (done.returncode, done.stderr) == (0, "2 checkpoints (14 B) in run.\n")


def test_verify_names_what_is_wrong_and_changes_nothing(cli, folder):
    (folder / "step-00000002/model.pt").write_bytes(b"Weights")
    (folder / "step-00000003").mkdir()
    before = sorted(folder.rglob("*"))
    done = cli("checkpoints", "verify", "run", "--json")
    rows = {row["step"]: row for row in map(json.loads, done.stdout.splitlines())}
    assert {step: row["status"] for step, row in rows.items()} == {1: "ok", 2: "damaged", 3: "unreadable"}
    assert "model.pt" in rows[2]["detail"] and rows[2]["metrics"] == {"loss": "nan"}
    assert (done.returncode, sorted(folder.rglob("*"))) == (1, before)
    assert cli("checkpoints", "verify", "run", "--step", 1).returncode == 0


@pytest.mark.parametrize(("location", "status", "message"), [(".", 1, "no checkpoint"), ("absent", 2, "no folder")])
def test_verify_fails_if_there_is_nothing_to_verify(cli, location, status, message):
    done = cli("checkpoints", "verify", location)
    assert done.returncode == status and message in done.stderr
