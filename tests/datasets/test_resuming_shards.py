"""A shard writer goes on where it was stopped, and gives each record exactly once."""

import asyncio
import gzip
import io
import json
import os
import sys
import tarfile
from contextlib import suppress

import anyio
import pytest
from support.ingestion import contents

from cleanstop import ChecksumError, CleanstopError, ManifestError, run_in_thread, shard_writer, sync

ROWS = [f"{number}\n" for number in range(20)]


class Stop(Exception):
    pass


def writer(folder, pattern="part-{:02}.txt", **options):
    return sync.shard_writer(folder / pattern, **{"max_records": 4, "marker": "DONE", "if_exists": "resume"} | options)


def export(folder, rows=ROWS, stop_at=None, **options):
    """In pages of three. Returns where it began."""
    with suppress(Stop), writer(folder, **options) as out:
        began = out.state
        for start in [] if out.finished else range(began or 0, len(rows), 3):
            if stop_at is not None and start >= stop_at:
                raise Stop
            page = rows[start : start + 3]
            out.write_many(page, state=start + len(page))
    return began


def read(folder):
    return [line for path in sorted(folder.glob("part-*")) for line in path.read_text().splitlines(keepends=True)]


def test_it_goes_on_after_the_last_whole_shard(tmp_path):
    assert export(tmp_path, stop_at=9) is None
    assert read(tmp_path) == ROWS[:6]
    assert export(tmp_path, stop_at=15) == 6
    assert export(tmp_path) == 12
    assert read(tmp_path) == ROWS
    assert [name for name in os.listdir(tmp_path) if not name.startswith("part-")] == ["DONE"]
    assert len((tmp_path / "DONE").read_text().splitlines()) == 1 + 7


@pytest.mark.skipif(os.name == "nt", reason="Windows has no modes")
def test_the_state_stays_as_private_as_its_marker(tmp_path):
    export(tmp_path, ROWS[:5])
    (tmp_path / "DONE").chmod(0o600)
    for stop_at in (12, 17):
        export(tmp_path, stop_at=stop_at, if_exists="append")
        assert {path.stat().st_mode & 0o777 for path in tmp_path.glob(".*/*")} == {0o600}


def test_a_finished_dataset_takes_no_write_but_can_be_appended_to(tmp_path):
    export(tmp_path, ROWS[:5])
    before = contents(tmp_path)
    with writer(tmp_path) as out:
        assert (out.finished, out.state, len(out.paths)) == (True, 5, 2)
        with pytest.raises(RuntimeError, match="is finished"):
            out.write("more")
    assert export(tmp_path, ROWS[:5], if_exists="append") == 5
    assert export(tmp_path, stop_at=8, if_exists="append") == 5
    assert contents(tmp_path) == before
    export(tmp_path, stop_at=14, if_exists="append")
    assert not (tmp_path / "DONE").exists()
    assert export(tmp_path) == 11
    assert read(tmp_path) == ROWS


def test_records_after_the_last_state_are_kept_only_by_a_clean_end(tmp_path):
    def run(then):
        with writer(tmp_path, max_records=2) as out:
            if out.state is None:
                out.write_many(["a\n", "b\n"], state="c")
            out.write_many(["c\n", "d\n", "e\n"])
            then()

    with pytest.raises(ZeroDivisionError):
        run(lambda: 1 / 0)
    assert read(tmp_path) == ["a\n", "b\n"]
    run(lambda: None)
    assert len(read(tmp_path)) == 5
    with pytest.raises(ValueError, match="would repeat them"), writer(tmp_path, if_exists="append") as out:
        print(out.state)


def test_a_stop_between_the_last_shard_and_the_marker_repeats_nothing(tmp_path, disk_faults):
    failing = [True]
    disk_faults.fail("rename", lambda call: OSError(5, "no"), when=lambda call: failing and "DONE" in str(call.args))
    with pytest.raises(OSError, match="no"), writer(tmp_path) as out:
        out.write("last\n")
    failing.clear()
    with writer(tmp_path) as out:
        assert out.finished
    assert read(tmp_path) == ["last\n"]
    assert (tmp_path / "DONE").exists()


def flip(path):
    path.write_bytes(b"X" + path.read_bytes()[1:])


def restore_another(path):
    if sys.platform == "win32":
        pytest.skip("Windows has no time of the last change of status")
    flip(path)
    os.utime(path, (1, 1))


@pytest.mark.parametrize("stop_at", [12, None])
@pytest.mark.parametrize(
    ("spoil", "options", "error"),
    [
        (lambda shards: shards[0].unlink(), {}, FileNotFoundError),
        (lambda shards: shards[-1].unlink(), {}, FileNotFoundError),
        (lambda shards: flip(shards[0]), {}, ChecksumError),
        (lambda shards: flip(shards[-1]), {}, ChecksumError),
        (lambda shards: shards[0].with_name(f"part-{len(shards):02}.txt").touch(), {}, FileExistsError),
        (lambda shards: None, {"pattern": "part-{:02}.txt.gz"}, ValueError),
        (lambda shards: None, {"pattern": "part-{:03}.txt"}, ValueError),
        (lambda shards: restore_another(shards[0]), {}, ChecksumError),
        (lambda shards: None, {"header": "id\n"}, ValueError),
        (lambda shards: None, {"marker": "OTHER"}, FileExistsError),
        (lambda shards: None, {"if_exists": "error"}, FileExistsError),
    ],
)
def test_what_does_not_fit_is_an_error_and_nothing_changes(tmp_path, stop_at, spoil, options, error):
    export(tmp_path, stop_at=stop_at)
    spoil(sorted(tmp_path.glob("part-*")))
    before = contents(tmp_path)
    with pytest.raises(error, match="overwrite"):
        export(tmp_path, **options)
    assert contents(tmp_path) == before


