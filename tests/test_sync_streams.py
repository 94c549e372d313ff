import _thread
import gzip
import os
import subprocess
import sys
import threading

import pytest
from support.ingestion import contents, noise

from cleanstop import ChecksumError, IngestError, Source, lines, sync
from cleanstop.testing import Fault


def test_ingesting_gives_results_a_report_and_progress(server, tmp_path):
    for name in "abc":
        server.put(name, noise(100))
    with sync.ingesting(list(map(server.url, "abc")), tmp_path, concurrency=1) as run:
        assert next(iter(run)).path == tmp_path / "a"
        assert (run.progress.files_done, run.progress.files_total) == (1, 3)
        assert run.wait() is run.report
    assert (run.report.ok, run.progress.bytes_done) == (True, 300)
    with pytest.raises(IngestError, match="404"), sync.ingesting(server.url("missing"), tmp_path) as run:
        list(run)


def test_ctrl_c_while_waiting_keeps_only_whole_files(server, tmp_path):
    server.put("a", b"whole")
    server.put("b", noise(100_000))
    server.always("b", Fault(stall_after=50_000))
    user = threading.Thread(target=lambda: server.stalled.wait(30) and _thread.interrupt_main())
    with pytest.raises(KeyboardInterrupt), sync.ingesting(list(map(server.url, "ab")), tmp_path) as run:
        next(run)
        user.start()
        next(run)
    user.join()
    assert contents(tmp_path) == {"a": b"whole"}
    assert server.idle.wait(30)


def test_a_stream_resumes_and_gives_lines(server):
    text = b"".join(b"%d\n" % number for number in range(20_000)) + b"last"
    server.put("a.gz", gzip.compress(text))
    server.script("a.gz", Fault(cut_after=10_000))
    with sync.stream(server.url("a.gz"), decompress=True) as chunks:
        assert list(lines(chunks)) == text.splitlines(True)
    wrong = Source(server.url("a.gz"), checksum="sha256:" + "0" * 64)
    with pytest.raises(ChecksumError), sync.stream(wrong) as chunks:
        list(chunks)


def test_lines_of_a_plain_iterable():
    assert list(lines([b"a", b"", bytearray(b"\r"), b"\nb\n\nc", b"d"])) == [b"a\r\n", b"b\n", b"\n", b"cd"]
    with pytest.raises(ValueError, match="line 2 is longer"):
        list(lines([b"a\n", *[b"b"] * 9], max_length=4))
    for wrong in (b"a\n", ["a\n"], None):
        with pytest.raises(TypeError, match="lines"):
            list(lines(wrong))


FORKING = """
import multiprocessing, sys
from cleanstop import lines, sync

def read(name):
    with sync.ingesting(sys.argv[1] + name, "copies") as run, sync.stream(sys.argv[1] + name) as chunks:
        return [next(run).path.read_bytes(), *lines(chunks)]

def write():
    try:
        out.write("lost")
    except RuntimeError as error:
        return "forked" in str(error)

with sync.stream(sys.argv[1] + "parent") as chunks, sync.shard_writer("{}.txt") as out:
    out.write("kept")
    with multiprocessing.get_context("fork").Pool(2) as pool:
        assert pool.map(read, "ab") == [[b"a\\nz", b"a\\n", b"z"], [b"b\\nz", b"b\\n", b"z"]]
        assert pool.apply(write)
    assert b"".join(chunks) == b"parent\\nz"
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="platform: it has no fork")
def test_a_forked_worker_opens_its_own_blocks_while_its_parent_has_some_open(server, tmp_path):
    for name in ("a", "b", "parent"):
        server.put(name, name.encode() + b"\nz")
    subprocess.run([sys.executable, "-c", FORKING, server.url()], cwd=tmp_path, timeout=120, check=True)
    assert (tmp_path / "0.txt").read_text() == "kept"
