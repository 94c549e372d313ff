"""``fetch --dry-run``: the names that a run would give, with no request and no write."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from ..._core.errors import SourceError, explain
from ..._core.units import format_size, plural
from ..._core.urls import is_local, local_path
from ..._transfer.options import Options
from ..._transfer.planning import braces, names
from ..._transfer.planning.items import Item, SourceExpander, is_prefix
from ..._transfer.planning.plan import Share
from ..._transfer.source import Source
from ..printing import output

_BATCH = 1000  # lines in one write


def preview(sources: list[Source], dest: str, options: Options, *, distinct: bool, as_json: bool, quiet: bool) -> int:
    """``distinct`` says that all the sources are from one manifest, whose reader has compared their names."""
    files = failed = unsized = size = unlisted = 0
    folder = str(Path(dest, "x")).removesuffix("x")
    renames = options.decompress or options.extract
    lines: list[str] = []
    named = distinct and not renames and options.world_size == 1 and all(map(_is_remote_file, sources))
    for source, name, error, known_size, _ in _named(sources, options) if named else _planned(sources, dest, options):
        shown = str(source)
        if error is None and not named:
            error = _absence(source)
        if name and renames:
            name = names.shape(name, options).name
        path = name and folder + name.replace("/", os.sep)
        if error is not None or len(lines) == _BATCH:
            output.emit(*lines)
            lines.clear()
        if error is not None:
            failed += 1
            output.complain(error, shown)
        elif path is None:
            unlisted += 1
        elif known_size is None:
            files, unsized = files + 1, unsized + 1
        else:
            files, size = files + 1, size + known_size
        if as_json:
            record = {"source": shown, "path": path, "status": "failed" if error else "planned" if path else "unlisted"}
            known = {"size": known_size, "checksum": source.checksum, "attempts": 0}
            lines.append(json.dumps({**record, **known, "error": error and explain(error)}))
        elif error is None:
            lines.append(f"{path or Path(dest, source.path or '', '*')} <- {shown}")
    output.emit(*lines)
    if not quiet:
        amount = f" ({'at least ' if unsized else ''}{format_size(size)})" if size else ""
        trouble = f"; {failed:,} would fail" if failed else ""
        trouble += f"; {unlisted:,} cloud prefix{'es' * (unlisted > 1)} not listed" if unlisted else ""
        output.say(f"Planned {plural(files, 'file')}{amount} for {dest}{trouble}. Nothing was fetched or written.")
    return 1 if failed else 0


def _is_remote_file(source: Source) -> bool:
    return hasattr(source, "_plain_name") or not (is_local(source.url) or is_prefix(source) or braces.is_range(source))


def _named(sources: list[Source], options: Options) -> Iterator[tuple[Source, str, None, int | None, bool]]:
    """The fields of each ``Item``, for files whose names are known not to clash."""
    for source in sources:
        name = getattr(source, "_plain_name", None) or names.name_of(source, options.base_url)
        yield source, name, None, source.size, True


def _planned(sources: Iterable[Source], dest: str, options: Options) -> Iterator[Item]:
    """This rank's files. A prefix stands for itself, with no name."""
    expander, share = SourceExpander(options, lambda: dest), Share(options)
    items, later = expander.up_front(sources)
    yield from share.of(items)
    for source in later:
        yield from [Item(source, None)] if is_prefix(source) else filter(share.takes, expander.items(source))


def _absence(source: Source) -> SourceError | None:
    if is_local(source.url) and not os.path.exists(local_path(source.url)):
        return SourceError(f"{source} is not there. A URL needs its scheme, such as https://.")
    return None
