"""Runs each example in a docstring, with stand-ins for the names that it takes for granted."""

import json
import os
import pickle
from pathlib import Path

import httpx
import pytest
from support.docstring_examples import IN_TEST_BEDS, examples_in, files_with_examples, run_example
from support.mds import write_partitions
from test_docs import SAMPLES

import cleanstop
from cleanstop import hub, mds, sync, testing
from cleanstop.compat import ray
from cleanstop.integrations.httpx import RetryTransport

EXAMPLES = [
    pytest.param(code, id=f"{name}-{number}")
    for name in files_with_examples()
    if name not in IN_TEST_BEDS
    for number, code in enumerate(examples_in(name))
]


def stand_ins(server, client):
    failures = [ConnectionError(), ConnectionError()]

    @cleanstop.retrying
    async def fetch_that_fails_twice():
        if failures:
            raise failures.pop()

    async def process(folder):
        async with cleanstop.temp_file(dir=folder) as file:
            await file.write(b"x")

    async def train_on(path):
        assert path.exists()

    url = server.url("a.csv")
    return locals() | {
        "fetch": client.get,
        "urls": [url],
        "paths": ["notes.txt"],
        "folder": Path("empty"),
        "epoch": 0,
        "cache": cleanstop.Cache(),
        "convert_one": os.stat,
        "extract_text": str.upper,
        "read_rows": lambda offset: range(offset, 3),
    }


def make_files(server):
    for folder in ("checkpoint", "empty"):
        os.mkdir(folder)
    for name in ("notes.txt", "checkpoint/model.bin"):
        Path(name).write_text("text")
    Path("datapackage.json").write_text(json.dumps({"name": "set", "resources": [{"path": server.url("a.csv")}]}))
    write_partitions(Path("bucket/dataset"), "0")


@pytest.mark.parametrize("code", EXAMPLES)
async def test_example_runs(code, tmp_path, monkeypatch, request):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("support.blocking.FORBIDDEN", False)
    monkeypatch.setenv("CLEANSTOP_CACHE", str(tmp_path / "cache"))
    if "snapshot_download" in code:
        request.getfixturevalue("hub").commit("openai-community/gpt2", {"config.json": b"{}"})
    async with testing.FlakyServer(SAMPLES) as server, httpx.AsyncClient() as client:
        make_files(server)
        code = code.replace("https://example.com/", server.url("")).replace("s3://bucket/", "bucket/")
        code = code.replace('hosts=["example.com"]', 'hosts=["127.0.0.1"], networks=["127.0.0.1/32"]')
        assert "://" not in code.replace(server.url(""), "")
        names = {"httpx": httpx, "json": json, "pickle": pickle, "Path": Path, "sync": sync}
        names["RetryTransport"] = RetryTransport
        for module in (ray, hub, mds, testing, cleanstop):
            names |= {name: getattr(module, name) for name in module.__all__}
        await run_example(code, names | stand_ins(server, client))
