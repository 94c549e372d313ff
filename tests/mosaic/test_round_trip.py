import asyncio

import pytest
from support.ingestion import QUICK

from cleanstop import read_manifest, sync
from cleanstop.mds import merge_index
from cleanstop.testing import Fault, FlakyServer

# LocalDataset leaves the index for the garbage collector to close.
pytestmark = pytest.mark.filterwarnings("ignore:unclosed file.*index.json:ResourceWarning")

CODECS = [None, "br", "br:3", "bz2", "bz2:1", "gz", "gz:9", "snappy", "zstd", "zstd:7", None, "gz"]
HASHES = [[], ["sha1", "xxh64"], ["xxh3_128"], ["blake2b"], ["md5", "sha256"], ["sha3_256"], ["xxh32"]]


@pytest.mark.parametrize("writer", ["MDSWriter", "JSONWriter"])
def test_partitions_are_merged_fetched_and_read_back_in_order(mosaic, tmp_path, writer):
    root, samples = tmp_path / "set", []
    for number, codec in enumerate(CODECS):
        folder = root / f"group{number // 11}" / str(number) / "w"
        settings = {"compression": codec, "hashes": HASHES[number % len(HASHES)], "size_limit": 2048}
        with getattr(mosaic, writer)(out=str(folder), columns={"id": "int", "text": "str"}, **settings) as out:
            for _ in range(40):
                samples.append({"id": len(samples), "text": f"sample {len(samples)} " * 10})
                out.write(samples[-1])
    merged = asyncio.run(merge_index(root))
    assert len(merged["shards"]) > 2 * len(CODECS)

    files = {path.relative_to(root).as_posix(): path.read_bytes() for path in root.rglob("*") if path.is_file()}
    with FlakyServer(files) as server:
        for name in sorted(files)[::3]:
            server.script(name, Fault(status=503), Fault(cut_after=20))
        sources = read_manifest(server.url("index.json"), retry=QUICK)
        sync.ingest(sources, tmp_path / "data", decompress=True, retry=QUICK, durable=False)

    dataset = mosaic.LocalDataset(str(tmp_path / "data"))
    assert [dataset[at] for at in range(len(dataset))] == samples
