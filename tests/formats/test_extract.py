import bz2
import gzip
import io
import lzma
import os
import stat
import sys
import tarfile
import threading
import tracemalloc
import zipfile
from contextlib import suppress

import anyio
import cramjam
import pytest
from support import names_under, on_every_loop, open_files
from support.archives import WHEN, entry, hardlink, symlink, tar, zip_of_raw_names, zipped
from support.ingestion import QUICK, contents, noise
from support.scenes import leaves_only_whole_files

from cleanstop import IngestError, Source, SourceError, SpaceError, ingest
from cleanstop._core.threads import pause
from cleanstop._disk.quota import Space
from cleanstop._formats import names
from cleanstop._formats.archives import folder as archives_folder
from cleanstop._formats.archives.extract import unpack
from cleanstop.testing import cancel_everywhere

MIB = 1 << 20
FILES = {"a.txt": b"first", "empty": b"", "sub/deep/é.bin": noise(700), "sub/" + "n" * 101: b"long"}
posix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs symbolic links or modes")


FORMS = {
    "d.tar": lambda files: tar(files=files, format=tarfile.GNU_FORMAT),
    "d.tar.gz": lambda files: gzip.compress(tar(files=files)),
    "d.tgz": lambda files: gzip.compress((data := tar(files=files))[:700]) + gzip.compress(data[700:]),
    "d.tar.bz2": lambda files: bz2.compress(tar(files=files)),
    "d.tar.xz": lambda files: lzma.compress(tar(files=files), preset=0),
    "d.tar.zst": lambda files: bytes(cramjam.zstd.compress(tar(files=files))),
    "d.zip": zipped,
}
METHODS = [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA]


@pytest.fixture
def unpacked(tmp_path_factory):
    root, made = tmp_path_factory.mktemp("u"), []

    def run(data, space=None, **options):
        made.append(folder := root / str(len(made)))
        folder.mkdir()
        unpack(io.BytesIO(data), str(folder), space or Space(), "the archive", **options)
        return folder

    return run


@pytest.mark.parametrize("name", FORMS)
async def test_an_archive_becomes_a_folder_named_after_it(server, tmp_path, name):
    server.put(name, FORMS[name](FILES))
    await ingest(server.url(name), tmp_path, extract=True)
    assert contents(tmp_path) == {f"d/{name}": content for name, content in FILES.items()}


@pytest.mark.parametrize("name", FORMS)
async def test_a_cut_archive_is_an_error_and_leaves_nothing(server, tmp_path, name):
    server.put(name, FORMS[name](FILES)[: 1024 if name == "d.tar" else -12])
    with pytest.raises(IngestError, match="cut short") as raised:
        await ingest(server.url(name), tmp_path, extract=True, retry=QUICK)
    assert isinstance(raised.value.__cause__, SourceError)
    assert names_under(tmp_path) == []


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("zip64", [False, True])
def test_zip_methods_and_zip64_are_read(unpacked, monkeypatch, method, zip64):
    if zip64:
        monkeypatch.setattr(zipfile, "ZIP64_LIMIT", -1)
    assert contents(unpacked(zipped(FILES, method))) == FILES


@pytest.mark.parametrize("data", [tar(), zipped({}), tar(entry(".", tarfile.DIRTYPE))], ids=["tar", "zip", "dot"])
def test_an_empty_archive_is_an_empty_folder(unpacked, data):
    assert names_under(unpacked(data)) == []


@pytest.mark.parametrize("name", ["PK", "BZh9"])
def test_a_first_name_like_a_magic_number_is_still_a_tar(unpacked, name):
    assert contents(unpacked(tar(files={name: b"x"}, format=tarfile.USTAR_FORMAT))) == {name: b"x"}


def test_the_access_time_in_an_incremental_gnu_header_is_not_part_of_the_name(unpacked):
    data = bytearray(tar(files={"a": b"x"}, format=tarfile.GNU_FORMAT))
    data[345:356], data[148:156] = b"%011o" % WHEN, b" " * 8
    data[148:155] = b"%06o\0" % sum(data[:512])
    assert contents(unpacked(data)) == {"a": b"x"}


