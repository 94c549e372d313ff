"""Which form a manifest has, from its first lines."""

from __future__ import annotations

import re
from collections.abc import Iterator

from . import lists, tables
from .entries import Entry
from .text import Text, is_comment

_JSON = re.compile(r"""\s*(?:\{\s*+(?:["'}]|$)|\[\s*+(?:[\[{"'\]]|$))""")


def is_json(text: Text) -> bool:
    return _JSON.match(next((line for _, line in text.head if not is_comment(line)), "")) is not None


def entries(text: Text) -> Iterator[Entry]:
    """A parser may raise ``ValueError`` for the line that it has reached."""
    if is_json(text):
        from . import documents

        return documents.entries(text)
    header = tables.find_header(text)
    return tables.entries(text, header) if header else lists.entries(text)
