"""A second run does nothing that is done, and never takes other bytes for done."""

import errno
import gzip
import io
import json
import os
import shutil
import sys
import tarfile
import time

import pytest
from support.ingestion import QUICK, contents, sha256
from support.web import raw

from cleanstop import Source, download, ingest
from cleanstop.testing import Fault

DATE, EARLIER = "Wed, 21 Oct 2015 07:28:00 GMT", "Tue, 20 Oct 2015 07:28:00 GMT"
ATTRIBUTE = "user.cleanstop"
LARGE = b"x" * 100_000


@pytest.fixture
def path(tmp_path):
    """Where to download to, on a filesystem that can hold records."""
    try:
        os.setxattr(tmp_path, "user.probe", b"")
    except (AttributeError, OSError):
        pytest.skip("no extended attributes here")
    return tmp_path / "f"


async def status(source, path, **options):
    return (await download(source, path, retry=QUICK, durable=False, **options)).status


def tar_of(**members):
    with tarfile.open(fileobj=(out := io.BytesIO()), mode="w") as tar:
        for name, data in members.items():
            info = tarfile.TarInfo(name)
            info.size = len(data)
            tar.addfile(info, io.BytesIO(data))
    return out.getvalue()


def refusing(code):
    def refuse(*args, **kwargs):
        raise OSError(code, os.strerror(code))

    return refuse


@pytest.mark.parametrize("etag", ['"1"', 'W/"1"'])
async def test_an_etag_alone_decides_also_if_the_server_ignores_conditions(server, path, etag):
    server.put("f", b"one", etag=etag, modified=None)
    assert [await status(server.url("f"), path) for _ in range(2)] == ["done", "skipped"]
    server.put("f", b"two", etag='"2"', modified=None)
    assert (await status(server.url("f"), path), path.read_bytes()) == ("done", b"two")


async def test_a_304_skips_and_the_result_has_the_size_and_checksum(server, path, engine):
    server.put("f", b"one", etag='"1"')
    await status(server.url("f"), path, engine=engine)
    server.script("f", raw("304 Not Modified", 'ETag: "1"', "Content-Length: 3"))
    result = await download(server.url("f"), path, engine=engine)
    assert (result.status, result.size, result.checksum) == ("skipped", 3, sha256(b"one"))
    [_, asked] = server.requests
    assert asked.headers["if-none-match"] == '"1"' and "if-modified-since" not in asked.headers


@pytest.mark.parametrize("reply", [raw("304 Not Modified", 'ETag: "2"'), Fault(status=412), Fault(status=400)])
async def test_a_condition_that_the_server_gets_wrong_is_dropped(server, path, reply):
    server.put("f", b"one", etag='"1"')
    await status(server.url("f"), path)
    server.put("f", b"two", etag='"2"')
    server.script("f", reply)
    assert (await status(server.url("f"), path), path.read_bytes()) == ("done", b"two")


@pytest.mark.parametrize(
    ("content", "modified", "expected"), [(b"one", DATE, "skipped"), (b"old", EARLIER, "done"), (b"more", DATE, "done")]
)
async def test_a_304_by_date_is_confirmed(server, path, engine, content, modified, expected):
    server.put("f", b"one", etag=None, modified=DATE)
    await status(server.url("f"), path, engine=engine)
    server.put("f", content, etag=None, modified=modified)
    server.script("f", raw("304 Not Modified"))
    assert (await status(server.url("f"), path, engine=engine), path.read_bytes()) == (expected, content)
    assert server.requests[1].headers["if-modified-since"] == DATE
    assert [request.method for request in server.requests[2:]] == ["HEAD"] + ["GET"] * (expected == "done")


async def test_another_urls_bytes_are_never_current(server, path):
    for name in "ab":
        server.put(name, name.encode(), etag='"same"', modified=DATE)
        assert (await status(server.url(name), path), path.read_text()) == ("done", name)
    assert "if-none-match" not in server.requests[1].headers


