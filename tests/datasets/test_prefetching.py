import gzip
import io
import itertools
import multiprocessing
import os
import random
import subprocess
import sys
import threading
import zipfile
from collections import Counter

import anyio
import pytest
from support.cloud_mock import error, is_listing, mock_store, page
from support.ingestion import QUICK, chunks_of, contents, noise, sha256

from cleanstop import (
    ChecksumError,
    Source,
    SourceError,
    SpaceError,
    prefetching,
    read_manifest,
    retrying,
    sync,
)
from cleanstop.testing import Fault, cancel_everywhere


def serve(server, sizes, suffix=""):
    data = {f"{number:02}.bin": noise(size, number) for number, size in enumerate(sizes)}
    for name, content in data.items():
        server.put(name + suffix, gzip.compress(content) if suffix else content)
    return [server.url(name + suffix) for name in data], list(data.values())


def names(sources, folder, **options):
    with sync.prefetching(sources, dir=folder, **{"budget": "1MB"} | options) as files:
        return [result.path.name for result in files]


def requests(server):
    return Counter(request.name for request in server.requests)


def streams(count):
    return [Source.from_stream(chunks_of(b"x"), str(number)) for number in range(count)]


async def test_files_come_in_order_and_each_goes_when_the_next_is_taken(server, tmp_path):
    urls, data = serve(server, [1000] * 12)
    server.script("01.bin", Fault(cut_after=500))
    got, previous = [], None
    async with prefetching(urls, budget=3000, dir=tmp_path / "new", retry=QUICK) as files:
        async for result in files:
            assert previous is None or not previous.exists()
            got.append(result.path.read_bytes())
            previous = result.path
        assert contents(tmp_path) == {}
    assert got == data
    assert requests(server).total() == 13
    assert os.listdir(tmp_path / "new") == []
    with pytest.raises(RuntimeError, match="has ended"):
        await anext(files)


@pytest.mark.parametrize("sized", [True, False])
async def test_it_fills_the_budget_while_a_file_is_in_use_and_then_waits(server, tmp_path, sized):
    urls, _ = serve(server, [1000] * 8)
    done, full = [], anyio.Event()

    def on_event(event):
        done.extend([event] * (event.kind == "done"))
        if len(done) == 3:
            full.set()

    sources = [Source(url, size=1000 if sized else None) for url in urls]
    async with prefetching(sources, budget=3500, dir=tmp_path, on_event=on_event) as files:
        await anext(files)
        await full.wait()
        assert len(contents(tmp_path)) == requests(server).total() == 3


async def test_later_files_give_up_the_room_that_the_next_one_needs(server, tmp_path):
    urls, data = serve(server, [1000, 9000, 1000, 1000, 1000])
    overtaken = threading.Event()
    server.script("01.bin", lambda request: overtaken.wait() and Fault(framing="chunked"))

    def on_event(event):
        if event.kind == "done" and event.source.url == urls[3]:
            overtaken.set()

    async with prefetching(urls, budget=9000, dir=tmp_path, on_event=on_event) as files:
        assert [result.path.read_bytes() async for result in files] == data
    assert requests(server)["03.bin"] == 2


@pytest.mark.parametrize("how", ["length", "chunked", "decompress"])
def test_any_sizes_pass_through_a_real_disk_that_holds_only_the_budget(server, small_disk, how):
    rng, budget = random.Random(how), 64 * 4096
    sizes = [4096 * rng.choice([0, 1, 1, 2, 5, 20, 40, 64]) for _ in range(25)]
    urls, data = serve(server, sizes, ".gz" if how == "decompress" else "")
    for name in server.files if how == "chunked" else ():
        server.always(name, Fault(framing="chunked"))
    disk = small_disk(budget)
    with sync.prefetching(urls, budget=budget, dir=disk, decompress=True, min_free=None) as files:
        assert [result.path.read_bytes() for result in files] == data


