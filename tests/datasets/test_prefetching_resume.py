"""Positions, markers and the cache of `prefetching`."""

import gc
import itertools
import json
import sys

import anyio
import pytest
from support.cloud_mock import STORED, is_listing, mock_store, page
from support.ingestion import chunks_of, contents, noise, sha256

from cleanstop import Cache, ChecksumError, Source, SourceError, SpaceError, prefetching, sync
from cleanstop.testing import Fault


@pytest.fixture
def take(tmp_path):
    """The names of the first `count` files, and the position with the last of them in hand."""

    def take(sources, count=None, **options):
        with sync.prefetching(sources, dir=tmp_path / "scratch", **{"budget": "1MB"} | options) as files:
            names = [result.path.name for result in itertools.islice(files, count)]
        return names, json.loads(json.dumps(files.position))

    return take


@pytest.fixture
def urls(server):
    for number in range(5):
        server.put(f"{number}.bin", noise(100, number))
    return [server.url(name) for name in server.files]


def write_shards(folder, count, marker="DONE", pattern="part-{}.jsonl"):
    with sync.shard_writer(folder / pattern, max_records=1, marker=marker) as out:
        for number in range(count):
            out.write(f'{{"id": {number}, "text": "longer than the head of a marker"}}\n')
    return [pattern.format(number) for number in range(count)]


@pytest.mark.parametrize("options", [{}, {"shuffle": 3}, {"rank": 1, "world_size": 2}])
@pytest.mark.parametrize("form", [list, iter])
def test_stopped_after_each_file_it_gives_each_once(take, urls, form, options):
    order, end = take(form(urls), **options)
    position = 0
    for number in range(len(order)):
        assert take(form(urls), 0, start=position, **options)[1]["files"] == number
        names, position = take(form(urls), 2, start=position, **options)
        assert names == order[number : number + 2]
    assert position == end
    assert take(form(urls), start=end, **options) == ([], end)


def test_a_number_leads_to_the_same_position(take, urls):
    assert take(urls, 1, start=3)[1] == take(urls, 4)[1]


@pytest.mark.parametrize("change", [{"shuffle": 1}, {"rank": 1, "world_size": 2}, {"world_size": 2}, {"exclude": "0*"}])
def test_other_options_are_refused(take, urls, change):
    with pytest.raises(ValueError, match="start does not fit"):
        take(urls, start=take(urls, 3)[1], **change)


@pytest.mark.parametrize("shuffle", [None, 1])
def test_another_list_is_refused_before_any_request(take, urls, shuffle):
    _, position = take(urls, 3, shuffle=shuffle)
    for other in (urls[1:], urls[:-1], [*urls, urls[0]], [url + "?page=2" for url in urls]):
        with pytest.raises(ValueError, match="list of files has changed"):
            take(other, start=position, shuffle=shuffle, on_event=pytest.fail)


def test_a_generator_must_begin_as_it_did(take, urls):
    _, position = take(iter(urls), 4)
    assert take(iter([*urls[:3], urls[0]]), start=position)[0] == ["0.bin"]
    for other in (urls[1:], urls[:2], [urls[1], urls[0], *urls[2:]]):
        with pytest.raises(ValueError, match="start does not fit"):
            take(iter(other), start=position)


def test_a_renewed_signature_fits(take, urls):
    def signed(key):
        return [f"{url}?X-Amz-Algorithm=a&X-Amz-Credential=b&X-Amz-Signature={key}" for url in urls]

    assert take(signed("new"), 1, start=take(signed("old"), 3)[1])[0] == ["2.bin"]


@pytest.mark.parametrize("marker", [None, "DONE"])
def test_a_dataset_that_was_written_again_is_refused(take, tmp_path, marker):
    write_shards(tmp_path / "set", 4)
    _, position = take(tmp_path / "set", 2, marker=marker)
    write_shards(tmp_path / "set", 3)
    with pytest.raises(ValueError, match="list of files has changed"):
        take(tmp_path / "set", start=position, marker=marker)


@pytest.mark.parametrize("start", [{}, {"version": 2}, {"version": 1}, "3", None, [1]])
def test_what_is_no_position_is_refused(start):
    with pytest.raises((TypeError, ValueError), match="start"):
        prefetching([], budget=1, start=start)


