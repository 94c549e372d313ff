"""Look without writing: what a run would do (``--dry-run``), and which files sources stand for (``ls``).

The only requests are those that list files or ask about one.
"""

from __future__ import annotations

import json
import os
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from .._core.errors import SourceError
from .._core.portal import run_blocking
from .._core.units import format_size, plural
from .._core.urls import is_local, local_path, scheme_of
from .._formats.placeholders import PAGE
from .._stores.base import Wanted
from .._stores.buckets.buckets import SCHEMES
from .._stores.fsspec import needs_fsspec
from .._stores.fsspec.clients import filesystem_class
from .._stores.http.rules import NO_LISTING
from .._stores.registry import Stores
from .._transfer.planning import braces, names, remote
from .._transfer.planning.items import Item, Selection, SourceExpander, is_local_source, needs_listing
from .._transfer.planning.plan import Share
from .._transfer.session import with_session
from .._transfer.source import Source
from . import output
from .flags import Parts
from .outlook import Outlook, look_ahead

if TYPE_CHECKING:
    from .._datasets.upload import Upload

_BATCH = 1000  # lines in one write


class _Plan:
    """Prints a line for each file, and counts them."""

    def __init__(self, *, as_json: bool) -> None:
        self._as_json = as_json
        self._files = self._failed = self._unsized = self._size = self._skipped = self._deleted = 0
        self._lines: list[str] = []

    def add(
        self, source: Source, path: str | None, size: int | None, error: Exception | None, *, skipped: bool = False
    ) -> None:
        shown, lines = str(source), self._lines
        if error is not None or len(lines) == _BATCH:
            output.emit(*lines)
            lines.clear()
        if error is not None:
            self._failed += 1
            output.complain(error, shown)
        elif skipped:
            self._skipped += 1
        else:
            self._files += 1
            if size is None:
                self._unsized += 1
            else:
                self._size += size
        if self._as_json:
            record = {
                "source": shown,
                "path": path,
                "status": "failed" if error else "skipped" if skipped else "planned",
            }
            known = {"size": size, "checksum": source.checksum, "attempts": 0}
            lines.append(json.dumps({**record, **known, "error": error and output.explained(error)}))
        elif error is None:
            lines.append(f"skip {path}" if skipped else f"{path} <- {shown}")

    @property
    def fails(self) -> bool:
        return self._failed > 0

    def delete(self, path: str) -> None:
        self._deleted += 1
        self._lines.append(output.deletion(path, as_json=self._as_json))

    def finish(self, dest: str, closing: str, *, quiet: bool) -> int:
        """Print the summary, and return the exit status."""
        output.emit(*self._lines)
        if not quiet:
            amount = f" ({'at least ' if self._unsized else ''}{format_size(self._size)})" if self._size else ""
            others = {"be skipped": self._skipped, "be deleted": self._deleted, "fail": self._failed}
            rest = "".join(f"; {count:,} would {fate}" for fate, count in others.items() if count)
            output.say(f"Planned {plural(self._files, 'file')}{amount} for {dest}{rest}. {closing}")
        return 1 if self._failed else 0


def preview(
    sources: list[Source], dest: str, path: str | None, parts: Parts, *, distinct: bool, as_json: bool, quiet: bool
) -> int:
    """``path`` is from ``-O``. ``distinct`` says that one manifest has all the sources, and compared their names."""
    plan = _Plan(as_json=as_json)
    stores = Stores(parts.session)
    if parts.session.store_options:
        urls = [names.resolve(source, parts.choice.base_url).url for source in sources if not source.mirrors]
        for url in {scheme_of(url): url for url in (*urls, path or dest)}.values():
            stores.check_options(url)
    folder = dest.removesuffix("/") + "/" if "://" in dest else str(Path(dest, "x")).removesuffix("x")
    renames = parts.steps.renames
    items: Iterable[tuple[Source, str | None, Exception | None, int | None]]
    outlook = Outlook()
    if parts.choice.delete or parts.choice.server_names:
        outlook = run_blocking(partial(with_session, parts.session, partial(look_ahead, sources, dest, parts)))
        items = outlook.items
    elif path is not None:
        items = [Item(names.resolve(source, parts.choice.base_url), None, None, source.size) for source in sources]
    elif distinct and _names_are_final(parts) and all(map(_is_remote_file, sources)):
        items = _named(sources, parts)
    else:
        items = _planned(sources, dest, parts)
    for source, name, error, size in items:
        if error is None and not hasattr(source, "_plain_name"):
            error = _obstacle(source, stores)
        skipped = name in outlook.skipped
        if name and renames:
            name = parts.steps.shape(name).name
        plan.add(source, path or (name and folder + name.replace("/", os.sep)), size, error, skipped=skipped)
    for extra in () if plan.fails else outlook.deleted:
        plan.delete(extra)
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
    if is_local_source(source) and remote.local_glob(source):
        return expander.items(source)
    if braces.is_range(source):
        return (Item(each, None, None, each.size) for each in braces.expand(source) if _taken(each, parts, selection))
    if is_local_source(source) and (ask or os.path.exists(local_path(source.url))):
        return [Item(source, None, error)] if (error := absence(source)) else expander.items(source)
    if not ask:
        return [Item(source, None, None, source.size)] if _taken(source, parts, selection) else []
    try:
        reply = run_blocking(partial(with_session, parts.session, lambda session: session.peek(source)))
        if reply.placeholder == PAGE and (reply.redirected_to or names.split(source.url)[1] or "/").endswith("/"):
            raise SourceError(f"{source} is a web page. {NO_LISTING}")
        return [Item(source, None, None, reply.version.size)] if _taken(source, parts, selection) else []
    except SourceError as error:
        if error.status == 404 and scheme_of(source.url) in SCHEMES:  # a prefix, typed without its slash
            return beneath(Source(source.url + "/"), expander, parts)
        return [Item(source, None, error)]
