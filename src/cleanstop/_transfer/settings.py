"""The keywords of ``ingest`` and its kin, in groups: each part of a transfer takes only the group that it uses."""

from __future__ import annotations

import os
import re
from collections.abc import AsyncIterable, AsyncIterator, Callable
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

from .._core import sizes, units
from .._core.keywords import Keywords
from .._core.urls import as_text
from .._disk.floor import MinFree
from .._disk.quota import MaxBytes, Space
from .._formats.names import ARCHIVE_SUFFIX, CODEC_OF_SUFFIX, PACKAGE_SUFFIX, SUFFIX_OF_CODEC, Shape
from .._formats.patterns import NameFilter, Patterns
from .._retry.callables import require_function
from .._stores.registry import Access
from .report import Event

IfExists: TypeAlias = Literal["update", "skip", "overwrite", "error"]
Codec: TypeAlias = Literal["gzip", "zstd", "xz", "bz2", "brotli", "snappy"]
Errors: TypeAlias = Literal["raise", "continue"]
Segments: TypeAlias = int | Literal["auto"]
OnEvent: TypeAlias = Callable[[Event], object]
Transform: TypeAlias = Callable[[AsyncIterator[bytes]], AsyncIterable[bytes]]

# What is left must be a name of its own: "...zip" would leave "..".
_CODEC = re.compile(rf"(?<=[^/. ])\.({'|'.join(CODEC_OF_SUFFIX)})$", re.IGNORECASE)


@dataclass(slots=True)
class SessionSettings(Access):
    """How stores are reached, how fast, and who is told."""

    base_url: object = None  # secrets are for its origin too
    concurrency: int = 16
    segments: Segments = "auto"
    max_rate: units.Size | None = None
    allow_placeholders: bool = False
    progress: bool = False
    on_event: OnEvent | None = None

    def __post_init__(self) -> None:
        Access.__post_init__(self)
        units.count(self.concurrency, "concurrency")
        if self.segments != "auto":
            units.count(self.segments, "segments")
        if self.max_rate is not None:
            self.max_rate = units.count(units.size(self.max_rate, "max_rate"), "max_rate")
        if self.on_event is not None:
            require_function(self.on_event, "on_event")


@dataclass(slots=True)
class Steps(Keywords):
    """What is done to each source's bytes."""

    decompress: bool = False
    decoder_memory: units.Size = sizes.DECODER_MEMORY
    extract: bool = False
    name_encoding: str | None = None
    transform: Transform | None = None
    compress: Codec | None = None
    max_bytes: units.Size | None = None
    _max_bytes: MaxBytes | None = field(default=None, init=False)

    def __post_init__(self) -> None:
        if self.max_bytes is not None:
            self._max_bytes = MaxBytes(units.size(self.max_bytes, "max_bytes"), self.max_bytes)
        self.decoder_memory = units.count(units.size(self.decoder_memory, "decoder_memory"), "decoder_memory")
        if self.transform is not None:
            require_function(self.transform, "transform")
        if self.compress is not None:
            units.choice(self.compress, "compress", *SUFFIX_OF_CODEC)
            if self.extract:
                raise ValueError("compress and extract exclude each other: one makes a file, the other a folder")
        if self.name_encoding is not None:
            try:
                b"a".decode(self.name_encoding, "ignore")
            except (LookupError, TypeError, ValueError):  # also no text, or a codec such as idna
                raise ValueError(
                    f'name_encoding must be an encoding, such as "cp932", not {self.name_encoding!r}'
                ) from None

    @property
    def renames(self) -> bool:
        """May a file's final name differ from its source's?"""
        return self.decompress or self.extract or self.compress is not None

    def shape(self, name: str) -> Shape:
        """What becomes of a source of this name."""
        if not self.renames:
            return Shape(name, transform=self.transform, source_name=name, max_bytes=self._max_bytes)
        codec = _CODEC.search(name) if self.decompress else None
        archive = ARCHIVE_SUFFIX.search(name) if self.extract else None
        if archive and self.transform is None:
            codec = None  # unpacking undoes it
        final = name
        if archive:
            final = name[: archive.start()]
        elif codec:
            final = name[: codec.start()] + (".tar" if codec[1].lower() == "tgz" else "")
        return Shape(
            final,
            codec=codec and CODEC_OF_SUFFIX[codec[1].lower()],
            archive=archive and archive[0],
            sniff=self.extract and not archive and not PACKAGE_SUFFIX.search(final),
            memory=int(self.decoder_memory),
            transform=self.transform,
            name_encoding=self.name_encoding,
            source_name=name,
            max_bytes=self._max_bytes,
        ).compressed(self.compress)


@dataclass(slots=True)
class Choice(Keywords):
    """Which files the sources stand for, what each is called, and whether a failed one stops the rest."""

    base_url: str | None = None
    include: Patterns = None
    exclude: Patterns = None
    keep_paths: bool = False
    server_names: bool = False
    delete: bool = False  # what they no longer stand for is removed
    rank: int = 0
    world_size: int = 1
    errors: Errors = "raise"

    def __post_init__(self) -> None:
        units.choice(self.errors, "errors", "raise", "continue")
        if self.include is not None or self.exclude is not None:
            patterns = NameFilter(self.include, self.exclude)  # an iterator can be read only once
            self.include = patterns.include
            self.exclude = patterns.exclude
        if units.count(self.rank, "rank", 0) >= units.count(self.world_size, "world_size"):
            raise ValueError(
                f"rank counts from 0, so it must be less than world_size ({self.world_size}), not {self.rank}"
            )
        if self.base_url is not None:
            self.base_url = os.fspath(as_text(self.base_url))


@dataclass(slots=True)
class Placement(Keywords):
    """How files are put into a destination."""

    if_exists: IfExists = "update"
    keep_partial: bool = False
    all_or_nothing: bool = False
    quota: units.Size | None = None
    min_free: MinFree = "auto"
    durable: bool = True

    def __post_init__(self) -> None:
        units.choice(self.if_exists, "if_exists", "update", "skip", "overwrite", "error")
        self.space()
        if self.keep_partial and self.all_or_nothing:
            raise ValueError("keep_partial and all_or_nothing exclude each other: one keeps what the other removes")

    @property
    def overwrites(self) -> bool:
        return self.if_exists in ("update", "overwrite")

    def space(self) -> Space:
        return Space(limit=self.quota, min_free=self.min_free)
