import httpx
import pytest
from support import LOOPS, cancel_at_random, ctrl_c_at_random, ctrl_c_everywhere, on_every_loop, scaled
from support.ingestion import QUICK, chunks_of, noise
from support.scenes import leaves_only_whole_files

from cleanstop import Source, download, ingest, ingesting
from cleanstop.testing import Fault, cancel_everywhere


@pytest.fixture
def scene(server, tmp_path, sizes, engine):
    """HTTP with a cut, a local file and a stream, each large enough to be written in several batches."""
    sizes(batch=4000)
    files = {"web/cut": noise(12_000, 1), "local": noise(9000, 2), "s/stream": noise(9000, 3)}
    server.put("cut", files["web/cut"])
    server.always("cut", Fault(cut_after=7000))
    (tmp_path / "local").write_bytes(files["local"])
    (folder := tmp_path / "out").mkdir()
    stream = Source.from_stream(chunks_of(files["s/stream"], 4500), "s/stream")
    sources, reports = [Source(server.url("cut"), "web/cut"), tmp_path / "local", stream], []

    async def fn():
        async with ingesting(sources, folder / "data", retry=QUICK, durable=False, engine=engine) as run:
            reports.append(run.report)
            await run.wait()

    return fn, leaves_only_whole_files(folder, server, {f"data/{name}": data for name, data in files.items()}, reports)


@on_every_loop
async def test_cancelled_at_every_point_it_leaves_only_whole_files(scene, naming):
    assert await cancel_everywhere(*scene) > 50


@on_every_loop
@pytest.mark.slow
async def test_cancelled_at_random_instants_it_leaves_only_whole_files(scene, naming):
    assert await cancel_at_random(*scene, trials=scaled(500)) > scaled(100)


@pytest.mark.parametrize("loop_name", LOOPS)
@pytest.mark.slow
def test_ctrl_c_leaves_only_whole_files(scene, loop_name):
    assert ctrl_c_everywhere(*scene, loop_name) > 20
    assert ctrl_c_at_random(*scene, loop_name, trials=scaled(100)) > scaled(20)


@on_every_loop
async def test_cancelled_in_a_tls_handshake_it_leaves_no_socket(tls_server, tmp_path, engine):
    tls_server.put("f", b"x")
    check = leaves_only_whole_files(tmp_path, tls_server, {"f": b"x"})
    assert (
        await cancel_everywhere(lambda: ingest(tls_server.url("f"), tmp_path, durable=False, engine=engine), check) > 10
    )


@on_every_loop
async def test_cancellations_cost_the_users_client_no_slot(server, tmp_path):
    server.put("f", noise(100_000))
    server.always("f", Fault(headers={"Connection": "close"}))
    async with httpx.AsyncClient(limits=httpx.Limits(max_connections=1), timeout=httpx.Timeout(30, pool=1)) as client:

        async def fn():
            await download(
                server.url("f"), tmp_path / "f", client=client, retry=QUICK.replace(attempts=1), durable=False
            )

        check = leaves_only_whole_files(tmp_path, server, {"f": noise(100_000)})
        await cancel_everywhere(fn, check)
        await cancel_at_random(fn, check, trials=scaled(200))
        await fn()
    assert (tmp_path / "f").read_bytes() == noise(100_000)
