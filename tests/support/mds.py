"""Small MDS datasets, whose shards hold any bytes."""

import gzip
import hashlib
import json


def described(name, content):
    return {"basename": name, "bytes": len(content), "hashes": {"sha1": hashlib.sha1(content).hexdigest()}}


def partition(content=b"samples", *, packed=False):
    """Its files, by name."""
    zipped = gzip.compress(content, mtime=0)
    shard = {
        "compression": "gz" if packed else None,
        "raw_data": described("shard.mds", content),
        "zip_data": described("shard.mds.gz", zipped) if packed else None,
    }
    files = {"shard.mds.gz": zipped} if packed else {"shard.mds": content}
    return files | {"index.json": json.dumps({"shards": [shard], "version": 2}).encode()}


def write_partitions(root, *folders, packed=False):
    """Returns the paths of their indexes."""
    for folder in folders:
        (root / folder).mkdir(parents=True)
        for name, content in partition(folder.encode(), packed=packed).items():
            (root / folder / name).write_bytes(content)
    return [root / folder / "index.json" for folder in folders]


def folders_in(index):
    return [shard["raw_data"]["basename"].removesuffix("/shard.mds") for shard in json.loads(index)["shards"]]
