"""``fetch --dry-run``: the names that a run would give, with no request and no write."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable
from pathlib import Path

from .._core.errors import SourceError
from .._core.units import format_size, plural
from .._ingest import names
from .._ingest.options import Options
from .._ingest.plan import Expander, Item
from .._ingest.source import Source
from .._stores.urls import local_path, scheme_of
from . import output


def preview(sources: Iterable[Source], dest: str, options: Options, *, as_json: bool, quiet: bool) -> int:
    expander = Expander(options, lambda: dest)
    files = failed = unsized = size = 0
    for source in sources:
        for item in expander.items(expander.resolve(source)):
            error = item.error or _absence(item)
            path = str(Path(dest, names.shape(item.name, options).name)) if item.name else None
            if error is None:
                files, size, unsized = files + 1, size + (item.size or 0), unsized + (item.size is None)
            else:
                failed += 1
                output.complain(error, str(item.source))
            if as_json:
                record = {"source": str(item.source), "path": path, "status": "failed" if error else "planned"}
                known = {"size": item.size, "checksum": item.source.checksum, "attempts": 0}
                output.emit(json.dumps({**record, **known, "error": error and output.explain(error)}))
            elif error is None:
                output.emit(f"{path} <- {item.source}")
    if not quiet:
        amount = f" ({'at least ' if unsized else ''}{format_size(size)})" if size else ""
        trouble = f"; {failed:,} would fail" if failed else ""
        output.say(f"Planned {plural(files, 'file')}{amount} for {dest}{trouble}. Nothing was fetched or written.")
    return 1 if failed else 0


def _absence(item: Item) -> SourceError | None:
    url = item.source.url
    if scheme_of(url) in ("", "file") and not os.path.exists(local_path(url)):
        return SourceError(f"{item.source} is not there. A URL needs its scheme, such as https://.")
    return None
