"""The operations that take a cloud URL, under the names and arguments that they have in ``fs.sync``."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from contextlib import nullcontext, suppress
from typing import Any, TypeAlias

from .._core.errors import SourceError
from .._core.redact import redact
from .._stores.buckets.buckets import split
from .._stores.buckets.store import with_store

Options: TypeAlias = Mapping[str, Any] | None


async def listdir(path: str, *, store_options: Options = None, **local: object) -> list[str]:
    return await with_store(store_options, lambda store: store.listdir(path))


async def stat(path: str, *, store_options: Options = None, **local: object) -> os.stat_result:
    return await with_store(store_options, lambda store: store.stat(path))


async def remove(path: str, *, missing_ok: bool = False, store_options: Options = None, **local: object) -> None:
    with suppress(FileNotFoundError) if missing_ok else nullcontext():
        await with_store(store_options, lambda store: store.remove(path))


async def rmtree(
    path: str,
    ignore_errors: bool = False,
    onerror: Callable[[Any, str, Any], object] | None = None,
    *,
    onexc: Callable[[Any, str, Any], object] | None = None,
    missing_ok: bool = False,
    whole_bucket: bool = False,
    store_options: Options = None,
    **local: object,
) -> None:
    if not (whole_bucket or split(path)[1].strip("/")):
        raise ValueError(f"{redact(path)} is a whole bucket. Name a folder, or pass whole_bucket=True to empty it.")

    def failed(name: str, error: Exception) -> None:
        if ignore_errors:
            return
        if onexc is not None:
            onexc(os.remove, name, error)
        elif onerror is not None:
            onerror(os.remove, name, (type(error), error, error.__traceback__))

    handled, reported = ignore_errors or onexc is not None or onerror is not None, False

    def report(name: str, error: Exception) -> None:
        nonlocal reported
        reported = True  # so what is raised from here on is the handler's own
        failed(name, error)

    try:
        await with_store(store_options, lambda store: store.rmtree(path, report if handled else None))
    except (OSError, SourceError) as error:
        if missing_ok and isinstance(error, FileNotFoundError):
            return
        if reported or not handled:
            raise
        failed(redact(path), error)