@pytest.mark.parametrize("format", [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_each_tar_format_keeps_long_names_and_members_of_any_size(unpacked, format):
    files = {f"{'d' * 60}/{'é' * 30}{size}": noise(size) for size in (0, 511, 512, 65_536, 65_537, MIB + 1, 3)}
    assert contents(unpacked(tar(files=files, format=format))) == files


def test_old_and_extended_tar_headers_are_read(unpacked):
    data = bytearray(tar(entry("é", mtime=1 << 33), entry("d/", tarfile.AREGTYPE), format=tarfile.GNU_FORMAT))
    data[148:156] = b" " * 8
    data[148:155] = b"%06o\0" % sum(byte - 256 if byte > 127 else byte for byte in data[:512])  # signed
    folder = unpacked(data)
    assert (folder / "d").is_dir()
    assert (folder / "é").stat().st_mtime > WHEN  # in base 256


def test_a_zip_directory_longer_than_one_read_is_whole(unpacked):
    with zipfile.ZipFile(out := io.BytesIO(), "w") as archive:
        for number in range(60):
            info = zipfile.ZipInfo(str(number))
            info.extra, info.comment = b"\x99\x99\x30\x75" + bytes(30_000), bytes(20_000)
            archive.writestr(info, b"x")
    assert contents(unpacked(out.getvalue())) == {str(number): b"x" for number in range(60)}


@pytest.mark.parametrize(
    ("encoding", "name"),
    [("cp932", "ソース/売上表.csv"), ("big5", "許可/功能"), ("gbk", "图片/乗"), ("cp437", "café/a"), ("utf-8", "é/猫")],
)
def test_names_are_read_in_the_encoding_that_is_given(unpacked, encoding, name):
    in_zip = zip_of_raw_names({name.replace("/", "\\").encode(encoding): b"x"})
    in_tar = tar(files={name.encode(encoding).decode(errors="surrogateescape"): b"x"}, format=tarfile.GNU_FORMAT)
    for data in (in_zip, in_tar):
        assert contents(unpacked(data, name_encoding=encoding)) == {name: b"x"}


def test_a_name_that_is_marked_as_utf8_ignores_the_encoding_that_is_given(unpacked):
    assert contents(unpacked(zipped({"é": b"x"}, system=0), name_encoding="cp932")) == {"é": b"x"}


def test_a_name_that_is_not_in_the_encoding_that_is_given_is_refused(unpacked):
    with pytest.raises(SourceError, match="not valid utf-8"):
        unpacked(zip_of_raw_names({b"caf\x82": b"x"}), name_encoding="utf-8")


def test_a_tar_with_any_byte_of_a_header_changed_is_right_or_refused(unpacked):
    data = tar(files=(files := {"a": b"1", "b": b"2"}), format=tarfile.GNU_FORMAT)
    for at in range(1024, 1536):
        with suppress(SourceError):
            assert contents(unpacked(changed(data, at))) == files
            assert at - 1024 in (154, 155)  # what ends the checksum is not covered by it


@pytest.mark.parametrize("name", ["a", "é"])
def test_a_pax_time_keeps_its_fraction(unpacked, name):
    folder = unpacked(tar(entry(name, content=b"x", mtime=WHEN + 0.5), entry("next")))
    assert contents(folder) == {name: b"x", "next": b""}
    assert [(folder / each).stat().st_mtime for each in (name, "next")] == [WHEN + 0.5, WHEN]


@pytest.mark.slow
def test_a_tars_members_are_not_kept_in_memory(unpacked):
    data = tar(entry(".", tarfile.DIRTYPE))[:512] * 8000 + bytes(1024)
    tracemalloc.start()
    try:
        unpacked(data)
        assert tracemalloc.get_traced_memory()[1] < 3 * MIB  # a chunk and the one before it
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("files", [{}, FILES])
def test_a_global_header_as_git_writes_it_is_no_member(unpacked, files):
    header = tarfile.TarInfo.create_pax_global_header({"comment": "ab" * 20})
    assert contents(unpacked(header + tar(files=files))) == files


def test_a_zip_entry_whose_comment_swallows_the_next_ones_is_refused(unpacked):
    data = zipped(FILES)
    with pytest.raises(SourceError, match="directory is damaged"):
        unpacked(changed(data, data.index(b"PK\1\2") + 33))


def test_a_member_that_is_replaced_fits_in_a_full_quota(unpacked):
    assert contents(unpacked(tar(files={"a": b"old"}) + tar(files={"a": b"new"}), Space(limit=4096))) == {"a": b"new"}


def test_folders_keep_their_times_in_any_order_of_members(unpacked):
    a, b = entry("a", tarfile.DIRTYPE), entry("b", tarfile.DIRTYPE)
    folder = unpacked(tar(a, entry("a/1"), entry("b/1"), b, entry("a/sub/1"), entry("b/2"), entry("a/2")))
    assert (folder / "a").stat().st_mtime == (folder / "b").stat().st_mtime == WHEN


def test_joined_tars_are_all_read_and_the_later_member_wins(unpacked):
    folder = unpacked(tar(files={"a": b"old", "b": b"b"}) + tar(files={"a": b"new"}), space := Space())
    assert contents(folder) == {"a": b"new", "b": b"b"}
    assert space.used == 2 * 4096


def test_a_tar_cut_before_its_end_marker_is_an_error(unpacked):
    data = tar(files=FILES)
    for size in range(0, len(data.rstrip(b"\0")) + 512, 256):
        with pytest.raises(SourceError, match="cut short"):
            unpacked(data[:size])


def test_a_cut_zip_does_not_pass_for_the_zip_inside_it(unpacked):
    data = zipped({"inner.zip": (inner := zipped(FILES)), "b": b"b"}, zipfile.ZIP_STORED)
    with pytest.raises(SourceError, match="cut short"):
        unpacked(data[: data.index(inner) + len(inner)])


@pytest.mark.parametrize("method", METHODS)
def test_a_zip_with_any_byte_changed_is_right_or_refused(unpacked, method):
    data, refused = zipped(files := {"file": b"some content"}, method), 0
    for at in range(len(data)):
        refused += 1
        with suppress(SourceError):
            assert contents(unpacked(data[:at] + bytes([data[at] ^ 0x81]) + data[at + 1 :])) == files
            refused -= 1
    assert refused > 50


def with_method(data, method):
    at = data.index(b"PK\1\2") + 10
    return data[:at] + bytes([method]) + data[at + 1 :]


def changed(data, at):
    return data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: b"<html>" * 200, "no zip or tar"),
        (lambda: gzip.compress(b"a,b\n" * 200), "no zip or tar"),
        (lambda: changed(tar(files=FILES, format=tarfile.GNU_FORMAT), 1025), "header in it is damaged"),
        (lambda: changed(gzip.compress(tar(files=FILES)), -6), "not valid gzip"),
        (lambda: changed(data := zipped(FILES), data.index(b"PK\1\2") + 8), "encrypted"),
        (lambda: with_method(zipped(FILES), 98), "method, PPMd"),
        (lambda: with_method(zipped(FILES), 77), "method, number 77"),
        (lambda: tar(entry("a", pax_headers={"comment": "x" * MIB})), "limit of 1 MiB"),
        (lambda: tar(entry("a", pax_headers={"comment": "1" * 500_000})), "header in it is damaged"),
        (lambda: tar(entry("é")).replace(b"11 path", b"1x path"), "header in it is damaged"),
        (lambda: tar(entry("a", pax_headers={"size": "many"})), "header in it is damaged"),
        (lambda: tar(entry("é"))[:1024] * 2000, "header in it is damaged"),
        (lambda: tar(entry("a", tarfile.GNUTYPE_LONGNAME, bytes(MIB)))[: 512 + MIB] * 9, "limit of 8 MiB"),
        (lambda: tar(entry("a", pax_headers={"GNU.sparse.major": "1"})), "sparse"),
        (lambda: tar(entry("a/" * 3000 + "b")), "longer than 4096"),
        (lambda: tar(entry("a"), entry("a/b")), "to be a folder"),
        (lambda: tar(entry("a/b"), entry("a")), "a folder has the same name"),
        (lambda: tar(hardlink("a", "missing")), "no earlier file"),
    ],
)
def test_a_damaged_or_unreadable_archive_names_the_cause(unpacked, make, cause):
    with pytest.raises(SourceError, match=cause):
        unpacked(make())


