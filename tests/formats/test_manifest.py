import hashlib
import io
import json
import random
import sys

import pytest
from support.ingestion import contents
from support.platforms import WINDOWS

from cleanstop import ManifestError, ingest, read_manifest, run_in_thread
from cleanstop._formats.manifests import stored
from cleanstop._formats.names import Shape
from cleanstop._transfer.planning import manifest as reader
from cleanstop.testing import FlakyServer

BASE = "https://example.com/v1/"
A, B, MD5 = "ab" * 32, "cd" * 32, "ef" * 16
ROWS = [{"url": "a.csv", "sha256": A}, {"url": "d/é.csv", "sha256": B}]
FORMS = {
    "gnu": f"{A}  a.csv\n{B} *./d/é.csv\n",
    "bsd": f"SHA256 (a.csv) = {A}\nSHA2-256(d/é.csv)= {B}\n",
    "pooch": f"a.csv {A}\n'd/é.csv' sha256:{B}\n",
    "signed": f"-----BEGIN PGP SIGNED MESSAGE-----\nHash: SHA256\n\n{A}  a.csv\n{B}  d/é.csv\n"
    "-----BEGIN PGP SIGNATURE-----\niQIz\n-----END PGP SIGNATURE-----\n",
    "csv": f'url,note,checksum\na.csv,"x, y",sha256:{A}\n"d/é.csv",,{B}\n',
    "tsv": f"size\turl\tsha256\n\ta.csv\t{A}\nNA\td/é.csv\t{B}\n",
    "spreadsheet": f'sep=;\nOur files;;\n;;\n; URL ;SHA-256\n1; a.csv ;{A.upper()}\n;;\n2;"d/é.csv" ;{B}\n',
    "no url": f"filename,sha256\na.csv,{A}\nd/é.csv,{B}\n",
    "json": json.dumps(ROWS, indent=1, ensure_ascii=False),
    "wrapped": json.dumps({"title": "x", "url": "about", "files": ROWS}),
    "jsonl": "".join(json.dumps(row) + "\n" for row in ROWS),
}
SAVED = {
    "clean": str.encode,
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16 without a bom": lambda text: text.encode("utf-16-be"),
    "utf-32": lambda text: text.encode("utf-32"),
    "cr": lambda text: text.replace("\n", "\r").rstrip().encode(),
    "fenced": lambda text: f"```text\n{text}\n```".encode(),
    "remarks": lambda text: b"# caf\xe9, url\n\n" + text.replace("\n", " \n\n # more\n ").encode(),
}


@pytest.fixture
def read(tmp_path):
    def read(content, base_url=BASE):
        (tmp_path / "list").write_bytes(content.encode() if isinstance(content, str) else content)
        return read_manifest(tmp_path / "list", base_url=base_url)

    return read


@pytest.mark.parametrize("saved", SAVED)
@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_the_same_sources_however_it_is_saved(read, form, saved):
    found = [(one.url.replace("%C3%A9", "é"), one.path, one.checksum) for one in read(SAVED[saved](FORMS[form]))]
    assert found == [(BASE + "a.csv", "a.csv", f"sha256:{A}"), (BASE + "d/é.csv", "d/é.csv", f"sha256:{B}")]


def test_a_list_of_urls_keeps_commas_and_drops_remarks_and_repeats(read):
    found = read(f'URL\n{BASE}a,b.csv?x=1;y # ours\n"{BASE}c"\n{BASE}c\n', None)
    assert [source.url for source in found] == [BASE + "a,b.csv?x=1;y", BASE + "c"]


@pytest.mark.parametrize(
    ("line", "url", "path"),
    [
        (f"{MD5}  100% #1{{1..2}}", BASE + "100%25%20%231%7B1..2%7D", "100% #1{1..2}"),
        pytest.param(f"{MD5}  a?b", BASE + "a%3Fb", "a?b", marks=pytest.mark.skipif(WINDOWS, reason="it forbids ?")),
        (f"\\{MD5}  a\\\\b", BASE + "a%5Cb", "a/b"),
        (f"{MD5}  {A}", BASE + A, A),
        (f"a\\ b md5:{MD5} https://example.org/x", "https://example.org/x", "a b"),
    ],
)
def test_names_in_checksum_lists_are_literal(read, line, url, path):
    assert [(one.url, one.path, one.checksum) for one in read(line)] == [(url, path, f"md5:{MD5}")]


@pytest.mark.parametrize(
    ("cell", "size"),
    [("0", 0), ("5E+00", 5), ("1.234E+03", 1234), ("1234.0", 1234), ("1,234", 1234), ("1.234.567", 1234567)],
)
def test_a_size_may_be_spelled_as_a_spreadsheet_does(read, cell, size):
    assert read(f'url,size\na,"{cell}"')[0].size == size


