"""`lines` with an encoding."""

import pytest

from cleanstop import lines

TEXT = ["Größe \u0a0a\u010a\r\n", "\n", "\U0001f600 end"]  # in UTF-16, these hold the byte of a newline


def cut(data, size):
    return [data[start : start + size] for start in range(0, len(data), size)]


@pytest.mark.parametrize("size", [1, 3, 1000])
@pytest.mark.parametrize(
    ("saved", "given"), [("utf-16",) * 2, ("utf-32",) * 2, ("utf-8-sig", "utf-8"), ("gb18030",) * 2]
)
def test_text_comes_in_its_lines_however_it_is_cut(saved, given, size):
    assert list(lines(cut("".join(TEXT).encode(saved), size), encoding=given)) == TEXT


@pytest.mark.parametrize("size", [1, 1000])
def test_utf_16_needs_the_option(size):
    with pytest.raises(ValueError, match="encoding="):
        next(lines(cut("".join(TEXT).encode("utf-16"), size)))


def test_no_line_follows_a_chunk_that_cannot_be_decoded():
    text = lines([b"a\n", b"b\n\xff\n", b"c\n"], encoding="utf-8")
    assert next(text) == "a\n"
    for _ in range(2):
        with pytest.raises(UnicodeDecodeError):
            next(text)


def test_text_that_ends_inside_a_character_is_an_error():
    with pytest.raises(UnicodeDecodeError):
        list(lines([b"a\n\xc3"], encoding="utf-8"))