UNSAFE = {
    "dots": lambda out: tar(entry("../../kept")),
    "dots in a zip": lambda out: zipped({"a/../../../kept": b"x"}),
    "dots in a folder": lambda out: tar(entry("../..", tarfile.DIRTYPE)),
    "backslashes": lambda out: zipped({"..\\..\\kept": b"x"}),
    "absolute": lambda out: tar(entry(str(out / "kept"))),
    "drive": lambda out: zipped({"C:\\kept": b"x"}),
    "dots in a device": lambda out: tar(entry("../../kept", tarfile.CHRTYPE)),
    "through a link": lambda out: tar(symlink("h", "."), symlink("a", "h/h/../.."), entry("a/kept")),
    "through a link that is left out": lambda out: tar(symlink("a", str(out)), entry("a/kept")),
    "hard link through a link": lambda out: tar(symlink("h", "."), symlink("a", "h/h/../.."), hardlink("b", "a/kept")),
}
LEFT_OUT = {
    "device": lambda out: tar(entry("a", tarfile.CHRTYPE)),
    "device in a zip": lambda out: zipped({"a": b""}, mode=stat.S_IFBLK),
    "pipe, and a hard link to it": lambda out: tar(entry("a", tarfile.FIFOTYPE), hardlink("b", "a")),
    "absolute link": lambda out: tar(symlink("a", str(out))),
    "link upwards": lambda out: tar(symlink("a", "../x")),
    "link in a zip": lambda out: zipped({"a": b"../../kept"}, mode=stat.S_IFLNK),
    "chain": lambda out: tar(symlink("here", "."), symlink("a", "here/..")),
    "chain closed later": lambda out: tar(symlink("a", "here/.."), symlink("here", ".")),
    "loop": lambda out: tar(symlink("a", "a")),
    "hard link": lambda out: tar(hardlink("a", "../../kept")),
    "link moved by a hard link": lambda out: tar(symlink("sub/b", ".."), hardlink("a", "sub/b")),
}


