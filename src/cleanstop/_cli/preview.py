"""``fetch --dry-run``: the names that a run would give, with no request and no write."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from .._core.errors import SourceError, explain
from .._core.units import format_size, plural
from .._core.urls import is_local, local_path
from .._transfer.options import Options
from .._transfer.planning import names
from .._transfer.planning.plan import Item, Share, SourceExpander, is_prefix
from .._transfer.source import Source
from . import output

_BATCH = 1000  # lines in one write


def preview(sources: Iterable[Source], dest: str, options: Options, *, as_json: bool, quiet: bool) -> int:
    files = failed = unsized = size = unlisted = 0
    folder = str(Path(dest, "x")).removesuffix("x")
    renames = options.decompress or options.extract
    lines: list[str] = []
    for source, name, error, known_size, _ in _planned(sources, dest, options):
        shown = source.__str__()
        if error is None and not hasattr(source, "_plain_name"):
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


def _planned(sources: Iterable[Source], dest: str, options: Options) -> Iterator[Item]:
    """This rank's files. A prefix stands for itself, with no name."""
    expander, share = SourceExpander(options, lambda: dest), Share(options)
    later: list[Source] = []
    items = expander.each(sources, later)
    yield from items if options.world_size == 1 else share.of(list(items))
    for source in later:
        yield from [Item(source, None)] if is_prefix(source) else filter(share.takes, expander.items(source))


def _absence(source: Source) -> SourceError | None:
    if is_local(source.url) and not os.path.exists(local_path(source.url)):
        return SourceError(f"{source} is not there. A URL needs its scheme, such as https://.")
    return None
