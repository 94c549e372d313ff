import pytest
from support.ingestion import contents

from cleanstop import IngestError, Source, ingest, ingesting
from cleanstop._transfer.planning import braces
from cleanstop.testing import FlakyServer


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("{008..010}", ["008", "009", "010"]),
        ("{9..10}", ["9", "10"]),
        ("{0..1}", ["0", "1"]),
        ("{10..09}", ["10", "09"]),
        ("{1..2}-{a,b}-{00..01}", ["1-{a,b}-00", "1-{a,b}-01", "2-{a,b}-00", "2-{a,b}-01"]),
    ],
)
def test_a_range_gives_its_names_in_order(pattern, expected):
    assert [source.url for source in braces.expand(Source(pattern))] == expected


def test_mirrors_count_in_step():
    assert [one.mirrors for one in braces.expand(Source("a{1..2}", mirrors=["b{01..02}"]))] == [("b01",), ("b02",)]
    with pytest.raises(ValueError, match="mirrors"):
        braces.count(Source("a{1..2}", mirrors=["b"]))


@pytest.mark.parametrize("known", [{"path": "x"}, {"size": 0}, {"checksum": "0" * 32}])
def test_a_source_that_describes_one_file_is_no_range(known):
    assert not braces.is_range(Source("https://example.com/{1..2}", **known))


@pytest.mark.parametrize("given", [list, iter])
async def test_a_range_is_fetched(tmp_path, given):
    async with FlakyServer({"s-0": b"0", "s-1": b"1"}) as server:
        await ingest(given([server.url() + "s-{0..1}"]), tmp_path)
        assert contents(tmp_path) == server.files


async def test_a_local_name_that_exists_is_taken_literally(tmp_path):
    for name in ("a{1..2}", "a1", "b1", "b2"):
        (tmp_path / name).write_text(name)
    await ingest([tmp_path / "a{1..2}", tmp_path / "b{1..2}"], tmp_path / "out")
    assert sorted(contents(tmp_path / "out")) == ["a{1..2}", "b1", "b2"]


async def test_the_longest_range_is_expanded_only_as_far_as_the_run_gets(tmp_path, monkeypatch):
    made, expand = [], braces.expand
    monkeypatch.setattr(braces, "expand", lambda source: (made.append(one) or one for one in expand(source)))
    async with (
        FlakyServer({"1": b"x"}) as server,
        ingesting(server.url() + "{1..10000000}", tmp_path, concurrency=1) as run,
    ):
        assert (await anext(run)).path.name == "1"
    assert 0 < len(made) < 1000


@pytest.mark.parametrize("pattern", ["{0..10000000}", "{1..4000}/{1..4000}", "{0.." + "9" * 5000 + "}"])
async def test_too_many_names_are_refused_before_any_request(tmp_path, pattern):
    async with FlakyServer({"a": b"a"}) as server:
        with pytest.raises(IngestError, match="more than"):
            await ingest([server.url("a"), server.url() + pattern], tmp_path)
        assert not server.requests


async def test_names_collide_by_what_they_become(tmp_path):
    async with FlakyServer({}) as server:
        with pytest.raises(IngestError, match="both need the name 'a'"):
            await ingest([server.url("a"), server.url("a.gz")], tmp_path, decompress=True)
