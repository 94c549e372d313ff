"""``--dry-run``: what a run would do. Nothing is written, and the only requests are those that list a prefix."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from ..._core.errors import SourceError
from ..._core.portal import run_blocking
from ..._core.units import format_size, plural
from ..._core.urls import is_local, local_path
from ..._stores.base import Wanted
from ..._stores.fsspec import needs_fsspec
from ..._stores.fsspec.location import filesystem_class
from ..._stores.registry import Stores
from ..._transfer.planning import braces, names
from ..._transfer.planning.items import Item, SourceExpander, needs_listing
from ..._transfer.planning.plan import Share
from ..._transfer.session import with_session
from ..._transfer.source import Source
from ..parsing.parts import Parts
from ..printing import output

if TYPE_CHECKING:
    from ..._datasets.upload import Upload

_BATCH = 1000  # lines in one write


class _Plan:
    """Prints a line for each file, and counts them."""

    def __init__(self, *, as_json: bool) -> None:
        self._as_json = as_json
        self._files = self._failed = self._unsized = self._size = 0
        self._lines: list[str] = []

    def add(self, source: Source, path: str | None, size: int | None, error: Exception | None) -> None:
        shown, lines = str(source), self._lines
        if error is not None or len(lines) == _BATCH:
            output.emit(*lines)
            lines.clear()
        if error is not None:
            self._failed += 1
            output.complain(error, shown)
        else:
            self._files += 1
            if size is None:
                self._unsized += 1
            else:
                self._size += size
        if self._as_json:
            record = {"source": shown, "path": path, "status": "failed" if error else "planned"}
            known = {"size": size, "checksum": source.checksum, "attempts": 0}
            lines.append(json.dumps({**record, **known, "error": error and output.explained(error)}))
        elif error is None:
            lines.append(f"{path} <- {shown}")

    def finish(self, dest: str, closing: str, *, quiet: bool) -> int:
        """Print the summary, and return the exit status."""
        output.emit(*self._lines)
        if not quiet:
            amount = f" ({'at least ' if self._unsized else ''}{format_size(self._size)})" if self._size else ""
            trouble = f"; {self._failed:,} would fail" if self._failed else ""
            output.say(f"Planned {plural(self._files, 'file')}{amount} for {dest}{trouble}. {closing}")
        return 1 if self._failed else 0


def preview(
    sources: list[Source], dest: str, path: str | None, parts: Parts, *, distinct: bool, as_json: bool, quiet: bool
) -> int:
    """``path`` is from ``-O``. ``distinct`` says that one manifest has all the sources, and compared their names."""
    plan = _Plan(as_json=as_json)
    stores = Stores(parts.session)
    folder = dest.removesuffix("/") + "/" if "://" in dest else str(Path(dest, "x")).removesuffix("x")
    renames = parts.steps.renames
    items: Iterable[tuple[Source, str | None, Exception | None, int | None]]
    if path is not None:
        items = [Item(names.resolve(source, parts.choice.base_url), None, None, source.size) for source in sources]
    elif distinct and _names_are_final(parts) and all(map(_is_remote_file, sources)):
        items = _named(sources, parts)
    else:
        items = _planned(sources, dest, parts)
    for source, name, error, size in items:
        if error is None and not hasattr(source, "_plain_name"):
            error = _obstacle(source, stores)
        if name and renames:
            name = parts.steps.shape(name).name
        plan.add(source, path or (name and folder + name.replace("/", os.sep)), size, error)
    return plan.finish(path or dest, "Nothing was fetched or written.", quiet=quiet)


def preview_upload(upload: Upload, dest: str, *, as_json: bool, quiet: bool) -> int:
    plan = _Plan(as_json=as_json)
    for file in upload.dry_run():
        plan.add(file.source, file.url, file.size, file.error)
    return plan.finish(dest, "Nothing was sent.", quiet=quiet)


def _names_are_final(parts: Parts) -> bool:
    """Does a manifest's reader give each file the name that the run would, and refuse a clash?"""
    renames = parts.steps.renames or parts.choice.keep_paths
    selects = parts.choice.include is not None or parts.choice.exclude is not None
    return not (renames or selects) and parts.choice.world_size == 1 and parts.choice.errors == "raise"


def _is_remote_file(source: Source) -> bool:
    return hasattr(source, "_plain_name") or not (
        is_local(source.url) or needs_listing(source) or braces.is_range(source)
    )


def _named(sources: list[Source], parts: Parts) -> Iterator[tuple[Source, str, None, int | None]]:
    """The fields of each ``Item``, for files whose names are known not to clash."""
    for source in sources:
        name = getattr(source, "_plain_name", None) or names.name_of(source, parts.choice.base_url)
        yield source, name, None, source.size


def _planned(sources: Iterable[Source], dest: str, parts: Parts) -> Iterator[Item]:
    """This rank's files."""
    expander, share = SourceExpander(parts.choice, parts.steps, lambda: dest), Share(parts.choice)
    items, later = expander.up_front(sources)
    yield from share.of(items)
    for source in later:
        if needs_listing(source):
            yield from share.of(beneath(source, expander, parts))
        else:
            yield from filter(share.takes, expander.items(source))
    yield from expander.unmatched()


def _obstacle(source: Source, stores: Stores) -> Exception | None:
    """Why neither the source nor a mirror of it could be read, as far as that is known without a request."""
    if source._stream is not None:
        return None
    errors = [_obstacle_at(location, stores) for location in (source.url, *source.mirrors)]
    return errors[0] if all(errors) else None


def _obstacle_at(location: str, stores: Stores) -> Exception | None:
    try:
        stores.at(location).reader(location, Wanted())
        if needs_fsspec(location):
            filesystem_class(location)
    except SourceError as error:
        return error
    return absence(Source(location))


def beneath(prefix: Source, expander: SourceExpander, parts: Parts) -> list[Item]:
    """The files beneath a prefix, or one item with the error. Blocks, and a signal cancels it."""
    return run_blocking(partial(with_session, parts.session, partial(expander.listed, prefix)))


def absence(source: Source) -> SourceError | None:
    if is_local(source.url) and not os.path.exists(local_path(source.url)):
        return SourceError(f"{source} is not there. A URL needs its scheme, such as https://.")
    return None
