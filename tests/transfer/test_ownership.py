"""A run replaces only what is ours and unchanged. Anything else in the way is set aside."""

import errno
import gzip
import hashlib
import os
import shutil
import tarfile
import time

import pytest
from support.archives import entry, tar
from support.ingestion import QUICK, contents
from support.platforms import WINDOWS

from cleanstop import IngestError, Source, download, ingest, sweep, upload

ASIDE = ".cleanstop-replaced"


@pytest.fixture(params=["attributes", "no attributes or links"], autouse=True)
def filesystem(request, monkeypatch, disk_faults):
    if request.param != "attributes":
        disk_faults.without_unnamed_files()
        for name in ("setxattr", "getxattr", "link"):
            monkeypatch.setattr(os, name, refuse, raising=False)


def refuse(*args, **kwargs):
    raise OSError(errno.EOPNOTSUPP, "Operation not supported")


def edit_in_secret(path, data):
    before = path.stat()
    path.write_bytes(data)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize("options", [{}, {"decompress": True}, {"all_or_nothing": True}], ids=str)
async def test_our_own_file_is_replaced_and_an_edited_one_is_kept(server, tmp_path, options):
    decompress = "decompress" in options
    name, encode = ("sub/a.gz", gzip.compress) if decompress else ("sub/a", bytes)

    async def fetch(data, **more):
        server.put(name, encode(data))
        return (await ingest(name, tmp_path / "out", base_url=server.url(), decompress=decompress, **more)).done[0]

    await fetch(b"one", all_or_nothing="all_or_nothing" in options)
    assert (await fetch(b"two")).notes == ()
    assert contents(tmp_path / "out") == {"sub/a": b"two"}

    for edit, new in [(b"abc", b"333"), (b"def", b"444")]:
        edit_in_secret(tmp_path / "out/sub/a", edit)
        assert f"{ASIDE}/sub/a" in (await fetch(new)).notes[0]
    await sweep(tmp_path, partials=True, older_than=0)
    assert contents(tmp_path / "out") == {"sub/a": b"444", f"{ASIDE}/sub/a": b"abc", f"{ASIDE}/sub/a~2": b"def"}
    assert WINDOWS or (tmp_path / "out" / ASIDE).stat().st_mode & 0o077 == 0


async def test_a_users_copy_of_our_file_is_not_ours(server, tmp_path):
    server.put("a", b"first")
    server.put("b", b"second")
    await ingest(server.url("a"), tmp_path)
    os.rename(tmp_path / "a", tmp_path / "b")
    await ingest(server.url("b"), tmp_path)
    assert contents(tmp_path) == {"b": b"second", f"{ASIDE}/b": b"first"}


async def test_a_file_that_appears_during_the_download_is_kept(server, tmp_path):
    def appear(request):
        (tmp_path / "a").write_bytes(b"mine")

    server.put("a", b"theirs")
    server.script("a", appear)
    await ingest(server.url("a"), tmp_path)
    assert contents(tmp_path) == {"a": b"theirs", f"{ASIDE}/a": b"mine"}


async def test_nothing_is_set_aside_for_the_same_bytes_or_for_what_the_caller_named(server, tmp_path):
    server.put("a", b"same", modified=None)
    for name, data in {"a": b"same", "b": b"mine", "c": b"mine"}.items():
        (tmp_path / name).write_bytes(data)
    await ingest(server.url("a"), tmp_path)
    await download(server.url("a"), tmp_path / "b")
    await ingest(Source(server.url("a"), "c"), tmp_path, if_exists="overwrite")
    assert contents(tmp_path) == dict.fromkeys("abc", b"same")


async def test_a_commit_that_fails_leaves_the_users_file_where_it_was(server, tmp_path, disk_faults):
    server.put("a", b"theirs")
    (tmp_path / "a").write_bytes(b"mine")
    disk_faults.fail("sync", lambda call: OSError(errno.EIO, "I/O error"))
    with pytest.raises(IngestError):
        await ingest(server.url("a"), tmp_path, retry=QUICK)
    assert os.listdir(tmp_path) == ["a"] and (tmp_path / "a").read_bytes() == b"mine"


