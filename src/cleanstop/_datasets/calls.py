"""What ``ingest`` and its kin do with their arguments, which come by name from a function or from a ``Session``."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import AbstractAsyncContextManager
from typing import Any

from .._transfer.planning import names
from .._transfer.planning.items import as_source
from .._transfer.report import Report, Result
from .._transfer.settings import Choice, SessionSettings, Steps
from .._transfer.transfers import Run, finish, only_result
from .ingestion import ingestion, single_file
from .reply import Reply


async def ingest(given: Mapping[str, Any]) -> Report:
    return await finish(ingestion(given["sources"], given["dest"], given["marker"], given, keeps_all=True))


def ingesting(given: Mapping[str, Any]) -> AbstractAsyncContextManager[Run]:
    return ingestion(given["sources"], given["dest"], given["marker"], given, keeps_all=False)


async def download(given: Mapping[str, Any]) -> Result:
    return only_result(await finish(single_file(given["source"], given["path"], {**given, "errors": "continue"})))


def stream(given: Mapping[str, Any]) -> AbstractAsyncContextManager[Reply]:
    from .streaming import streaming

    resolved = names.resolve(as_source(given["source"]), Choice.pick(given).base_url)
    return streaming(resolved, Steps.pick(given), SessionSettings.pick(given))


async def upload(given: Mapping[str, Any]) -> Report:
    from .upload import Upload

    work = Upload(given["path"], given["url"], given["marker"], given, delete=given["delete"])
    return await (work.preview() if given["dry_run"] else finish(work.sending()))
