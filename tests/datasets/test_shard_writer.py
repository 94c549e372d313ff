import gzip
import json
import random
import runpy
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import anyio
import pytest
from support import names_under, on_every_loop
from support.ingestion import contents, noise

from cleanstop import SpaceError, ingest, read_manifest, run_in_thread, shard_writer, stream, sync
from cleanstop.testing import Fault, cancel_everywhere


async def write(pattern, records, **options):
    async with shard_writer(pattern, **options) as out:
        for record in records:
            await out.write(record)
    return out.paths


async def listed(marker, into):
    """What a reader who goes by the marker gets, verified."""
    await ingest(await run_in_thread(read_manifest, marker), into, base_url=str(marker.parent))
    return contents(into)


@on_every_loop
async def test_records_fill_shards_in_order(tmp_path):
    buffer = bytearray(b"c")
    async with shard_writer(tmp_path / "new/{:02}.txt", max_records=3) as out:
        for record in (b"a", "é", buffer, memoryview(b"d")):
            await out.write(record)
        assert out.paths == [tmp_path / "new" / "00.txt"]
    assert contents(tmp_path) == {"new/00.txt": "aéc".encode(), "new/01.txt": b"d"}
    with pytest.raises(RuntimeError, match="closed"):
        await out.write(b"late")


@pytest.mark.parametrize("seed", range(4))
async def test_each_shard_is_as_full_as_its_limits_allow(tmp_path, seed):
    rng = random.Random(seed)
    records = [rng.randbytes(rng.choice([0, 1, 50_000, 300_000, 300_000, 1_100_000])) for _ in range(30)]
    expected = [[]]
    for record in records:
        size = sum(map(len, expected[-1]))
        if expected[-1] and (len(expected[-1]) == 5 or size >= 10**6 or size + len(record) > 10**6):
            expected.append([])
        expected[-1].append(record)
    paths = await write(tmp_path / "{}", records, max_bytes="1MB", max_records=5, durable=False)
    assert [path.read_bytes() for path in paths] == [b"".join(shard) for shard in expected]


@pytest.mark.parametrize("suffix", ["gz", "zst", "xz", "bz2", "br", "sz"])
async def test_the_suffix_compresses(tmp_path, suffix):
    records = [b"%d\n" % (number % 100) for number in range(9000)]
    try:
        paths = await write(tmp_path / f"{{}}.{suffix}", [*records, b""], max_records=9000)
    except ImportError as error:
        pytest.skip(f"testbed: {error.name} is not installed")
    assert paths[0].stat().st_size < 9000
    for path, content in zip(paths, [b"".join(records), b""], strict=True):
        async with stream(path, decompress=True) as chunks:
            assert b"".join([chunk async for chunk in chunks]) == content


async def test_a_rerun_with_fewer_shards_never_leaves_a_marker_that_lies(tmp_path, caplog):
    pattern, marker = tmp_path / "out" / "{}" / "part", tmp_path / "out" / "DONE"
    await write(pattern, "abc", max_records=1, marker="DONE")
    for count in (1, 2):  # before the first shard is replaced, and after
        with pytest.raises(TypeError, match="bytes or text"):
            await write(pattern, [*"xy"[:count], {}], max_records=2, marker="DONE")
        assert marker.exists() == (count == 1)
    await write(pattern, "z", marker=str(marker))
    assert await listed(marker, tmp_path / "read") == {"0/part": b"z"}
    assert names_under(tmp_path / "out") == ["0", "0/part", "DONE"]


@pytest.mark.parametrize("marker", ["DONE", None])
async def test_our_old_shards_go_and_no_other_file(tmp_path, marker, caplog):
    await write(tmp_path / "{}", "abcd", max_records=1, marker=marker)
    (tmp_path / "2").write_text("edited")
    (tmp_path / "4").write_text("mine")
    await write(tmp_path / "{}", "z", marker=marker)
    found = contents(tmp_path)
    assert (found.pop("DONE", None) is None) == (marker is None)
    assert found == {"0": b"z", "4": b"mine", ".cleanstop-replaced/2": b"edited"}
    assert "4 looks like a shard" in caplog.text


async def test_old_shards_with_no_record_are_known_by_their_marker(tmp_path):
    await write(tmp_path / "first/{}", "abcd", max_records=1, marker="DONE")
    (tmp_path / "copy").mkdir()
    for name in ("0", "2", "3", "DONE"):
        (tmp_path / "copy" / name).write_bytes((tmp_path / "first" / name).read_bytes())
    await write(tmp_path / "copy/{}", "z", marker="DONE")
    assert names_under(tmp_path / "copy") == ["0", "DONE"]


async def test_no_records_make_no_shards(tmp_path):
    assert await write(tmp_path / "{}", [], marker="DONE") == []
    assert names_under(tmp_path) == ["DONE"]
    assert await run_in_thread(read_manifest, tmp_path / "DONE") == []


