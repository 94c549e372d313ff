"""Archives as other tools write them."""

import gzip
import lzma
import os
import subprocess
import sys
import tarfile
import time

import brotli
import cramjam
import pytest
from support.archives import deflate64_zip, entry, gnu_sparse, pax_sparse, tar, zip_of_raw_names, zipped
from support.ingestion import contents, noise, sha256

from cleanstop import IngestError, Source, SourceError, SpaceError, download, ingest, stream

MIB = 1 << 20
FILES = {"a.csv": b"1,2\n", "sub/b": noise(700)}
TAR = tar(files=FILES, format=tarfile.GNU_FORMAT)
NO_END = TAR[:2560]
SEVEN_ZIP = b"7z\xbc\xaf\x27\x1c" + noise(100)
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's names or GNU tar")


@pytest.fixture
def fetch(server, tmp_path):
    async def run(name, data, headers=None, checksum=None, **options):
        server.put(name, data, headers=headers or {})
        source = Source(server.url(name), checksum=checksum)
        report = await ingest(source, tmp_path / "out", **{"extract": True, "durable": False} | options)
        return (report.done or report.skipped)[0]

    return run


def named(name):
    return {"Content-Disposition": f'attachment; filename="{name}"'}


@pytest.mark.parametrize(
    ("name", "data", "folder"),
    [
        ("99", zipped(FILES), "99"),
        ("get.php", TAR, "get.php"),
        ("v1.2", gzip.compress(TAR), "v1.2"),
        ("d.gz", gzip.compress(TAR), "d.gz"),
        ("d.txz", lzma.compress(TAR, preset=0), "d"),
        ("d.tar.lzma", lzma.compress(TAR, lzma.FORMAT_ALONE, preset=0), "d"),
        ("d.tar.br", brotli.compress(TAR), "d"),
        ("d.zip", b"#!/bin/sh\nunzip $0\nexit\n" + zipped(FILES), "d"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_an_archive_is_told_by_its_content(fetch, name, data, folder):
    result = await fetch(name, data)
    assert (result.path.name, contents(result.path), result.notes) == (folder, FILES, ())


async def test_a_second_run_skips_an_archive_that_was_told_by_its_content(fetch):
    await fetch("99", zipped(FILES))
    assert (await fetch("99", zipped(FILES), if_exists="skip")).status == "skipped"
    assert contents((await fetch("99", zipped({"new": b""}), if_exists="overwrite")).path) == {"new": b""}


async def test_an_archive_that_was_saved_as_it_is_does_not_pass_for_extracted(fetch):
    saved = await fetch("99", zipped(FILES), extract=False)
    with pytest.raises(IngestError, match="99"):
        await fetch("99", zipped(FILES))
    assert saved.path.read_bytes() == zipped(FILES)


@pytest.mark.parametrize(
    ("name", "data", "headers", "noted"),
    [
        ("a.csv", b"PK,name\n", None, False),
        ("a.csv.gz", gzip.compress(b"a,b\n" * 500), None, False),
        ("zeros", bytes(2048), None, False),
        ("a.npz", zipped({"x.npy": b""}), None, False),
        ("99", zipped({"x.npy": b""}), named("a.npz"), False),
        ("pytorch_model.bin", zipped({"archive/data.pkl": b""}), None, True),
        ("a.lz4", bytes(cramjam.lz4.compress(TAR)), None, True),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_other_files_stay_as_they_are(fetch, name, data, headers, noted):
    result = await fetch(name, data, headers)
    assert (result.path.read_bytes(), bool(result.notes)) == (data, noted)


@pytest.mark.parametrize(
    ("name", "data", "headers", "cause"),
    [
        ("d.7z", SEVEN_ZIP, None, "7z archive"),
        ("d.zip", SEVEN_ZIP, None, "7z archive"),
        ("99", b"Rar!\x1a\x07\x01\0" + noise(100), None, "RAR archive"),
        ("d.tar.lz4", bytes(cramjam.lz4.compress(TAR)), None, "LZ4"),
        ("d.zip.gz", gzip.compress(zipped(FILES)), None, "zip inside gzip"),
        ("99", noise(600), named("d.zip"), "no zip or tar"),
        ("99", noise(600), {"Content-Disposition": "attachment; filename*=UTF-8''%C3%A9.tgz"}, "no zip or tar"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_an_archive_that_cannot_be_read_is_an_error(fetch, tmp_path, name, data, headers, cause):
    with pytest.raises(IngestError, match=cause):
        await fetch(name, data, headers)
    assert contents(tmp_path) == {}


async def test_a_refused_archive_that_was_kept_is_not_fetched_again(server, tmp_path):
    server.put("d.tar", data := tar(files={"big": noise(100_000), "../x": b""}))
    with pytest.raises(IngestError, match="leave out extract"):
        await ingest(server.url("d.tar"), tmp_path, extract=True, keep_partial=True)
    await ingest(server.url("d.tar"), tmp_path, keep_partial=True)
    assert contents(tmp_path) == {"d.tar": data}
    assert server.requests[-1].headers["range"] == f"bytes={len(data) - 1}-"


@linux_only
@pytest.mark.parametrize("form", ["gnu", "oldgnu", "0.0", "0.1", "1.0"])
async def test_gnu_tars_sparse_members_keep_their_content_and_holes(fetch, tmp_path, form):
    (source := tmp_path / "source").mkdir()
    for name, regions, size in [("many" * 30, range(60), 0), ("late", [9], 2 * MIB), ("hole", [], MIB)]:
        with open(source / name, "wb") as file:
            file.truncate(size)
            for region in regions:
                file.seek(region << 16)
                file.write(noise(700))
    (source / "plain").write_bytes(b"x")
    flags = [f"--format={form}"] if "gnu" in form else ["--format=pax", f"--sparse-version={form}"]
    data = subprocess.run(["tar", "-S", *flags, "-cf-", "-C", source, "."], capture_output=True, check=True).stdout
    folder = (await fetch("d.tar", data)).path
    assert contents(folder) == contents(source)
    assert (folder / "late").stat().st_blocks <= 2 * (source / "late").stat().st_blocks


@pytest.mark.parametrize("make", [gnu_sparse, pax_sparse])
async def test_holes_count_against_the_quota(fetch, make):
    with pytest.raises(IngestError, match="quota") as raised:
        await fetch("d.tar", make([(0, 512)], 1 << 32), quota="1MiB")
    assert isinstance(raised.value.__cause__, SpaceError)


@pytest.mark.parametrize("make", [gnu_sparse, pax_sparse])
@pytest.mark.parametrize("regions", [[(512, 512), (0, 512)], [(0, 512), (100, 512)], [(9000, 512)]])
async def test_a_sparse_map_that_overlaps_or_passes_the_end_is_refused(fetch, make, regions):
    with pytest.raises(IngestError, match="sparse map is damaged"):
        await fetch("d.tar", make(regions, 4096))


async def test_deflate64_is_read(fetch):
    start = noise(40_000)
    data = deflate64_zip(start, repeats=60)  # each longer, and from further back, than Deflate allows
    assert contents((await fetch("d.zip", data)).path) == {"f": start * 61}


def long_window(content):
    """A frame of raw blocks that declares a window of 2 GiB, as ``zstd --long=31`` does for a pipe."""
    blocks = [content[at : at + 65536] for at in range(0, len(content), 65536)]
    return b"\x28\xb5\x2f\xfd\0\xa8" + b"".join((len(b) << 3).to_bytes(3, "little") + b for b in blocks) + b"\1\0\0"


@pytest.mark.parametrize(("name", "options"), [("d.zst", {"extract": False, "decompress": True}), ("d.tar.zst", {})])
async def test_a_long_zstd_window_is_refused_only_once_it_has_filled_the_limit(fetch, name, options):
    data = long_window(tar(files={"f": bytes(2 * MIB)}))
    with pytest.raises(IngestError, match=r'needs 2.0 GiB.*limit is 1.0 MiB.*decoder_memory="2048MiB"'):
        await fetch(name, data, decoder_memory="1MiB", **options)
    assert (await fetch(name, data, **options)).status == "done"


async def test_the_memory_limit_is_on_the_window_and_not_on_the_content(server):
    server.put("f.zst", bytes(cramjam.zstd.compress(bytes(8 * MIB), level=1)))
    async with stream(server.url("f.zst"), decompress=True, decoder_memory="4MiB") as chunks:
        assert sum([len(chunk) async for chunk in chunks]) == 8 * MIB


async def test_xz_has_the_same_memory_limit(server, tmp_path):
    server.put("f.xz", lzma.compress(b"x", preset=1))
    with pytest.raises(SourceError, match=r"limit is 512.*decoder_memory"):
        await download(server.url("f.xz"), tmp_path / "f", decompress=True, decoder_memory="512KiB")


@pytest.mark.parametrize(
    ("data", "checked", "noted"),
    [
        (NO_END, True, False),
        (NO_END + bytes(100), True, False),
        (NO_END + bytes(512), False, False),
        (gzip.compress(NO_END), False, False),
        (gzip.compress(NO_END[:2236]), False, False),
        (TAR + b"a signature", False, True),
        (TAR + noise(5000), False, True),
        (gzip.compress(TAR) + b"\n", False, True),
        (gzip.compress(TAR) + b"<!-- served in 3 ms -->", False, True),
    ],
    ids=lambda value: "",
)
async def test_an_untidy_ending_is_accepted_if_nothing_can_have_been_cut(fetch, data, checked, noted):
    result = await fetch("d.tar", data, checksum=sha256(data) if checked else None)
    assert (contents(result.path), bool(result.notes)) == (FILES, noted)


@pytest.mark.parametrize(
    ("data", "checked"),
    [
        (NO_END, False),
        (NO_END[:2000], True),
        (NO_END[:1100], True),
        (gzip.compress(TAR[:512]) + gzip.compress(TAR[512:1024]), False),
        (gzip.compress(TAR[:1024]) + b"damaged" + gzip.compress(TAR[1024:]), False),
        (TAR[:1024] + bytes(512) + TAR[1536:], False),
        (TAR + b"x" + TAR[1:], True),
    ],
    ids=lambda value: "",
)
async def test_an_ending_that_may_hide_a_loss_is_refused(fetch, data, checked):
    with pytest.raises(IngestError, match=r"cut short|damaged"):
        await fetch("d.tar", data, checksum=sha256(data) if checked else None)


@pytest.mark.parametrize("system", [0, 3], ids=["windows", "unix"])
async def test_a_zips_names_are_in_code_page_437_with_one_note_that_names_the_option(fetch, system):
    files = dict.fromkeys(["Größe.txt", "Übersicht.csv", "café/Maße.csv"], b"x")
    result = await fetch("d.zip", zip_of_raw_names({name.encode("cp437"): b"x" for name in files}, system))
    assert contents(result.path) == files
    assert ["name_encoding" in note for note in result.notes] == [True]


@pytest.mark.parametrize("system", [3, 19], ids=["unix", "macos"])
async def test_a_zip_from_unix_or_macos_has_names_in_utf8(fetch, system):
    result = await fetch("d.zip", zip_of_raw_names({"é/猫".encode(): b"x"}, system))
    assert (contents(result.path), result.notes) == ({"é/猫": b"x"}, ())


async def test_a_backslash_that_may_be_half_of_a_character_is_refused(fetch):
    with pytest.raises(IngestError, match="name_encoding"):
        await fetch("d.zip", zip_of_raw_names({"売上表.csv".encode("cp932"): b"x"}))


@linux_only
async def test_a_tars_names_keep_their_bytes(fetch):
    folder, name = ("一覧表".encode("cp932").decode(errors="surrogateescape") + end for end in ("", "2"))
    data = tar(entry(folder, tarfile.DIRTYPE), files={f"{folder}/{name}": b"x"}, format=tarfile.GNU_FORMAT)
    out = (await fetch("d.tar", data)).path
    assert (os.listdir(out), contents(out)) == ([folder], {f"{folder}/{name}": b"x"})


@linux_only
@pytest.mark.parametrize("name", ["aux/mask.csv", "CON.DE.csv", "Icon\r", "a:b", "NUL"])
async def test_a_name_that_only_windows_forbids_is_made_elsewhere(fetch, server, tmp_path, name):
    assert contents((await fetch("d.tar", tar(files={name: b"x"}))).path) == {name: b"x"}
    await ingest(Source(server.url("d.tar"), name), tmp_path / "plain")
    assert list(contents(tmp_path / "plain")) == [name]


async def test_access_times_are_now(fetch):
    start = time.time() - 2
    folder = (await fetch("d.tar", tar(entry("sub", tarfile.DIRTYPE), files=FILES))).path
    assert min((folder / name).stat().st_atime for name in ("sub", *FILES)) > start
