import gzip
import hashlib
import lzma
import subprocess
import sys

import pytest
from support import on_every_loop
from support.ingestion import contents, noise

from cleanstop import ChecksumError, Source, download, ingest, lines, stream
from cleanstop.testing import Fault, cancel_everywhere


async def without_comments(chunks):
    async for line in lines(chunks):
        if not line.startswith(b"#"):
            yield line


@on_every_loop
async def test_what_a_transform_makes_is_compressed_and_named_for_it(server, tmp_path):
    server.put("a.csv.gz", gzip.compress(b"# no\nyes\n" * 1000))
    server.put("b.csv", b"# nothing is left\n")
    await ingest(map(server.url, server.files), tmp_path, decompress=True, transform=without_comments, compress="xz")
    found = {name: lzma.decompress(content) for name, content in contents(tmp_path).items()}
    assert found == {"a.csv.xz": b"yes\n" * 1000, "b.csv.xz": b""}


@pytest.mark.parametrize("keep_partial", [False, True])
async def test_it_needs_no_transform_starts_again_cleanly_and_is_skipped_next_time(server, tmp_path, keep_partial):
    server.put("a", content := noise(1_500_000), ranges=False)
    server.script("a", Fault(cut_after=1_200_000))
    source = Source(server.url("a"), checksum="sha256:" + hashlib.sha256(content).hexdigest())
    for status in ("done", "skipped"):
        result = await download(source, tmp_path / "mine", compress="gzip", keep_partial=keep_partial)
        assert (result.status, result.size) == (status, len(content))
    assert gzip.decompress((tmp_path / "mine").read_bytes()) == content
    await download(source, tmp_path / "mine")
    assert contents(tmp_path) == {"mine": content}


async def test_wrong_bytes_are_not_kept(server, tmp_path):
    server.put("a", b"data")
    with pytest.raises(ChecksumError):
        await download(Source(server.url("a"), checksum="sha256:" + "0" * 64), tmp_path / "a.gz", compress="gzip")
    assert contents(tmp_path) == {}


async def test_a_stream_is_compressed(server):
    server.put("a", b"data")
    async with stream(server.url("a"), compress="gzip") as chunks:
        assert gzip.decompress(b"".join([chunk async for chunk in chunks])) == b"data"


async def test_cancelled_anywhere_it_leaves_a_whole_file_or_none(tmp_path):
    (tmp_path / "a").write_bytes(b"data")

    def check():
        found = contents(tmp_path)
        (tmp_path / "b").unlink(missing_ok=True)
        assert set(found) == {"a"} or (len(found), gzip.decompress(found["b"])) == (2, b"data")

    assert await cancel_everywhere(
        lambda: download(tmp_path / "a", tmp_path / "b", compress="gzip", durable=False), check
    )


@pytest.mark.parametrize("options", [{"compress": True}, {"compress": "zip"}, {"compress": "xz", "extract": True}])
async def test_wrong_options_are_refused(tmp_path, options):
    with pytest.raises(ValueError, match="compress"):
        await ingest([], tmp_path, **options)


def test_the_flag_and_its_dry_run_agree_on_the_name_and_leave_the_manifest_alone(server, tmp_path):
    server.put("a.gz", gzip.compress(b"data"))
    server.put("urls.txt", server.url("a.gz").encode())
    flags = ["-i", server.url("urls.txt"), "-o", "out", "--decompress", "--compress", "xz"]
    command = [sys.executable, "-m", "cleanstop", "fetch", "-q", *flags]
    assert b"a.xz" in subprocess.check_output([*command, "--dry-run", "--json"], cwd=tmp_path)
    subprocess.run(command, cwd=tmp_path, check=True)
    assert lzma.decompress((tmp_path / "out/a.xz").read_bytes()) == b"data"