@pytest.mark.parametrize(
    ("name", "query", "expected"),
    [
        ("f", "X-Amz-Date={0}&X-Amz-Signature={0}", "skipped"),
        ("f", "Expires={0}&Signature={0}&Key-Pair-Id={0}", "skipped"),
        ("f", "sv={0}&se={0}&sp=r&sig={0}", "skipped"),
        ("f.csv", "token={0}", "skipped"),
        ("f", "versionId={0}&X-Amz-Signature={0}", "done"),
        ("f", "st={0}", "done"),
        ("get.php", "token={0}", "done"),
    ],
)
async def test_a_url_that_is_only_signed_anew_is_the_same_source(server, path, name, query, expected):
    server.put(name, b"one")
    await status(f"{server.url(name)}?{query.format('first-secret')}", path)
    assert await status(f"{server.url(name)}?{query.format('second-secret')}", path) == expected
    record = os.getxattr(path, ATTRIBUTE)
    assert json.loads(record)["format"] == 2 and b"secret" not in record and b"127.0.0.1" not in record


async def test_what_a_mirror_sent_is_current_there(server, path):
    server.put("mirror", b"one", modified=None)
    source = Source(server.url("gone"), mirrors=[server.url("mirror")])
    assert [await status(source, path) for _ in range(2)] == ["done", "skipped"]
    assert ["if-none-match" in request.headers for request in server.requests] == [False, False, False, True]


@pytest.mark.parametrize("checksum", [None, sha256(LARGE)])
@pytest.mark.parametrize("keeps_time", [False, True])
async def test_an_edited_file_is_fetched_again(server, path, checksum, keeps_time):
    server.put("f", LARGE)
    await status(source := Source(server.url("f"), checksum=checksum), path)
    before, written = path.stat(), json.loads(os.getxattr(path, ATTRIBUTE))["written_ns"]
    while path.stat().st_ctime_ns <= written or path.read_bytes() == LARGE:  # the filesystem's clock has coarse ticks
        path.write_bytes(LARGE.upper())
    if keeps_time:
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert (await status(source, path), path.read_bytes()) == ("done", LARGE)


@pytest.mark.parametrize("origin", ["fetched", "replaced", "found", "copied"])
async def test_an_unchanged_file_is_read_once_at_most(server, path, monkeypatch, origin):
    server.put("f", LARGE)
    source = Source(server.url("f"), checksum=sha256(LARGE))
    if origin in ("found", "replaced"):
        path.write_bytes(LARGE if origin == "found" else b"other")
    await status(source, path)
    if origin == "copied":
        path = shutil.copy2(path, path.with_name("copy"))
        assert await status(source, path) == "skipped"
    server.requests.clear()
    monkeypatch.setattr("cleanstop._formats.checksums.of_file", refusing(errno.EIO))
    assert (await status(source, path), server.requests) == ("skipped", [])


async def test_a_local_file_is_told_from_another_of_its_size_and_time(path):
    for name in "ab":
        (source := path.with_name(name)).write_text(name)
        os.utime(source, (1e9, 1e9))
        assert [await status(source, path), await status(source, path), path.read_text()] == ["done", "skipped", name]


async def test_a_file_is_current_only_for_the_same_treatment(server, path):
    server.put("f.gz", packed := gzip.compress(b"one"))
    source = Source(server.url("f.gz"), checksum=sha256(packed))
    assert [await status(source, path, decompress=True) for _ in range(2)] == ["done", "skipped"]
    assert len(server.requests) == 1
    assert (await status(source.url, path), path.read_bytes()) == ("done", packed)
    assert (await status(source.url, path, decompress=True), path.read_bytes()) == ("done", b"one")


async def test_a_new_checksum_outdates_a_decompressed_file(server, path):
    for content in b"one", b"two":
        server.put("f.gz", packed := gzip.compress(content), etag='"same"', modified=DATE)
        await status(Source(server.url("f.gz"), checksum=sha256(packed)), path, decompress=True)
        assert path.read_bytes() == content


