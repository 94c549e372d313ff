import base64
import bz2
import gzip
import json
import lzma
import random
import tracemalloc
import warnings

import pytest
from support.ingestion import contents

from cleanstop import ManifestError, ingest, read_manifest, run_in_thread

URL, MIRROR, PAGE = "https://example.com/f/a.csv", "https://example.org/a.csv", "https://example.com/about"
MD5, OTHER = "ef" * 16, "01" * 16
SUM, BASE64 = f"md5:{MD5}", base64.b64encode(bytes.fromhex(MD5)).decode()
ZENODO = {"key": "b.csv", "size": 4, "checksum": SUM}
FIGSHARE = {"name": "b.csv", "size": 4, "download_url": URL, "supplied_md5": "", "computed_md5": MD5}
CROISSANT = {"@type": "cr:FileObject", "name": "b.csv", "contentUrl": URL, "contentSize": "4 B", "md5": BASE64}
INSIDE = {"@type": "cr:FileObject", "contentUrl": "x.csv", "containedIn": {"@id": "b"}}
CKAN = {"name": "b.csv", "url": URL, "size": 4, "url_type": "upload", "hash": MD5}
ASSET = {"url": PAGE, "name": "b.csv", "size": 4, "digest": SUM, "browser_download_url": URL}
DOCUMENTS = {
    "croissant": {"@type": "sc:Dataset", "url": PAGE, "distribution": [CROISSANT, INSIDE]},
    "schema.org": {"@type": "Dataset", "url": PAGE, "distribution": CROISSANT},
    "zenodo": {"links": {"self": PAGE}, "files": [ZENODO | {"links": {"self": URL}}]},
    "invenio": {"files": {"entries": {"b.csv": ZENODO | {"links": {"self": PAGE, "content": URL}}}}},
    "deposit": [{"filename": "b.csv", "filesize": 4, "checksum": MD5, "links": {"self": PAGE, "download": URL}}],
    "figshare": {"url": PAGE, "files": [FIGSHARE]},
    "ckan": {"help": PAGE, "success": True, "result": {"url": PAGE, "resources": [CKAN]}},
    "github": {"url": PAGE, "tag_name": "v1", "author": {"url": PAGE}, "assets": [ASSET]},
}
WHOLE = (URL, "b.csv", 4, SUM, ())
MIRRORED = (URL, "b.csv", 4, SUM, (MIRROR,))
FORMS = {name: (json.dumps(document, indent=1), WHOLE) for name, document in DOCUMENTS.items()} | {
    "frictionless": (
        json.dumps({"sources": [{"path": PAGE}], "resources": [{"name": "b", "path": URL, "bytes": 4, "hash": MD5}]}),
        (URL, "a.csv", 4, SUM, ()),
    ),
    "metalink 4": (
        f'<?xml version="1.0"?>\n<metalink xmlns="urn:ietf:params:xml:ns:metalink">\n<file name="b.csv"><size>4</size>'
        f'<hash type="md5">{MD5}</hash><pieces type="md5"><hash>{OTHER}</hash></pieces>\n<url>ftp://h/a</url>'
        f'<url priority="2">{MIRROR}</url><url priority="1">\n{URL}\n</url></file></metalink>',
        MIRRORED,
    ),
    "metalink 3": (
        f'<metalink version="3.0"><files><file name="b.csv"><publisher><url>{PAGE}</url></publisher><size>4</size>\n'
        f'<verification><hash type="md5">{MD5}</hash></verification><resources><url preference="9">{MIRROR}</url>'
        f'<url type="bittorrent">{PAGE}</url><url preference="90">{URL}</url></resources></file></files></metalink>',
        MIRRORED,
    ),
    "internet archive": (
        f'<files>\n<file name="a.csv" source="original"><size>4</size><md5>{MD5}</md5><crc32>0</crc32></file></files>',
        (URL, "a.csv", 4, SUM, ()),
    ),
    "aria2": (
        f"{URL}\t{MIRROR}\n  dir=d\n\tout=b.csv\n split=4\n checksum=md5={MD5}\n",
        (URL, "d/b.csv", None, SUM, (MIRROR,)),
    ),
    "curl": (f"-L\noutput = \"b '1'.csv\"\n--url {URL}\n", (URL, "b '1'.csv", None, None, ())),
    "bagit": (f"{URL} 4 data/50%25 b.csv\n", (URL, "data/50% b.csv", 4, None, ())),
    "hashdeep": (
        f"%%%% HASHDEEP-1.0\n%%%% size,md5,filename\n## Invoked from: /set\n##\n4,{MD5},/set/a,b.csv\n",
        ("https://example.com/f/a%2Cb.csv", "a,b.csv", 4, SUM, ()),
    ),
    "storage transfer": (f"TsvHttpData-1.0\n{URL}\t4\t{BASE64}\n", (URL, "a.csv", 4, SUM, ())),
}
SAVED = {
    "clean": str.encode,
    "windows": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "bom and remark": lambda text: f"# ours\n\n{text}".encode("utf-8-sig"),
    "gzip": lambda text: gzip.compress(text[:3].encode()) + gzip.compress(text[3:].encode()),
    "bz2": lambda text: bz2.compress(text.encode()),
    "xz": lambda text: lzma.compress(text.encode(), preset=0),
}


