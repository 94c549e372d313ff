"""Retries, temp files and dataset ingestion that stop when told and leave nothing behind."""

import importlib
import sys
from typing import TYPE_CHECKING

from ._core import exports as _exports

# These imports are the one list of public names: `X as X` tells type checkers so, and `_exports` reads them too.
from ._core.errors import BulkheadFull as BulkheadFull
from ._core.errors import ChecksumError as ChecksumError
from ._core.errors import CircuitOpen as CircuitOpen
from ._core.errors import CleanstopError as CleanstopError
from ._core.errors import ManifestError as ManifestError
from ._core.errors import NotAllowed as NotAllowed
from ._core.errors import ResultRejected as ResultRejected
from ._core.errors import SourceChanged as SourceChanged
from ._core.errors import SourceError as SourceError
from ._core.errors import SpaceError as SpaceError
from ._core.errors import UnusedRetryWarning as UnusedRetryWarning
from ._core.threads import check_cancelled as check_cancelled
from ._core.threads import run_in_thread as run_in_thread
from ._core.time_limit import time_left as time_left
from ._retry.backoff import Backoff as Backoff
from ._retry.classify import file_locked as file_locked
from ._retry.classify import throttled as throttled
from ._retry.classify import transient as transient
from ._retry.policy import RetryPolicy as RetryPolicy
from ._retry.policy import retrying as retrying
from ._retry.schedule import RetryEvent as RetryEvent

if TYPE_CHECKING:  # loaded on first use, so that a program that only retries pays only for that
    from ._bulk.concurrent import Outcome as Outcome
    from ._bulk.concurrent import concurrently as concurrently
    from ._bulk.process import ProcessError as ProcessError
    from ._bulk.process import run_in_process as run_in_process
    from ._cache.api import Cache as Cache
    from ._cache.api import CachedFile as CachedFile
    from ._cache.api import CacheEntry as CacheEntry
    from ._checkpoints.api import Checkpoint as Checkpoint
    from ._checkpoints.api import CheckpointRun as CheckpointRun
    from ._checkpoints.api import checkpoints as checkpoints
    from ._core.units import Duration as Duration
    from ._core.units import Size as Size
    from ._datasets.api import download as download
    from ._datasets.api import ingest as ingest
    from ._datasets.api import ingesting as ingesting
    from ._datasets.api import stream as stream
    from ._datasets.api import upload as upload
    from ._datasets.prefetch.api import prefetching as prefetching
    from ._datasets.prefetch.run import PrefetchedFiles as PrefetchedFiles
    from ._datasets.reply import Reply as Reply
    from ._datasets.session import Session as Session
    from ._datasets.shards.api import shard_writer as shard_writer
    from ._datasets.shards.writer import ShardWriter as ShardWriter
    from ._disk.floor import MinFree as MinFree
    from ._disk.handles import BinaryFile as BinaryFile
    from ._disk.handles import BinaryMode as BinaryMode
    from ._disk.handles import TempBinaryMode as TempBinaryMode
    from ._disk.handles import TempTextMode as TempTextMode
    from ._disk.handles import TextFile as TextFile
    from ._disk.handles import TextMode as TextMode
    from ._disk.sweep import SweepResult as SweepResult
    from ._disk.target import StrPath as StrPath
    from ._formats.lines import lines as lines
    from ._guards.breaker import CircuitBreaker as CircuitBreaker
    from ._guards.breaker import CircuitBreakerStatistics as CircuitBreakerStatistics
    from ._guards.breaker import State as State
    from ._guards.bulkhead import AdaptiveLimit as AdaptiveLimit
    from ._guards.bulkhead import AdaptiveLimitStatistics as AdaptiveLimitStatistics
    from ._guards.bulkhead import Bulkhead as Bulkhead
    from ._guards.bulkhead import BulkheadStatistics as BulkheadStatistics
    from ._guards.fallbacks import Fallback as Fallback
    from ._guards.fallbacks import fallback as fallback
    from ._guards.hedging import hedge as hedge
    from ._guards.keys import Keyed as Keyed
    from ._guards.keys import keyed as keyed
    from ._guards.limiter import RateLimiter as RateLimiter
    from ._guards.limiter import RateLimiterStatistics as RateLimiterStatistics
    from ._guards.timeouts import Timeout as Timeout
    from ._guards.timeouts import timeout as timeout
    from ._retry.block import Attempt as Attempt
    from ._retry.block import RetryBlock as RetryBlock
    from ._retry.block import SyncRetryBlock as SyncRetryBlock
    from ._retry.budget import RetryBudget as RetryBudget
    from ._retry.budget import RetryBudgetStatistics as RetryBudgetStatistics
    from ._retry.classify import Match as Match
    from ._retry.classify import On as On
    from ._retry.policy import Wait as Wait
    from ._retry.settings import StopEvent as StopEvent
    from ._retry.wrappers import Factory as Factory
    from ._stores.allow import Allow as Allow
    from ._stores.http.session import UserHeaders as UserHeaders
    from ._stores.registry import EngineName as EngineName
    from ._temp.api import atomic_dir as atomic_dir
    from ._temp.api import atomic_path as atomic_path
    from ._temp.api import atomic_write as atomic_write
    from ._temp.api import sweep as sweep
    from ._temp.api import temp_dir as temp_dir
    from ._temp.api import temp_file as temp_file
    from ._temp.files import AsyncBinaryFile as AsyncBinaryFile
    from ._temp.files import AsyncTextFile as AsyncTextFile
    from ._temp.manager import TempManager as TempManager
    from ._transfer.planning.items import SourceLike as SourceLike
    from ._transfer.planning.items import Sources as Sources
    from ._transfer.planning.manifest import read_manifest as read_manifest
    from ._transfer.progress import Progress as Progress
    from ._transfer.report import Event as Event
    from ._transfer.report import IngestError as IngestError
    from ._transfer.report import Report as Report
    from ._transfer.report import Result as Result
    from ._transfer.settings import Codec as Codec
    from ._transfer.settings import Errors as Errors
    from ._transfer.settings import IfExists as IfExists
    from ._transfer.settings import OnEvent as OnEvent
    from ._transfer.settings import Segments as Segments
    from ._transfer.settings import Transform as Transform
    from ._transfer.source import Source as Source
    from ._transfer.transfers import Run as Run

__version__ = "0.3.0"

if not TYPE_CHECKING:  # so that type checkers still catch a misspelt name
    _homes = _exports.imported_by(sys._getframe().f_code)
    _names = _exports.Exports(__name__, _homes)
    __all__ = sorted(name for names in _homes.values() for name in names)

    def __getattr__(name):
        if name in ("fs", "hub", "mds", "sync", "testing"):
            return importlib.import_module(f".{name}", __name__)
        return _names.load(name)

    def __dir__():
        return sorted({*globals(), *__all__})