def test_a_stored_position_still_fits(take):
    position = {
        "version": 1,
        "files": 1,
        "order": "shuffle=None, rank=0, world_size=1",
        "list": "31ae6ec6e2f8e1d3c924d03955d05d4f",
        "finished": "d11e1e6cb5df5933cc39430c80394269",
    }
    sources = [Source.from_stream(chunks_of(b"x"), name) for name in "abc"]
    assert take(sources, start=position)[0] == ["b", "c"]


def test_skipping_along_an_endless_source_takes_no_memory(take):
    blocks = {}

    def endless():
        for number in itertools.count():
            if number in (1000, 3000):
                gc.collect()
                blocks[number] = sys.getallocatedblocks()
            yield Source.from_stream(chunks_of(b"x"), str(number))

    assert take(endless(), 1, start=3000, budget=1)[0] == ["3000"]
    assert blocks[3000] - blocks[1000] < 500


async def test_a_failed_file_is_not_finished_and_a_cancelled_wait_counts_nothing_twice(urls, server, tmp_path):
    server.script("1.bin", Fault(stall_after=5))
    async with prefetching([*urls[:2], server.url("missing")], budget=1000, dir=tmp_path) as files:
        await anext(files)
        for _ in range(3):
            with anyio.move_on_after(0.01):
                await anext(files)
        assert files.position["files"] == 1
        server.release()
        await anext(files)
        with pytest.raises(SourceError):
            await anext(files)
    with pytest.raises(RuntimeError):
        await anext(files)
    assert files.position["files"] == 2


def test_marker_takes_only_what_it_lists_and_verifies_it(take, tmp_path):
    shards = write_shards(folder := tmp_path / "set", 3)
    (folder / "stray").write_text("mine")
    assert take(folder, marker="DONE")[0] == shards
    (folder / shards[1]).write_bytes((folder / shards[0]).read_bytes())
    with pytest.raises(ChecksumError):
        take(folder, marker="DONE")
    with pytest.raises(SourceError, match="has no OTHER"):
        take(folder, marker="OTHER", errors="continue")


def test_markers_in_a_folder_are_neither_given_nor_counted(take, tmp_path):
    folder = tmp_path / "set"
    shards = [name for rank in "01" for name in write_shards(folder, 2, f"DONE-{rank}", f"part-{rank}-{{}}.jsonl")]
    assert take(folder)[0] == take(sorted(folder.glob("[!.]*")))[0] == shards
    assert take(folder, start=1, rank=1, world_size=2)[0] == shards[3:]


def test_a_marker_that_no_listing_shows_is_an_error(take, server, tmp_path):
    write_shards(tmp_path / "set", 1)
    server.put("DONE", (tmp_path / "set/DONE").read_bytes())
    with pytest.raises(SourceError, match="is a marker, not data"):
        take(server.url("DONE"))


@pytest.mark.parametrize("source", ["s3://data/p/", "s3://data/p/*"])
def test_a_prefix_is_listed_without_what_is_ours(take, tmp_path, source):
    shards = write_shards(tmp_path / "set", 3)
    objects = {name: (tmp_path / "set" / name).read_bytes().ljust(1000) for name in [*shards, "DONE"]}
    hidden = [".cleanstop-run.json", ".cleanstop-shards-0123/0", "inner/.cleanstop-run.json"]

    def answer(request):
        if is_listing(request):
            return 200, page("s3", [f"p/{name}" for name in [*objects, *hidden]])[1].replace(">4<", ">1000<")
        content = objects.get(request.path.removeprefix("/data/p/"))
        return (200, content, STORED) if content else (404, "")

    with mock_store() as store:
        store.answer = answer
        assert take(source, start=1, store_options=store.options["s3"])[0] == shards[1:]
        sync.ingest(source, tmp_path / "copy", store_options=store.options["s3"])
    assert contents(tmp_path / "copy") == objects


@pytest.mark.parametrize("size", [100, 2_000_000])
def test_a_second_epoch_comes_from_the_cache_within_the_budget(take, server, tmp_path, size):
    for name in "abc":
        server.put(name, noise(size, ord(name)))
    sources = [Source(server.url(name), checksum=sha256(data)) for name, data in server.files.items()]
    options = {"budget": size, "dir": tmp_path / "scratch", "cache": Cache(tmp_path / "cache")}
    for _ in range(2):
        with sync.prefetching(sources, **options) as files:
            assert {result.path.name: result.path.read_bytes() for result in files} == server.files
    assert len(server.requests) == 3
    with pytest.raises(SpaceError, match="budget"):
        take(sources, budget=size - 1, cache=options["cache"])
    with pytest.raises(TypeError, match="cache must be"):
        prefetching([], budget=1, cache="folder")
