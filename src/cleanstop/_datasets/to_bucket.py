"""Download one source into an object, with no local copy."""

from __future__ import annotations

import hashlib
from dataclasses import replace
from pathlib import Path
from urllib.parse import quote, unquote

from .._core.redact import redact
from .._core.threads import run_io
from .._core.urls import is_local
from .._formats.names import Shape
from .._stores.base import AlreadyExists, Found, Version
from .._stores.buckets.store import problem_with
from .._transfer.copy.job import copy
from .._transfer.destination.existing import in_the_way
from .._transfer.destination.provenance import name_hash
from .._transfer.identity import Identity
from .._transfer.planning import hub
from .._transfer.planning.names import home_of
from .._transfer.put import refusal_of
from .._transfer.report import Result
from .._transfer.session import CallSession
from .._transfer.settings import IfExists
from .._transfer.sinks.pipeline import Pipeline
from .._transfer.source import Source

_ORIGIN = "cleanstopsource"  # in an object's metadata: a version, a colon, and a hash of what it was made from
_HOME = "cleanstophome"  # also there: "1", its home, a hash of its name, and any former name, with colons between


async def fetch_object(
    session: CallSession, prefix: str, if_exists: IfExists, source: Source, shape: Shape, name: str
) -> Result:
    """The pipeline verifies the bytes before the object is committed. As ``copy``, it returns a failure."""
    url = prefix + shape.name
    path = Path(shape.name)
    store = session.stores.bucket_store
    try:
        source = await hub.one_file(source, session)
        found = None if if_exists == "overwrite" else await store.find(url)
        if found is not None and if_exists == "error":
            raise in_the_way(redact(url))
        origin = _Origin(source, shape, found)
        if found is not None and (if_exists == "skip" or origin.is_current(Identity(source.url), Version())):
            return Result(source, path, "skipped", source.size)
        home = await run_io(_home_metadata, source, shape)
        overwrite = if_exists in ("update", "overwrite")
        sink = store.create(url, overwrite=overwrite, metadata=lambda version: origin.metadata(version) | home)
    except Exception as error:
        return Result(source, path, "failed", error=error)
    stages = Pipeline(sink, source, shape)
    result = await copy(session, source, stages, path=path, name=name, held=origin, max_bytes=shape.max_bytes)
    if not isinstance(result.error, AlreadyExists):
        return result
    if if_exists == "skip":
        return Result(source, path, "skipped", source.size)
    return replace(result, error=refusal_of(result.error, url))


async def would_skip(session: CallSession, prefix: str, if_exists: IfExists, source: Source, shape: Shape) -> bool:
    """Whether ``fetch_object`` would leave the object that is there."""
    found = None if if_exists == "overwrite" else await session.stores.bucket_store.find(prefix + shape.name)
    if found is None:
        return False
    if if_exists == "error":
        raise in_the_way(redact(prefix + shape.name))
    origin = _Origin(source, shape, found)
    if if_exists == "skip" or origin.is_current(Identity(source.url), Version()):
        return True
    return source._stream is None and origin.is_current(*await session.current(source))


def _home_metadata(source: Source, shape: Shape) -> dict[str, str]:
    """Blocks."""
    home = home_of(source, shape.source_name)
    former_name = quote(shape.former_name, errors="replace")
    return {_HOME: f"1:{home}:{name_hash(shape.name)}:{former_name}"} if home else {}


async def fetched_from(session: CallSession, prefix: str, name: str) -> tuple[str, str] | None:
    """The home and the former name of an object that we wrote as ``name``. Any other write drops the metadata."""
    found = None if problem_with(prefix + name) else await session.stores.bucket_store.find(prefix + name)
    match [] if found is None else found.metadata.get(_HOME, "").split(":"):
        case ["1", home, given, former_name] if given == name_hash(name):  # a copy has the metadata, not the name
            return home, unquote(former_name, errors="replace")
    return None


async def holds_object(session: CallSession, prefix: str, source: Source, shape: Shape) -> bool:
    """Is there an object for ``source``, and made from these bytes, as far as a checksum can tell?"""
    found = await session.stores.bucket_store.find(prefix + shape.name)
    if found is None:
        return False
    if source.checksum is None or shape.transform is not None:
        return True
    return _Origin(source, shape, found).is_current(Identity(source.url), Version())


class _Origin:
    """What an object is made from, and how. By that a rerun knows whether the one that it has ``found`` is current."""

    def __init__(self, source: Source, shape: Shape, found: Found | None) -> None:
        self._source = source
        self._shape = shape
        self._recorded = None if found is None else found.metadata.get(_ORIGIN)
        self._origin: str | None = None

    def cached(self, identity: Identity) -> None:
        """The record is a hash, which holds no validator to ask with."""

    def is_current(self, identity: Identity, version: Version) -> bool:
        """A copy asks this of each first reply, so ``metadata`` has the source's own version."""
        self._origin = None
        checksum = self._source.checksum
        if self._shape.transform is not None or not (checksum or version.tag or version.mtime_ns):
            return False
        validators = (version.size, version.mtime_ns, version.tag)
        # A strong ETag holds for every login, and so for every machine that runs this.
        login = "" if version.tag and version.tag == version.proof else identity.login
        place = identity.location if is_local(identity.location) else identity.place
        self._origin = "2:" + self._hash(checksum or ascii((place, login, *validators)))
        # Version 1 has the whole URL, and no login.
        earlier = None if login else "1:" + self._hash(checksum or ascii((identity.location, *validators)))
        return self._recorded is not None and self._recorded in (self._origin, earlier)

    def _hash(self, source: str) -> str:
        return hashlib.sha256(f"{source} {self._shape.codec} {self._shape.compress}".encode()).hexdigest()

    def check_replaceable(self, version: Version) -> None:
        pass

    def result(self, source: Source, path: Path | None, size: int | None) -> Result:
        return Result(source, path, "skipped", size)

    def metadata(self, version: Version) -> dict[str, str]:
        metadata = {} if self._origin is None else {_ORIGIN: self._origin}
        algorithm, _, digits = (self._source.checksum or "").partition(":")
        if algorithm == "sha256" and not self._shape.changes_bytes:
            metadata["sha256"] = digits
        return metadata