@pytest.mark.parametrize("evidence", ["etag", "date", "checksum", "none"])
async def test_a_second_extract_skips_also_after_a_file_was_added(server, path, evidence):
    archive = tar_of(a=b"1")
    server.put(
        "f.tar", archive, etag=... if evidence == "etag" else None, modified=DATE if evidence == "date" else None
    )
    source = Source(server.url("f.tar"), checksum=sha256(archive) if evidence == "checksum" else None)
    await ingest(source, path.parent, extract=True)
    (path / "cache").write_bytes(b"mine")
    assert len((await ingest(source, path.parent, extract=True)).skipped) == 1
    assert contents(path) == {"a": b"1", "cache": b"mine"}
    assert len(server.requests) == (1 if evidence == "checksum" else 2)


@pytest.mark.parametrize("change", ["archive", "url", "folder"])
async def test_a_folder_that_is_not_current_is_extracted_again(server, path, change):
    server.put("f.tar", tar_of(a=b"1", b=b"1"), etag='"1"', modified=DATE)
    await status(url := server.url("f.tar"), path, extract=True)
    if change == "folder":
        (path / "b").unlink()
    else:
        name, etag = ("f.tar", '"2"') if change == "archive" else ("g.tar", '"1"')
        server.put(name, tar_of(a=b"2", b=b"2"), etag=etag, modified=DATE)
        url = server.url(name)
    assert await status(url, path, extract=True) == "done"
    data = b"1" if change == "folder" else b"2"
    assert contents(path.parent) == {"f/a": data, "f/b": data}


@pytest.mark.parametrize("record", [None, b"", b"\xff", b"[]", b'{"format":1}', {"format": 3}, {"size": "3"}])
async def test_with_no_usable_record_size_and_time_decide(server, path, record):
    server.put("f", b"one", modified=DATE)
    await status(server.url("f"), path)
    if isinstance(record, dict):
        record = json.dumps(json.loads(os.getxattr(path, ATTRIBUTE)) | record).encode()
    os.removexattr(path, ATTRIBUTE) if record is None else os.setxattr(path, ATTRIBUTE, record)
    assert await status(server.url("f"), path) == "skipped"
    assert "if-none-match" not in server.requests[1].headers
    server.put("f", b"two", modified=EARLIER)
    assert await status(server.url("f"), path) == "done"


@pytest.mark.skipif(sys.platform == "win32", reason="POSIX modes")
@pytest.mark.parametrize("code", [errno.EPERM, errno.EOPNOTSUPP, errno.ENOSYS, errno.EIO])
async def test_a_mount_that_refuses_times_modes_and_attributes_loses_no_file(server, tmp_path, monkeypatch, code):
    server.put("f", b"one")
    server.put("g.tar", tar_of(a=b"1"))
    (tmp_path / "f").write_bytes(b"older")
    for name in "utime", "chmod", "fchmod", "chown", "setxattr", "getxattr":
        monkeypatch.setattr(os, name, refusing(code), raising=False)
    await ingest([server.url("f"), server.url("g.tar")], tmp_path, extract=True)
    assert contents(tmp_path) == {"f": b"one", "g/a": b"1", ".cleanstop-replaced/f": b"older"}


async def test_the_access_time_is_now(server, tmp_path):
    server.put("f", b"one", modified=DATE)
    await status(server.url("f"), tmp_path / "f")
    info = (tmp_path / "f").stat()
    assert info.st_mtime == 1445412480 and time.time() - info.st_atime < 600


async def test_an_archive_that_only_its_content_shows_is_extracted_once(server, path):
    server.put("f", tar_of(a=b"1"), modified=None)
    reports = [await ingest(server.url("f"), path.parent, extract=True) for _ in range(2)]
    assert ([len(report.skipped) for report in reports], contents(path)) == ([0, 1], {"a": b"1"})
    assert "if-none-match" in server.requests[1].headers
