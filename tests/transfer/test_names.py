import pytest
from support import names_under
from support.ingestion import contents

from cleanstop import IngestError, Source, SourceError, ingest, read_manifest, run_in_thread
from cleanstop._transfer.planning import names


@pytest.mark.parametrize(
    ("given", "base", "url", "name"),
    [
        ("http://h/a/b%20c.csv?sig=1#x", None, "http://h/a/b%20c.csv?sig=1#x", "b c.csv"),
        ("http://h/set/a/b.csv", "http://h/set", "http://h/set/a/b.csv", "a/b.csv"),
        ("http://h/settle/b.csv", "http://h/set", "http://h/settle/b.csv", "b.csv"),
        ("http://other/set/a/b.csv", "http://h/set/", "http://other/set/a/b.csv", "b.csv"),
        ("./a/b.csv", "http://h/set", "http://h/set/a/b.csv", "a/b.csv"),
        ("a/b.csv", "http://h/set?sig=1", "http://h/set/a/b.csv?sig=1", "a/b.csv"),
        ("../b.csv", "http://h/set?sig=1", "http://h/b.csv", "b.csv"),
        ("a/b%20.csv", "s3://bucket/set/", "s3://bucket/set/a/b%20.csv", "a/b%20.csv"),
        (Source("http://h/x", "sub\\y"), None, "http://h/x", "sub/y"),
    ],
)
def test_a_name_is_the_path_else_what_is_below_the_base_else_the_last_segment(given, base, url, name):
    source = names.resolve(given if isinstance(given, Source) else Source(given), base)
    assert (source.url, names.name_of(source, base)) == (url, name)


@pytest.mark.parametrize(
    "path",
    [
        "../x",
        "a/../../x",
        "..\\x",
        "/etc/x",
        "C:\\x",
        "\\\\host\\x",
        "a\0b",
        "x" * 256,
        "a/",
        pytest.param("a/" * 256 + "f", id="too deep"),
        pytest.param(("x" * 240 + "/") * 17 + "f", id="too long"),
    ],
)
async def test_a_name_that_leads_elsewhere_is_refused_before_any_download(server, tmp_path, path):
    server.put("f", b"x")
    with pytest.raises(IngestError, match="cannot be saved as"):
        await ingest([server.url("f"), Source(server.url("f"), path)], tmp_path / "out")
    assert (names_under(tmp_path), server.requests) == ([], [])


@pytest.mark.parametrize("name", ["a/" * 255 + "f", ("x" * 240 + "/") * 16 + "f" * 240], ids=["deepest", "longest"])
def test_a_name_at_the_limit_is_taken(name):
    assert names.name_of(Source("http://h/f", name), None) == name


@pytest.mark.parametrize(
    ("source", "base"),
    [(Source("http://h/f", "a/" * 30_000 + "f"), None), (Source("http://h/" + "a/" * 300), "http://h")],
)
def test_a_name_beyond_the_limit_is_refused_in_a_short_message(source, base):
    with pytest.raises(SourceError, match="too long") as caught:
        names.name_of(source._replace(url=source.url + "f"), base)
    assert len(str(caught.value)) < 1200


@pytest.mark.parametrize("tail", ["..%2Fx", "%2Fetc%2Fx", "", "%2e%2e", ".cleanstop-1"])
def test_a_url_cannot_smuggle_such_a_name(tail):
    with pytest.raises(SourceError, match="cannot be saved as"):
        names.name_of(Source(f"http://h/a/{tail}"), None)


@pytest.mark.parametrize("lazy", [list, iter])
@pytest.mark.parametrize("paths", [("f", "f"), ("f", "f/g"), ("f/g", "f"), ("d/f", "d/f/g/h"), ("d/f/g/h", "d/f")])
async def test_two_sources_with_one_name_are_both_named(server, tmp_path, lazy, paths):
    server.put("a", b"a")
    with pytest.raises(IngestError, match=r"/a and .*/b both need"):
        await ingest(lazy([Source(server.url("a"), paths[0]), Source(server.url("b"), paths[1])]), tmp_path)


async def test_a_source_listed_twice_is_fetched_once(server, tmp_path):
    server.put("a", b"a")
    assert len((await ingest([server.url("a")] * 2, tmp_path)).done) == len(server.requests) == 1


@pytest.mark.parametrize("checksum", ["sha256:abc", "crc:00", "xyz", "md5:" + "g" * 32, "a" * 33])
def test_a_malformed_checksum_is_refused_at_once(checksum):
    with pytest.raises(ValueError, match="checksum"):
        Source("http://h/f", checksum=checksum)


def test_checksums_are_normalised():
    assert Source("f", checksum="AB" * 16).checksum == "md5:" + "ab" * 16
    assert Source("f", checksum="SHA-256: " + "0" * 64).checksum == "sha256:" + "0" * 64


@pytest.mark.parametrize("listed", [False, True])
async def test_keep_paths_saves_under_the_whole_path(server, tmp_path, listed):
    wanted = ["set/s1", "set/s2", "set/x/a b", "y/a b"]
    for name in wanted:
        server.put(name, name.encode())
    sources, base = ["s{1..2}", "x/a%20b", server.url("y/a b")], server.url("set/")
    if listed:
        (tmp_path / "list").write_text("\n".join(sources))
        sources = await run_in_thread(read_manifest, tmp_path / "list", base_url=base, keep_paths=True)
    await ingest(sources, tmp_path / "out", base_url=base, keep_paths=True)
    assert contents(tmp_path / "out") == {name: name.encode() for name in wanted}


@pytest.mark.parametrize("folder", ["y", "é"])
async def test_a_clash_in_a_manifest_can_fail_one_file_alone(server, tmp_path, folder):
    for name in ("x/a", f"{folder}/a", "b"):
        server.put(name, name.encode())
    urls = [server.url("x/a"), f"{server.url()}{folder}/a", server.url("b"), server.url("b") + "#top"]
    (tmp_path / "list").write_text("\n".join(urls), "utf-8")
    sources = await run_in_thread(read_manifest, tmp_path / "list", errors="continue")
    report = await ingest(sources, tmp_path / "out", errors="continue")
    assert [result.source.url for result in report.failed] == urls[1:2]
    assert contents(tmp_path / "out") == {"a": b"x/a", "b": b"b"}


def test_a_repeat_never_loses_a_checksum(tmp_path):
    (tmp_path / "list").write_text(f"url,md5\nhttp://h/a,\nhttp://h/a,{'ab' * 16}\nhttp://h/a,")
    assert [source.checksum for source in read_manifest(tmp_path / "list")] == ["md5:" + "ab" * 16]
    taken = names.Names()
    taken.claim("a", Source("http://h/a"))
    assert not taken.claim("a", Source("http://h/a", "a"))
    with pytest.raises(SourceError, match="listed twice, and not with the same checksum"):
        taken.claim("a", Source("http://h/a", checksum="ab" * 16))
