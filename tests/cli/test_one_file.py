"""-O, and the slips that people make between it and -o."""

import gzip
import os
import select
import signal
import sys

import pytest

from cleanstop.testing import Fault, FlakyServer

posix = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX pipes and signals")


def test_a_name_is_inside_the_folder_and_a_rerun_skips_it(cli, server, tmp_path):
    command = ["fetch", server.url("a.csv"), "-o", "out", "-O", "sub/mine.txt"]
    assert cli(*command).returncode == 0
    assert (tmp_path / "out/sub/mine.txt").read_bytes() == b"id\n1\n"
    assert "1 already there" in cli(*command).stderr


def test_stdout_gets_each_source_in_order_across_a_cut(cli, tmp_path):
    with FlakyServer({f"{n}.gz": gzip.compress(f"part {n}\n".encode()) for n in (1, 2)}) as server:
        server.script("1.gz", Fault(cut_after=15))
        done = cli("fetch", server.url() + "{1..2}.gz", "--decompress", "-O", "-")
    assert (done.returncode, done.stdout, list(tmp_path.iterdir())) == (0, "part 1\npart 2\n", [])


def test_a_wrong_checksum_on_stdout_is_a_failure(cli, server):
    done = cli("fetch", server.url("a.csv"), "-O", "-", "--checksum", "sha256:" + "0" * 64)
    assert done.returncode == 1 and "sha256" in done.stderr


@posix
def test_a_reader_that_has_stalled_does_not_hold_up_a_stop(start, tmp_path):
    (tmp_path / "big").write_bytes(bytes(4 << 20))
    reader, writer = os.pipe()
    try:
        process = start("fetch", "big", "-O", "-", stdout=writer)
        assert select.select([reader], [], [], 60)[0]
        process.send_signal(signal.SIGTERM)
        assert process.wait(60) == 143
        assert os.get_blocking(writer)
    finally:
        os.close(reader)
        os.close(writer)


@pytest.mark.parametrize("more", [["x", "other"], ["."], ["-", "--json"], ["x", "--rank", 0, "--world-size", 2]])
def test_what_a_name_cannot_go_with_is_wrong_usage(cli, server, more):
    done = cli("fetch", server.url("a.csv"), "-O", *more)
    assert (done.returncode, server.requests) == (2, []) and "-O" in done.stderr.splitlines()[-1]


@pytest.mark.parametrize(("dest", "warns"), [("mine.csv", True), ("mine.csv/", False), ("set-1.0", False)])
def test_a_folder_named_like_a_file_gives_a_warning(start, server, tmp_path, dest, warns):
    _, err = start("fetch", server.url("a.csv"), "-o", dest).communicate(timeout=120)
    assert (f"use -O {dest}" in err) == warns
    assert (tmp_path / dest / "a.csv").is_file()
