"""Fill huggingface_hub's own cache, so that ``from_pretrained`` then works offline. That package is not needed."""

from __future__ import annotations

import errno
import os
import re
from collections.abc import Iterable
from contextlib import AbstractAsyncContextManager
from dataclasses import replace
from pathlib import Path
from typing import Any

from ._core import units
from ._core.errors import CleanstopError
from ._core.tasks import reraise
from ._core.threads import run_io
from ._core.units import Size
from ._core.urls import as_text
from ._datasets.snapshot import Snapshot
from ._datasets.snapshot_layout import CachedRepo, Layout, LocalFolder, why_unsafe
from ._disk.floor import MinFree
from ._disk.target import StrPath, absolute
from ._formats.patterns import NameFilter
from ._retry.policy import RetryPolicy
from ._stores.http.session import UserHeaders
from ._stores.hub.address import REPO_TYPES, HubPath
from ._stores.hub.settings import HubSettings, is_set
from ._stores.registry import EngineName
from ._transfer.report import IngestError
from ._transfer.settings import OnEvent, Placement, Segments, SessionSettings
from ._transfer.transfers import Run, finish, transferring

__all__ = ["snapshot_download"]

_REPO_ID = re.compile(r"(?!.*(--|\.\.))(\w[\w.-]{0,95}/)?\w([\w.-]{0,94}\w)?", re.ASCII)  # "--" joins a folder's name
_TRIES = 3  # where there are no symlinks, another client may move a blob away before we have used it


async def snapshot_download(
    repo_id: str,
    *,
    repo_type: str | None = None,
    revision: str | None = None,
    allow_patterns: str | Iterable[str] | None = None,
    ignore_patterns: str | Iterable[str] | None = None,
    cache_dir: StrPath | None = None,
    token: str | bool | None = None,
    local_dir: StrPath | None = None,
    local_files_only: bool = False,
    force_download: bool = False,
    endpoint: str | None = None,
    max_workers: int | None = None,
    concurrency: int = 16,
    segments: Segments = "auto",
    retry: RetryPolicy | None = None,
    client: Any = None,
    headers: UserHeaders | None = None,
    trusted_hosts: str | Iterable[str] | None = None,
    engine: EngineName = "auto",
    keep_partial: bool = True,
    quota: Size | None = None,
    min_free: MinFree = "auto",
    max_rate: Size | None = None,
    min_rate: Size | None = "1KiB",
    durable: bool = True,
    progress: bool = False,
    on_event: OnEvent | None = None,
) -> Path:
    """Download one commit of a repository on the Hugging Face Hub into huggingface_hub's cache, and return its folder.

    Every file is verified. If the Hub cannot be read, a whole snapshot from an earlier call is returned, with a
    warning in the log.

    A call that is cancelled, killed or fails leaves no snapshot that looks whole, and the revision still leads to
    the one that it led to before. Finished and partial files stay in the cache, for the next call to resume.

    Args:
        repo_id: ``"OWNER/NAME"``.
        repo_type: ``"model"`` (the default), ``"dataset"``, ``"space"`` or ``"kernel"``.
        revision: A branch, a tag or a full commit hash. By default ``"main"``.
        allow_patterns: Fetch only the files whose path matches one of these ``fnmatch`` patterns.
        ignore_patterns: Leave out the files that match one of these, even if they are allowed.
        cache_dir: By default ``HF_HUB_CACHE``, else ``hub`` in ``HF_HOME``, else ``~/.cache/huggingface/hub``.
        token: By default ``HF_TOKEN``, or that of ``hf auth login``. True insists on one, and False sends none.
        local_dir: Put plain files in this folder, and nothing in the cache. They are updated one at a time.
        local_files_only: Send no request, as with ``HF_HUB_OFFLINE=1``.
        force_download: Fetch also the files that are there, and replace those that you edited, which are otherwise
            set aside in ``.cleanstop-replaced/``.
        endpoint: The Hub's URL. By default ``HF_ENDPOINT``, else ``https://huggingface.co``.
        max_workers: huggingface_hub's name for ``concurrency``, which it overrides.
        concurrency: The most files at once.
        segments: The most connections for one large file.
        retry: The policy for each request, such as ``retrying(attempts=3)``.
        client: Your own ``httpx.AsyncClient``, which is left open.
        headers: More headers for the Hub, or a function that gives them. The storage hosts do not get them.
        trusted_hosts: As for ``cleanstop.ingest``.
        engine: The HTTP library, as for ``ingest``.
        keep_partial: Keep what has come of files over 64 KiB. If false, the next call starts them again.
        quota: The most that this call may download to the disk.
        min_free: The space to leave free on the disk. ``None`` turns this off.
        max_rate: The most bytes a second, for all files together.
        min_rate: A connection slower than this is retried.
        durable: Sync the files, so that the snapshot survives a power cut.
        progress: Show a progress bar.
        on_event: Called with each ``Event`` of the files that the snapshot lacks.

    Raises:
        SourceError: The repository or revision is missing, private or gated, the patterns match nothing, a file
            cannot be fetched, or the Hub is out of reach and the cache lacks a file.
        ChecksumError: A file's content is not what the listing says.
        SpaceError: The disk or the quota is full.
        TypeError: An argument has the wrong type.
        ValueError: An argument has a wrong value.

    Examples:
        ```python
        folder = await snapshot_download("openai-community/gpt2", allow_patterns=["*.json", "*.safetensors"])
        ```
    """
    concurrency = concurrency if max_workers is None else units.count(max_workers, "max_workers")
    keywords = dict(locals())
    session = SessionSettings.pick(keywords, allow_placeholders=True)
    placement = Placement.pick(keywords, if_exists="overwrite" if force_download else "update")
    where = _address(repo_id, "model" if repo_type is None else repo_type, "main" if revision is None else revision)
    wanted = NameFilter(allow_patterns, ignore_patterns, ("allow_patterns", "ignore_patterns"))
    if not isinstance(token, str | bool | None):
        raise TypeError(f"token must be text, True or False, not {type(token).__name__}")
    settings = await run_io(HubSettings.read, token, as_text(endpoint))
    if local_files_only:
        settings = replace(settings, offline=True)
    if settings.offline and force_download:
        raise ValueError("force_download needs the Hub, but local_files_only or HF_HUB_OFFLINE is set")
    layout = await run_io(_layout, where, settings.cache if cache_dir is None else cache_dir, local_dir, placement)

    for _ in range(_TRIES):
        snapshot = Snapshot(where, wanted, layout, settings, placement)
        await _fetch(transferring(snapshot.fetch, session, "raise", placement))
        if (folder := await run_io(snapshot.commit)) is not None:
            return Path(folder)
    raise CleanstopError(f"Files of {where.url} keep vanishing from {layout.dest}. Stop what removes them, and retry.")


