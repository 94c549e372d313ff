"""The keywords of ``ingest`` and its kin, checked once."""

from __future__ import annotations

import os
from collections.abc import AsyncIterable, AsyncIterator, Callable, Mapping
from dataclasses import dataclass, fields, replace
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

from .._core import sizes, units
from .._disk.floor import MinFree
from .._disk.quota import Space
from .._formats.names import SUFFIX_OF_CODEC
from .._formats.patterns import NameFilter, Patterns
from .._retry.block import inherit
from .._retry.callables import require_function
from .._retry.policy import DEFAULT_POLICY, RetryPolicy
from .._retry.settings import Settings
from .._stores.http.session import UserHeaders, checked_headers
from .report import Event

if TYPE_CHECKING:
    from .._cache.api import Cache

IfExists: TypeAlias = Literal["update", "skip", "overwrite", "error"]
Codec: TypeAlias = Literal["gzip", "zstd", "xz", "bz2", "brotli", "snappy"]
Errors: TypeAlias = Literal["raise", "continue"]
EngineName: TypeAlias = Literal["auto", "fast", "httpx", "aiohttp"]
Segments: TypeAlias = int | Literal["auto"]
OnEvent: TypeAlias = Callable[[Event], object]
Transform: TypeAlias = Callable[[AsyncIterator[bytes]], AsyncIterable[bytes]]


@dataclass(slots=True)
class Options:
    base_url: str | None = None
    include: Patterns = None
    exclude: Patterns = None
    concurrency: int = 16
    segments: Segments = "auto"
    retry: RetryPolicy | None = None
    client: Any = None
    headers: UserHeaders | None = None
    engine: EngineName = "auto"
    if_exists: IfExists = "update"
    errors: Errors = "raise"
    keep_partial: bool = False
    keep_paths: bool = False
    allow_placeholders: bool = False
    all_or_nothing: bool = False
    decompress: bool = False
    decoder_memory: units.Size = sizes.DECODER_MEMORY
    extract: bool = False
    transform: Transform | None = None
    compress: Codec | None = None
    cache: Cache | None = None
    quota: units.Size | None = None
    min_free: MinFree = "auto"
    max_rate: units.Size | None = None
    min_rate: units.Size | None = "1KiB"
    durable: bool = True
    store_options: Mapping[str, Any] | None = None
    rank: int = 0
    world_size: int = 1
    progress: bool = False
    on_event: OnEvent | None = None

    @classmethod
    def from_kwargs(cls, arguments: dict[str, Any]) -> Options:
        """From a function's ``locals()``."""
        return cls(**{field.name: arguments[field.name] for field in fields(cls) if field.name in arguments})

    def __post_init__(self) -> None:
        units.count(self.concurrency, "concurrency")
        if self.segments != "auto":
            units.count(self.segments, "segments")
        units.choice(self.engine, "engine", "auto", "fast", "httpx", "aiohttp")
        units.choice(self.if_exists, "if_exists", "update", "skip", "overwrite", "error")
        units.choice(self.errors, "errors", "raise", "continue")
        self.space()
        if self.include is not None or self.exclude is not None:
            patterns = NameFilter(self.include, self.exclude)
            self.include, self.exclude = patterns.include, patterns.exclude
        self.min_rate = units.size(self.min_rate or 0, "min_rate")
        self.decoder_memory = units.count(units.size(self.decoder_memory, "decoder_memory"), "decoder_memory")
        if self.max_rate is not None:
            self.max_rate = units.count(units.size(self.max_rate, "max_rate"), "max_rate")
        if self.keep_partial and self.all_or_nothing:
            raise ValueError("keep_partial and all_or_nothing exclude each other: one keeps what the other removes")
        if units.count(self.rank, "rank", 0) >= units.count(self.world_size, "world_size"):
            raise ValueError(
                f"rank counts from 0, so it must be less than world_size ({self.world_size}), not {self.rank}"
            )
        if self.all_or_nothing and self.world_size > 1:
            raise ValueError("all_or_nothing needs world_size=1: each rank would publish only its own share")
        if not isinstance(self.store_options, Mapping | None):
            raise TypeError(f"store_options must be a mapping, not {type(self.store_options).__name__}")
        if self.transform is not None:
            require_function(self.transform, "transform")
        if self.compress is not None:
            units.choice(self.compress, "compress", *SUFFIX_OF_CODEC)
            if self.extract:
                raise ValueError("compress and extract exclude each other: one makes a file, the other a folder")
        if self.base_url is not None:
            self.base_url = os.fspath(self.base_url) if isinstance(self.base_url, os.PathLike) else str(self.base_url)
        if not isinstance(self.retry, RetryPolicy | None):
            raise TypeError(f"retry must be a policy, such as retrying(attempts=3), not {self.retry!r}")
        if self.headers is not None and not callable(self.headers):
            self.headers = checked_headers(self.headers)
        if self.client is not None:
            from .._stores.http.engines.client import ClientEngine

            ClientEngine(self.client)
        if self.cache is not None:
            from .._cache.api import Cache

            if not isinstance(self.cache, Cache):
                raise TypeError(f"cache must be a Cache, such as Cache() or Cache(folder), not {self.cache!r}")
        if self.on_event is not None:
            require_function(self.on_event, "on_event")

    @property
    def renames(self) -> bool:
        """May a file's final name differ from its source's?"""
        return self.decompress or self.extract or self.compress is not None

    def space(self) -> Space:
        return Space(limit=self.quota, min_free=self.min_free)

    def retry_settings(self) -> Settings:
        """The caller's policy, else what the enclosing block lends."""
        return inherit(DEFAULT_POLICY._settings) if self.retry is None else replace(self.retry._settings, until=None)
