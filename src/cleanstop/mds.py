"""Datasets in MosaicML Streaming's MDS format. To fetch one, give its ``index.json`` to ``read_manifest``."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterable, Mapping
from functools import partial
from itertools import takewhile
from typing import Any, NamedTuple, TypeAlias, overload
from urllib.parse import unquote

import anyio

from . import Source
from ._core import units
from ._core.errors import ManifestError, SourceError
from ._core.redact import redact
from ._core.run import one_batch, run
from ._core.tasks import reraise
from ._core.threads import check_cancelled, run_io
from ._core.urls import as_text, is_local, local_path, scheme_of
from ._disk import target as _target
from ._disk.target import StrPath
from ._formats.manifests import shards
from ._formats.manifests.shards import INDEX
from ._retry.policy import RetryPolicy
from ._stores.buckets import buckets
from ._stores.http.session import UserHeaders
from ._stores.local import LocalStore, list_folder
from ._transfer.marker import Marker
from ._transfer.planning import manifest, names, remote
from ._transfer.planning.items import SourceExpander
from ._transfer.session import CallSession, with_session
from ._transfer.settings import Choice, SessionSettings
from .fs import sync as fs

__all__ = ["Location", "merge_index"]

Location: TypeAlias = StrPath | tuple[StrPath, StrPath | None]


class _Place(NamedTuple):
    local: str | None
    remote: str | None


class _Partition(NamedTuple):
    folder: str  # below the root, ending in "/"
    location: str  # of its index
    twin: str | None = None  # the remote side of a pair, where alone the shards may have been kept


_Shard: TypeAlias = tuple[_Partition, dict[str, Any]]


@overload
async def merge_index(
    index_file_urls: Iterable[Location],
    out: Location,
    keep_local: bool = True,
    download_timeout: float | None = 60,
    *,
    concurrency: int = 16,
    retry: RetryPolicy | None = None,
    headers: UserHeaders | None = None,
    trusted_hosts: str | Iterable[str] | None = None,
    store_options: Mapping[str, Any] | None = None,
) -> dict[str, Any]: ...
@overload
async def merge_index(
    out: Location,
    keep_local: bool = True,
    download_timeout: float | None = 60,
    *,
    concurrency: int = 16,
    retry: RetryPolicy | None = None,
    headers: UserHeaders | None = None,
    trusted_hosts: str | Iterable[str] | None = None,
    store_options: Mapping[str, Any] | None = None,
) -> dict[str, Any]: ...
async def merge_index(*args: Any, **keywords: Any) -> dict[str, Any]:
    """Merge the indexes of an MDS dataset's partitions into one ``index.json``.

    Call it as ``merge_index(out)`` to merge every ``index.json`` beneath ``out``, in natural order, or as
    ``merge_index(index_file_urls, out)`` to merge those in the order given. Each location is a path, a URL or a
    ``(local, remote)`` pair.

    Shards are never touched. After an error or a cancellation each ``index.json`` is the old one or the complete new
    one, and no temp file or connection is left.

    Keyword Args:
        index_file_urls (Iterable[Location]): The partitions' indexes. Of a pair, the local file is read if it exists.
        out (Location): The folder or cloud prefix to write ``index.json`` to. Of a pair, both get it.
        keep_local (bool): True by default. False leaves no local copy of the merged index, and removes an earlier one.
        download_timeout (float | None): The seconds for reading one index, retries included. By default 60.
        concurrency (int): The most indexes to read at once. By default 16.
        retry (RetryPolicy | None): As for ``ingest``.
        headers (UserHeaders | None): As for ``ingest``.
        trusted_hosts (str | Iterable[str] | None): As for ``ingest``.
        store_options (Mapping[str, Any] | None): As for ``ingest``.

    Returns:
        The content of the merged index.

    Raises:
        ManifestError: An index is damaged or lists a shard that is not there, or ``out`` has no partitions.
        TimeoutError: Reading an index took longer than ``download_timeout``.

    Examples:
        ```python
        index = await merge_index("s3://bucket/dataset")
        print(len(index["shards"]))
        ```
    """
    listed = "index_file_urls" in keywords or (bool(args) and "out" in keywords)
    if listed or (len(args) > 1 and isinstance(as_text(args[1]), str | os.PathLike | tuple | list)):
        return await _merge(*args, **keywords)
    return await _merge(None, *args, **keywords)


async def _merge(
    index_file_urls: Iterable[Location] | None,
    out: Location,
    keep_local: bool = True,
    download_timeout: float | None = 60,
    *,
    concurrency: int = 16,
    retry: RetryPolicy | None = None,
    headers: UserHeaders | None = None,
    trusted_hosts: str | Iterable[str] | None = None,
    store_options: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    settings = SessionSettings.pick(locals())
    if download_timeout is not None:
        units.positive(download_timeout, "download_timeout")
    if isinstance(as_text(index_file_urls), str | os.PathLike):
        raise TypeError("index_file_urls must be a list of locations; to search a folder, give only out")
    root = await run_io(_place, out, "out")
    if index_file_urls is None:
        partitions = await _search(root, settings)
    else:
        partitions = await run_io(_given, index_file_urls, root)
    contents = await _read_all(partitions, settings, download_timeout)
    joined = await run_io(_joined, partitions, contents)
    await with_session(settings, partial(_check_shards, joined, root))
    merged = {"version": shards.VERSION, "shards": [shard for _, shard in joined]}
    data = await run_io(lambda: json.dumps(merged, sort_keys=True).encode())
    if root.remote is not None:  # first, since it is the likelier to fail
        await _send(data, root.remote, settings)
    if root.local is not None and keep_local:
        await _send(data, root.local, settings)
    elif root.local is not None and root.local != root.remote:
        await run_io(fs.remove, os.path.join(root.local, INDEX), missing_ok=True)
    return merged


def _place(given: Any, name: str) -> _Place:
    """Paths become absolute. Blocks."""
    pair = isinstance(given, tuple | list)
    if pair and len(given) != 2:
        raise ValueError(f"{name} must be a path, a URL or a (local, remote) pair, not {len(given)} locations")
    first, second = given if pair else (given, None)
    one, other = _absolute(first, name), None if second is None else _absolute(second, name)
    if not scheme_of(one):
        return _Place(one, other)
    if other is not None:
        raise ValueError(f"a pair in {name} must be (local, remote), but it begins with {redact(one)}")
    return _Place(None, one)


def _absolute(given: Any, name: str) -> str:
    given = as_text(given)
    if not isinstance(given, str | os.PathLike):
        raise TypeError(f"{name} takes paths, URLs and (local, remote) pairs, not {type(given).__name__}")
    if not (text := os.fsdecode(given)):
        raise ValueError(f"{name} holds an empty location; the current directory is '.'")
    return os.path.abspath(_target.local_path(local_path(text), name)) if is_local(text) else text


def _below(folder: str, name: str) -> str:
    return names.resolve(Source(names.url_for(folder, name)), folder).url


async def _search(root: _Place, settings: SessionSettings) -> list[_Partition]:
    """The remote side comes first: each machine's local folder may hold only the partitions that it wrote."""
    places = [place for place in (root.remote, root.local) if place and scheme_of(place) in ("", *buckets.SCHEMES)]
    if not places:
        raise ValueError(f"{redact(root.remote or '')} cannot be searched; name its indexes with index_file_urls")
    for place in places:
        found = await (_in_cloud(place, settings) if scheme_of(place) else run_io(_on_disk, place))
        if found:
            return sorted(found, key=_natural)
    shown = " or ".join(map(redact, places))
    raise ManifestError(f"no folder beneath {shown} holds an {INDEX}. Give the partitions' parent.")


