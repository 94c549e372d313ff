import bz2
import gzip
import lzma
import sys
import zlib
from contextlib import suppress

import brotli
import cramjam
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.ingestion import noise

from cleanstop._formats import codecs
from cleanstop._formats.codecs import DecodeError, Decoder, codec_of

MIB = 1 << 20
FORMS = {
    "gzip": gzip.compress,
    "deflate": zlib.compress,
    "deflate bare": lambda data: zlib.compress(data, wbits=-15),
    "bz2": bz2.compress,
    "xz": lambda data: lzma.compress(data, preset=0),
    "zstd": lambda data: bytes(cramjam.zstd.compress(data)),
    "brotli": lambda data: brotli.compress(data, quality=4),
    "snappy": lambda data: bytes(cramjam.snappy.compress(data)),
    "snappy raw": lambda data: bytes(cramjam.snappy.compress_raw(data)),
}
WITH_MAGIC = ["gzip", "bz2", "xz", "zstd", "snappy"]
TEXT = b"a line of text\n" * 20 + noise(100)


def pieces(form, data, step=MIB):
    decoder = Decoder(form.split()[0])
    for start in [*range(0, len(data), step), len(data)]:
        decoder.feed(data[start : start + step])
        yield from iter(decoder.read, b"")


def decode(form, data, step=MIB):
    return b"".join(pieces(form, data, step))


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("size", "step"), [(1, 1), (300, 1), (300, 7), (200_000, 4099), (200_000, MIB)])
def test_the_result_does_not_depend_on_how_the_input_is_split(form, size, step):
    content = noise(size // 2) + b"x" * (size - size // 2)
    assert decode(form, FORMS[form](content), step) == content


@pytest.mark.parametrize("form", [form for form in FORMS if form != "snappy"])
def test_empty_content_is_valid(form):
    assert decode(form, FORMS[form](b"")) == b""


@pytest.mark.parametrize("form", WITH_MAGIC)
@pytest.mark.parametrize("step", [1, MIB])
def test_every_member_is_read(form, step):
    data = b"".join(map(FORMS[form], [TEXT, b"", b"last"]))
    assert codec_of(data) == form
    assert decode(form, data, step) == TEXT + b"last"


@pytest.mark.parametrize(
    ("form", "filler"),
    [("zstd", b"\x50\x2a\x4d\x18\2\0\0\0ab"), ("snappy", b"\xfe\2\0\0ab"), ("xz", bytes(8)), ("gzip", bytes(5))],
)
def test_padding_and_skippable_frames_are_passed_over(form, filler):
    assert decode(form, (FORMS[form](TEXT) + filler) * 2, 3) == TEXT * 2


@pytest.mark.parametrize("form", FORMS)
def test_a_stream_cut_anywhere_but_between_members_is_an_error(form):
    member = FORMS[form](TEXT)
    data = member * 2 if form in WITH_MAGIC else member
    accepted = []
    for size in range(len(data) + 1):
        with suppress(DecodeError):
            decode(form, data[:size])
            accepted.append(size)
    frames = {10, len(member) + 10} if form == "snappy" else set()
    assert set(accepted) == {len(member), len(data)} | frames


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("step", [1, MIB])
def test_garbage_after_the_end_is_an_error(form, step):
    with pytest.raises(DecodeError):
        decode(form, FORMS[form](TEXT) + b"<html>not found</html>", step)


@pytest.mark.parametrize("form", ["gzip", "deflate", "bz2", "xz", "snappy"])
def test_a_changed_byte_fails_the_codecs_checksum(form):
    data = bytearray(FORMS[form](noise(1000)))
    data[500] ^= 1
    with pytest.raises(DecodeError, match="not valid"):
        decode(form, bytes(data))


@pytest.mark.parametrize("form", FORMS)
def test_what_inflates_hugely_comes_in_bounded_pieces(form):
    sizes = [len(piece) for piece in pieces(form, FORMS[form](bytes(16 * MIB)))]
    assert sum(sizes) == 16 * MIB
    assert max(sizes) <= 2 * MIB


def test_a_raw_snappy_block_past_the_limit_is_refused_from_its_first_bytes():
    decoder = Decoder("snappy")
    decoder.feed(b"\xff\xff\xff\xff\x0f" + bytes(20))
    with pytest.raises(DecodeError, match=r"limit is 256.*framed format"):
        decoder.read()


def test_the_limit_is_not_for_framed_snappy(monkeypatch):
    monkeypatch.setattr(codecs, "RAW_SNAPPY_LIMIT", 10)
    assert decode("snappy", FORMS["snappy"](TEXT), 1) == TEXT


def test_hadoops_snappy_is_named_as_not_read():
    block = FORMS["snappy raw"](TEXT)
    with pytest.raises(DecodeError, match="Hadoop"):
        decode("snappy", len(TEXT).to_bytes(4, "big") + len(block).to_bytes(4, "big") + block)


@pytest.mark.parametrize("form", ["zstd", "brotli", "snappy"])
def test_a_missing_library_gives_the_install_command(form, monkeypatch):
    for module in ("backports.zstd", "compression.zstd", "brotli", "cramjam"):
        monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ImportError, match=r"pip install 'cleanstop\[codecs\]'"):
        decode(form, FORMS[form](TEXT))


@pytest.mark.parametrize("form", FORMS)
@given(keep=st.integers(0, 40), tail=st.binary(max_size=60))
def test_arbitrary_input_gives_one_outcome_however_it_is_split(form, keep, tail):
    def outcome(step):
        with suppress(DecodeError):
            return decode(form, FORMS[form](TEXT)[:keep] + tail, step)

    assert outcome(1) == outcome(MIB)
