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


def preview(sources: Iterable[Source], dest: str, options: Options, *, as_json: bool, quiet: bool) -> int:
    files = failed = unsized = size = unlisted = 0
    for item in _planned(sources, dest, options):
        error = item.error or _absence(item)
        path = str(Path(dest, names.shape(item.name, options).name)) if item.name else None
        status = "failed" if error else "planned" if path else "unlisted"
        if error is not None:
            failed += 1
            output.complain(error, str(item.source))
        elif path is None:
            unlisted += 1
        else:
            files, size, unsized = files + 1, size + (item.size or 0), unsized + (item.size is None)
        if as_json:
            record = {"source": str(item.source), "path": path, "status": status}
            known = {"size": item.size, "checksum": item.source.checksum, "attempts": 0}
            output.emit(json.dumps({**record, **known, "error": error and explain(error)}))
        elif error is None:
            output.emit(f"{path or Path(dest, item.source.path or '', '*')} <- {item.source}")
    if not quiet:
        amount = f" ({'at least ' if unsized else ''}{format_size(size)})" if size else ""
        trouble = f"; {failed:,} would fail" if failed else ""
        trouble += f"; {unlisted:,} cloud prefix{'es' * (unlisted > 1)} not listed" if unlisted else ""
        output.say(f"Planned {plural(files, 'file')}{amount} for {dest}{trouble}. Nothing was fetched or written.")
    return 1 if failed else 0


def _planned(sources: Iterable[Source], dest: str, options: Options) -> Iterator[Item]:
    """This rank's files. A prefix stands for itself, with no name."""
    expander, share = SourceExpander(options, lambda: dest), Share(options)
    items, later = expander.up_front(sources)
    yield from share.of(items)
    for source in later:
        yield from [Item(source, None)] if is_prefix(source) else filter(share.takes, expander.items(source))


def _absence(item: Item) -> SourceError | None:
    url = item.source.url
    if is_local(url) and not os.path.exists(local_path(url)):
        return SourceError(f"{item.source} is not there. A URL needs its scheme, such as https://.")
    return None
