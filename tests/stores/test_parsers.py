"""Whatever the input, a parser gives a result or one of our own errors."""

from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cleanstop import SourceError
from cleanstop._core import units
from cleanstop._core.redact import redact, scrub
from cleanstop._stores.base import RestartDownload, TransientError, Wanted
from cleanstop._stores.encoding import codings
from cleanstop._stores.http import rules
from cleanstop._stores.http.engines.base import Response
from cleanstop._stores.http.url import HttpUrl
from cleanstop._stores.registry import Access, Stores

many = settings(max_examples=300)


def text_of(*words):
    pieces = st.sampled_from([*words, "0", "9", "10", "9" * 30, "9" * 5000, "٣", "²", " ", "\0", "\udc80"])
    return st.lists(pieces | st.text(max_size=2), max_size=8).map("".join)


NAMES = ["Content-Range", "Content-Length", "Content-Encoding", "ETag", "Last-Modified", "Date", "Retry-After"]
VALUES = text_of("bytes ", "0-9/10", "*/", "-", "/", ",", '"', "W/", "gzip", "Wed, 01 Jan ", " 00:00:00 ", "GMT", "+")


@many
@given(st.sampled_from([200, 206, 416, 503, 999]), st.lists(st.tuples(st.sampled_from(NAMES), VALUES)), st.booleans())
@pytest.mark.slow
def test_any_headers(status, fields, ranged):
    response = Response(None, status, fields)
    headers = response.headers
    version = rules.version_of(headers, None)
    assert version.proof is None or (version.proof.isascii() and not version.proof.startswith("W/"))
    assert all(codings(headers.get("content-encoding", "")))
    with suppress(SourceError, TransientError, RestartDownload):
        start, end, total = rules.place("f", status, headers, response.length, ranged=ranged)
        bounds = [bound for bound in (0, start, end, total) if bound is not None]
        assert bounds == sorted(bounds)


@many
@given(st.sampled_from(["http://", "HTTPS://", "file:/", ""]), text_of(*"/:@?#=&%[].é℀\ud800", "::1", "xn--", "a"))
def test_any_location(scheme, rest):
    assert "hunter2" not in redact(f"http://me:hunter2@host/?sig=hunter2&{rest}")
    assert isinstance(scrub(scheme + rest), str)
    with suppress(SourceError):
        if Stores(Access()).at(scheme + rest).reader(scheme + rest, Wanted("f")).host:
            url = HttpUrl(scheme + rest)
            assert url.text.isascii() and HttpUrl(url.text).origin == url.origin


@many
@given(text_of(".", "k", "MiB", "GB", "e", "-", "_", "inf"))
def test_any_size(text):
    try:
        assert units.size(text, "quota") >= 0
    except ValueError as error:
        assert str(error).startswith("quota must be")


@pytest.mark.parametrize(
    ("location", "shown"),
    [
        ("https://me:p@ss@host/a?x=1&y=2#z", "https://host/a?x=***&y=***"),
        ("https://me:p/s?s@host/a", "https://host/a"),
        ("https://host/a?dG9rZW4=", "https://host/a?***"),
        ("https://host:8443/a@1/b", "https://host:8443/a@1/b"),
        ("https://[::1]:8443/a@1/b", "https://[::1]:8443/a@1/b"),
        ("folder/what?.txt", "folder/what?.txt"),
    ],
)
def test_a_location_is_shown_whole_but_for_its_secrets(location, shown):
    assert redact(location) == shown


def test_port_zero_is_not_taken_for_the_default():
    with pytest.raises(ValueError, match="port"):
        HttpUrl("http://127.0.0.1:0/")
