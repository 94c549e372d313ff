"""Errors name a way out, in the terms that the user typed."""

import re
import sys
from pathlib import Path

import pytest

from cleanstop._cli import output
from cleanstop._cli.commands.fetch import fetch
from cleanstop._stores.buckets import settings
from cleanstop.testing import Fault, FlakyServer

posix = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX resource limits")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('Already there (if_exists="overwrite" replaces it)', "Already there (--if-exists overwrite replaces it)"),
        ("Lower min_free. Use keep_paths=True, or headers=.", "Lower --min-free. Use --keep-paths, or --header."),
        ('Give errors="continue" or retry=retrying(attempts=9).', "Give --keep-going or --attempts 9."),
        ("To keep it as it is, leave out extract.", "To keep it as it is, leave out --extract."),
        ("within timeout=1.5 s", "within --timeout 1.5 s"),
        ("data/min_free min_free.csv 'a base_url b' http://h/?rank=1 quota no_such=True", None),
    ],
)
def test_keywords_become_flags_and_names_stay(monkeypatch, text, expected):
    monkeypatch.setattr(output, "_command", fetch)
    assert output.with_flags(text) == (expected or text)


def test_a_quota_is_told_as_it_was_typed(cli, tmp_path):
    (tmp_path / "a").write_bytes(bytes(3_000_000))
    done = cli("fetch", "a", "-o", "out", "--quota", "2MB", "--json")
    for stream in (done.stdout, done.stderr):
        assert "3.0 MB in all, but --quota is 2.0 MB. Raise --quota" in stream


def test_the_manual_lists_every_option():
    page = (Path(__file__).parents[2] / "docs" / "buckets.md").read_text(encoding="utf-8")
    table = page.partition("## Options")[2].partition("\n## ")[0]
    accepted = " ".join([settings._COMMON_OPTIONS, *settings._OPTIONS.values()]).split()
    assert set(accepted) <= set(re.findall(r"`(\w+)`", table))


def limited(name, limit):
    import resource

    return lambda: resource.setrlimit(getattr(resource, name), (limit, limit))


@posix
def test_a_file_too_large_names_a_way_out(cli, server, monkeypatch):
    monkeypatch.delenv("COVERAGE_PROCESS_CONFIG", raising=False)  # its data file would meet the limit too
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    done = cli("fetch", server.url("b.csv"), preexec_fn=limited("RLIMIT_FSIZE", 2))
    assert done.returncode == 1 and "ulimit -f" in done.stderr


@posix
@pytest.mark.parametrize("engine", ["auto", "httpx"])
def test_too_many_open_files_names_a_way_out(cli, engine):
    with FlakyServer({str(n): bytes(100) for n in range(40)}) as server:
        for n in range(40):
            server.always(str(n), Fault(stall_after=1))
        flags = ["-j", 40, "--attempts", 1, "--engine", engine]
        done = cli("fetch", server.url() + "{0..39}", *flags, preexec_fn=limited("RLIMIT_NOFILE", 24))
    assert done.returncode == 1 and "lower --jobs" in done.stderr and "ulimit -n" in done.stderr, done.stderr
