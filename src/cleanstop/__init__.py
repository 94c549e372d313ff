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
from ._core.threads.calls import run_in_thread
from ._core.threads.stop import check_cancelled
from ._retry.backoff import Backoff
from ._retry.classify import file_locked, transient
from ._retry.policy import RetryPolicy, retrying
from ._retry.schedule import RetryEvent

if TYPE_CHECKING:
    from ._formats.lines import lines
    from ._guards.breaker import CircuitBreaker
    from ._guards.bulkhead import Bulkhead
    from ._guards.fallbacks import fallback
    from ._guards.hedging import hedge
    from ._guards.limiter import RateLimiter
    from ._guards.timeouts import timeout
    from ._retry.budget import RetryBudget
    from ._temp.api import atomic_dir, atomic_path, atomic_write, temp_dir, temp_file
    from ._temp.manager import TempManager
    from ._temp.sweep import SweepResult, sweep
    from ._transfer.api import download, ingest, ingesting, stream, upload
    from ._transfer.planning.manifest.reader import read_manifest
    from ._transfer.report import Event, IngestError, Report, Result
    from ._transfer.source import Source

# Loaded on first use, so that a program that only retries pays only for that.
_LAZY = {
    "_transfer.api": ("download", "ingest", "ingesting", "stream", "upload"),
    "_formats.lines": ("lines",),
    "_transfer.planning.manifest.reader": ("read_manifest",),
    "_transfer.report": ("Event", "IngestError", "Report", "Result"),
    "_transfer.source": ("Source",),
    "_guards.breaker": ("CircuitBreaker",),
    "_retry.budget": ("RetryBudget",),
    "_guards.bulkhead": ("Bulkhead",),
    "_guards.fallbacks": ("fallback",),
    "_guards.hedging": ("hedge",),
    "_guards.limiter": ("RateLimiter",),
    "_guards.timeouts": ("timeout",),
    "_temp.api": ("atomic_dir", "atomic_path", "atomic_write", "temp_dir", "temp_file"),
    "_temp.manager": ("TempManager",),
    "_temp.sweep": ("SweepResult", "sweep"),
}

_MODULES = ("fs", "mds", "sync", "testing")

__all__ = [
    "Backoff",
    "Bulkhead",
    "BulkheadFull",
    "ChecksumError",
    "CircuitBreaker",
    "CircuitOpen",
    "CleanstopError",
    "Event",
    "IngestError",
    "ManifestError",
    "RateLimiter",
    "Report",
    "Result",
    "ResultRejected",
    "RetryBudget",
    "RetryEvent",
    "RetryPolicy",
    "Source",
    "SourceChanged",
    "SourceError",
    "SpaceError",
    "SweepResult",
    "TempManager",
    "UnusedRetryWarning",
    "atomic_dir",
    "atomic_path",
    "atomic_write",
    "check_cancelled",
    "download",
    "fallback",
    "file_locked",
    "hedge",
    "ingest",
    "ingesting",
    "lines",
    "read_manifest",
    "retrying",
    "run_in_thread",
    "stream",
    "sweep",
    "temp_dir",
    "temp_file",
    "timeout",
    "transient",
    "upload",
]

if not TYPE_CHECKING:  # so that type checkers still catch a misspelt name

    def __getattr__(name):
        if name in _MODULES:
            return importlib.import_module(f".{name}", __name__)
        for module, names in _LAZY.items():
            if name in names:
                globals()[name] = value = getattr(importlib.import_module(f".{module}", __name__), name)
                return value
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__():
        return sorted({*globals(), *__all__})
