import os
import subprocess
import sys
import time

import pytest

DIES = """
import asyncio, os, cleanstop
async def main():
    async with cleanstop.temp_dir(dir="."):
        os._exit(0)
asyncio.run(main())
"""


@pytest.fixture
def leftover(tmp_path):
    subprocess.run([sys.executable, "-c", DIES], cwd=tmp_path, check=True)
    [path] = tmp_path.iterdir()
    return path


def test_what_a_dead_process_left_is_listed_and_removed(cli, leftover, tmp_path):
    (tmp_path / "mine").touch()
    done = cli("sweep", tmp_path)
    assert (done.returncode, done.stdout, done.stderr) == (0, f"{leftover}\n", "Removed 1 leftover.\n")
    assert list(tmp_path.iterdir()) == [tmp_path / "mine"]


def test_a_dry_run_of_the_temp_folder_removes_nothing(cli, leftover, tmp_path):
    done = cli("sweep", "--dry-run", env={"TMPDIR": str(tmp_path)})
    assert (done.stdout, done.stderr) == (f"{leftover}\n", "Would remove 1 leftover.\n")
    assert leftover.exists()


def test_kept_partials_go_only_when_asked(cli, tmp_path):
    partial = tmp_path / f".cleanstop-partial-1-{'0' * 16}-{'0' * 12}"
    partial.touch()
    cli("sweep", ".")
    assert partial.exists()
    cli("sweep", ".", "--partials")
    assert not partial.exists()


def test_a_missing_folder_is_wrong_usage(cli):
    done = cli("sweep", "absent")
    assert done.returncode == 2
    assert "absent" in done.stderr


def test_another_containers_file_is_kept_with_a_reason_until_it_is_old_enough(cli, tmp_path):
    (path := tmp_path / ".cleanstop-1-t-0a1b2c3d_4e5f6a7b_1_1-0123456789ab").touch()
    os.utime(path, (time.time() - 7200,) * 2)
    done = cli("sweep", tmp_path, "--older-than", "3h")
    assert (done.returncode, done.stdout) == (0, "")
    assert f"Kept {path}: its owner is on another host" in done.stderr
    assert cli("sweep", tmp_path, "--older-than", "90m").stdout == f"{path}\n"


@pytest.mark.parametrize(("arguments", "says"), [(["--older-than", "soon"], "12h"), (["s3://bucket/data"], "upload")])
def test_a_wrong_age_or_a_url_is_wrong_usage(cli, arguments, says):
    done = cli("sweep", *arguments)
    assert done.returncode == 2
    assert says in done.stderr