@pytest.fixture
def read(tmp_path):
    def read(content):
        content = json.dumps(content) if isinstance(content, dict | list) else content
        (tmp_path / "list").write_bytes(content.encode() if isinstance(content, str) else content)
        return read_manifest(tmp_path / "list", base_url="https://example.com/f/")

    return read


@pytest.mark.parametrize("form", FORMS)
def test_each_format_gives_its_file_and_never_its_page(read, form):
    content, expected = FORMS[form]
    for save in SAVED.values():
        assert [(one.url, one.path, one.size, one.checksum, one.mirrors) for one in read(save(content))] == [expected]


def test_a_description_may_hold_much_besides_its_files(read):
    document = {"url": PAGE, "recordSet": [{"field": ["x" * 100] * 2000}], "distribution": [CROISSANT]}
    assert [one.url for one in read(document)] == [URL]


def test_an_object_may_still_list_its_files_as_sources(read):
    names = [f"f{number}" for number in range(2500)]
    assert [one.path for one in read({"sources": names})] == names


def test_the_archives_list_is_not_checked_against_its_own_entry(read):
    xml = f'<files><file name="x_files.xml"><md5>{MD5}</md5></file></files>'
    for content in (xml, {"files": [{"name": "x_files.xml", "source": "original", "md5": MD5}]}):
        assert [(one.path, one.checksum) for one in read(content)] == [("x_files.xml", None)]


