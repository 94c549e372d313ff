"""A checkpoint plugin for Lightning, under either of its names: ``lightning`` or ``pytorch_lightning``."""

from __future__ import annotations

import copy
import importlib
import os
import traceback
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from functools import partial
from typing import Any

from .. import MinFree, StrPath, sync
from .._core.contexts import contextmanager
from .._core.signals import logger
from .._core.urls import scheme_of
from .._disk.target import cloud_url
from ..fs import sync as fs

__all__ = ["CheckpointIO"]


class CheckpointIO:
    """A Lightning plugin that saves each checkpoint whole or not at all, and raises every failure.

    A path may be an ``s3://``, ``gs://`` or ``az://`` URL, which is written with no local copy. A save that is
    interrupted leaves the old file.

    Args:
        background: Copy the tensors, then write in a thread while training goes on. A save waits for the one before
            it, so there is one copy at most. A failure is logged at once, and raised by the next save, load or
            ``teardown``. The saves of a ``ModelCheckpoint`` with ``save_last="link"`` stay in the foreground.
        min_free: A save that would leave less free on the disk raises ``SpaceError``. ``None`` turns this off.
        store_options: For cloud URLs, the store's endpoint and credentials, as in ``ingest``.

    Raises:
        ImportError: Lightning is not installed.

    Examples:
        ```python
        trainer = Trainer(plugins=[CheckpointIO(background=True)])
        ```
    """

    def __init__(
        self, *, background: bool = False, min_free: MinFree = "auto", store_options: Mapping[str, Any] | None = None
    ) -> None:
        _register()
        self._background = background
        self._min_free = min_free
        self._store_options = None if store_options is None else dict(store_options)
        self._thread: ThreadPoolExecutor | None = None
        self._queued: list[Future[None]] = []
        self._save_failed = False
        self._last_saved: str | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_thread": None, "_queued": []}

    def save_checkpoint(self, checkpoint: dict[str, Any], path: StrPath, storage_options: Any = None) -> None:
        """Write a checkpoint, and create its folder if needed. A failure or Ctrl-C leaves the old file.

        Args:
            checkpoint: The state to pass to ``torch.save``.
            path: A local path or a URL.
            storage_options: Must be ``None``.

        Raises:
            TypeError: ``storage_options`` was given. As in Lightning's own plugin, there are none.
            OSError: This save failed, or earlier work in the background did. ``SpaceError`` for a full disk.
            SourceError: The store refused, or could not be reached.
        """
        if storage_options is not None:
            raise TypeError("A save takes no storage_options. Use CheckpointIO(store_options=...) for a cloud store.")
        self._wait()
        self._save_failed = True  # until it is written
        name = _resolve(path)
        saver = _calling_model_checkpoint()
        # A resumed run may save to the link to its best checkpoint, which must not be overwritten through it.
        save = self._save_over_link if saver and os.path.islink(name) else self._save
        if not self._background or _links_last(saver):  # Lightning links to the file as soon as we return
            save(checkpoint, name)
            return
        if saver:
            saver.file_exists = partial(self._file_exists, saver)
        self._run(save, _snapshot(checkpoint), name)

    def load_checkpoint(self, path: StrPath, map_location: Any = "cpu", weights_only: bool | None = None) -> Any:
        """Wait for any background save, then read a checkpoint and return it.

        Args:
            path: A local path or a URL.
            map_location: Passed to ``torch.load``.
            weights_only: Passed to ``torch.load``.

        Raises:
            FileNotFoundError: There is no such checkpoint.
        """
        self._wait()
        load = importlib.import_module("torch").load
        name = _resolve(path)
        if not scheme_of(name):
            return load(name, map_location=map_location, weights_only=weights_only)
        with sync.temp_dir() as folder:
            local = folder / "checkpoint"
            try:
                sync.download(name, local, durable=False, min_free=self._min_free, store_options=self._store_options)
            except Exception as error:
                if getattr(error, "status", None) == 404:
                    raise FileNotFoundError(f"No such checkpoint: {error}") from error
                raise
            return load(local, map_location=map_location, weights_only=weights_only)

    def remove_checkpoint(self, path: StrPath) -> None:
        """Remove a checkpoint once the last save has finished. If that save failed, nothing is removed.

        Args:
            path: A file or a folder, local or in a bucket. It need not exist.
        """
        name = _resolve(path)
        saver = _calling_model_checkpoint()
        if not _links_last(saver):
            self._run(self._remove, name)
            return
        if self._last_saved:  # Lightning moves the link only after the removal, and a kill may come between
            _move_link(_resolve(saver.last_model_path), name, self._last_saved)
        self._remove(name)

    def teardown(self) -> None:
        """Wait for queued work, and raise its failure. The plugin can be used again afterwards."""
        try:
            self._wait()
        finally:
            _forget_listings()  # on the ranks that did not save, too
            if self._thread is not None and not self._queued:
                self._thread.shutdown()
                self._thread = None

    def _run(self, work: Callable[..., None], *args: Any) -> None:
        if not self._background:
            work(*args)
            return
        self._thread = self._thread or ThreadPoolExecutor(1, "cleanstop-checkpoint")
        self._queued.append(self._thread.submit(work, *args))
        self._queued[-1].add_done_callback(_log_failure)

    def _wait(self) -> None:
        outcomes = [each.exception() for each in self._queued]
        errors = [error for error in outcomes if error is not None]
        self._queued.clear()
        if errors:
            raise errors[0]

    def _file_exists(self, saver: Any, *args: Any, **kwargs: Any) -> Any:
        """``ModelCheckpoint`` would take the name of a save under way for free, and overwrite one of its top k."""
        wait(self._queued)
        return type(saver).file_exists(saver, *args, **kwargs)

    def _save(self, checkpoint: dict[str, Any], path: str) -> None:
        if not scheme_of(path):
            os.makedirs(os.path.dirname(path), exist_ok=True)
            self._write(checkpoint, path)
        elif cloud_url(path):
            self._write(checkpoint, path)
            _forget_listings()
        else:  # an HTTP PUT has to know its size, and is sent again whole
            with sync.temp_dir() as folder:
                self._write(checkpoint, folder / "checkpoint", durable=False)
                sync.upload(folder / "checkpoint", path)
        self._saved(path)

    def _save_over_link(self, checkpoint: dict[str, Any], link: str) -> None:
        with _replacing(link) as new:
            self._write(checkpoint, new)
        self._saved(link)

    def _saved(self, path: str) -> None:
        self._save_failed = False
        self._last_saved = path

    def _write(self, checkpoint: dict[str, Any], path: StrPath, *, durable: bool = True) -> None:
        options = self._store_options
        with sync.atomic_write(path, durable=durable, min_free=self._min_free, store_options=options) as file:
            importlib.import_module("torch").save(checkpoint, file)

    def _remove(self, path: str) -> None:
        if self._save_failed:
            return
        if os.path.isdir(path) and not os.path.islink(path):
            fs.rmtree(path, missing_ok=True)
            return
        try:
            fs.remove(path, missing_ok=True, store_options=self._store_options)
        except IsADirectoryError:  # in a bucket
            fs.rmtree(path, missing_ok=True, store_options=self._store_options)
        if cloud_url(path):
            _forget_listings()


