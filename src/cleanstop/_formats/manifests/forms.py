"""Which form a manifest has, from its first lines."""

from __future__ import annotations

from collections.abc import Iterator

from ..._core.errors import ManifestError
from . import documents, lists, tables
from .entries import Entry
from .text import Text, is_comment


def entries(text: Text) -> Iterator[Entry]:
    """A parser may raise ``ValueError`` for the line that it has reached."""
    first = next((line for _, line in text.head if not is_comment(line)), "")
    try:
        if documents.START.match(first):
            yield from documents.entries(text)
        elif header := tables.find_header(text):
            yield from tables.entries(text, header)
        else:
            yield from lists.entries(text)
    except ManifestError:
        raise
    except ValueError as error:
        raise text.error(error) from None