def _on_disk(root: str) -> list[_Partition]:
    files = list_folder(root) if os.path.isdir(root) else ()
    return [_Partition(name.removesuffix(INDEX), file) for file, name, _ in files if name.endswith(f"/{INDEX}")]


async def _in_cloud(root: str, settings: SessionSettings) -> list[_Partition]:
    prefix = Source(root.removesuffix("/") + "/")
    items = await with_session(settings, partial(SourceExpander(Choice()).listed, prefix))
    found = []
    for source, name, error, *_ in items:
        empty = isinstance(error, SourceError) and error.status == 404
        if error is not None and not empty and (source is prefix or source.url.endswith(f"/{INDEX}")):
            reraise(error)
        if name is not None and name.endswith(f"/{INDEX}"):
            found.append(_Partition(name.removesuffix(INDEX), source.url))
    return found


def _natural(partition: _Partition) -> tuple[list[list[Any]], str]:
    parts = [re.split("([0-9]+)", part) for part in partition.folder.split("/")]
    return [[int(run) if at % 2 else run for at, run in enumerate(part)] for part in parts], partition.folder


def _given(locations: Iterable[Location], root: _Place) -> list[_Partition]:
    """Blocks."""
    places = [_place(location, "index_file_urls") for location in locations]
    if not places:
        raise ValueError("index_file_urls is empty; give at least one index")
    folders = [[_parts(side)[:-1] for side in place if side] for place in places]
    tops = [_parts(side) for side in root if side]
    # Partitions that lie elsewhere are taken to be bound for the root, laid out as they are now.
    levels = zip(*(sides[0][:-1] for sides in folders), strict=False)
    tops.append([level[0] for level in takewhile(lambda level: len(set(level)) == 1, levels)])
    found: dict[str, _Partition] = {}
    for place, sides in zip(places, folders, strict=True):
        index = place.local if place.local and (not place.remote or os.path.isfile(place.local)) else place.remote
        assert index is not None
        below = next(side[len(top) :] for top in tops for side in sides if side[: len(top)] == top)
        if below == sides[0]:  # on several hosts, with nothing in common
            below = below[-1:]
        if not below:
            raise ValueError(f"{redact(index)} is in out itself; each partition needs a folder beneath it")
        if (folder := "/".join(below) + "/") in found:
            raise ValueError(f"{redact(found[folder].location)} and {redact(index)} are both the partition {folder}")
        found[folder] = _Partition(folder, index, place.remote)
    return list(found.values())