@posix_only
@pytest.mark.parametrize("case", LEFT_OUT)
async def test_a_device_or_an_outward_link_is_left_out_with_a_warning_and_a_note(server, tmp_path, caplog, case):
    (tmp_path / "kept").write_bytes(b"mine")
    rest = {} if "zip" in case else {"rest": b"data"}
    server.put("d.tar", LEFT_OUT[case](tmp_path) + (tar(files=rest) if rest else b""))
    (result,) = (await ingest(server.url("d.tar"), tmp_path / "out", extract=True)).done
    assert "member 'a' is left out" in result.notes[0]
    assert [record.levelname for record in caplog.records if result.notes[0] in record.getMessage()] == ["WARNING"]
    assert not os.path.lexists(result.path / "a")
    assert {name: (result.path / name).read_bytes() for name in rest} == rest
    assert sorted(os.listdir(tmp_path)) == ["kept", "out"]
    assert (tmp_path / "kept").stat().st_nlink == 1


def test_past_the_first_few_the_members_left_out_are_only_counted(tmp_path):
    data = tar(*(entry(str(number), tarfile.FIFOTYPE) for number in range(50)))
    notes = unpack(io.BytesIO(data), str(tmp_path), Space(), "the archive")
    assert (len(notes), notes[-1]) == (21, "30 more parts of it are left out")


@pytest.mark.parametrize("case", UNSAFE)
async def test_an_unsafe_member_is_refused_and_nothing_is_written_outside(server, tmp_path, case):
    (tmp_path / "kept").write_bytes(b"mine")
    (tmp_path / "out").mkdir()
    server.put("d.tar", UNSAFE[case](tmp_path))
    with pytest.raises(IngestError, match="is refused") as raised:
        await ingest(server.url("d.tar"), tmp_path / "out", extract=True)
    assert isinstance(raised.value.__cause__, SourceError)
    assert sorted(os.listdir(tmp_path)) == ["kept", "out"]
    assert contents(tmp_path) == {"kept": b"mine"}


@posix_only
def test_links_inside_work_and_a_file_replaces_a_link_instead_of_following_it(unpacked):
    links = [symlink("sub/up", "../a"), symlink("s", "sub"), symlink("chain", "s/up"), symlink("over", "a")]
    folder = unpacked(tar(*links, entry("a", content=b"a"), entry("over", content=b"new")))
    assert (folder / "chain").is_symlink()
    assert [(folder / name).read_bytes() for name in ("chain", "a", "over")] == [b"a", b"a", b"new"]


def test_hard_links_share_their_file(unpacked):
    folder = unpacked(tar(entry("a", content=b"a"), hardlink("a", "a"), hardlink("sub/b", "a")))
    assert (folder / "a").samefile(folder / "sub/b")


