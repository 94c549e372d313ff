"""Retries, temp files and dataset ingestion that stop when told and leave nothing behind."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING

from ._core.errors import (
    BulkheadFull,
    ChecksumError,
    CircuitOpen,
    CleanstopError,
    ManifestError,
    ResultRejected,
    SourceChanged,
    SourceError,
    SpaceError,
    UnusedRetryWarning,
)
from ._core.exports import Exports as _Exports
from ._core.threads import check_cancelled, run_in_thread
from ._core.time_limit import time_left
from ._retry.backoff import Backoff
from ._retry.classify import file_locked, throttled, transient
from ._retry.policy import RetryPolicy, retrying
from ._retry.schedule import RetryEvent

if TYPE_CHECKING:
    from ._bulk.concurrent import Outcome, concurrently
    from ._bulk.process import ProcessError, run_in_process
    from ._cache.api import Cache, CachedFile, CacheEntry
    from ._checkpoints.api import Checkpoint, CheckpointRun, checkpoints
    from ._core.units import Duration, Size
    from ._datasets.api import download, ingest, ingesting, stream, upload
    from ._datasets.prefetch.api import prefetching
    from ._datasets.shards import ShardWriter, shard_writer
    from ._disk.floor import MinFree
    from ._disk.handles import BinaryFile, BinaryMode, TempBinaryMode, TempTextMode, TextFile, TextMode
    from ._disk.sweep import SweepResult
    from ._disk.target import StrPath
    from ._formats.lines import lines
    from ._guards.breaker import CircuitBreaker, CircuitBreakerStatistics, State
    from ._guards.bulkhead import AdaptiveLimit, AdaptiveLimitStatistics, Bulkhead, BulkheadStatistics
    from ._guards.fallbacks import Fallback, fallback
    from ._guards.hedging import hedge
    from ._guards.keys import Keyed, keyed
    from ._guards.limiter import RateLimiter, RateLimiterStatistics
    from ._guards.timeouts import Timeout, timeout
    from ._retry.block import Attempt, RetryBlock, SyncRetryBlock
    from ._retry.budget import RetryBudget, RetryBudgetStatistics
    from ._retry.classify import Match, On
    from ._retry.policy import Wait
    from ._retry.settings import StopEvent
    from ._retry.wrappers import Factory
    from ._stores.http.session import UserHeaders
    from ._temp.api import atomic_dir, atomic_path, atomic_write, sweep, temp_dir, temp_file
    from ._temp.files import AsyncBinaryFile, AsyncTextFile
    from ._temp.manager import TempManager
    from ._transfer.monitoring.tracking import Progress
    from ._transfer.options import Codec, EngineName, Errors, IfExists, OnEvent, Segments, Transform
    from ._transfer.planning.items import SourceLike, Sources
    from ._transfer.planning.manifest.reader import read_manifest
    from ._transfer.report import Event, IngestError, Report, Result
    from ._transfer.run import Run
    from ._transfer.source import Source

# What is not imported above is loaded on first use, so that a program that only retries pays only for that.
_HOMES = {
    "_stores.http.session": ["UserHeaders"],
    "_bulk.concurrent": ["Outcome", "concurrently"],
    "_bulk.process": ["ProcessError", "run_in_process"],
    "_checkpoints.api": ["Checkpoint", "CheckpointRun", "checkpoints"],
    "_core.errors": [
        "BulkheadFull",
        "ChecksumError",
        "CircuitOpen",
        "CleanstopError",
        "ManifestError",
        "ResultRejected",
        "SourceChanged",
        "SourceError",
        "SpaceError",
        "UnusedRetryWarning",
    ],
    "_core.threads": ["run_in_thread", "check_cancelled"],
    "_core.units": ["Duration", "Size"],
    "_datasets.prefetch.api": ["prefetching"],
    "_datasets.shards": ["ShardWriter", "shard_writer"],
    "_disk.sweep": ["SweepResult"],
    "_disk.handles": ["BinaryFile", "TextFile", "BinaryMode", "TempBinaryMode", "TempTextMode", "TextMode"],
    "_disk.floor": ["MinFree"],
    "_disk.target": ["StrPath"],
    "_formats.lines": ["lines"],
    "_guards.bulkhead": ["AdaptiveLimit", "AdaptiveLimitStatistics", "Bulkhead", "BulkheadStatistics"],
    "_guards.breaker": ["CircuitBreaker", "CircuitBreakerStatistics", "State"],
    "_guards.fallbacks": ["Fallback", "fallback"],
    "_guards.hedging": ["hedge"],
    "_guards.keys": ["Keyed", "keyed"],
    "_guards.limiter": ["RateLimiter", "RateLimiterStatistics"],
    "_guards.timeouts": ["Timeout", "timeout"],
    "_retry.backoff": ["Backoff"],
    "_retry.block": ["Attempt", "RetryBlock", "SyncRetryBlock"],
    "_retry.settings": ["StopEvent"],
    "_core.time_limit": ["time_left"],
    "_retry.budget": ["RetryBudget", "RetryBudgetStatistics"],
    "_retry.classify": ["Match", "On", "file_locked", "throttled", "transient"],
    "_retry.wrappers": ["Factory"],
    "_retry.policy": ["RetryPolicy", "Wait", "retrying"],
    "_retry.schedule": ["RetryEvent"],
    "_temp.api": ["atomic_dir", "atomic_path", "atomic_write", "temp_dir", "temp_file", "sweep"],
    "_temp.files": ["AsyncBinaryFile", "AsyncTextFile"],
    "_temp.manager": ["TempManager"],
    "_datasets.api": ["download", "ingest", "ingesting", "stream", "upload"],
    "_cache.api": ["Cache", "CacheEntry", "CachedFile"],
    "_transfer.options": ["Codec", "EngineName", "Errors", "IfExists", "OnEvent", "Segments", "Transform"],
    "_transfer.planning.manifest.reader": ["read_manifest"],
    "_transfer.planning.items": ["SourceLike", "Sources"],
    "_transfer.report": ["Event", "IngestError", "Report", "Result"],
    "_transfer.run": ["Run"],
    "_transfer.source": ["Source"],
    "_transfer.monitoring.tracking": ["Progress"],
}
_exports = _Exports(__name__, _HOMES)

__version__ = "0.2.0"

_MODULES = ("fs", "hub", "mds", "sync", "testing")

__all__ = [
    "AdaptiveLimit",
    "AdaptiveLimitStatistics",
    "AsyncBinaryFile",
    "AsyncTextFile",
    "Attempt",
    "Backoff",
    "BinaryFile",
    "BinaryMode",
    "Bulkhead",
    "BulkheadFull",
    "BulkheadStatistics",
    "Cache",
    "CacheEntry",
    "CachedFile",
    "Checkpoint",
    "CheckpointRun",
    "ChecksumError",
    "CircuitBreaker",
    "CircuitBreakerStatistics",
    "CircuitOpen",
    "CleanstopError",
    "Codec",
    "Duration",
    "EngineName",
    "Errors",
    "Event",
    "Factory",
    "Fallback",
    "IfExists",
    "IngestError",
    "Keyed",
    "ManifestError",
    "Match",
    "MinFree",
    "On",
    "OnEvent",
    "Outcome",
    "ProcessError",
    "Progress",
    "RateLimiter",
    "RateLimiterStatistics",
    "Report",
    "Result",
    "ResultRejected",
    "RetryBlock",
    "RetryBudget",
    "RetryBudgetStatistics",
    "RetryEvent",
    "RetryPolicy",
    "Run",
    "Segments",
    "ShardWriter",
    "Size",
    "Source",
    "SourceChanged",
    "SourceError",
    "SourceLike",
    "Sources",
    "SpaceError",
    "State",
    "StopEvent",
    "StrPath",
    "SweepResult",
    "SyncRetryBlock",
    "TempBinaryMode",
    "TempManager",
    "TempTextMode",
    "TextFile",
    "TextMode",
    "Timeout",
    "Transform",
    "UnusedRetryWarning",
    "UserHeaders",
    "Wait",
    "atomic_dir",
    "atomic_path",
    "atomic_write",
    "check_cancelled",
    "checkpoints",
    "concurrently",
    "download",
    "fallback",
    "file_locked",
    "hedge",
    "ingest",
    "ingesting",
    "keyed",
    "lines",
    "prefetching",
    "read_manifest",
    "retrying",
    "run_in_process",
    "run_in_thread",
    "shard_writer",
    "stream",
    "sweep",
    "temp_dir",
    "temp_file",
    "throttled",
    "time_left",
    "timeout",
    "transient",
    "upload",
]

if not TYPE_CHECKING:  # so that type checkers still catch a misspelt name

    def __getattr__(name):
        if name in _MODULES:
            return importlib.import_module(f".{name}", __name__)
        return _exports.load(name)

    def __dir__():
        return sorted({*globals(), *__all__})
