"""Each fast path gives what the general path gives, errors included."""

import copy
import dataclasses
import email.utils
import io
import pickle
import re
from datetime import UTC, datetime
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cleanstop import ManifestError, Source
from cleanstop._core.redact import redact
from cleanstop._formats import checksums
from cleanstop._formats import names as safe_names
from cleanstop._formats.manifests import lists
from cleanstop._retry.backoff import parse_http_date
from cleanstop._transfer.planning import manifest as reader
from cleanstop._transfer.planning import names
from cleanstop._transfer.planning.items import SourceExpander
from cleanstop._transfer.planning.names import PlainUrls
from cleanstop._transfer.settings import Choice, Steps

NEVER = re.compile("(?!)")
thorough = settings(max_examples=300, deadline=None, derandomize=True, database=None)


def mostly(usual, odd):
    return st.sampled_from([*usual * (1 + 5 * len(odd) // len(usual)), *odd])


def joined(*parts):
    return st.tuples(*parts).map("".join)


ODD = ["", ".", "..", ".a", "a.", "CON", "nul.txt", "com1-x", "a b", "%41", "%2F", "é", "{1..2}", "a:b", "a\\b", "a;b"]
NAMES = st.lists(mostly(["a", "v1", "b.gz"], [*ODD, "Total", "url", "x" * 255, "x" * 256]), min_size=1, max_size=3)
NAMES = NAMES.map("/".join)
ORIGINS = mostly(
    ["http://h", "https://h:8080"],
    ["http://H", "HTTP://h", "http://u:p@h", "http://h:0", "http://h:65536", "http://[::1]", "http://", "s3://h"],
)
QUERIES = mostly(["", "", "?s=1"], ["?", "#f", "?a/b", "?x={1..2}", "?a@b"])
URLS = joined(ORIGINS, mostly(["/", "/v1/"], ["", "//", "/v1/../"]), NAMES, QUERIES) | NAMES
BASES = st.none() | joined(ORIGINS, mostly(["", "/v1", "/v1/"], ["//", "/v1//", "/./", "/%41"]), QUERIES)
SUMS = mostly(["a" * 64, "sha256:" + "b" * 64], ["", "NA", "A" * 64, "a" * 32, "md5:" + "a" * 32, "a" * 63, "g" * 64])
CELLS = {
    "url": URLS,
    "path": NAMES,
    "name": NAMES,
    "size": mostly(["0", "12", ""], ["007", "1.0", "-1", " 1", "NA", "1" * 21, "\u0661"]),
    "sha256": SUMS,
    "checksum": SUMS,
    "md5": mostly(["a" * 32], ["", "a" * 64]),
    "mirrors": mostly([""], ["http://m/a"]),
    "note": mostly(["x", ""], ["#", "// x", '"a,b"', '"', "a,b", " ", "a\tb"]),
}


@st.composite
def manifests(draw):
    labels = draw(st.lists(st.sampled_from(list(CELLS)), max_size=4, unique=True))
    labels = draw(st.permutations(sorted({*labels, draw(mostly(["url"], ["path", "name"]))})))
    rows = draw(st.lists(st.tuples(*map(CELLS.get, labels)) | st.just(labels), min_size=1, max_size=4))
    return "\n".join(map(draw(st.sampled_from(",\t;|")).join, [labels, *rows]))


def outcome(function, *arguments):
    try:
        return function(*arguments)
    except (ValueError, ManifestError) as error:
        return str(error)


def planned(sources, **options):
    items, later = SourceExpander(Choice.pick(options), Steps.pick(options)).up_front(sources)
    return [(*item._replace(error=str(item.error)), str(item.source)) for item in items], later


@thorough
@given(NAMES)
def test_a_plain_name_is_safe_as_it_is(name):
    fast = outcome(safe_names.safe_name, name)
    with mock.patch.object(safe_names, "PLAIN_NAME", NEVER):
        assert outcome(safe_names.safe_name, name) == fast


@thorough
@given(SUMS)
def test_a_checksum_in_normal_form_is_parsed_as_any_other(text):
    fast = outcome(checksums.parse, text)
    with mock.patch.object(checksums, "_NORMAL", NEVER):
        assert outcome(checksums.parse, text) == fast


@thorough
@given(st.datetimes(datetime(1900, 1, 1), timezones=st.just(UTC)))
def test_the_usual_form_of_date_is_read_as_any_other(moment):
    text = email.utils.format_datetime(moment, usegmt=True)
    assert parse_http_date(text) == parse_http_date(text.replace("GMT", "+0000"))


@thorough
@given(URLS, st.none() | NAMES, BASES)
def test_a_plain_url_is_resolved_named_and_shown_as_any_other(url, path, base):
    if found := PlainUrls(base).locate(url, path):
        source = names.resolve(Source(url, path), base)
        assert found == (source.url, names.name_of(source, base))
        assert "?" in source.url or redact(source.url) == source.url


@thorough
@given(st.lists(URLS.filter(lambda url: "://" in url), max_size=4), BASES, BASES, st.booleans())
@pytest.mark.slow
def test_a_list_is_planned_alike_and_so_are_its_sources_in_another_run(urls, base, next_base, decompress):
    def twice():
        first = planned(urls * 2, base_url=base, decompress=decompress)
        return first, planned([item[0] for item in first[0]], base_url=next_base)

    fast = twice()
    with mock.patch.object(SourceExpander, "plain_item", lambda *_: None):
        assert twice() == fast


@thorough
@given(manifests(), BASES)
@pytest.mark.slow
def test_a_manifest_is_read_alike(content, base):
    def read():
        return [(entry.line, source) for entry, source in reader.read("list", base, io.BytesIO(content.encode()))]

    fast = outcome(read)
    with (
        mock.patch.object(PlainUrls, "locate", lambda *_: None),
        mock.patch.object(lists, "_ONE_WORD", NEVER),
        mock.patch.object(lists, "ordinary_row", lambda *_: None),
    ):
        assert outcome(read) == fast


def test_a_source_from_the_fast_path_is_a_frozen_dataclass_that_pickles():
    source = SourceExpander(Choice()).plain_item("http://h/a").source
    assert type(source) is Source
    assert pickle.dumps(source) == pickle.dumps(Source(source.url))
    assert source == copy.copy(source) == pickle.loads(pickle.dumps(source)) == Source("http://h/a")
    with pytest.raises(dataclasses.FrozenInstanceError):
        source.url = "other"
