"""The utilities of MosaicML's ``streaming.base.util``. Neither that package nor torch is needed."""

from __future__ import annotations

import functools
import numbers
import os
import random
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, TypeAlias, TypeVar, overload

from .._core import units
from .._core.errors import missing_extra
from .._core.portal import run_blocking
from .._core.threads import pause
from .._disk.target import local_path
from .._retry.callables import require_function
from .._retry.settings import Settings
from ._retries import decorated
from ._shared_memory import remove_stale

__all__ = [
    "bytes_to_int",
    "clean_stale_shared_memory",
    "get_import_exception_message",
    "get_list_arg",
    "merge_index",
    "number_abbrev_to_int",
    "retry",
    "wait_for_file_to_exist",
]

_F = TypeVar("_F", bound=Callable[..., Any])
_Errors: TypeAlias = type[BaseException] | Sequence[type[BaseException]]

_BYTES = {f"{prefix}b": 1024**power for power, prefix in enumerate("kmgtpezy", 1)} | {"b": 1}
_COUNTS = {suffix: 1000**power for power, suffix in enumerate("kmbt", 1)}


def _in_either_order(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Take a number in second place as the order of the releases that had no ``clean_up_fn``."""

    @functools.wraps(fn)
    def reordered(*args: Any, **kwargs: Any) -> Any:
        if len(args) > 1 and isinstance(args[1], numbers.Real):
            args = (args[0], kwargs.pop("clean_up_fn", None), *args[1:])
        return fn(*args, **kwargs)

    return reordered


@overload
def retry(
    exc_class: _Errors = ...,
    clean_up_fn: Callable[[], object] | int | None = ...,
    num_attempts: float = ...,
    initial_backoff: float = ...,
    max_jitter: float = ...,
) -> Callable[[_F], _F]: ...
@overload
def retry(exc_class: _F) -> _F: ...
@_in_either_order
def retry(
    exc_class: Any = Exception,
    clean_up_fn: Any = None,
    num_attempts: float = 3,
    initial_backoff: float = 1.0,
    max_jitter: float = 0.5,
) -> Any:
    """A decorator, also bare, that retries a sync or async function. A cancelled task is never retried.

    Args:
        exc_class: The errors to retry: a class, or a sequence of them.
        clean_up_fn: Called after each such error, the last too. A number here is ``num_attempts``, and the
            arguments after it move up likewise.
        num_attempts: The most attempts, the first included.
        initial_backoff: The first wait, in seconds. Each is twice the one before.
        max_jitter: Up to this many seconds are added to each wait.
    """
    bare = callable(exc_class) and not _is_error_class(exc_class)
    classes: Any = (Exception,) if bare else tuple(exc_class) if isinstance(exc_class, Sequence) else (exc_class,)
    if not all(map(_is_error_class, classes)):
        raise TypeError(f"exc_class must be an exception class or a sequence of them, not {exc_class!r}")
    if clean_up_fn is not None:
        require_function(clean_up_fn, "clean_up_fn")
    attempts = units.count(num_attempts, "num_attempts")
    first = units.seconds(initial_backoff, "initial_backoff")
    jitter = units.seconds(max_jitter, "max_jitter")

    def wait(failures: int, error: Exception) -> float:
        return first * 2.0 ** min(failures - 1, 1023) + random.random() * jitter  # a higher power overflows

    def settings() -> Settings:
        matched = False  # the loop cleans up after any error; upstream only after those of exc_class

        def retryable(error: Exception) -> bool:
            nonlocal matched
            matched = isinstance(error, classes)
            return matched

        def cleanup() -> object:
            return clean_up_fn() if matched else None

        return Settings(retryable, attempts, wait, cleanup=None if clean_up_fn is None else cleanup)

    return decorated(exc_class, settings) if bare else lambda fn: decorated(fn, settings)


def _is_error_class(value: object) -> bool:
    return isinstance(value, type) and issubclass(value, BaseException)


def get_list_arg(text: str) -> list[str]:
    """Split a command-line value into a list.

    Args:
        text: Items with commas between them. Empty text gives ``[]``.
    """
    if not text:
        return []
    return text.split(",")


def bytes_to_int(bytes_str: str | float) -> int:
    """Convert a size to a whole number of bytes, dropping any fraction.

    Args:
        bytes_str: A number, or text such as ``"1.5 GB"``. The units are ``b``, and ``kb`` to ``yb`` as powers of 1024.

    Raises:
        ValueError: The number or the unit cannot be read.
    """
    return _scaled(bytes_str, _BYTES)


def number_abbrev_to_int(abbrev_str: str | float) -> int:
    """Convert an abbreviated count to a whole number, dropping any fraction.

    Args:
        abbrev_str: A number, or text such as ``"1.5k"``. ``k``, ``m``, ``b`` and ``t`` are powers of 1000.

    Raises:
        ValueError: The number or the suffix cannot be read.
    """
    return _scaled(abbrev_str, _COUNTS)


def _scaled(value: str | float, factors: dict[str, int]) -> int:
    with suppress(ValueError, OverflowError, TypeError):
        if not isinstance(value, str):
            return int(value)
        text = value.strip().lower()
        suffix = next(filter(text.endswith, factors), "")
        amount = text.removesuffix(suffix).strip()
        factor = factors.get(suffix, 1)
        if factor > 1:
            return int(float(amount) * factor)  # in floating point, so that it rounds as upstream does
        if amount.isdigit():
            return int(amount)
    raise ValueError(f"Unsupported value/suffix {value!r}: give a whole number, or a number and {', '.join(factors)}")


def wait_for_file_to_exist(
    filename: str | os.PathLike[str], poll_interval: float, timeout: float, err_msg: str
) -> None:
    """Block until a file exists, and for one ``poll_interval`` more, in which its writer may finish.

    Under ``run_in_thread``, a cancellation ends the wait.

    Args:
        filename: A local path.
        poll_interval: The seconds between checks.
        timeout: The most seconds to wait.
        err_msg: The start of the error's message.

    Raises:
        RuntimeError: The file did not appear within ``timeout``.
    """
    local_path(filename, "filename")
    interval = units.seconds(poll_interval, "poll_interval")
    limit = units.seconds(timeout, "timeout")
    started = time.monotonic()
    while not os.path.exists(filename):
        if time.monotonic() - started > limit:
            raise RuntimeError(f"{err_msg} ({filename} did not appear within {limit:g} s)")
        pause(interval)
    pause(interval)


def get_import_exception_message(package_name: str, extra_deps: str) -> str:
    """Return a message that says a package is missing, and how to install it.

    Args:
        package_name: The missing package.
        extra_deps: The extra of cleanstop that provides it.
    """
    return missing_extra(package_name, extra_deps)


def clean_stale_shared_memory() -> None:
    """Unlink Streaming's shared memory segments, except those that another live process has open or mapped.

    Only local rank 0 removes anything. If ``torch.distributed`` is initialised, every rank then waits at a barrier.
    On Windows nothing is ever stale. On macOS, which does not show who holds a segment, it only logs a warning.
    """
    if int(os.environ.get("LOCAL_RANK") or 0) == 0:
        remove_stale()
    distributed = sys.modules.get("torch.distributed")  # what was never imported is not initialised
    if distributed is not None and distributed.is_available() and distributed.is_initialized():
        distributed.barrier()


def merge_index(*args: Any, **kwargs: Any) -> None:
    """The blocking form of ``cleanstop.mds.merge_index``: merge the indexes of MDS partitions into one.

    Each location is a path, a URL or a ``(local, remote)`` pair. Ctrl-C cancels it, and is raised after clean-up.

    Args:
        *args: ``index_file_urls, out, keep_local=True, download_timeout=60``. Leave out the first to merge the
            partitions under ``out``.
        **kwargs: The same by name, and the other options of ``cleanstop.mds.merge_index``.
    """
    from .. import mds  # brings in the transfer code, which the other functions do not need

    run_blocking(lambda: mds.merge_index(*args, **kwargs))
