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
from ._core.stop import check_cancelled
from ._core.threads import run_in_thread
from ._policies.backoff import Backoff
from ._policies.classify import file_locked, transient
from ._policies.retry import RetryPolicy, retrying
from ._policies.schedule import RetryEvent

if TYPE_CHECKING:
    from ._ingest.api import download, ingest, ingesting, stream, upload
    from ._ingest.lines import lines
    from ._ingest.manifest import read_manifest
    from ._ingest.report import Event, IngestError, Report, Result
    from ._ingest.source import Source
    from ._policies.breaker import CircuitBreaker
    from ._policies.budget import RetryBudget
    from ._policies.bulkhead import Bulkhead
    from ._policies.fallbacks import fallback
    from ._policies.hedging import hedge
    from ._policies.limiter import RateLimiter
    from ._policies.timeouts import timeout
    from ._temp.api import atomic_dir, atomic_path, atomic_write, temp_dir, temp_file
    from ._temp.manager import TempManager
    from ._temp.sweep import SweepResult, sweep

# Loaded on first use, so that a program that only retries pays only for that.
_LAZY = {
    "_ingest.api": ("download", "ingest", "ingesting", "stream", "upload"),
    "_ingest.lines": ("lines",),
    "_ingest.manifest": ("read_manifest",),
    "_ingest.report": ("Event", "IngestError", "Report", "Result"),
    "_ingest.source": ("Source",),
    "_policies.breaker": ("CircuitBreaker",),
    "_policies.budget": ("RetryBudget",),
    "_policies.bulkhead": ("Bulkhead",),
    "_policies.fallbacks": ("fallback",),
    "_policies.hedging": ("hedge",),
    "_policies.limiter": ("RateLimiter",),
    "_policies.timeouts": ("timeout",),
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