def test_a_damaged_record_is_an_error_and_overwriting_starts_again(tmp_path):
    export(tmp_path, stop_at=12)
    for note in tmp_path.glob(".cleanstop-shards-*/*-*"):
        note.write_text("{")
    with pytest.raises(ManifestError, match="is damaged"):
        export(tmp_path)
    export(tmp_path, ROWS[:2], if_exists="overwrite")
    assert sorted(os.listdir(tmp_path)) == ["DONE", "part-00.txt"]
    export(tmp_path, if_exists="append")
    assert read(tmp_path) == ROWS


def test_version_1_of_the_record_is_read(tmp_path):
    sha256 = "9a271f2a916b0b6ee6cecb2426f0b3206ef074578be55d9bc94f6f3fe3ab86aa"
    export(tmp_path / "now", stop_at=9)
    journal = tmp_path / "then" / ".cleanstop-shards-283e91eb85d5"
    assert (tmp_path / "now" / journal.name).is_dir()
    journal.mkdir(parents=True)
    note = '{"cleanstop_shards": 1, "pattern": "part-{:02}.txt", "state": 1, "behind": false, "last": false}'
    (journal / f"0-2-{sha256}").write_text(note)
    (journal.parent / "part-00.txt").write_bytes(b"0\n")
    assert export(journal.parent) == 1
    assert read(journal.parent) == ROWS


@pytest.mark.parametrize("state", [object(), float("nan"), {1: 2}, [{"a": {2: 3}}], b"x"])
def test_a_state_that_is_not_json_adds_nothing(tmp_path, state):
    with writer(tmp_path) as out:
        with pytest.raises(TypeError, match="JSON"):
            out.write_many(["a\n"], state=state)
        with pytest.raises(TypeError, match="bytes or text"):
            out.write_many(["b\n", 3], state=1)
        out.write("c\n", state={"key": ("x", 1)})
    assert read(tmp_path) == ["c\n"]
    assert out.state == {"key": ["x", 1]}


def test_a_writer_that_gets_no_state_says_so(tmp_path):
    with pytest.raises(ValueError, match="Pass state="), writer(tmp_path) as out:
        list(map(out.write, ROWS * 2))
    assert os.listdir(tmp_path) == []


def test_a_second_writer_is_refused(tmp_path):
    with writer(tmp_path), pytest.raises(CleanstopError, match="Another writer"):
        export(tmp_path, if_exists="overwrite", marker=None)


def test_overwriting_sets_aside_an_edited_shard(tmp_path):
    export(tmp_path, if_exists="overwrite")
    (tmp_path / "part-01.txt").write_text("mine")
    export(tmp_path, ROWS[::-1], if_exists="overwrite")
    assert read(tmp_path) == ROWS[::-1]
    assert contents(tmp_path / ".cleanstop-replaced") == {"part-01.txt": b"mine"}


def test_the_header_begins_each_shard_and_counts_towards_its_size(tmp_path):
    with sync.shard_writer(tmp_path / "{}.csv.gz", header="id\n", max_bytes=7) as out:
        out.write_many(ROWS[:5])
    assert [gzip.decompress(path.read_bytes()) for path in out.paths] == [b"id\n0\n1\n", b"id\n2\n3\n", b"id\n4\n"]


async def test_a_shard_ends_by_age_at_a_state_even_if_the_source_is_silent(tmp_path):
    async with shard_writer(tmp_path / "part-{}", max_seconds=0.01, marker="DONE", if_exists="resume") as out:
        await out.write("a\n", state=1)
        while not out.paths:
            await anyio.sleep(0.005)
        await out.write("b\n")
        await anyio.sleep(0.03)
        await out.write("c\n", state=2)
        await out.write("d\n", state=3)
    assert await run_in_thread(lambda: [path.read_text() for path in out.paths]) == ["a\n", "b\nc\n", "d\n"]


def pack(file, name):
    with tarfile.open(fileobj=file, mode="w:gz" if name == "sample-1" else "w") as tar:
        tar.addfile(tarfile.TarInfo(name), io.BytesIO())


def test_a_library_writes_whole_shards(tmp_path):
    def run(fail_at=None):
        with writer(tmp_path, "part-{}.tar.gz") as out:
            for number in range(out.state or 0, 3):
                with out.shard(state=number + 1 if number < 2 else None) as file:
                    pack(file, f"sample-{number}")
                    assert number != fail_at
            assert fail_at is None
        return out.paths

    for fail_at, kept in [(1, 1), (3, 2)]:
        with pytest.raises(AssertionError):
            run(fail_at)
        assert len(list(tmp_path.glob("part-*"))) == kept
    for number, path in enumerate(run()):
        with tarfile.open(path, "r:gz") as tar:
            assert tar.getnames() == [f"sample-{number}"]
    assert json.loads((tmp_path / "DONE").read_text().splitlines()[0])["count"] == 3


async def test_nothing_follows_a_whole_shard_that_has_no_state(tmp_path):
    async def run():
        async with shard_writer(tmp_path / "part-{}", marker="DONE", if_exists="resume") as out:
            async with out.shard() as file:
                await run_in_thread(file.write, b"whole")
            await out.write("more", state=1)

    with pytest.raises(ValueError, match="nothing can follow"):
        await asyncio.wait_for(run(), 30)
    assert await run_in_thread(os.listdir, tmp_path) == []