@pytest.mark.parametrize("told", ["reader", "run", "both"])
async def test_the_base_url_may_be_given_to_the_reader_or_the_run(read, tmp_path, told):
    async with FlakyServer({"d/50% #1": b"x", "e/1": b"1", "e/2": b"2"}) as server:
        first, second = (server.url() if told in (who, "both") else None for who in ("reader", "run"))
        sources = await run_in_thread(read, f"{hashlib.sha256(b'x').hexdigest()}  d/50% #1", first)
        sources += await run_in_thread(read, "e/{1..2}", first)
        await ingest(sources, tmp_path / "out", base_url=second)
        assert contents(tmp_path / "out") == server.files


def too_deep_for_json(depth):
    """From Python 3.14, the limit is the size of the stack, and no longer a count."""
    try:
        json.loads("[" * depth + "]" * depth)
    except RecursionError:
        return True
    return False


@pytest.mark.parametrize(
    ("content", "line", "cause"),
    [
        (f"{A}  a\n\n{A[:-1]}  b", 3, "63 hex digits"),
        (f"{A}  a\nb", 2, "like the other lines"),
        (f"{A}  a\n{A}  ../b", 2, "'..'"),
        (f"\\{A}  a\\nb", 1, "control character"),
        ("https://example.org/x/a?key=hunter2\nhttps://me:hunter2@example.org/y/a", 2, "both need the name 'a'"),
        ("a\nhtps://me:hunter2@example.org/b", 2, "htps:// is not supported"),
        ("https://me:hunter2@/b", 1, "not valid"),
        (f"a,b,{A}", 1, "no header"),
        ("url,size\na,1\n,2", 3, "no url"),
        ("url,size\na,1.2E+09", 2, "exact number"),
        ("url;size\na;1.000", 2, "exact number"),
        ("url,size\na,1,234", 2, "3 cells"),
        ("url,sha256\na,https://example.org/?key=hunter2", 2, "not hex"),
        (f"url,sha256\na,{MD5}", 2, "64 hex digits"),
        ('url,note\na,"x\nb,y', 2, "quote"),
        ("url,size\na,1\nTotal,1", 3, "totals"),
        ('{"url": "a",}', 1, "comma"),
        ("url,URL\na,b", 1, "keep one"),
        ("a\nb".encode("utf-16")[:-1], 1, "not valid utf-16"),
        (b"url,path\na,caf\xe9", 2, "not UTF-8"),
        ('[\n{"url": "a"},\n{"url": 3}]', 3, "must be text"),
        ('{"url": "a"}\n{"url": "b",,}', 2, "not valid JSON"),
        ('[\n"a",\n"b"', 3, "ends too early"),
        ('{"other": 1}', 1, 'no "url"'),
        ("[" * 50_000, 1, "nested" if too_deep_for_json(50_000) else "not valid JSON"),
        ("a\n" + "b" * (2**16 + 1), 2, "64 KiB"),
        ('["' + "b" * 2**20, 1, "64 KiB"),
        ("a\n{1..10000001}", 2, "10,000,000"),
        ("a1\na{1..2}?x", 2, "both need"),
        ("<!doctype html>", 1, "HTML"),
        (b"PK\x03\x04", 1, "save it as CSV"),
        ("# nothing", 1, "no sources"),
        ('{"cleanstop_manifest": 2}', 1, "upgrade"),
        ('{"cleanstop_manifest": 1, "count": 2}\n{"path": "a"}', 1, "cut short"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_a_bad_line_is_named_with_its_cause_and_without_secrets(read, content, line, cause):
    with pytest.raises(ManifestError) as caught:
        read(content)
    assert f"list, line {line}: " in str(caught.value) and cause in str(caught.value)
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize(("start", "row"), [("", "f{}\n"), ("url,size\n", "f{},1\n"), ('{"files":[', '"f{}",')])
def test_entries_come_long_before_the_end_is_read(start, row):
    file = io.BytesIO((start + "".join(map(row.format, range(1_000_000)))).encode())
    assert next(reader.read("list", BASE, file))[1].path == "f0"
    assert file.tell() < len(file.getbuffer()) / 10


def test_a_line_without_end_is_refused_early():
    file = io.BytesIO(b"x" * 2**24)
    with pytest.raises(ManifestError, match="64 KiB"):
        list(reader.read("list", BASE, file))
    assert file.tell() < 2**20


def test_a_long_document_on_one_line_is_read_whole(read):
    names = [f"file-{number}" for number in range(12_000)]
    assert [one.path for one in read(json.dumps({"files": [{"url": name} for name in names]}))] == names


@pytest.mark.filterwarnings("ignore:list. :UserWarning")
@pytest.mark.slow
def test_arbitrary_input_gives_sources_or_a_manifest_error():
    rng = random.Random(3)
    bits = [*"\"'\\{}[],;:\t\r\n\0 #?%*@/", "..", "://", "file://", "{1..3}", "null", "\\ud800", "1e999", "url", "²"]
    bits = [bit.encode() for bit in bits] + [b"\xff", b"\xff\xfe", b"//[", b"https://["]
    outcomes = set()
    for _ in range(4000):
        data = bytearray(rng.choice(list(SAVED.values()))(rng.choice([*FORMS.values(), VERSION_1, f"{BASE}a\nb\n"])))
        for _ in range(rng.randint(1, 4)):
            at = rng.randrange(len(data) + 1)
            data[at : at + rng.choice([0, 0, 1, 5, 70])] = rng.choice([*bits, b"", rng.randbytes(3)])
        try:
            list(reader.read("list", rng.choice([None, BASE, "in", "s3://b/p"]), io.BytesIO(data)))
            outcomes.add("read")
        except ManifestError as error:
            assert str(error).startswith("list, line ")
            outcomes.add("refused")
    assert outcomes == {"read", "refused"}


# Users keep these files. This text must stay readable as it is.
VERSION_1 = f"""\
{{"cleanstop_manifest": 1, "count": 3}}
{{"url": "{BASE}a.gz", "path": "a.gz", "size": 1, "sha256": "{A}", "mirrors": ["{BASE}m"], "decompressed": "a"}}
{{"url": "{BASE}b.zip", "path": "b.zip", "size": 0, "sha256": "{B}", "extracted": "b"}}
{{"path": "d/ \\u00e9%", "size": 3, "sha256": "{A}"}}
"""


def test_version_1_is_written_byte_for_byte(tmp_path):
    records = [
        stored.Record(None, "d/ é%", 3, A),
        stored.Record(BASE + "b.zip", "b.zip", 0, B, shape=Shape("b", None, ".zip")),
        stored.Record(BASE + "a.gz", "a.gz", 1, A, (BASE + "m",), Shape("a", "gzip")),
    ]
    stored.write(tmp_path / "lock", records)
    assert contents(tmp_path) == {"lock": VERSION_1.encode()}


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere a name is Unicode")
def test_a_written_name_that_is_not_utf8_is_read_back(read):
    line = json.dumps({"url": BASE + "a", "path": "caf\udce9"})
    assert [one.path for one in read('{"cleanstop_manifest": 1}\n' + line)] == ["caf\udce9"]


def test_version_1_is_read_and_keys_of_later_releases_are_ignored(read):
    found = read(VERSION_1.replace('"size"', '"hash": [], "size"'))
    assert [(one.url, one.path, one.size, one.checksum, one.mirrors) for one in found] == [
        (BASE + "a.gz", "a.gz", 1, f"sha256:{A}", (BASE + "m",)),
        (BASE + "b.zip", "b.zip", 0, f"sha256:{B}", ()),
        (BASE + "d/%20%C3%A9%25", "d/ é%", 3, f"sha256:{A}", ()),
    ]
    assert read('{"cleanstop_manifest": 1, "count": 0}') == []


@pytest.mark.parametrize(
    ("table", "names"),
    [
        ('id,url\n#1,{0}a\n# a remark, no more\n#N/A,b\n"# 3",{0}c\n#id,url\n', "abc"),
        ('id,note,url\n#1,"two\nlines",{0}a\n', "a"),
        ('url,note\n#{0}gone,x\n{0}a,"see\n{0}doc\nand, more"\n', "a"),
        (f"path,md5\n#1,{MD5}\n", ["#1"]),
    ],
)
def test_a_row_may_begin_as_a_remark_does(read, table, names):
    assert [source.path for source in read(table.format(BASE))] == list(names)


@pytest.mark.parametrize(
    ("table", "cause"),
    [
        ("id,url\n# 1,{0}a\n2,{0}b\n", "begins as a remark"),
        ('url\tnote\n{0}a\t"about\n{0}b\t5"\n', "down to line 3"),
        ('note\turl\n"about\ta\nok\tb\n5"\tc\n', "down to line 4"),
    ],
)
def test_no_row_vanishes_into_a_remark_or_a_quote(read, table, cause):
    with pytest.raises(ManifestError, match=f"line 2: .*{cause}"):
        read(table.format(BASE))
