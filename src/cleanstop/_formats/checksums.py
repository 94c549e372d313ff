"""Checksums, written ``algorithm:hex``."""

from __future__ import annotations

import hashlib
import importlib
import io
import os
import re
from typing import Any

from .._core.threads import check_cancelled
from .._disk.locks import retry_if_locked

BY_LENGTH = {32: "md5", 40: "sha1", 56: "sha224", 64: "sha256", 96: "sha384", 128: "sha512"}
_NORMAL = re.compile("sha256:[0-9a-f]{64}|(git_)?sha1:[0-9a-f]{40}|md5:[0-9a-f]{32}|sha512:[0-9a-f]{128}")
GIT = "git_sha1"  # what `git hash-object` prints: SHA-1 over a header with the size, then the content
_XXHASH = {"xxh32": 8, "xxh64": 16, "xxh128": 32, "xxh3_64": 16, "xxh3_128": 32}
# Only for what a store says of an object. A given checksum also names a file, for which these are too weak.
_CRCS = {"crc32": ("CRC32-ISO-HDLC", 4), "crc32c": ("CRC32-ISCSI", 4), "crc64nvme": ("CRC64-NVME", 8)}


def parse(text: str) -> str:
    """In its normal form. Bare hex is known by its length."""
    if not isinstance(text, str):
        raise TypeError(f"checksum must be text such as 'sha256:9f86...', not {type(text).__name__}")
    normal = text if ":" in text else f"{BY_LENGTH.get(len(text))}:{text}"
    if _NORMAL.fullmatch(normal):
        return normal
    name, _, digits = (part.strip() for part in text.lower().replace("=", ":").rpartition(":"))
    algorithm = re.sub(r"^sha2?[-_](?=\d+$)", "sha", name).replace("-", "_") or BY_LENGTH.get(len(digits))
    if algorithm is None or not re.fullmatch("[0-9a-f]+", digits):
        raise ValueError(
            f"checksum must be 'algorithm:hex', or the bare hex of MD5, SHA-1 or SHA-2, not {text[:150]!r}"
        )
    if algorithm not in (GIT, *_XXHASH) and algorithm not in hashlib.algorithms_guaranteed - {"shake_128", "shake_256"}:
        raise ValueError(f"checksum has an unknown algorithm, {name[:40]!r}; use one such as sha256, md5 or xxh64")
    if len(digits) != (length := _XXHASH.get(algorithm) or 2 * new_hasher(algorithm).digest_size):
        raise ValueError(f"a {algorithm} checksum has {length} hex digits, not {len(digits)}")
    return f"{algorithm}:{digits}"


def new_hasher(algorithm: str, size: int | None = 0) -> Any:
    if algorithm == GIT:
        if size is None:
            raise ValueError(f"a {GIT} checksum covers the file's size too, so give the size beside it")
        return hashlib.sha1(b"blob %d\0" % size, usedforsecurity=False)
    if algorithm in _XXHASH:
        from .codecs import optional

        return getattr(optional("xxhash"), algorithm)()
    if algorithm in _CRCS:
        return _Crc(*_CRCS[algorithm])
    return hashlib.new(algorithm, usedforsecurity=False)


class _Crc:
    """With the methods of hashlib's hashers."""

    def __init__(self, model: str, size: int) -> None:
        self._model = importlib.import_module("anycrc").Model(model)
        self._size = size
        self._value: int = self._model.calc(b"")

    def update(self, data: bytes) -> None:
        self._value = self._model.calc(data, self._value)

    def digest(self) -> bytes:
        return self._value.to_bytes(self._size)

    def hexdigest(self) -> str:
        return self.digest().hex()


class Digest:
    """Hashes with the algorithm of the checksum ``like``; by default SHA-256. Git's needs the ``size`` to come.

    ``also`` is a second checksum, whose algorithm is run beside the first if it is another.
    """

    def __init__(self, like: str | None, size: int | None = None, also: str | None = None) -> None:
        self._algorithm = like.partition(":")[0] if like else "sha256"
        self._hasher = hashlib.sha256() if self._algorithm == "sha256" else new_hasher(self._algorithm, size)
        self._second_algorithm = also.partition(":")[0] if also else self._algorithm
        self._second = None if self._second_algorithm == self._algorithm else new_hasher(self._second_algorithm)
        self.size = 0

    def update(self, data: bytes) -> None:
        self._hasher.update(data)
        if self._second is not None:
            self._second.update(data)
        self.size += len(data)

    @property
    def checksum(self) -> str:
        return f"{self._algorithm}:{self._hasher.hexdigest()}"

    @property
    def second_checksum(self) -> str:
        """In the algorithm of ``also``."""
        return f"{self._second_algorithm}:{(self._second or self._hasher).hexdigest()}"


def of_file(path: str | os.PathLike[str], like: str | None = None) -> Digest:
    """Blocks; stops between chunks when cancelled."""
    with retry_if_locked(io.FileIO, path) as file:
        digest = Digest(like, os.fstat(file.fileno()).st_size)
        while chunk := retry_if_locked(file.read, 1 << 20):
            check_cancelled()
            digest.update(chunk)
    return digest
