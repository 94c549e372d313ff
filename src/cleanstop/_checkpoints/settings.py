"""The arguments of ``checkpoints``, checked."""

from __future__ import annotations

import os
import signal
from collections.abc import Iterable, Mapping
from typing import Any

from .._core import units
from .._core.urls import as_text, is_local, local_path, scheme_of
from .._disk.floor import MinFree, parse_floor
from .._disk.target import absolute
from .._stores.buckets.buckets import SCHEMES
from .._transfer.settings import SessionSettings
from .retention import Best, Retention


class CheckpointSettings:
    def __init__(self, given: Mapping[str, Any]) -> None:
        if scheme_of(os.fspath(given["dir"])):
            raise ValueError("dir must be a local folder; give the URL as remote=")
        self.dir = absolute(given["dir"], "dir")
        keep = None if given["keep"] is None else units.count(given["keep"], "keep")
        keep_every = None if given["keep_every"] is None else units.count(given["keep_every"], "keep_every")
        self.retention = Retention(keep, keep_every, _best(given["best"]))
        self.run_id = _run_id(given["run_id"])
        self.read_only = bool(given["read_only"])
        self.signals = _signals(given["signals"])
        self.grace = units.seconds(given["grace"], "grace")
        self.world_size = units.count(given["world_size"], "world_size")
        self.rank = units.count(given["rank"], "rank", 0)
        if self.rank >= self.world_size:
            raise ValueError(f"rank must be less than world_size, {self.world_size}, not {self.rank}")
        self.rank_timeout = units.seconds(given["rank_timeout"], "rank_timeout")
        self.lock_timeout = units.seconds(given["lock_timeout"], "lock_timeout")
        self.min_free: MinFree = given["min_free"]
        parse_floor(self.min_free)
        # A checkpoint may hold any bytes, even those of a Git LFS pointer.
        self.session = SessionSettings(
            retry=given["retry"], store_options=given["store_options"], allow_placeholders=True
        )
        self.remote = None if given["remote"] is None else self._remote(os.fspath(as_text(given["remote"])))

    def _remote(self, location: str) -> str:
        if not (is_local(location) or scheme_of(location) in SCHEMES):
            raise ValueError("remote must be a bucket's URL, such as s3://bucket/run, or a folder")
        if not is_local(location):
            return location
        path = absolute(local_path(location), "remote")
        if os.path.normpath(path) == os.path.normpath(self.dir):
            raise ValueError("remote must be another folder than dir")
        return path


def _best(best: object) -> Best | None:
    match best:
        case None:
            return None
        case (str(name), "min"):
            return name, "min"
        case (str(name), "max"):
            return name, "max"
    raise ValueError(f'best must be a metric and "min" or "max", such as ("loss", "min"), not {best!r}')


def _run_id(run_id: object) -> str | None:
    if run_id is None or (isinstance(run_id, str) and run_id):
        return run_id
    raise ValueError(f'run_id must be text, such as "bert-large-7", not {run_id!r}')


def _signals(numbers: Iterable[int]) -> set[signal.Signals]:
    try:
        chosen = {signal.Signals(number) for number in numbers}
    except (TypeError, ValueError):
        raise ValueError(f"signals must be a list such as [signal.SIGTERM, signal.SIGUSR1], not {numbers!r}") from None
    if any(each.name in ("SIGKILL", "SIGSTOP") for each in chosen):
        raise ValueError("signals cannot hold SIGKILL or SIGSTOP, which no program can handle")
    return chosen


def checked_metrics(metrics: Mapping[str, Any] | None) -> dict[str, Any]:
    """A copy that JSON can hold. Tensors and NumPy's scalars become floats."""
    if not isinstance(metrics, Mapping | None):
        raise TypeError(f'metrics must be a mapping such as {{"loss": 0.3}}, not {type(metrics).__name__}')
    checked = {}
    for name, value in (metrics or {}).items():
        if not isinstance(name, str):
            raise TypeError(f"a metric's name must be text, not {name!r}")
        try:
            plain = value.item() if hasattr(value, "item") else value
            checked[name] = plain if isinstance(plain, int | str | None) else float(plain)
        except (TypeError, ValueError, RuntimeError):
            raise TypeError(f"the metric {name!r} must be one number or text, not {type(value).__name__}") from None
    return checked