@pytest.mark.parametrize("name", ["aux/mask.csv", "CON.DE.csv", "Icon\r", "a:b", "NUL"])
async def test_a_name_that_windows_forbids_is_refused_there(server, tmp_path, monkeypatch, name):
    monkeypatch.setattr(names, "WINDOWS", True)
    server.put("d.tar", tar(files={name: b"x"}))
    with pytest.raises(IngestError, match="is refused"):
        await ingest(server.url("d.tar"), tmp_path, extract=True)
    with pytest.raises(IngestError, match="cannot be saved as"):
        await ingest(Source(server.url("d.tar"), name), tmp_path)


def test_symbolic_links_are_refused_on_windows(unpacked, monkeypatch):
    monkeypatch.setattr(names, "WINDOWS", True)
    with pytest.raises(SourceError, match="not extracted on Windows"):
        unpacked(tar(entry("a"), symlink("b", "a")))


@posix_only
def test_of_a_mode_only_the_executable_bits_are_kept(unpacked):
    for mode in (0o6555, 0o444):
        for data in (tar(entry("f", mode=mode)), zipped({"f": b""}, mode=mode)):
            assert (unpacked(data) / "f").stat().st_mode & 0o7700 == 0o600 | mode & 0o100


def test_files_and_folders_keep_their_times(unpacked):
    folder = unpacked(tar(entry("d", tarfile.DIRTYPE), entry("d/f"), entry("odd", mtime=10**30)))
    assert (folder / "d").stat().st_mtime == (folder / "d/f").stat().st_mtime == WHEN
    assert abs((unpacked(zipped({"f": b""})) / "f").stat().st_mtime - WHEN) <= 14 * 3600  # zip has no time zone


@pytest.mark.parametrize("name", ["d.tar", "d.zip"])
def test_too_many_members_are_refused(unpacked, sizes, name):
    sizes(archive_members=3)
    with pytest.raises(SourceError, match="more members than the limit of 3"):
        unpacked(FORMS[name](FILES))


@pytest.mark.parametrize("kind", [tarfile.REGTYPE, tarfile.DIRTYPE])
def test_empty_entries_count_against_the_quota(unpacked, kind):
    with pytest.raises(SpaceError, match="quota"):
        unpacked(tar(*(entry(str(number), kind) for number in range(11))), Space(limit=10 * 4096))


@pytest.mark.parametrize("name", ["d.tar.gz", "d.zip"])
@pytest.mark.parametrize(
    ("limit", "cause"), [({"quota": "3MiB"}, "quota"), ({"min_free": "4MiB"}, "min_free"), ({"min_free": 0}, "full")]
)
async def test_what_inflates_hugely_stops_at_the_limit(server, small_disk, name, limit, cause):
    disk = small_disk(8 * MIB)
    server.put(name, FORMS[name]({str(number): bytes(2 * MIB) for number in range(5)}))
    with pytest.raises(IngestError, match=cause) as raised:
        await ingest(server.url(name), disk, extract=True, **limit)
    assert isinstance(raised.value.__cause__, SpaceError)
    assert names_under(disk) == open_files(disk) == []


@on_every_loop
@pytest.mark.parametrize("name", ["d.tar.gz", "d.zip"])
async def test_it_is_cancellable_inside_one_member(server, tmp_path, monkeypatch, name):
    server.put(name, FORMS[name]({"zeros": bytes(4 * MIB)}))
    writes, inside = [], threading.Event()

    def held(fd, data):
        writes.append(len(data))
        inside.set()
        with suppress(BaseException):  # the unpacking must notice by itself
            pause(60)

    monkeypatch.setattr(archives_folder, "_write_all", held)
    async with anyio.create_task_group() as group:
        group.start_soon(lambda: ingest(server.url(name), tmp_path, extract=True))
        assert await anyio.to_thread.run_sync(inside.wait, 60)
        group.cancel_scope.cancel()
    assert len(writes) == 1
    assert names_under(tmp_path) == open_files(tmp_path) == []


@on_every_loop
@pytest.mark.parametrize("name", ["d.tar.gz", "d.zip"])
@pytest.mark.slow
async def test_cancelled_at_every_point_it_leaves_the_whole_folder_or_nothing(server, tmp_path, name):
    server.put(name, FORMS[name](FILES))
    expected = {f"d/{name}": content for name, content in FILES.items()}
    only_whole_files = leaves_only_whole_files(tmp_path, server, expected)

    async def check():
        assert contents(tmp_path) in ({}, expected)
        await only_whole_files()

    url = server.url(name)
    assert await cancel_everywhere(lambda: ingest(url, tmp_path, extract=True, durable=False), check) > 10