@pytest.mark.slow
async def test_cancelled_anywhere_it_leaves_whole_shards_and_the_marker_last(tmp_path):
    whole, writers = [b"ab", b"c"], []

    async def job():
        async with shard_writer(tmp_path / "{}.gz", max_records=2, marker="DONE", durable=False) as out:
            writers.append(out)
            for record in "abc":
                await out.write(record)

    def check():
        found, paths = contents(tmp_path), writers.pop().paths if writers else []
        for name in found:
            (tmp_path / name).unlink()
        assert found.pop("DONE", None) is None or len(found) == 2
        assert sorted(found) == [path.name for path in paths]
        assert [gzip.decompress(found[path.name]) for path in paths] == whole[: len(paths)]

    assert await cancel_everywhere(job, check) > 20


@on_every_loop
async def test_tasks_share_a_writer_and_a_write_that_times_out_spoils_nothing(tmp_path):
    async def some(letter):
        for _ in range(20):
            await out.write(letter * 3)
            with anyio.move_on_after(0.0001):
                await out.write("---")

    async with shard_writer(tmp_path / "{}", max_records=7, durable=False) as out, anyio.create_task_group() as group:
        for letter in "abc":
            group.start_soon(some, letter)
    text = "".join(path.read_text() for path in out.paths).replace("---", "")
    assert sorted(text[at : at + 3] for at in range(0, len(text), 3)) == sorted(["aaa", "bbb", "ccc"] * 20)


async def test_a_failed_write_cannot_be_hidden(tmp_path):
    with pytest.raises(SpaceError):
        async with shard_writer(tmp_path / "{}", max_records=1, marker="DONE", min_free="1000PB") as out:
            await out.write(noise(2 << 20))
            for _ in range(2):
                with pytest.raises(SpaceError):
                    await out.write(noise(2 << 20))
    assert names_under(tmp_path) == out.paths == []


@pytest.mark.parametrize(
    ("pattern", "options", "words"),
    [
        *[(pattern, {}, "one field") for pattern in ("a", "{n}", "{}{}", "{", "{:s}", "{!s:.1}")],
        ("{}.lz4", {}, "cannot be compressed"),
        ("{}", {"max_bytes": 0}, "max_bytes"),
        ("{}", {"max_records": 0}, "max_records"),
        ("{}", {"marker": "../DONE"}, "beside the shards"),
        ("{}", {"marker": ""}, "marker"),
    ],
)
def test_wrong_arguments_are_refused_at_the_call(pattern, options, words):
    with pytest.raises(ValueError, match=words):
        shard_writer(pattern, **options)


def test_threads_share_a_blocking_writer(tmp_path):
    records = [f"{number}\n" for number in range(500)]
    with sync.shard_writer(tmp_path / "{}", max_records=200, marker="DONE") as out, ThreadPoolExecutor(3) as threads:
        list(threads.map(out.write, records))
    assert sorted(line for path in out.paths for line in path.read_text().splitlines(True)) == sorted(records)
    assert names_under(tmp_path) == ["0", "1", "2", "DONE"]


def test_ctrl_c_keeps_the_whole_shards_of_a_blocking_writer(tmp_path):
    with pytest.raises(KeyboardInterrupt), sync.shard_writer(tmp_path / "{}", max_records=3, marker="DONE") as out:
        for record in ["a", "b", "c", noise(1 << 20), noise(1 << 20)]:
            out.write(record)
        raise KeyboardInterrupt
    assert contents(tmp_path) == {"0": b"abc"}
    assert out.paths == [tmp_path / "0"]


async def test_the_reshard_example_is_cancelled_and_then_finished(server, tmp_path):
    main = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "reshard.py"))["main"]
    rows = [json.dumps({"id": number, "lang": ["en", "fr"][number % 2]}).encode() for number in range(2000)]
    server.put("a.gz", gzip.compress(b"\n".join(rows[:999])))
    server.put("b.gz", gzip.compress(b"\n".join(rows[999:])))
    server.script("b.gz", Fault(stall_after=10))
    folder = tmp_path / "out"

    def job():
        return main(str(folder), server.url("a.gz"), server.url("b.gz"), max_bytes=5000)

    async with anyio.create_task_group() as group:
        group.start_soon(job)
        await anyio.to_thread.run_sync(server.stalled.wait, 30)
        group.cancel_scope.cancel()
    kept = contents(folder)
    assert sorted(kept) == ["part-00000.jsonl.gz", "part-00001.jsonl.gz"]
    await job()
    shards = await listed(folder / "DONE", tmp_path / "read")
    assert kept.items() < shards.items()
    assert b"".join(gzip.decompress(shards[name]) for name in sorted(shards)).splitlines() == rows[::2]


@on_every_loop
async def test_a_write_that_is_cancelled_has_added_nothing(tmp_path):
    cancelled = 0
    async with shard_writer(tmp_path / "{}", max_records=2, durable=False) as out:
        for record in "abcdef":
            async with anyio.create_task_group() as group:
                added = []

                async def add(record=record, added=added):
                    await out.write(record)
                    added.append(record)

                group.start_soon(add)
                await anyio.lowlevel.checkpoint()
                group.cancel_scope.cancel()
            if not added:
                cancelled += 1
                await out.write(record)
    assert cancelled
    assert [path.read_text() for path in out.paths] == ["ab", "cd", "ef"]


async def test_an_error_keeps_the_shard_that_was_just_filled(tmp_path):
    with pytest.raises(KeyError):
        async with shard_writer(tmp_path / "{}", max_records=1) as out:
            await out.write("a")
            raise KeyError
    assert contents(tmp_path) == {"0": b"a"}
