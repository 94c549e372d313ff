"""A bucket as the destination of ``ingest`` and ``download``, and ``upload(delete=True)``."""

import gzip
import subprocess
import sys

import anyio
import pytest
from support.cloud import folder_of, large
from support.ingestion import sha256

from cleanstop import ChecksumError, Source, download, ingest, sync, upload
from cleanstop.testing import Fault


async def test_a_rerun_writes_only_what_changed(bucket, via, tmp_path):
    folder = folder_of(tmp_path, {"big": large(), "empty": b"", "a.gz": gzip.compress(b"a")})
    assert len((await ingest(folder, bucket.url(), decompress=True, **via)).done) == 3
    assert (sha256(bucket.get("big")), bucket.get("empty"), bucket.get("a")) == (
        sha256((folder / "big").read_bytes()),
        b"",
        b"a",
    )
    (folder / "empty").write_bytes(b"new")
    report = await ingest(folder, bucket.url(), decompress=True, **via)
    assert (len(report.skipped), bucket.get("empty"), bucket.uploads()) == (2, b"new", [])


async def test_wrong_bytes_leave_the_old_object(bucket, via, big):
    bucket.put("a", b"old")
    with pytest.raises(ChecksumError):
        await download(Source(big, checksum=sha256(b"other")), bucket.url("a"), **via)
    with pytest.raises(FileExistsError):
        await download(big, bucket.url("a"), if_exists="error", **via)
    assert (bucket.get("a"), bucket.uploads()) == (b"old", [])


@pytest.mark.parametrize("resumable", [False, True])
async def test_a_cut_source_arrives_whole(bucket, via, resumable):
    data, offsets = large(), []

    async def chunks(offset):
        offsets.append(offset)
        if len(offsets) == 1:
            yield data[:-5]
            raise ConnectionResetError
        yield data[offset:]

    await download(Source.from_stream(chunks, "a", resumable=resumable), bucket.url("a"), **via)
    assert (sha256(bucket.get("a")), bucket.uploads()) == (sha256(data), [])
    assert offsets == [0, len(data) - 5 if resumable else 0]


async def test_a_cancellation_leaves_no_object_and_no_upload(bucket, via):
    async def chunks(offset):
        for _ in range(48):  # more than is held in memory, so parts have arrived
            yield bytes(1 << 20)
        scope.cancel()
        await anyio.sleep_forever()

    with anyio.CancelScope() as scope:
        await download(Source.from_stream(chunks, "a"), bucket.url("a"), **via)
    assert (list(bucket.names()), bucket.uploads()) == ([], [])


async def test_a_marked_upload_is_pruned_and_copied(bucket, via, tmp_path):
    for name in ("run/old", "run/x.log", "run2/other"):
        bucket.put(name, b"old")
    await upload(
        folder_of(tmp_path, {"a": b"a"}), bucket.url("run"), marker="DONE", delete=True, exclude="*.log", **via
    )
    await ingest(bucket.url("run"), bucket.url("copy"), marker="DONE", **via)
    assert set(bucket.names()) == {"run/a", "run/DONE", "run/x.log", "run2/other", "copy/a"}


async def test_options_that_need_a_disk_are_refused(bucket, via, tmp_path):
    with pytest.raises(ValueError, match="extract needs a local destination"):
        await ingest(tmp_path, bucket.url(), extract=True, **via)


async def test_a_cut_http_reply_is_transformed_and_compressed_into_a_bucket(bucket, via, server):
    async def shout(chunks):
        async for chunk in chunks:
            yield chunk.upper()

    server.put("a.txt", b"abc" * 1000)
    server.script("a.txt", Fault(cut_after=1000))
    await ingest(server.url("a.txt"), bucket.url(), transform=shout, compress="gzip", **via)
    assert gzip.decompress(bucket.get("a.txt.gz")) == b"ABC" * 1000


@pytest.mark.parametrize("source", ["u/", "u/*"])
async def test_a_destination_beneath_the_source_is_left_out(bucket, via, source):
    for key in ("u/a", "u/bak2/b"):
        bucket.put(key, b"x")
    for _ in range(2):
        report = await ingest(bucket.url(source), bucket.url("u/bak"), **via)
        assert sorted(result.path.as_posix() for result in report.done + report.skipped) == ["a", "bak2/b"]
    assert len((await ingest(bucket.url("u/bak/"), bucket.url("u/"), **via)).done) == 2


async def test_a_mirror_deletes_only_the_objects_that_it_wrote(bucket, via, tmp_path):
    folder = folder_of(tmp_path / "a", {"kept": b"1", "edited": b"2", "é.gz": gzip.compress(b"3")})
    await ingest(folder, bucket.url(), decompress=True, **via)
    await ingest(folder_of(tmp_path / "b", {"other": b"4"}), bucket.url(), **via)
    bucket.put("edited", b"mine")
    (folder / "edited").unlink()
    (folder / "é.gz").unlink()
    assert not (await ingest(folder, bucket.url(), decompress=True, delete=True, exclude="*.gz", **via)).deleted
    assert (await ingest(folder, bucket.url(), decompress=True, delete=True, **via)).deleted == [bucket.url("é")]
    assert [bucket.get(name) for name in ("kept", "edited", "other")] == [b"1", b"mine", b"4"]


def test_a_dry_run_tells_what_a_mirror_would_do_in_a_bucket(bucket, s3_port, tmp_path):
    options = bucket.options(s3_port)
    folder = folder_of(tmp_path / "a", {"same": b"1", "changed": b"2", "gone": b"3"})
    sync.ingest(folder, bucket.url(), store_options=options)
    (folder / "changed").write_bytes(b"new")
    (folder / "gone").unlink()
    command = [sys.executable, "-m", "cleanstop", "fetch", folder, "-o", bucket.url(), "--delete", "--dry-run"]
    command += [f"--store-option={name}={value}" for name, value in options.items()]
    assert subprocess.check_output(command, text=True).splitlines() == [
        f"{bucket.url('changed')} <- {folder / 'changed'}",
        f"skip {bucket.url('same')}",
        f"delete {bucket.url('gone')}",
    ]
    assert bucket.get("gone") == b"3"
