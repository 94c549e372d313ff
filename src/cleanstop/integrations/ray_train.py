"""Uploads for Ray Train's checkpoints."""

from __future__ import annotations

import importlib
import os
from collections.abc import Callable
from typing import Any

from .. import StrPath, sync
from .._core.urls import scheme_of

__all__ = ["checkpoint_upload_fn"]


def checkpoint_upload_fn(dest: StrPath, **options: Any) -> Callable[[Any, str], Any]:
    """Make a ``checkpoint_upload_fn`` for ``ray.train.report``. Call this in the training function.

    Every worker's files go into one folder under ``dest``. Each worker then writes ``rank-N.manifest.json`` there,
    with the sizes and checksums of its own files. A failed upload raises, and leaves no partial file and no manifest.

    Args:
        dest: The run's folder or cloud URL: ``RunConfig``'s ``storage_path``, then its ``name``.
        **options: For ``cleanstop.sync.upload``, such as ``retry``, ``max_rate`` or ``store_options``.

    Raises:
        ImportError: Ray Train is not installed.
    """
    train = importlib.import_module("ray.train")
    marker = f"rank-{train.get_context().get_world_rank()}.manifest.json"
    root = os.fspath(dest)
    root = root.rstrip("/") if scheme_of(root) else os.path.abspath(root)

    def upload(checkpoint: Any, name: str) -> Any:
        with checkpoint.as_directory() as folder:
            sync.upload(folder, f"{root}/{name}", marker=marker, **options)
        return train.Checkpoint(f"{root}/{name}")

    return upload
