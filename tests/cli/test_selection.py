"""--include, --exclude and globs."""

import json
import os

import pytest
from support.cloud import folder_of
from support.ingestion import contents

FLAGS = ["--include", "*.json", "--include=*.txt", "--exclude", "logs/"]


@pytest.fixture(autouse=True)
def folder(tmp_path):
    return folder_of(tmp_path / "set", dict.fromkeys(["a.json", "b.csv", "logs/c.json", "x/d.txt"], b"1"))


@pytest.mark.parametrize("command", [["fetch", "set/*", "-o", "out"], ["upload", "set", "out"]])
def test_only_selected_files_arrive(cli, tmp_path, command):
    assert cli(*command, *FLAGS).returncode == 0
    assert sorted(contents(tmp_path / "out")) == ["a.json", "x/d.txt"]


@pytest.mark.parametrize("command", [["ls"], ["fetch", "--dry-run", "-o", "out"]])
def test_listings_show_the_same_files(cli, command):
    done = cli(*command, "set/*", "--json", *FLAGS)
    assert [os.path.basename(json.loads(line)["source"]) for line in done.stdout.splitlines()] == ["a.json", "d.txt"]


@pytest.mark.parametrize("command", [["ls"], ["fetch", "--dry-run", "-o", "out"]])
def test_a_manifest_with_no_match_is_an_error(cli, tmp_path, command):
    (tmp_path / "list").write_text("set/b.csv\n")
    done = cli(*command, "-i", "list", "--include", "*.tar")
    assert done.returncode == 1 and "is selected by" in done.stderr and "*.tar" in done.stderr
