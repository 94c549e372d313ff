"""``ls``: the files that sources stand for, with their sizes."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable, Iterator
from functools import partial

from ..._core.errors import SourceError
from ..._core.portal import run_blocking
from ..._core.units import format_size, plural
from ..._core.urls import local_path, scheme_of
from ..._stores.buckets.buckets import SCHEMES
from ..._transfer.planning import braces, globs, names
from ..._transfer.planning.items import Item, SourceExpander, is_local_source, needs_listing
from ..._transfer.planning.selection import Selection
from ..._transfer.session import with_session
from ..._transfer.source import Source
from ..parsing.parts import Parts
from ..printing import output
from .preview import absence, beneath


def show_contents(sources: list[Source], typed: int, parts: Parts, *, as_json: bool, quiet: bool) -> int:
    """The first ``typed`` sources are arguments. The rest are a manifest's, whose word is taken for each file."""
    files = failed = unsized = total = 0
    for item in _all_files(sources, typed, parts):
        shown = str(item.source)
        if item.error is not None:
            failed += 1
            output.complain(item.error, shown)
            continue
        files, unsized, total = files + 1, unsized + (item.size is None), total + (item.size or 0)
        if as_json:
            output.emit(json.dumps({"source": shown, "size": item.size, "checksum": item.source.checksum}))
        else:
            output.emit(f"{'-' if item.size is None else item.size:>12}  {shown}")
    if not quiet and (files or not failed):
        amount = f" ({'at least ' if unsized else ''}{format_size(total)})" if total else ""
        output.say(f"{plural(files, 'file')}{amount}.")
    return 1 if failed else 0


def _all_files(sources: list[Source], typed: int, parts: Parts) -> Iterator[Item]:
    selection = Selection(parts.choice)
    for number, given in enumerate(sources):
        yield from _files(given, parts, selection, ask=number < typed)
    if failure := selection.failure():
        yield Item(failure[0], None, failure[1])


def _taken(source: Source, parts: Parts, selection: Selection) -> bool:
    if not selection.active:
        return True
    try:
        return selection.takes(names.name_of(source, parts.choice.base_url), source)
    except SourceError:
        return selection.takes(names.own_name(source), source)


def _files(given: Source, parts: Parts, selection: Selection, *, ask: bool) -> Iterable[Item]:
    expander = SourceExpander(
        parts.choice, parts.steps, lambda: "", selection
    )  # a new one, since names cannot clash in a list
    source = expander.resolve(given)
    if needs_listing(source):
        return beneath(source, expander, parts)
    if is_local_source(source) and globs.local_glob(source):
        return expander.items(source)
    if braces.is_range(source):
        return (Item(each, None, None, each.size) for each in braces.expand(source) if _taken(each, parts, selection))
    if is_local_source(source) and (ask or os.path.exists(local_path(source.url))):
        return [Item(source, None, error)] if (error := absence(source)) else expander.items(source)
    if not ask:
        return [Item(source, None, None, source.size)] if _taken(source, parts, selection) else []
    try:
        size = run_blocking(partial(with_session, parts.session, lambda session: session.stat(source))).size
        return [Item(source, None, None, size)] if _taken(source, parts, selection) else []
    except SourceError as error:
        if error.status == 404 and scheme_of(source.url) in SCHEMES:  # a prefix, typed without its slash
            return beneath(Source(source.url + "/"), expander, parts)
        return [Item(source, None, error)]
