"""What commit f7ce2d8 wrote is still read. `samples.py` made `f7ce2d8.json`."""

import json
import os
import re
from pathlib import Path

import pytest
from stored import samples
from support import names_under
from support.ingestion import contents
from support.leaks import TEMP_NAME

from cleanstop import IngestError, ingest, read_manifest, run_in_thread, sweep, temp_dir

STORED = json.loads(Path(__file__).with_name("f7ce2d8.json").read_bytes())


def restore(files, folder):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(text.encode())


@pytest.mark.parametrize(("name", "checksum"), [("partial", None), ("partial with a checksum", samples.CHECKSUM)])
async def test_an_old_partial_is_resumed(server, tmp_path, name, checksum):
    restore(STORED[name], tmp_path)
    server.put("f.bin", samples.CONTENT)
    await samples.fetch(server, tmp_path, checksum=checksum)
    assert contents(tmp_path) == {"f.bin": samples.CONTENT}
    assert sum(request.sent for request in server.requests) < len(samples.CONTENT)


async def test_old_temp_names_from_another_host_are_swept_by_age(tmp_path):
    restore(STORED["leftovers"], tmp_path)
    for path in tmp_path.rglob("*"):
        os.utime(path, (1e9, 1e9))
    assert len(await sweep(tmp_path, older_than=3600)) == 2
    assert names_under(tmp_path) == []


async def test_old_temp_names_of_a_dead_process_on_this_host_are_swept(tmp_path):
    async with temp_dir() as ours:
        machine_and_boot = TEMP_NAME.match(ours.name)["owner"][:17]
    moved = {re.sub(r"[0-9a-f]{8}_[0-9a-f]{8}", machine_and_boot, name): "" for name in STORED["leftovers"]}
    restore(moved, tmp_path)
    assert len(await sweep(tmp_path)) == 2
    assert names_under(tmp_path) == []


async def test_an_old_manifest_repeats_its_fetch_and_refuses_other_bytes(server, tmp_path):
    restore({"lock": re.sub(r"http://127.0.0.1:\d+/", server.url(), STORED["manifest"]["lock"])}, tmp_path)
    for name, data in samples.FILES.items():
        server.put(name, data)
    sources = await run_in_thread(read_manifest, tmp_path / "lock")
    await ingest(sources, tmp_path / "data")
    assert contents(tmp_path / "data") == samples.FILES
    server.put("a.txt", b"ALPHA")
    with pytest.raises(IngestError, match="sha256"):
        await ingest(sources, tmp_path / "other")


async def test_an_old_marker_lists_its_upload(server, tmp_path):
    for name, text in STORED["upload"].items():
        server.put(f"run/{name}", text.encode())
    report = await ingest(await run_in_thread(read_manifest, server.url("run/DONE")), tmp_path)
    assert contents(tmp_path) == samples.FILES
    assert [result.source.checksum[:7] for result in report.done] == ["sha256:"] * 2