def test_archives_become_folders_and_count_with_their_content(server, tmp_path):
    for number in range(5):
        with zipfile.ZipFile(packed := io.BytesIO(), "w") as archive:
            archive.writestr("sub/data", noise(10_000, number))
        server.put(f"{number}.zip", packed.getvalue())
    source = server.url("") + "{0..4}.zip"
    with sync.prefetching(source, budget=40_000, dir=tmp_path, extract=True) as files:
        assert [contents(result.path) for result in files] == [{"sub/data": noise(10_000, n)} for n in range(5)]
    with pytest.raises(SpaceError, match="count together"):
        names(source, tmp_path, budget=15_000, extract=True)


@pytest.mark.parametrize("how", ["given", "length", "chunked"])
def test_a_file_larger_than_the_budget_fails_in_its_turn(server, tmp_path, how):
    urls, _ = serve(server, [10, 5000, 10])
    server.always("01.bin", Fault(framing="chunked") if how == "chunked" else None)
    urls[1] = Source(urls[1], size=5000 if how == "given" else None)
    with sync.prefetching(urls, budget="4kB", dir=tmp_path) as files:
        assert next(files).path.name == "00.bin"
        with pytest.raises(SpaceError, match=r"01.bin needs at least .* but budget is 4.0 kB"):
            next(files)
    assert requests(server)["01.bin"] == (how != "given")


def test_failures_keep_their_place_with_continue(server, tmp_path):
    urls, _ = serve(server, [10, 10])
    sources = [server.url("missing"), urls[0], Source(urls[0], checksum=sha256(b"")), server.url(""), urls[1]]
    with sync.prefetching(sources, budget=10, dir=tmp_path, errors="continue", retry=QUICK) as files:
        got = [result.path.name if result.path else type(result.error) for result in files]
    assert got == [SourceError, "00.bin", ChecksumError, SourceError, "01.bin"]


def test_the_shuffled_order_is_fixed_and_ignores_the_order_given(tmp_path):
    assert names(streams(8), tmp_path, shuffle=0) == list("30412576")
    assert names(streams(8)[::-1], tmp_path, shuffle=0) == list("30412576")
    assert names(streams(8), tmp_path, shuffle=1) != list("30412576")


@pytest.mark.parametrize("shuffle", [None, 5])
def test_ranks_share_one_order_and_start_skips_without_fetching(server, tmp_path, shuffle):
    urls, _ = serve(server, [10] * 11)
    sources = [urls[0], server.url("") + "{01..08}.bin", *urls[9:]]
    order = names(sources, tmp_path, shuffle=shuffle)
    assert sorted(order) == sorted(server.files)
    for rank, start in [(0, 0), (1, 2), (2, 1), (2, 9)]:
        server.requests.clear()
        share = names(sources, tmp_path, shuffle=shuffle, rank=rank, world_size=3, start=start)
        assert share == order[rank::3][start:]
        assert requests(server) == Counter(share)


def test_folders_manifests_sets_and_patterns_keep_an_order(server, tmp_path):
    (folder := tmp_path / "data").mkdir()
    for name in "cab":
        (folder / name).write_text(name)
    (tmp_path / "list.txt").write_text(f"{folder / 'b'}\n{folder / 'a'}\n")
    assert names([folder, folder / "a"], tmp_path) == list("abca")
    assert names(set(folder.iterdir()), tmp_path, exclude="b") == list("ac")
    assert names(read_manifest(tmp_path / "list.txt"), tmp_path) == list("ba")
    assert contents(folder) == {"a": b"a", "b": b"b", "c": b"c"}
    with pytest.raises(SourceError, match="nothing"):
        names(folder, tmp_path, include="nothing", rank=1, world_size=2)


def test_a_prefix_larger_than_the_budget_is_shared_and_a_failed_listing_stops_every_rank(tmp_path):
    with mock_store() as store:
        store.answer = lambda request: page("s3", [f"p/{name}" for name in "abcde"]) if is_listing(request) else None
        options = {"store_options": store.options["s3"], "budget": 8, "rank": 1, "world_size": 2}
        assert names("s3://data/p/", tmp_path, **options) == ["b", "d"]
        store.answer = lambda request: error(403, "AccessDenied")
        with pytest.raises(SourceError, match="s3://data/p/"):
            names("s3://data/p/", tmp_path, errors="continue", **options)