@pytest.mark.skipif(WINDOWS, reason="links")
async def test_no_file_is_written_through_a_link_to_another(server, tmp_path):
    server.put("epoch1", b"one")
    server.put("last", b"two")
    await ingest(server.url("epoch1"), tmp_path)
    (tmp_path / "last").symlink_to("epoch1")
    await ingest([server.url("epoch1"), server.url("last")], tmp_path)
    assert [(tmp_path / name).read_bytes() for name in ("epoch1", "last")] == [b"one", b"two"]
    assert os.readlink(tmp_path / ASIDE / "last") == "epoch1"


async def test_an_extracted_folder_is_checked_member_by_member(server, tmp_path):
    async def fetch():
        report = await ingest(server.url("f.tar"), tmp_path, extract=True)
        return "done" if report.done else "skipped"

    members = {"sub/a": b"1", "sub/b": b"2"}
    whole = {f"f/{name}": data for name, data in members.items()}
    server.put("f.tar", tar(files=members))
    await fetch()
    (tmp_path / "f/sub/b").unlink()
    assert (await fetch(), contents(tmp_path)) == ("done", whole)

    (tmp_path / "f/sub/notes").write_bytes(b"mine")
    assert await fetch() == "skipped"
    (tmp_path / "f/sub/b").unlink()
    assert await fetch() == "done"
    assert contents(tmp_path) == whole | {f"{ASIDE}/f/sub/a": b"1", f"{ASIDE}/f/sub/notes": b"mine"}

    shutil.rmtree(tmp_path / ASIDE)
    (tmp_path / "f/notes").write_bytes(b"mine")
    server.put("f.tar", tar(files={"c": b"3"}))
    await fetch()
    assert (tmp_path / ASIDE / "f/notes").read_bytes() == b"mine"
    assert contents(tmp_path / "f") == {"c": b"3"}


async def test_a_checksum_in_another_algorithm_is_checked_against_what_was_extracted(server, tmp_path):
    server.put("f.tar", archive := tar(files={"a": b"1"}))
    await ingest(server.url("f.tar"), tmp_path, extract=True)
    with pytest.raises(IngestError, match="checksum"):
        await ingest(Source(server.url("f.tar"), checksum="0" * 32), tmp_path, extract=True, retry=QUICK)
    source = Source(server.url("f.tar"), checksum=hashlib.md5(archive).hexdigest())
    assert (await ingest(source, tmp_path, extract=True)).skipped
    before = len(server.requests)
    assert (await ingest(source, tmp_path, extract=True)).skipped and len(server.requests) == before


async def test_a_folder_is_extracted_again_with_another_name_encoding(server, tmp_path):
    server.put("f.tar", tar(files={"Gr\udcf6\udcdfe": b"1"}, format=tarfile.GNU_FORMAT))
    await ingest(server.url("f.tar"), tmp_path, extract=True, name_encoding="cp437")
    await ingest(server.url("f.tar"), tmp_path, extract=True, name_encoding="latin-1")
    assert contents(tmp_path) == {"f/Größe": b"1"}


@pytest.mark.skipif(WINDOWS, reason="needs a status change time")
@pytest.mark.parametrize("data", [b"ours", b"edit"])
async def test_the_bytes_decide_for_an_extracted_file_that_keeps_its_size_and_time(server, tmp_path, data):
    archive = tar(entry("a", content=b"ours"))
    server.put("x.tar", archive)
    source = Source(server.url("x.tar"), checksum=hashlib.sha256(archive).hexdigest())
    await ingest(source, tmp_path, extract=True)
    extracted_ns = time.time_ns()
    while (tmp_path / "x/a").stat().st_ctime_ns <= extracted_ns:  # the disk's clock has coarse ticks
        edit_in_secret(tmp_path / "x/a", data)
    await ingest(source, tmp_path, extract=True)
    assert (tmp_path / "x/a").read_bytes() == b"ours"
    assert len(server.requests) == (1 if data == b"ours" else 2)


@pytest.mark.skipif(WINDOWS, reason="needs links")
@pytest.mark.parametrize("leads_to", ["../outside", "nowhere"])
async def test_an_upload_sets_a_link_aside(tmp_path, leads_to):
    for name in ("from", "to"):
        (tmp_path / name).mkdir()
    (tmp_path / "from/a").write_text("new")
    (tmp_path / "outside").write_text("theirs")
    (tmp_path / "to/a").symlink_to(leads_to)
    await upload(tmp_path / "from", tmp_path / "to", delete=True)
    assert os.readlink(tmp_path / "to" / ASIDE / "a") == leads_to
    assert [(tmp_path / name).read_text() for name in ("to/a", "outside")] == ["new", "theirs"]