async def test_a_data_package_finds_its_files_beside_it(tmp_path):
    (tmp_path / "set/data").mkdir(parents=True)
    (tmp_path / "set/data/a.csv").write_bytes(b"a,b\n")
    (tmp_path / "set/package.json").write_text(json.dumps({"resources": [{"path": "data/a.csv", "bytes": 4}]}))
    await ingest(await run_in_thread(read_manifest, tmp_path / "set/package.json"), tmp_path / "out")
    assert contents(tmp_path / "out") == {"data/a.csv": b"a,b\n"}


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ({"@type": "sc:Dataset", "url": PAGE}, "description with no list of files"),
        ({"url": PAGE, "tag_name": "v1", "assets": []}, "a GitHub release"),
        ([DOCUMENTS["github"]], "this entry is a GitHub release"),
        ([{"url": PAGE, "url_public_api": PAGE}], "a figshare record"),
        ({"url": PAGE, "doi": "10.1/x"}, "looks like a dataset's description"),
        ({"url": PAGE, "downloads": [{"href": URL}]}, "looks like a dataset's description"),
        ({"stac_version": "1.0.0", "assets": {"a": {"href": URL}}}, "STAC"),
        ({"data": {"latestVersion": {"files": []}}}, "Dataverse"),
        ({"distribution": [{"contentUrl": PAGE, "encodingFormat": "git+https"}]}, "Git repository"),
        ({"resources": [{"path": "../a"}]}, "'..'"),
        ('<metalink><file name="../a"><url>http://h/a</url></file></metalink>', "'..'"),
        ('<metalink><file name="a"><url>file:///a</url></file></metalink>', "no http or https URL"),
        ('<metalink><file name="a"><url>http://h/a</url></file>', "not valid XML"),
        ('<?xml version="1.0"?><urlset/>', "a sitemap"),
        (f"#!/bin/sh\nwget -c {URL}", "a shell script"),
        (f"resources:\n- path: {URL}", "YAML"),
        (f'url = "{URL}"\ndata = "a=b"', "changes what is asked for"),
        ('url = "https://example.com/[1-9]"', "not expanded"),
        (f"{URL}\n" * 40 + " out=b", "aria2 option"),
        (b"d8:announce", "a torrent"),
        (gzip.compress(b"a\nb\n")[:-3], "cut short"),
        (gzip.compress(gzip.compress(b"a")), "compressed twice"),
        (gzip.compress(b'{"version": 2, "shards": [{"raw_data": {"basename": "a", "bytes": 1}}]}'), "compressed MDS"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 40 else "",
)
def test_what_is_not_read_is_refused_by_name(read, content, cause):
    with pytest.raises(ManifestError) as caught:
        read(content)
    assert cause in str(caught.value)


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (f"url,etag\n{URL},{MD5}", "'etag' is not used"),
        ([{"url": URL, "contentHash": MD5}] * 2, "'contentHash' is not used"),
        ({"distribution": [{"contentUrl": URL, "sha256": "main"}]}, "not a checksum"),
        ({"resources": [{"url": URL}, {"name": "Home", "url": PAGE, "format": "HTML"}]}, "'Home' is left out"),
        ({"files": [FIGSHARE, FIGSHARE | {"is_link_only": True}]}, "a link to another site"),
        (f"{URL}\n header=Cookie: hunter2", "'header' is ignored"),
    ],
)
def test_what_is_not_used_gives_one_warning(read, content, said):
    with pytest.warns(UserWarning, match=said) as caught:
        assert [one.url for one in read(content)] == [URL]
    assert len(caught) == 1 and "hunter2" not in str(caught[0].message)


@pytest.mark.parametrize("labels", ["hashtags,geohash,shape", "md5,crc32,hash_type"])
def test_other_columns_give_no_warning(read, labels):
    with warnings.catch_warnings(action="error"):
        assert len(read(f"url,{labels}\n{URL},{MD5},1,2")) == 1


LAUGHS = "".join(f'<!ENTITY e{n + 1} "{f"&e{n};" * 10}">' for n in range(12))
BOMBS = {
    "entities": (lambda: f'<!DOCTYPE files [<!ENTITY e0 "ha">{LAUGHS}]><files>&e12;</files>'.encode(), "DOCTYPE"),
    "outside entity": (lambda: b'<!DOCTYPE files [<!ENTITY e SYSTEM "list">]><files>&e;</files>', "DOCTYPE"),
    "depth": (lambda: b"<files>" + b"<a>" * 10**6, "too deeply"),
    "tag": (lambda: b'<files a="' + b"x" * 2**24, "longer than"),
    "names": (lambda: b"<files>" + b"".join(b"<a%d/>" % number for number in range(10**4)), "too many"),
    "json depth": (lambda: b'{"a":' * 10**5, "nested|64 KiB"),
    "one line": (lambda: gzip.compress(b"x" * 2**20) * 1000, "64 KiB"),
    "blanks": (lambda: bz2.compress((b" " * 9999 + b"\n") * 200) * 30, "expands"),
}


@pytest.mark.parametrize("bomb", BOMBS)
def test_a_bomb_is_refused_in_little_memory(read, bomb):
    make, cause = BOMBS[bomb]
    content = make()
    tracemalloc.start()
    try:
        with pytest.raises(ManifestError, match=cause):
            read(content)
        assert tracemalloc.get_traced_memory()[1] < 48 << 20
    finally:
        tracemalloc.stop()


