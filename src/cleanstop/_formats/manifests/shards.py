"""The ``index.json`` of an MDS dataset. What is wrong with one is a ``ValueError``."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from ..names import quoted, safe_name
from .entries import Content, Entry, checksum

INDEX = "index.json"
VERSION = 2

_FILES = ("raw_data", "zip_data", "raw_meta", "zip_meta")
# The first one given is used. xxHash comes last because it needs an extra.
_HASHES = (
    *("sha256", "sha512", "sha384", "sha224", "blake2b", "blake2s", "sha3_256", "sha3_512", "sha3_384", "sha3_224"),
    *("sha1", "md5", "xxh3_128", "xxh128", "xxh3_64", "xxh64", "xxh32"),
)


def is_shard(value: Any) -> bool:
    return isinstance(value, dict) and "raw_data" in value


def check_version(version: Any) -> None:
    if version != VERSION:
        raise ValueError(f'its "version" is not {VERSION}, the only one of MDS that is known')


def entries(line: int, shard: dict[str, Any]) -> Iterator[Entry]:
    """The files that exist of a shard: the compressed ones if it has those."""
    files = _files(shard)
    for kind in ("data", "meta"):
        raw = files.get(f"raw_{kind}")
        packed = files.get(f"zip_{kind}")
        if file := packed or raw:
            inside = Content(_checksum(raw), raw["bytes"]) if packed and raw else None
            yield Entry(line, None, file["basename"], _checksum(file), file["bytes"], shard=True, inside=inside)


def forms_of(shard: dict[str, Any]) -> list[tuple[str, int]]:
    """The names and sizes under which its data may be stored. A reader needs one of them."""
    return [(file["basename"], file["bytes"]) for key, file in _files(shard).items() if key.endswith("_data")]


def parse(content: bytes) -> list[dict[str, Any]]:
    """The shards of a whole index."""
    import json

    try:
        index = json.loads(content)
    except (ValueError, RecursionError):
        raise ValueError("it is not valid JSON; has its writer finished?") from None
    shards = index.get("shards") if isinstance(index, dict) else None
    if not isinstance(shards, list) or not all(map(is_shard, shards)):
        raise ValueError('it is not an MDS index, which has a list of "shards", each with "raw_data"')
    check_version(index.get("version"))
    return shards


def move(shard: dict[str, Any], folder: str) -> None:
    """Put ``folder``, which ends in ``/``, before the name of each of its files."""
    for file in _files(shard).values():
        try:
            file["basename"] = safe_name(folder + safe_name(file["basename"]))
        except ValueError as error:
            raise ValueError(f"a shard cannot be named {quoted(folder + file['basename'])}: {error}") from None


def _files(shard: dict[str, Any]) -> dict[str, dict[str, Any]]:
    files = {key: shard[key] for key in _FILES if key == "raw_data" or shard.get(key) is not None}
    for key, file in files.items():
        if not (
            isinstance(file, dict)
            and isinstance(file.get("basename"), str)
            and type(file.get("bytes")) is int
            and file["bytes"] >= 0
            and isinstance(file.get("hashes") or {}, dict)
        ):
            raise ValueError(f'the "{key}" of a shard must be an object with "basename", "bytes" and "hashes"')
    return files


def _checksum(file: dict[str, Any]) -> str | None:
    hashes = file.get("hashes") or {}
    return next((checksum(str(hashes[name]), name) for name in _HASHES if name in hashes), None)
