import pytest

import cleanstop


def test_version_is_that_of_the_package(cli):
    done = cli("--version")
    assert (done.returncode, done.stdout) == (0, f"cleanstop {cleanstop.__version__}\n")


def test_help_lists_the_commands_without_loading_what_they_need(cli):
    done = cli("--help", env={"PYTHONPROFILEIMPORTTIME": "1"})
    loaded = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert all(command in done.stdout for command in ("fetch", "verify", "sweep", "demo"))
    assert "click" in loaded
    assert not loaded & {"tqdm", "httpx", "cleanstop._transfer", "cleanstop.testing"}


@pytest.mark.parametrize("arguments", [[], ["output"], ["--nonsense"]])
def test_anything_but_a_command_is_wrong_usage(cli, arguments):
    done = cli(*arguments)
    assert done.returncode == 2
    assert "Usage: cleanstop" in done.stderr


@pytest.mark.parametrize("before", [[], ["sweep", "."], ["fetch", "a", "--jobs"], ["fetch", "a", "--checksum"]])
def test_a_usage_message_holds_no_secret_and_no_control_character(cli, before):
    done = cli(*before, "htps://me:hunter2@127.0.0.1/\x1b[2J?key=hunter2")
    assert done.returncode and "hunter2" not in done.stderr and "\x1b" not in done.stderr


@pytest.mark.parametrize(
    "before",
    [
        ["fetch", "a", "--write-manifest"],
        ["verify", "-i", "a"],
    ],
)
def test_a_url_for_a_local_path_is_wrong_usage(cli, tmp_path, before):
    done = cli(*before, "s3://bucket/out")
    assert (done.returncode, list(tmp_path.iterdir())) == (2, []) and "upload" in done.stderr
