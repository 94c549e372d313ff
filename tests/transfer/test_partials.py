import gzip
import hashlib
import os
import subprocess
import sys
import time
import zlib
from contextlib import suppress

import anyio
import pytest
from support import cancel_at_random, names_under, on_every_loop, open_files
from support.ingestion import QUICK, contents, noise, sha256

from cleanstop import ChecksumError, Source, SourceError, download, ingest, sweep
from cleanstop.testing import Fault

DATA = noise(200_000)
ONCE = QUICK.replace(attempts=1)


async def leave_partial(server, source, folder, cut=70_000, **options):
    server.script("f", Fault(cut_after=cut))
    with pytest.raises(SourceError):
        await download(source, folder / "f", keep_partial=True, retry=ONCE, **options)
    server.requests.clear()


def data_file(folder):
    (path,) = [path for path in folder.glob(".cleanstop-partial-*") if path.suffix != ".record"]
    return path


async def finish(server, source, folder, expected=DATA, **options):
    """Returns the ranges that were asked for."""
    server.requests.clear()
    result = await download(source, folder / "f", keep_partial=True, retry=ONCE, **options)
    assert contents(folder) == {"f": expected}
    assert options or result.checksum == sha256(expected)
    return [request.headers.get("range") for request in server.requests]


@on_every_loop
async def test_a_cancelled_run_is_resumed_by_the_next(server, tmp_path):
    server.put("f", DATA)
    server.script("f", Fault(stall_after=1000))
    with anyio.CancelScope() as scope:
        on_event = lambda event: event.bytes_done == 1000 and scope.cancel()  # noqa: E731
        await ingest(server.url("f"), tmp_path, keep_partial=True, on_event=on_event)
    assert open_files(tmp_path) == [] and await sweep(tmp_path) == []
    assert await finish(server, server.url("f"), tmp_path) == ["bytes=1000-"]


async def test_a_killed_process_is_resumed_and_a_live_one_is_left_alone(server, tmp_path, sizes):
    sizes(holder_timeout=0.05)  # so that the live one is not waited for
    server.put("f", DATA)
    server.script("f", Fault(stall_after=1000))
    code = "import asyncio, cleanstop, sys; asyncio.run(cleanstop.ingest(*sys.argv[1:], keep_partial=True))"
    with subprocess.Popen([sys.executable, "-c", code, server.url("f"), tmp_path]) as child:
        try:
            while not any(b"0 1000 " in path.read_bytes() for path in tmp_path.glob("*.record")):
                assert child.poll() is None
                await anyio.sleep(0.01)
            before = names_under(tmp_path)
            assert await sweep(tmp_path, partials=True) == []
            await download(server.url("f"), tmp_path / "f", keep_partial=True)
            (tmp_path / "f").unlink()
            assert names_under(tmp_path) == before
        finally:
            child.kill()
    assert await finish(server, server.url("f"), tmp_path) == ["bytes=1000-"]


@pytest.mark.parametrize("if_range", [True, False])
async def test_a_source_that_changed_between_runs_comes_whole(server, tmp_path, if_range):
    server.put("f", DATA, if_range=if_range)
    await leave_partial(server, server.url("f"), tmp_path)
    server.put("f", DATA[::-1], if_range=if_range)
    await finish(server, server.url("f"), tmp_path, DATA[::-1])


async def test_another_source_with_the_same_tag_is_not_joined_but_a_new_signature_is(server, tmp_path):
    server.put("f", DATA, etag='"1"')
    await leave_partial(
        server, server.url("f").replace("//", "//me:hunter2@") + "?id=1&X-Amz-Signature=s3cret", tmp_path
    )
    assert not any(secret in text for text in contents(tmp_path).values() for secret in (b"hunter2", b"s3cret"))
    assert await finish(server, server.url("f") + "?id=1&X-Amz-Signature=new", tmp_path) == ["bytes=70000-"]

    (tmp_path / "f").unlink()
    await leave_partial(server, server.url("f") + "?id=1", tmp_path)
    server.put("f", DATA[::-1], etag='"1"')
    assert await finish(server, server.url("f") + "?id=2", tmp_path, DATA[::-1]) == [None]


async def test_without_a_validator_only_a_checksum_makes_a_partial_worth_keeping(server, tmp_path):
    server.put("f", DATA, etag=None, modified=None)
    await leave_partial(server, server.url("f"), tmp_path)
    assert names_under(tmp_path) == []
    source = Source(server.url("f"), checksum=sha256(DATA))
    await leave_partial(server, source, tmp_path)
    assert await finish(server, source, tmp_path) == ["bytes=70000-"]


