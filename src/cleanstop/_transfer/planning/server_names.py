"""``server_names``: ask what each file is called before anything is fetched, so that it is planned like any other."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from typing import Any
from urllib.parse import unquote

from ..._core.errors import SourceError
from ..._core.run import one_batch, run
from ..._core.threads import check_cancelled, run_io
from ..._formats.disposition import stated_name
from ..._formats.names import CONTROL, quoted
from ..._stores.base import RestartDownload
from ..._stores.stall import StallTimer
from ..session import CallSession
from ..settings import Choice
from ..source import Source
from . import braces, names
from .items import Item, as_source


async def with_server_names(
    given: Iterable[Any], session: CallSession, choice: Choice
) -> tuple[list[Source], list[Item]]:
    """The sources in their order, those on HTTP with a ``path``; and an item for each that could not be asked."""
    sources = await run_io(lambda: [one for each in given for one in _single_files(as_source(each), session, choice)])
    failed: dict[int, Item] = {}

    async def name(index: int) -> None:
        if failed and choice.errors == "raise":
            return
        try:
            sources[index] = await _named(sources[index], session, choice)
        except Exception as error:
            failed[index] = Item(sources[index], None, error)

    unnamed = await run_io(lambda: [index for index, source in enumerate(sources) if names.is_for_server(source)])
    await run(one_batch(unnamed), name, concurrency=session.concurrency)
    return [source for index, source in enumerate(sources) if index not in failed], list(failed.values())


def _single_files(source: Source, session: CallSession, choice: Choice) -> Iterator[Source]:
    """Any source that is not to be asked about stays as it was given."""
    check_cancelled()
    resolved = names.resolve_given(source, choice.base_url)
    if not names.is_for_server(resolved):
        yield source
    elif session.stores.is_guarded or not braces.is_range(resolved):
        yield resolved
    else:
        try:
            for one in braces.expand(resolved._replace(_base=None)):
                check_cancelled()
                yield one
        except ValueError as error:
            yield resolved._replace(_problem=f"{resolved} cannot be expanded: {error}")


async def _named(source: Source, session: CallSession, choice: Choice) -> Source:
    name = await _ask_any(source, session)
    if name in ("", names.own_name(source)):
        return source
    # A hidden file is mostly some program's settings, and nobody would notice it.
    if name.startswith(".") or CONTROL.search(name):
        problem = f"{source} cannot be saved as {quoted(name)}, its server's name: that is hidden or not printable."
        raise SourceError._advising(problem, names.RENAME_ADVICE)
    return source._replace(path=_folder_of(source, choice) + name)


def _folder_of(source: Source, choice: Choice) -> str:
    """What ``base_url`` or ``keep_paths`` puts before its name."""
    address = re.split("[?#]", source.url, maxsplit=1)[0]
    folder = address.rpartition("/")[0] if address.count("/") > 2 else address
    return names.name_of(source._replace(url=f"{folder}/x"), choice.base_url, choice.keep_paths)[:-1]


async def _ask_any(source: Source, session: CallSession) -> str:
    if refusal := session.refusal(source):
        raise refusal
    errors = []
    for location in (source.url, *source.mirrors):
        try:
            return await _ask(source, location, session)
        except SourceError as error:
            errors.append(error)
    raise errors[0]


async def _ask(source: Source, location: str, session: CallSession) -> str:
    """With a GET whose body is not read, since HEAD is often refused or answered differently. Empty for no name."""
    reader = session.reader(source, location, names.own_name(source))

    async def request(timer: StallTimer) -> str:
        try:
            body = await reader.open(0, None, None)
        except RestartDownload as error:
            raise SourceError(str(error)) from None
        await body.aclose()
        # Under the name of a login page, that page would pass for the file.
        is_the_file = body.placeholder is None or session.allow_placeholders
        redirected = unquote(body.redirected_to).replace("\\", "/").rpartition("/")[2] if is_the_file else ""
        return stated_name(body.version.headers.get("content-disposition")) or redirected

    return await session.retrier.request(session.retrier.host(reader.host), reader.label, request)
