import hashlib
import json
import random

import pytest
from support.ingestion import contents

from cleanstop import IngestError, Source, SourceError, download, ingest, stream, upload
from cleanstop._formats import placeholders
from cleanstop.testing import Fault, FlakyServer

PAGE = b"<!DOCTYPE html>\n<html><title>Sign in</title></html>"
LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"ab" * 32 + b"\nsize 12345\n"
ANNEX = b"/annex/objects/SHA256E-s12345--" + b"ab" * 32 + b".nii.gz\n"
HTML = {"Content-Type": "text/html"}
WRONG = [
    *((name, PAGE, "a web page") for name in ("uc", "get.php", "a.xml", "a.nc", "a.txt")),
    ("a", b"<!-- " + b"a > b " * 300 + b"-->\n" + PAGE, "a web page"),
    ("a", b'<meta http-equiv="refresh" content="0; url=/login">', "a web page"),
    ("a.html", LFS, "a Git LFS pointer"),
    ("a.nii.gz", ANNEX, "a git-annex pointer"),
    ("a.nii.gz", b"../../.git/annex/objects/Xk/2p/MD5E-s1--ab.nii.gz/MD5E-s1--ab.nii.gz", "a git-annex pointer"),
    ("a.csv", b"outs:\n- md5: " + b"ab" * 16 + b"\n  size: 5\n  path: a.csv\n", "a DVC pointer"),
    ("a.xml", b'<?xml version="1.0"?>\n<Error><Code>AccessDenied</Code></Error>', "an error message"),
    ("a.tif", b'<ows:ExceptionReport version="2.0.0"></ows:ExceptionReport>', "an error message"),
    ("a.json", b'{"error": {"code": 403, "message": "Quota"}}', "an error message"),
    ("a.zip", b'{\n "status": 404,\n "message": "No such record"\n}', "an error message"),
    ("a", b'{"detail":"Not authenticated"}', "an error message"),
    ("a.csv", b"404: Not Found", "an error message"),
]
RIGHT = [
    ("a.html", PAGE, HTML),
    ("content", PAGE, {"Content-Disposition": 'attachment; filename="report.html"'}),
    ("base.j2", PAGE, {}),
    ("a", b"<records><body>1</body></records>", HTML),
    ("a.xml", b"<body><p>1</p></body>", HTML),
    ("a.json", b'{"error": 0.03}', {}),
    ("a.json", b'{"error": null, "status": 200, "message": "fine"}', {}),
    ("a.json", b'{"errors": ["row 3"], "data": [1, 2]}', {}),
    ("log.jsonl", b'{"error": "a"}\n{"error": "b"}\n', {}),
    ("a.csv.dvc", b"outs:\n- md5: " + b"ab" * 16 + b"\n", {}),
    ("paths.txt", ANNEX * 2, {}),
    ("empty", b"", HTML),
]


@pytest.mark.parametrize("framing", ["length", "chunked"])
async def test_a_placeholder_fails_whatever_its_name(tmp_path, framing):
    async with FlakyServer({}) as server:
        for number, (name, body, _) in enumerate(WRONG):
            server.always(f"{number}/{name}", Fault(body=body, framing=framing))
        urls = [server.url(f"{number}/{name}") for number, (name, _, _) in enumerate(WRONG)]
        report = await ingest(urls, tmp_path, keep_paths=True, errors="continue")
        errors = {result.source.url: str(result.error) for result in report.failed}
        for url, (_, _, kind) in zip(urls, WRONG, strict=True):
            assert f"looks like {kind}" in errors[url] and "allow_placeholders=True" in errors[url]
        assert contents(tmp_path) == {} and len(server.requests) == len(WRONG)
        await ingest(urls, tmp_path, keep_paths=True, allow_placeholders=True)
    assert contents(tmp_path) == {f"{number}/{name}": body for number, (name, body, _) in enumerate(WRONG)}


async def test_data_that_resembles_a_placeholder_is_kept(tmp_path):
    async with FlakyServer({}) as server:
        for number, (name, body, headers) in enumerate(RIGHT):
            server.put(f"{number}/{name}", body, headers=headers)
        await ingest([server.url(name) for name in server.files], tmp_path, keep_paths=True)
        assert contents(tmp_path) == server.files


async def test_a_mirror_stands_in_for_a_pointer_and_a_stream_refuses_one(tmp_path):
    async with FlakyServer({"a": LFS, "b": b"data"}) as server:
        await download(Source(server.url("a"), mirrors=[server.url("b")]), tmp_path / "a")
        with pytest.raises(SourceError, match="Git LFS"):
            async with stream(server.url("a")) as chunks:
                await anext(chunks)
    assert contents(tmp_path) == {"a": b"data"}


async def test_a_local_pointer_is_refused_unless_its_checksum_is_given_or_it_is_uploaded(tmp_path):
    (path := tmp_path / "a.bin").write_bytes(LFS)
    for checksum in (None, "ab" * 32):
        with pytest.raises(IngestError, match="Git LFS"):
            await ingest(Source(path, checksum=checksum), tmp_path / "out")
    await ingest(Source(path, checksum=hashlib.sha256(LFS).hexdigest()), tmp_path / "out")
    await upload(path, tmp_path / "out" / "b.bin")
    assert contents(tmp_path / "out") == {"a.bin": LFS, "b.bin": LFS}


def test_any_bytes_are_judged_without_an_error():
    rng = random.Random(5)
    bits = [b"<!--", b"-->", b"{", b"}", b"\xff", b"[" * 3000, json.dumps({"error": [[]]}).encode(), b"\n", b"\0"]
    kinds = set()
    for _ in range(2000):
        data = bytearray(rng.choice(WRONG)[1])
        at = rng.randrange(len(data))
        data[at : at + rng.choice([0, 1, 9])] = rng.choice(bits)
        placeholders.needs_more(bytes(data))
        kinds.add(placeholders.identify(bytes(data), "a", {}, whole=True))
    assert kinds == {None, *(kind for _, _, kind in WRONG)}
