import random
import subprocess
import sys
import threading
from pathlib import Path
from urllib.parse import urlsplit

import anyio
import pytest
from support import cancel_at_random, scaled
from support.ingestion import QUICK, contents, noise, sha256
from support.leaks import open_sockets
from support.scenes import leaves_only_whole_files
from support.web import PAGE

from cleanstop import CleanstopError, Source, download
from cleanstop.testing import Fault


def draw_fault(rng, *, checkable):
    if rng.random() < 0.2:
        return rng.choice(
            [Fault(status=status) for status in (403, 412, 416, 503)] + [Fault(drop=True), Fault(body=PAGE)]
        )
    choices = {
        "cut_after": rng.choice([0, 1, rng.randrange(20_000), rng.randrange(3000)]),
        "framing": rng.choice(["chunked", "close" if checkable else "length"]),
        "ignore_range": True,
        "range_from": rng.randrange(20_000),
        "range_limit": rng.randrange(1, 5000),
        "gzip": True,
        "status": 200,
        "headers": {"Content-Range": None},
    }
    chosen = {name: value for name, value in choices.items() if rng.random() < (0.6 if name == "cut_after" else 0.2)}
    return Fault(**chosen)


async def one_trial(seed, server, folder, engine):
    rng, name = random.Random(seed), f"{seed}.bin"
    size = rng.choice([0, 1, 5000, 20_000])
    versions = [noise(rng.choice([size, size, rng.randrange(20_000)]), seed * 3 + index) for index in range(3)]
    validators = rng.choice([{}, {}, {"etag": None}, {"etag": None, "modified": None}, {"etag": 'W/"a"'}])
    served = {"if_range": rng.random() < 0.7, "ranges": rng.random() < 0.9, **validators}
    checksum = sha256(rng.choice(versions)) if rng.random() < 0.2 else None
    # A cut that only a closed connection marks cannot be noticed without one of these.
    checkable = bool(checksum) or (served["ranges"] and validators in ({}, {"etag": None}))

    def step(fault, content):
        def answer(request):
            if content is not None:
                server.put(name, content, **served)
            return fault

        return answer

    server.put(name, versions[0], **served)
    changes = [rng.choice(versions) if rng.random() < 0.2 else None for _ in range(rng.randrange(8))]
    server.script(name, *(step(draw_fault(rng, checkable=checkable), content) for content in changes))
    source, outcome = Source(server.url(name), checksum=checksum), "cancelled"
    with anyio.move_on_after(rng.uniform(0, 0.02) if rng.random() < 0.25 else None):
        try:
            result = await download(
                source, folder / name, segments=rng.choice([1, 3]), retry=QUICK, durable=False, engine=engine
            )
            outcome = "done"
        except CleanstopError:
            outcome = "failed"
    found = contents(folder)
    assert found.keys() <= {name} and all(content in versions for content in found.values()), f"seed {seed}"
    if outcome == "done":
        assert sha256(found[name]) == result.checksum == (checksum or result.checksum), f"seed {seed}"
    assert not (outcome == "failed" and found), f"seed {seed}"
    (folder / name).unlink(missing_ok=True)
    return outcome


async def test_any_mix_of_faults_changes_and_cancellations_gives_one_version_or_no_file(
    server, tmp_path, engine, sizes
):
    sizes(least_segment=2000)
    outcomes = [await one_trial(seed, server, tmp_path, engine) for seed in range(scaled(500))]
    assert outcomes.count("done") > scaled(250)
    assert {"failed", "cancelled"} < set(outcomes)


@pytest.mark.slow
async def test_500_cancellations_leave_no_socket_and_the_next_download_works(get, server, tmp_path, engine):
    server.put("f.bin", content := noise(50_000))
    server.always("f.bin", Fault(cut_after=30_000))
    server.always("link", Fault(redirect=server.url("f.bin")))

    async def fn():
        await download(server.url("link"), tmp_path / "f.bin", retry=QUICK, durable=False, engine=engine)

    check = leaves_only_whole_files(tmp_path, server, {"f.bin": content})
    assert await cancel_at_random(fn, check, trials=scaled(500)) > scaled(100)
    assert open_sockets(urlsplit(server.url()).port) == []
    assert await anyio.to_thread.run_sync(server.idle.wait, 30)
    assert await get() == content


@pytest.mark.parametrize("if_exists", ["update", "skip"])
@pytest.mark.slow
def test_two_processes_that_fetch_to_one_place_both_end_with_the_right_file(server, tmp_path, engine, if_exists):
    both = threading.Barrier(2, timeout=120)

    def meet(request):
        both.wait()
        return Fault(cut_after=1_200_000)

    server.put("f.bin", content := noise(1_500_000))
    server.script("f.bin", meet, meet)
    code = (
        "import asyncio, sys, cleanstop; url, path, engine, how = sys.argv[1:];"
        f"sys.path.append({str(Path(__file__).parents[1])!r}); from support.sizes import set_size;"
        "set_size('holder_timeout', 0.02);"  # so that the second gives up waiting for the first
        "asyncio.run(cleanstop.download(url, path, engine=engine, if_exists=how))"
    )
    command = [sys.executable, "-c", code, server.url("f.bin"), tmp_path / "new" / "f.bin", engine, if_exists]
    with subprocess.Popen(command) as one, subprocess.Popen(command) as other:
        assert (one.wait(), other.wait()) == (0, 0)
    assert contents(tmp_path) == {"new/f.bin": content}
