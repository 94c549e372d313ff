import pytest
from support import names_under, on_every_loop
from support.ingestion import contents
from support.scenes import leaves_only_whole_files

from cleanstop import IngestError, ingest, ingesting
from cleanstop.testing import cancel_everywhere

FILES = {"a": b"a", "sub/b": b"b"}


@pytest.fixture
def options(server):
    for name, content in FILES.items():
        server.put(name, content)
    return {"base_url": server.url(), "all_or_nothing": True, "concurrency": 1, "durable": False}


@pytest.mark.parametrize("exists", [False, True])
async def test_the_folder_appears_with_every_file_before_any_is_reported(tmp_path, options, exists):
    if exists:
        (tmp_path / "data").mkdir()
    async with ingesting(list(FILES), tmp_path / "data", **options) as run:
        seen = [(result.path.read_bytes(), contents(tmp_path / "data")) async for result in run]
    assert seen == [(b"a", FILES), (b"b", FILES)]
    assert run.report.ok and names_under(tmp_path) == ["data", "data/a", "data/sub", "data/sub/b"]


async def test_one_failure_publishes_nothing(tmp_path, options):
    with pytest.raises(IngestError) as raised:
        await ingest(["a", "missing"], tmp_path / "new" / "data", **options)
    report = await ingest(["missing", "a"], tmp_path / "new" / "data", errors="continue", **options)
    assert (raised.value.report.done, report.done, len(report.failed), names_under(tmp_path)) == ([], [], 1, [])


async def test_a_folder_that_holds_anything_is_replaced_only_on_request(server, tmp_path, options):
    (tmp_path / "data").mkdir()
    (tmp_path / "data" / "mine").write_bytes(b"!")
    with pytest.raises(FileExistsError, match="overwrite"):
        await ingest(list(FILES), tmp_path / "data", **options)
    assert not server.requests
    with pytest.raises(IngestError):
        await ingest(["a", "missing"], tmp_path / "data", if_exists="overwrite", **options)
    assert contents(tmp_path) == {"data/mine": b"!"}
    await ingest(list(FILES), tmp_path / "data", if_exists="overwrite", **options)
    assert contents(tmp_path) == {"data/a": b"a", "data/sub/b": b"b"}


async def test_nor_is_one_that_is_filled_meanwhile(tmp_path, options):
    (tmp_path / "data").mkdir()
    with pytest.raises(FileExistsError):
        await ingest(
            "a", tmp_path / "data", on_event=lambda _: (tmp_path / "data" / "mine").write_bytes(b"!"), **options
        )
    assert contents(tmp_path) == {"data/mine": b"!"}


async def test_the_current_folder_is_refused(tmp_path, options, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(OSError, match="current folder"):
        await ingest("a", ".", if_exists="overwrite", **options)


@on_every_loop("asyncio", "trio")
async def test_cancelled_anywhere_it_is_all_or_nothing(server, tmp_path, options):
    reports, expected = [], {f"data/{name}": content for name, content in FILES.items()}
    clean = leaves_only_whole_files(tmp_path, server, expected, reports)

    async def fn():
        async with ingesting(list(FILES), tmp_path / "data", **options) as run:
            reports.append(run.report)
            await run.wait()

    async def check():
        assert contents(tmp_path) in ({}, expected)
        await clean()

    assert await cancel_everywhere(fn, check) > 20


async def test_a_destination_inside_its_source_is_not_copied_into_itself(tmp_path):
    (tmp_path / "a").write_bytes(b"a")
    for _ in range(2):
        await ingest(tmp_path, tmp_path / "out", all_or_nothing=True, if_exists="overwrite")
    assert contents(tmp_path) == {"a": b"a", "out/a": b"a"}