async def test_wrong_bytes_are_not_kept(server, tmp_path):
    server.put("f", noise(3_000_000))
    with pytest.raises(ChecksumError):
        await download(Source(server.url("f"), checksum=sha256(b"")), tmp_path / "f", keep_partial=True)
    assert names_under(tmp_path) == []


@pytest.mark.parametrize("damage", ["zeros", "shorter", "longer", "no record", "torn record", "rubbish record"])
async def test_what_a_power_cut_damaged_is_fetched_again(server, tmp_path, damage):
    server.put("f", DATA)
    await leave_partial(server, server.url("f"), tmp_path)
    data, (record,) = data_file(tmp_path), tmp_path.glob("*.record")
    {
        "zeros": lambda: data.write_bytes(bytes(10) + DATA[10:70_000]),
        "shorter": lambda: data.write_bytes(DATA[:69_999]),
        "longer": lambda: data.write_bytes(DATA[:70_000] + bytes(500_000)),
        "no record": record.unlink,
        "torn record": lambda: record.write_bytes(record.read_bytes()[:-4]),
        "rubbish record": lambda: record.write_bytes(b"[1]\n\xff"),
    }[damage]()
    await finish(server, server.url("f"), tmp_path)


def format_1(folder, content, owner=""):
    """A partial of the file `f` as format 1 stores it. Every later release must resume this."""
    base = folder / ".cleanstop-partial-1-252f10c83610ebca-0123456789ab"
    source = hashlib.sha256(sha256(DATA).encode()).hexdigest()
    header = (
        f'{{"format": 1, "source": "{source}", "size": 200000, "mtime_ns": null, "tag": "\\"v\\"", "proof": "\\"v\\""}}'
    )
    base.with_name(base.name + ".record").write_bytes(
        f"{header}\n0 {len(content)} {zlib.crc32(content):08x}\n".encode()
    )
    (path := base.with_name(base.name + owner)).write_bytes(content)
    return path


async def test_format_1_is_resumed(server, tmp_path):
    server.put("f", DATA, etag='"v"')
    format_1(tmp_path, DATA[:5000])
    assert await finish(server, Source(server.url("f"), checksum=sha256(DATA)), tmp_path) == ["bytes=5000-"]


async def test_another_hosts_partial_is_taken_once_it_has_lain_still(server, tmp_path):
    server.put("f", DATA, etag='"v"')
    source, path = (
        Source(server.url("f"), checksum=sha256(DATA)),
        format_1(tmp_path, DATA[:5000], "-00000000_00000000_1_1"),
    )
    await download(source, tmp_path / "f", keep_partial=True)
    assert path.exists()
    (tmp_path / "f").unlink()
    os.utime(path, (time.time() - 100,) * 2)
    assert await finish(server, source, tmp_path) == ["bytes=5000-"]


@pytest.mark.parametrize(("size", "requests"), [(200_000, 1), (100, 2)])
async def test_416_for_a_whole_partial_verifies_and_commits_else_starts_again(server, tmp_path, size, requests):
    server.put("f", DATA, etag='"v"')
    server.script("f", Fault(status=416, headers={"Content-Range": f"bytes */{size}"}))
    format_1(tmp_path, DATA)
    assert len(await finish(server, Source(server.url("f"), checksum=sha256(DATA)), tmp_path)) == requests


async def test_a_compressed_source_is_resumed_too(server, tmp_path):
    server.put("f", gzip.compress(DATA))
    source = Source(server.url("f"), "f.gz")
    await leave_partial(server, source, tmp_path, decompress=True)
    assert await finish(server, source, tmp_path, decompress=True) == ["bytes=70000-"]


async def test_sweep_removes_partials_on_request(server, tmp_path):
    server.put("f", DATA)
    await leave_partial(server, server.url("f"), tmp_path)
    assert len(await sweep(tmp_path, partials=True)) == 2 and names_under(tmp_path) == []


@on_every_loop("asyncio", "trio")
@pytest.mark.slow
async def test_segments_cancelled_again_and_again_end_as_the_whole_file(server, tmp_path):
    server.put("f", content := noise(4_000_000))
    finished = []

    def check():
        assert open_files(tmp_path) == []
        with suppress(FileNotFoundError):
            finished.append((tmp_path / "f").read_bytes() == content)
            assert names_under(tmp_path) == ["f"]
            (tmp_path / "f").unlink()
        assert len(names_under(tmp_path)) <= 2

    async def fn():
        await download(server.url("f"), tmp_path / "f", keep_partial=True, segments=3, durable=False)

    await cancel_at_random(fn, check, trials=100)
    assert len(finished) > 3 and all(finished)
