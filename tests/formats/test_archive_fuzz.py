"""Any bytes give a folder or a clear error, with bounded reading and memory, and nothing outside the folder."""

import bz2
import gzip
import io
import lzma
import os
import random
import shutil
import tarfile
import tracemalloc
import zipfile
from contextlib import suppress

import cramjam
import pytest
from support.archives import (
    deflate64_zip,
    entry,
    gnu_sparse,
    hardlink,
    pax_sparse,
    symlink,
    tar,
    with_checksum,
    zip_of_raw_names,
    zipped,
)
from support.ingestion import noise

from cleanstop import SourceError, SpaceError
from cleanstop._disk.quota import Space
from cleanstop._formats.archives.detect import is_archive
from cleanstop._formats.archives.extract import unpack
from cleanstop._formats.archives.member import Notes

MIB = 1 << 20
FILES = {"a": b"text " * 40, "d/é": noise(90), "d/" + "n" * 101: b""}
LINKS = [symlink("s", "d/.."), entry("f"), hardlink("h", "f"), entry("p", tarfile.FIFOTYPE)]
SEEDS = {
    "gnu": lambda: tar(*LINKS, files=FILES, format=tarfile.GNU_FORMAT),
    "pax": lambda: tar(*LINKS, entry("t", mtime=1.5), files=FILES),
    "gnu sparse": lambda: gnu_sparse([(0, 512), (4096, 9)], 9000),
    "pax sparse": lambda: pax_sparse([(0, 512), (4096, 9)], 9000),
    "pax sparse 0.1": lambda: tar(
        entry("f", content=b"abcd", pax_headers={"GNU.sparse.size": "99", "GNU.sparse.map": "1,2,50,2"})
    ),
    "gzip": lambda: gzip.compress(tar(files=FILES), mtime=0) * 2,
    "bz2": lambda: bz2.compress(tar(files=FILES), 1),
    "xz": lambda: lzma.compress(tar(files=FILES), preset=0),
    "zstd": lambda: bytes(cramjam.zstd.compress(tar(files=FILES))),
    "zip": lambda: zipped(FILES),
    "zip lzma": lambda: zipped(FILES, zipfile.ZIP_LZMA),
    "zip link": lambda: zipped({"s": b"a/.."}, zipfile.ZIP_STORED, 0o120777),
    "zip program": lambda: b"MZ" + zipped(FILES),
    "zip names": lambda: zip_of_raw_names({"一覧表/性能".encode("cp932"): b"x"}),
    "deflate64": lambda: deflate64_zip(bytes(33_000), repeats=9),
}
TOKENS = [b"\0", b"\xff" * 4, b"\xff" * 12, b"\x80", b"7" * 11, b"9" * 19, b"-1", b"../", b"/", b"\\", b"\n", b"nan"]
TOKENS += [b"S", b"x", b"L", b"1", b"2", b"5", b"PK\5\6", b"PK\6\7"]
ROUNDS = int(os.environ.get("CLEANSTOP_FUZZ_ROUNDS", "25"))


class Metered(io.BytesIO):
    work = 0

    def read(self, size=-1):
        self.work += len(data := super().read(size)) + 1
        assert self.work < 50 * len(self.getvalue()) + 1000
        return data


def mutated(data, used, rng):
    headers = [at for at in range(0, len(data), 512) if data[at + 257 : at + 262] == b"ustar"]
    for _ in range(rng.randint(1, 3)):
        at, new = rng.choice(used), rng.choice(TOKENS) if rng.random() < 0.6 else rng.randbytes(rng.randint(1, 3))
        data = data[:at] + new + data[at + len(new) :]
    for at in headers:  # or nothing would get past the checksum
        data = data[:at] + with_checksum(data[at : at + 512]) + data[at + 512 :]
    return data[: rng.choice(used)] if rng.random() < 0.1 else data


@pytest.mark.parametrize("seed", SEEDS)
def test_a_changed_archive_gives_a_folder_or_a_clear_error(tmp_path, seed):
    rng, original, folder = random.Random(seed), SEEDS[seed](), tmp_path / "out"
    used = [at for at, byte in enumerate(original) if byte]
    tracemalloc.start()
    try:
        for _ in range(ROUNDS):
            data = mutated(original, used, rng)
            folder.mkdir()
            is_archive(Metered(data), None, 16 * MIB, Notes())
            with suppress(SourceError, SpaceError):
                unpack(Metered(data), str(folder), Space(limit=MIB), "it", memory=16 * MIB, verified=rng.random() < 0.5)
                assert all(path.resolve().is_relative_to(folder.resolve()) for path in folder.rglob("*"))
            shutil.rmtree(folder)
            assert os.listdir(tmp_path) == []
        assert tracemalloc.get_traced_memory()[1] < 64 * MIB
    finally:
        tracemalloc.stop()