def _parts(location: str) -> list[str]:
    host, path = names.split(location)
    parts = [part for part in path.split("/") if part]
    return [host, *(map(unquote, parts) if host.startswith("http") else parts)]


async def _read_all(partitions: list[_Partition], settings: SessionSettings, seconds: float | None) -> list[bytes]:
    contents: dict[str, bytes] = {}

    async def read(session: CallSession, location: str) -> None:
        with anyio.move_on_after(seconds) as limit:
            contents[location] = await manifest.read_remote(location, session)
        if limit.cancelled_caught:
            raise TimeoutError(f"{redact(location)} was not read in {seconds:g} s; give a longer download_timeout")

    async def read_all(session: CallSession) -> None:
        await run(one_batch(locations), partial(read, session), concurrency=session.concurrency)

    locations = [partition.location for partition in partitions]
    await with_session(settings, read_all)
    return [contents[location] for location in locations]


def _joined(partitions: list[_Partition], contents: list[bytes]) -> list[_Shard]:
    """Blocks."""
    merged, folders = [], {partition.folder for partition in partitions}
    for partition, content in zip(partitions, contents, strict=True):
        check_cancelled()
        try:
            for shard in shards.parse(content):
                shards.move(shard, partition.folder)
                home = shard["raw_data"]["basename"].rpartition("/")[0] + "/"
                if home == partition.folder or home not in folders:  # else an earlier merge copied it from there
                    merged.append((partition, shard))
        except ValueError as error:
            raise ManifestError(f"{redact(partition.location)} cannot be merged: {error}") from None
    return merged


async def _check_shards(joined: list[_Shard], root: _Place, session: CallSession) -> None:
    """Each must be beside its partition's index, or in the root already."""

    async def check(item: _Shard) -> None:
        partition, shard = item
        for name, size in shards.forms_of(shard):
            own_name = name.removeprefix(partition.folder)
            places = [_beside(index, own_name) for index in (partition.location, partition.twin) if index]
            places += [_below(side, name) for side in root if side]
            for place in dict.fromkeys(places):
                if await _is_there(place, size, session):
                    return
        raise ManifestError(
            f"{redact(partition.location)} cannot be merged: its shard {own_name} is missing or has another size. "
            "Has its writer finished?"
        )

    await run(one_batch(joined), check, concurrency=session.concurrency)


def _beside(index: str, name: str) -> str:
    return _below(manifest.folder_of(index) if scheme_of(index) else os.path.dirname(index), name)


async def _is_there(location: str, size: int, session: CallSession) -> bool:
    if not scheme_of(location):
        return await run_io(lambda: os.path.isfile(location) and os.path.getsize(location) == size)
    return await remote.may_exist(Source(location), session)


async def _send(data: bytes, root: str, settings: SessionSettings) -> None:
    """An index vouches for its shards, as a marker does."""
    url = _below(root, INDEX) if scheme_of(root) else os.path.join(root, INDEX)
    store = None if scheme_of(root) else LocalStore(follows_links=False)
    await with_session(settings, lambda session: Marker(session, url, store=store).write(data))
