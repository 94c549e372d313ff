import random

import pytest
from support.ingestion import contents

from cleanstop import IngestError, ingest
from cleanstop.testing import Fault

NAMES = [f"{number:02}.bin" for number in range(11)]


@pytest.fixture
def urls(server):
    for name in NAMES:
        server.put(name, name.encode())
    return list(map(server.url, NAMES))


async def shares(sources, dest, world_size=3):
    """The names that each rank fetches, of `sources(rank)`."""
    for rank in range(world_size):
        assert (await ingest(sources(rank), dest / str(rank), rank=rank, world_size=world_size, durable=False)).ok
    return [list(contents(dest / str(rank))) for rank in range(world_size)]


def assert_dealt_evenly(found):
    assert sorted(name for share in found for name in share) == NAMES
    assert max(map(len, found)) - min(map(len, found)) <= 1


@pytest.mark.parametrize("world_size", [1, 3, 12])
async def test_a_list_may_be_in_another_order_on_each_rank(urls, server, tmp_path, world_size):
    repeated = urls + urls[:2]
    assert_dealt_evenly(await shares(lambda rank: random.Random(rank).sample(repeated, 13), tmp_path, world_size))
    assert len(server.requests) == len(NAMES)


@pytest.mark.parametrize("kind", [list, iter])
async def test_a_folder_is_split_by_file(tmp_path, kind):
    (tmp_path / "in").mkdir()
    for name in NAMES:
        (tmp_path / "in" / name).write_bytes(b"x")
    assert_dealt_evenly(await shares(lambda rank: kind([tmp_path / "in"]), tmp_path))


@pytest.mark.parametrize("few", [2, 100])
async def test_short_and_long_ranges_are_split_in_any_order(urls, server, tmp_path, sizes, few):
    sizes(short_range=few)
    sources = [server.url() + "{00..04}.bin", urls[5], server.url() + "{06..10}.bin"]
    assert_dealt_evenly(await shares(lambda rank: sources[rank:] + sources[:rank], tmp_path))


async def test_iterators_are_split_as_they_come(urls, tmp_path):
    async def later():
        for url in urls:
            yield url

    assert_dealt_evenly(await shares(lambda rank: later() if rank else iter(urls), tmp_path))


async def test_a_rerun_keeps_the_shares(urls, server, tmp_path):
    server.script(NAMES[0], Fault(status=404))
    first = await ingest(urls, tmp_path, rank=0, world_size=3, errors="continue")
    second = await ingest(urls, tmp_path, rank=0, world_size=3)
    assert (len(first.failed), len(second.done), len(second.skipped)) == (1, 1, 3)


@pytest.mark.parametrize("kind", [list, iter])
@pytest.mark.parametrize("rank", [0, 1])
async def test_a_source_that_cannot_be_expanded_fails_on_any_rank_that_meets_it(urls, server, tmp_path, kind, rank):
    sources = [server.url(), *urls[:2]]
    report = await ingest(kind(sources), tmp_path, rank=rank, world_size=2, errors="continue")
    assert (len(report.failed), [result.path.name for result in report.done]) == (1, [NAMES[rank]])
    with pytest.raises(IngestError):
        await ingest(kind(sources), tmp_path, rank=rank, world_size=2)


@pytest.mark.parametrize(
    "options", [{"rank": 1}, {"rank": -1}, {"world_size": 0}, {"world_size": 2, "all_or_nothing": True}]
)
async def test_impossible_shares_are_refused(tmp_path, options):
    with pytest.raises(ValueError, match=r"rank|world_size"):
        await ingest([], tmp_path, **options)
