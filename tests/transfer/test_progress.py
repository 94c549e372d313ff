import anyio
import pytest
from support.loops import on_every_loop

from cleanstop import download, ingest, retrying, stream, upload
from cleanstop.testing import Fault


async def drawn(capsys, text):
    seen = ""
    with anyio.fail_after(30):
        while text not in seen:
            await anyio.sleep(0.02)
            seen += capsys.readouterr().err
    return seen


@on_every_loop
async def test_the_bar_shows_files_bytes_and_retries_and_goes_when_cancelled(server, tmp_path, capsys):
    server.put("a", bytes(100))
    server.put("b", bytes(300))
    server.script("b", Fault(status=503), Fault(stall_after=100))
    urls = [server.url("a"), server.url("b")]
    async with anyio.create_task_group() as group:
        group.start_soon(lambda: ingest(urls, tmp_path, progress=True, retry=retrying(wait=0)))
        seen = await drawn(capsys, "1/2 files, 200 B/400 B")
        group.cancel_scope.cancel()
    assert " 50%|" in seen
    assert "1 retry" in seen
    out, err = capsys.readouterr()
    assert (out, err.split("\r")[-2].strip()) == ("", "")


@pytest.mark.parametrize(("rank", "files"), [(0, 3), (1, 3), (2, 2)])
async def test_a_rank_expects_exactly_its_share_of_a_long_range(server, tmp_path, capsys, sizes, rank, files):
    sizes(short_range=2)
    sources = [server.url("first"), server.url() + "{0..6}"]
    async with anyio.create_task_group() as group:
        hold = {"progress": True, "on_event": lambda event: anyio.sleep_forever()}
        group.start_soon(lambda: ingest(sources, tmp_path, rank=rank, world_size=3, **hold))
        assert f"0/{files} files" in await drawn(capsys, "0/")
        group.cancel_scope.cancel()


@pytest.mark.parametrize("shown", [True, False])
async def test_every_kind_of_transfer_has_a_bar_only_if_asked(server, tmp_path, capsys, shown):
    server.put("a", b"a")
    await download(server.url("a"), tmp_path / "a", progress=shown)
    assert bool(capsys.readouterr().err) == shown
    await upload(tmp_path / "a", server.url("b"), progress=shown)
    assert bool(capsys.readouterr().err) == shown
    async with stream(server.url("b"), progress=shown) as chunks:
        assert [chunk async for chunk in chunks] == [b"a"]
    assert bool(capsys.readouterr().err) == shown
