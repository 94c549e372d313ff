import os
import sys

import pytest
from support.ingestion import chunks_of, contents, sha256

from cleanstop import IngestError, Source, download, ingest

DATE = "Wed, 21 Oct 2015 07:28:00 GMT"


async def test_update_skips_on_size_and_time_and_fetches_what_changed(server, tmp_path):
    server.put("f", b"one", modified=DATE)
    path = tmp_path / "f"
    assert (await download(server.url("f"), path)).status == "done"
    assert path.stat().st_mtime == 1445412480
    assert (await download(server.url("f"), path)).status == "skipped"

    for content, modified in [(b"longer", DATE), (b"older!", "Tue, 20 Oct 2015 07:28:00 GMT")]:
        server.put("f", content, modified=modified)
        assert (await download(server.url("f"), path)).status == "done"
        assert path.read_bytes() == content


async def test_with_a_checksum_that_alone_decides(server, tmp_path):
    server.put("f", b"one")
    source, path = Source(server.url("f"), checksum=sha256(b"one")), tmp_path / "f"
    path.write_bytes(b"one")
    assert (await download(source, path)).status == "skipped"
    assert not server.requests

    await download(source, path, if_exists="overwrite")
    times = path.stat().st_atime_ns, path.stat().st_mtime_ns
    path.write_bytes(b"rot")
    os.utime(path, ns=times)
    assert (await download(source, path)).status == "done"
    assert path.read_bytes() == b"one"


async def test_with_no_evidence_a_file_is_fetched_again(server, tmp_path):
    server.put("f", b"new", modified=None)
    (tmp_path / "f").write_bytes(b"old")
    (tmp_path / "s").write_bytes(b"old")
    await ingest([server.url("f"), Source.from_stream(chunks_of(b"new"), "s")], tmp_path)
    kept = {".cleanstop-replaced/f": b"old", ".cleanstop-replaced/s": b"old"}
    assert contents(tmp_path) == {"f": b"new", "s": b"new"} | kept


async def test_skip_and_error_leave_the_file_and_ask_nothing(server, tmp_path):
    (tmp_path / "f").write_bytes(b"mine")
    assert len((await ingest(server.url("f"), tmp_path, if_exists="skip")).skipped) == 1
    with pytest.raises(IngestError, match="if_exists") as raised:
        await ingest(server.url("f"), tmp_path, if_exists="error")
    assert isinstance(raised.value.__cause__, FileExistsError)
    assert (contents(tmp_path), server.requests) == ({"f": b"mine"}, [])


@pytest.mark.parametrize(("how", "status"), [("skip", "skipped"), ("error", "failed")])
async def test_a_file_that_appears_meanwhile_is_not_replaced(tmp_path, how, status):
    async def factory(offset):
        (tmp_path / "f").write_bytes(b"theirs")
        yield b"ours"

    report = await ingest(Source.from_stream(factory, "f"), tmp_path, if_exists=how, errors="continue")
    assert (len(getattr(report, status)), contents(tmp_path)) == (1, {"f": b"theirs"})


@pytest.mark.skipif(sys.platform == "win32", reason="POSIX modes and links")
async def test_a_file_that_the_caller_names_keeps_its_mode_and_its_link(server, tmp_path):
    server.put("f", b"new")
    (tmp_path / "real").write_bytes(b"old")
    (tmp_path / "real").chmod(0o640)
    (tmp_path / "f").symlink_to("real")
    await download(server.url("f"), tmp_path / "f")
    assert (tmp_path / "f").is_symlink() and (tmp_path / "real").read_bytes() == b"new"
    assert (tmp_path / "real").stat().st_mode & 0o777 == 0o640