async def _fetch(block: AbstractAsyncContextManager[Run]) -> None:
    """A file's error is raised as itself, since the caller has no use for a report."""
    try:
        await finish(block)
    except IngestError as failure:
        if not failure.report.failed or (error := failure.report.failed[0].error) is None:
            raise
    else:
        return
    reraise(error)


def _address(repo_id: str, repo_type: str, revision: str) -> HubPath:
    units.choice(repo_type, "repo_type", *REPO_TYPES)
    for name, value in {"repo_id": repo_id, "revision": revision}.items():
        if not isinstance(value, str):
            raise TypeError(f"{name} must be text, not {type(value).__name__}")
    if not _REPO_ID.fullmatch(repo_id):
        raise ValueError(f"repo_id must be 'OWNER/NAME', not {repo_id!r}. The type goes in repo_type.")
    if why := why_unsafe(revision):
        raise ValueError(f"revision must be a branch, a tag or a commit hash, but {revision!r} is none: {why}")
    return HubPath(repo_type, repo_id, revision)


def _layout(where: HubPath, cache_dir: StrPath, local_dir: StrPath | None, placement: Placement) -> Layout:
    repo = "--".join([f"{where.repo_type}s", *where.repo_id.split("/")])
    if local_dir is not None:
        return LocalFolder(_folder(local_dir, "local_dir"), repo, durable=placement.durable)
    symlinks, floor = not is_set("HF_HUB_DISABLE_SYMLINKS"), placement.space().floor_only()
    return CachedRepo(_folder(cache_dir, "cache_dir"), repo, floor, symlinks=symlinks, durable=placement.durable)


def _folder(path: StrPath, argument: str) -> str:
    folder = os.path.realpath(absolute(os.path.expanduser(path), argument))
    if os.path.lexists(folder) and not os.path.isdir(folder):
        raise NotADirectoryError(errno.ENOTDIR, f"{argument} must be a folder, but is a file", folder)
    return folder