def _calling_model_checkpoint() -> Any:
    """None for a direct call. Lightning gives a plugin no way to its callbacks but the stack."""
    for frame, _ in traceback.walk_stack(None):
        if frame.f_globals.get("__name__", "").endswith(".callbacks.model_checkpoint"):
            return frame.f_locals.get("self")
    return None


def _links_last(saver: Any) -> bool:
    return saver is not None and saver.save_last == "link" and saver.save_top_k != 0


def _move_link(link: str, old: str, new: str) -> None:
    if os.path.islink(link) and os.path.realpath(link) == os.path.realpath(old) and link not in (old, new):
        with _replacing(link) as staged:
            os.symlink(os.path.relpath(new, os.path.dirname(link)), staged)


@contextmanager
def _replacing(link: str) -> Iterator[str]:
    """Give a path whose content then takes the place of the link itself, in one step."""
    with sync.temp_dir(dir=os.path.dirname(link)) as folder:
        new = os.path.join(folder, os.path.basename(link))
        yield new
        os.replace(new, link)


def _forget_listings() -> None:
    """Lightning looks at a bucket through fsspec, which keeps its listings and knows nothing of our changes."""
    for scheme, kind in list(importlib.import_module("fsspec").registry.items()):
        if cloud_url(f"{scheme}://"):
            for filesystem in list(kind._cache.values()):  # asking fsspec would give this thread a new one
                filesystem.invalidate_cache()


def _register() -> None:
    """Each package has a base class of its own, and a Trainer knows its plugins by that."""
    found = False
    for package in ("lightning.fabric", "lightning_fabric"):
        with suppress(ModuleNotFoundError):
            importlib.import_module(f"{package}.plugins").CheckpointIO.register(CheckpointIO)
            found = True
    if not found:
        raise ImportError("Lightning is needed for this but is not installed. Install it with: pip install lightning")


def _resolve(path: StrPath) -> str:
    """A URL as it is, and a local path in full, since the working folder may change before queued work runs."""
    name = os.fspath(path).removeprefix("file://")
    return name if scheme_of(name) else os.path.abspath(os.path.expanduser(name))


def _snapshot(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """A copy that training cannot change. Its tensors are on the CPU, and tied weights stay tied."""
    tensor = importlib.import_module("torch").Tensor
    copies: dict[int, Any] = {}
    views: dict[tuple[Any, ...], Any] = {}
    pending: list[Any] = [checkpoint]
    seen = set()
    while pending:
        value = pending.pop()
        if id(value) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, dict | list | tuple):
            pending.extend(value.values() if isinstance(value, dict) else value)
        elif type(value) is tensor and (not value.is_cpu or not value.is_leaf):  # deepcopy is right for the rest
            key: tuple[Any, ...] = (id(value),)
            with suppress(RuntimeError):  # a sparse tensor has no address
                key = (value.device, value.data_ptr(), value.dtype, value.shape, value.stride())
            if key not in views:
                views[key] = value.detach().to("cpu", copy=True)
            copies[id(value)] = views[key]
    return copy.deepcopy(checkpoint, copies)


def _log_failure(work: Future[None]) -> None:
    error = work.exception()
    if error is not None:
        logger.error("A checkpoint could not be saved or removed: %s", error)
