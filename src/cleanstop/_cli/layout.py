"""How a folder was fetched, which ``verify`` need not be told: where the files went, and what they became."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Container, Sequence
from urllib.parse import unquote

from .._core.urls import scheme_of
from .._formats.manifests.entries import Entry, Output
from .._formats.manifests.stored import output_of
from .._formats.names import SUFFIX_OF_CODEC, safe_name
from .._transfer.destination import provenance
from .._transfer.planning import names
from .._transfer.planning.items import Item
from .._transfer.settings import Steps

_WAYS = [
    Steps(decompress=True),
    Steps(extract=True),
    Steps(decompress=True, extract=True),
    *(Steps.pick({"decompress": both, "compress": codec}) for both in (False, True) for codec in SUFFIX_OF_CODEC),
]


def made_of(folder: str, name: str, taken: Container[str | None] = ()) -> Output | None:
    """What a fetch made of the source ``name``, by the records. Names that are ``taken`` belong to other sources."""
    if os.path.isfile(os.path.join(folder, name)):
        return None
    for steps in _WAYS:
        shape = steps.shape(name)
        path = os.path.join(folder, shape.name)
        if shape.sniff and os.path.isdir(path):
            shape = shape._replace(archive="any")
        made = output_of(shape)
        if made is None or (made.name != name and made.name in taken) or not os.path.exists(path):
            continue
        record = provenance.read(path)
        if record is not None and record.steps and os.path.isdir(path) == bool(shape.archive):
            return made
    return None


def placed(folder: str, files: Sequence[tuple[Entry, Item]]) -> list[str | None]:
    """The files' names, with as much of their URLs' paths as ``--base-url`` or ``--keep-paths`` must have kept.

    One choice holds for all, so that a missing file cannot be taken for its namesake in another folder.
    """

    def is_there(name: str | None) -> bool:
        return name is not None and (os.path.isfile(os.path.join(folder, name)) or bool(made_of(folder, name)))

    usual = [item.name for _, item in files]
    paths = [_whole_path(entry, item) for entry, item in files]
    if all(is_there(name) for name, path in zip(usual, paths, strict=True) if path):
        return usual
    votes = Counter(base for path in paths if path for base in _folders_of(path) if is_there(path[len(base) :]))
    if not votes:
        return usual
    base = max(votes, key=votes.__getitem__)
    other = [_below(base, path) if path else name for name, path in zip(usual, paths, strict=True)]
    if len(set(other)) < len(set(usual)):  # no fetch gives two files one name
        return usual
    return max(usual, other, key=lambda choice: sum(map(is_there, choice)))


def _whole_path(entry: Entry, item: Item) -> str | None:
    """None if the file's name does not come from its URL."""
    if entry.path is not None or item.name is None:
        return None
    path = names.split(item.source.url)[1].lstrip("/")
    try:
        return safe_name(unquote(path) if scheme_of(item.source.url) in ("http", "https") else path)
    except ValueError:
        return None


def _folders_of(path: str) -> list[str]:
    return ["", *(path[: at + 1] for at, character in enumerate(path) if character == "/")]


def _below(base: str, path: str) -> str:
    return path.removeprefix(base) if path.startswith(base) else path.rpartition("/")[2]