def damaged_bytes(rng):
    bits = [*"\"'\\{}[]<>/&=,:\t\n\0 #%", "<file>", "</file>", "&#0;", "<![CDATA[", "next\n", "out=", "\\ud800", "²"]
    data = bytearray(rng.choice([str.encode] * 12 + list(SAVED.values()))(rng.choice(list(FORMS.values()))[0]))
    for _ in range(rng.randint(1, 3)):
        at = rng.randrange(len(data) + 1)
        data[at : at + rng.choice([0, 0, 1, 5, 40])] = rng.choice([rng.choice(bits).encode(), b"", rng.randbytes(2)])
    return bytes(data)


def damaged_value(rng, value):
    if rng.random() < 0.1:
        return rng.choice([None, True, -1, 1e99, "", "\ud800", "http://[", [], [None], [[]], {}, {"a": {}}, ASSET])
    if isinstance(value, dict):
        return {key: damaged_value(rng, inner) for key, inner in value.items() if rng.random() > 0.05}
    return [damaged_value(rng, inner) for inner in value] if isinstance(value, list) else value


@pytest.mark.filterwarnings("ignore:.*list. :UserWarning")
@pytest.mark.slow
def test_damaged_input_gives_sources_or_a_manifest_error(read, seed=13, rounds=1200):
    rng, outcomes = random.Random(seed), set()
    documents = [*DOCUMENTS.values(), json.loads(FORMS["frictionless"][0])]
    for _ in range(rounds):
        for content in (damaged_bytes(rng), json.dumps(damaged_value(rng, rng.choice(documents)))):
            try:
                outcomes.add(bool(read(content)))
            except ManifestError as error:
                assert "list, line " in str(error)
                outcomes.add("refused")
    assert outcomes == {True, "refused"}


SPDX = {"spdx:algorithm": {"@id": "spdx:checksumAlgorithm_md5"}, "spdx:checksumValue": MD5}


@pytest.mark.parametrize(
    "content",
    [
        f"url,file_md5\n{URL},{MD5}",
        f"URL;MD5 (hex)\n{URL};{MD5}",
        f"sample\tBAM\tBAM_MD5\nx\t{URL}\t{MD5}",
        f"{URL}\t48\t{MD5}\t\t",
        f'"{URL}","48","{MD5}","a b.csv"',
        f"image_url,image_md5\n{URL},{MD5}",
        [{"url": URL, "fileChecksum": MD5}],
        {"dcat:distribution": [{"dcat:downloadURL": {"@id": URL}, "spdx:checksum": SPDX}]},
        [{"accessURL": PAGE, "downloadURL": [URL], "checksum": SPDX}],
    ],
)
def test_a_checksum_under_another_name_is_used(read, content):
    assert [(one.url, one.checksum) for one in read(content)] == [(URL, f"md5:{MD5}")]


@pytest.mark.parametrize(("gap", "name"), [("\t", "dev.json"), (" ", None)])
def test_the_checksums_of_tensorflow_datasets_are_read(read, gap, name):
    (one,) = read(gap.join(filter(None, [URL, "48", "5a" * 32, name])))
    assert (one.url, one.size, one.checksum) == (URL, 48, "sha256:" + "5a" * 32)
    assert name is None or one.path == name


@pytest.mark.parametrize(
    "content",
    [
        f"BAM\tBAM_MD5\tBAI\tBAI_MD5\n{URL}\t{MD5}\t{URL}.bai\t{MD5}",
        f"title,homepage\nx,{URL}",
        f"a cat\t{URL}\na dog\t{URL}2",
        f"{URL}\tlabel\t{MD5}",
        f"{URL}\t48\ta.csv\tlabel",
        f"{URL}\t48\t{MD5}\ta.csv\tlabel",
    ],
)
def test_an_ambiguous_table_is_refused_with_the_names_to_use(read, content):
    with pytest.raises(ManifestError, match=r"line 1: .*call the column to fetch url"):
        read(content)


def test_a_title_is_no_row_and_a_query_is_no_columns(read):
    with pytest.raises(ManifestError, match=r"line 1: .*remark"):
        read(f"Our files\n{URL},48,{MD5}")
    assert [one.url for one in read(f"{URL}?ids=1,48,{MD5}")] == [f"{URL}?ids=1,48,{MD5}"]