def test_a_repository_on_the_hub(hub, tmp_path):
    hub.commit("owner/data", {"a.bin": b"a", "b.bin": bytes(2000), "README.md": b"#"}, repo_type="dataset")
    assert names("hf://datasets/owner/data", tmp_path, budget=2000, include="*.bin") == ["a.bin", "b.bin"]


def test_the_next_block_removes_what_a_killed_process_left(tmp_path):
    code = """if True:
        import os, sys
        from cleanstop import sync
        with sync.prefetching(sys.argv[1], budget="1MB", dir=sys.argv[2]) as files:
            next(files)
            os._exit(0)
    """
    subprocess.run([sys.executable, "-c", code, __file__, tmp_path], check=True)
    assert contents(tmp_path)
    assert names([], tmp_path) == os.listdir(tmp_path) == []


def test_an_endless_source_is_read_only_as_far_as_the_budget(tmp_path):
    numbers = itertools.count()
    sources = (Source.from_stream(chunks_of(b"%03d" % number), "same") for number in numbers)
    with sync.prefetching(sources, budget=9, dir=tmp_path) as files:
        assert [int(result.path.read_bytes()) for result in itertools.islice(files, 10)] == list(range(10))
    assert next(numbers) <= 14


def test_a_stream_that_may_not_be_retried_is_read_once(tmp_path):
    once = [chunks_of(bytes(size))(0) for size in (10, 900, 10, 1000)]
    sources = [Source.from_stream(lambda offset, chunks=chunks: chunks, "f") for chunks in once]
    with sync.prefetching(sources, budget=1000, dir=tmp_path, retry=retrying(attempts=1)) as files:
        assert [result.path.stat().st_size for result in files] == [10, 900, 10, 1000]


def test_errors_of_the_callers_code_come_through(tmp_path):
    def sources():
        yield from streams(2)
        raise KeyError("mine")

    got = []
    with pytest.raises(KeyError), sync.prefetching(sources(), budget=9, dir=tmp_path) as files:
        got.extend(result.path.name for result in files)
    assert got == ["0", "1"]
    with pytest.raises(ZeroDivisionError):
        names(streams(2), tmp_path, on_event=lambda event: 1 / 0)
    assert os.listdir(tmp_path) == []


async def test_a_cancelled_wait_loses_no_file(server, tmp_path):
    urls, data = serve(server, [10, 20])
    server.script("00.bin", Fault(stall_after=5))
    async with prefetching(urls, budget=100, dir=tmp_path) as files:
        while not server.stalled.is_set():
            with anyio.move_on_after(0.01):
                await anext(files)
        server.release()
        assert [result.path.read_bytes() async for result in files] == data


async def test_cancelled_anywhere_it_leaves_nothing(tmp_path, request):
    if not request.config.getoption("--full"):
        pytest.skip("takes seconds: run with --full")

    async def consume():
        async with prefetching(streams(1), budget=1, dir=tmp_path) as files:
            assert [result.path.name async for result in files] == ["0"]

    def check():
        assert os.listdir(tmp_path) == []

    assert await cancel_everywhere(consume, check)


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_worker_has_its_own_block_and_leaves_its_parents_alone(tmp_path):
    def work():
        assert names(streams(3), tmp_path) == ["0", "1", "2"]

    with sync.prefetching(streams(3), budget=9, dir=tmp_path) as files:
        first = next(files)
        worker = multiprocessing.get_context("fork").Process(target=work)
        worker.start()
        worker.join()
        assert (worker.exitcode, first.path.exists(), len(list(files))) == (0, True, 2)


@pytest.mark.parametrize("wrong", [{"budget": 0}, {"budget": None}, {"shuffle": True}, {"start": -1}, {"rank": 1}])
def test_a_wrong_argument_is_named(wrong):
    with pytest.raises((TypeError, ValueError), match=next(iter(wrong))):
        prefetching([], **{"budget": 1} | wrong)
