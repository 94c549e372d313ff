import subprocess
import sys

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
