"""Which form a manifest has, from its first lines."""

from __future__ import annotations

import re
from collections.abc import Iterator

from . import lists
from .entries import Entry
from .text import Text, is_comment

_JSON = re.compile(r"""\s*(?:\{\s*+(?:["'}]|$)|\[\s*+(?:[\[{"'\]]|$))""")


def is_json(text: Text) -> bool:
    return _JSON.match(next((line for _, line in text.head if not is_comment(line)), "")) is not None


def entries(text: Text) -> Iterator[Entry]:
    """A parser may raise ``ValueError`` for the line that it has reached."""
    # The rarer parsers are imported on demand, to keep the start of a run short.
    if is_json(text):
        from . import documents

        return documents.entries(text)
    first = next((line.strip() for _, line in text.head if not is_comment(line)), "")
    if re.match(r"(?i)<(?:!doctype\s+html|html)", first):
        raise text.error("it is a web page (HTML), not a list of sources; find the direct link, or send credentials")
    if re.match(r"<(?:[?!]|[\w:.-]+(?:[\s>]|/>|$))", first):
        from . import markup

        return markup.entries(text)
    header = None if first.startswith("%%%% ") else lists.find_header(text)
    if header:
        return lists.table_entries(text, header)
    if lists.is_sized_list(text):
        return lists.list_entries(text)
    from . import downloaders

    return (downloaders.parser_for(text) or lists.list_entries)(text)
