"""``TempManager``: many temp files under one quota and one lifetime."""

from __future__ import annotations

import sys
import threading
import weakref
from collections.abc import AsyncIterator, Iterator
from contextlib import AbstractAsyncContextManager, ExitStack
from pathlib import Path
from typing import Any, Self, overload

from .._core.contexts import asynccontextmanager, contextmanager
from .._core.threads import cleaning_up, entered_in_thread, run_io, run_to_completion
from .._core.units import Size
from .._disk.floor import MinFree
from .._disk.handles import OpenMode, TempBinaryMode, TempTextMode
from .._disk.locks import CLEANUP_GRACE
from .._disk.named_file import NamedHandle
from .._disk.quota import Space, space_at, unwatch, watch
from .._disk.target import StrPath
from . import blocking
from .api import opened
from .files import AsyncBinaryFile, AsyncTextFile


class TempManager:
    """A group of temp files and folders that share one quota and one lifetime. Use it with ``async with``.

    When its block ends, also by an error or a cancellation, everything that it created is deleted, except files
    that were committed or left by ``delete=False``.

    Args:
        dir: Where to make them. By default the system's temp folder.
        quota: A write that would take their total past this raises ``SpaceError``.
        min_free: A write that would leave less free on the disk raises ``SpaceError``. ``None`` turns this off.

    Raises:
        RuntimeError: It is entered while it is already open, or used outside its block.

    Examples:
        ```python
        async with TempManager(quota="1GB") as temps:
            async with temps.file(keep=True) as f:
                await f.write(b"rows")
            print(f.path, temps.used)
        ```
    """

    def __init__(self, dir: StrPath | None = None, *, quota: Size | None = None, min_free: MinFree = "auto") -> None:
        self._dir = dir
        self._space = Space(limit=quota, min_free=min_free)
        self._root: str | None = None
        self._lock = threading.Lock()
        self._owned: dict[ExitStack[Any], None] = {}
        self._files: weakref.WeakSet[Any] = weakref.WeakSet()

    @property
    def used(self) -> int:
        """The bytes in its files, and in what cleanstop wrote beneath its folders."""
        gathered = (file._write_buffer.size for file in self._files if not file.closed)
        return self._space.used + sum(gathered)

    async def __aenter__(self) -> Self:
        if self._root is not None:
            raise RuntimeError("this TempManager is already open; share it inside its one `async with` block")
        self._root = await run_io(blocking.temp_root, self._dir)
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        await run_to_completion(self._close, error)

    def _close(self, error: BaseException | None) -> None:
        with self._lock, cleaning_up(error, CLEANUP_GRACE), ExitStack() as everything:
            self._root = None
            while self._owned:
                everything.push(self._owned.popitem()[0])

    @overload
    def file(
        self,
        mode: TempBinaryMode = "w+b",
        *,
        prefix: str = "",
        suffix: str = "",
        permissions: int | None = None,
        spool: Size | None = None,
        max_bytes: Size | None = None,
        keep: bool = False,
        delete: bool = True,
    ) -> AbstractAsyncContextManager[AsyncBinaryFile]: ...
    @overload
    def file(
        self,
        mode: TempTextMode,
        *,
        prefix: str = "",
        suffix: str = "",
        encoding: str | None = None,
        errors: str | None = None,
        newline: str | None = None,
        permissions: int | None = None,
        spool: Size | None = None,
        max_bytes: Size | None = None,
        keep: bool = False,
        delete: bool = True,
    ) -> AbstractAsyncContextManager[AsyncTextFile]: ...
    @asynccontextmanager
    async def file(
        self,
        mode: str = "w+b",
        *,
        prefix: str = "",
        suffix: str = "",
        encoding: str | None = None,
        errors: str | None = None,
        newline: str | None = None,
        permissions: int | None = None,
        spool: Size | None = None,
        max_bytes: Size | None = None,
        keep: bool = False,
        delete: bool = True,
    ) -> AsyncIterator[Any]:
        """Create a ``temp_file`` that counts towards the quota. An error or a cancellation in its block deletes it.

        Args:
            mode: ``"w"``, ``"w+"`` or ``"r+"``, with ``"b"`` for bytes. The file starts empty in each.
            prefix: Text to put in its name, after the part that cleanstop generates.
            suffix: The end of its name, such as ``".csv"``.
            encoding: For a text mode. UTF-8 by default.
            errors: For a text mode, as in ``open``.
            newline: For a text mode, as in ``open``.
            permissions: Its mode, also once committed. By default ``0o600``.
            spool: Keep it in memory until it is larger than this, such as ``"1MiB"``, or until ``rollover()``.
            max_bytes: A write past this size raises ``SpaceError``.
            keep: If its block ends cleanly, keep the file until the manager's block ends.
            delete: If false and its block ends cleanly, the file stays for good, and leaves the quota.

        Raises:
            SpaceError: The quota or another limit was passed, or the disk is full.
            RuntimeError: The manager is not open.
        """
        context = blocking.temp_file(
            OpenMode(mode, encoding, errors, newline),
            self._root,
            prefix=prefix,
            suffix=suffix,
            permissions=permissions,
            spool=spool,
            max_bytes=max_bytes,
            min_free=None,
            delete=delete,
            within=self._space,
        )
        async with opened(self._file(context, keep=keep, delete=delete)) as file:
            self._files.add(file)
            yield file

    def directory(
        self, *, prefix: str = "", suffix: str = "", permissions: int | None = None
    ) -> AbstractAsyncContextManager[Path]:
        """Create a ``temp_dir``, which is deleted when its block ends, also by a cancellation.

        What cleanstop writes in it counts towards the quota. What other code writes does not.

        Args:
            prefix: Text to put in its name, after the part that cleanstop generates.
            suffix: The end of its name.
            permissions: Its mode. By default ``0o700``.

        Raises:
            RuntimeError: The manager is not open.
        """
        return entered_in_thread(self._directory(prefix, suffix, permissions))

    @contextmanager
    def _file(self, context: Any, *, keep: bool, delete: bool) -> Iterator[NamedHandle]:
        with self._own(context) as (stack, handle):
            if not delete:
                stack.push(handle)  # so that a manager which ends first discards it, and does not keep half a file
            yield handle
            if not delete:
                handle.keep()
            elif keep and not handle.staged.committed:
                handle.finish()
                with self._lock:
                    if stack in self._owned:  # else the manager has just ended, and taken the file along
                        handle.kept = self._watch(stack, handle.path)
                        handle.staged.space.settle(handle.kept)
                        self._owned[stack.pop_all()] = None

    @contextmanager
    def _directory(self, prefix: str, suffix: str, permissions: int | None) -> Iterator[Path]:
        context = blocking.temp_dir(
            self._root, prefix=prefix, suffix=suffix, permissions=permissions, within=self._space
        )
        with self._own(context) as (stack, folder):
            self._watch(stack, folder)
            yield folder

    def _watch(self, stack: ExitStack[Any], path: Path) -> Space:
        space = Space(self._space, space_at(str(path.parent)))  # we may lie in another manager's folder
        stack.callback(unwatch, watch(str(path), space))
        return space

    @contextmanager
    def _own(self, context: Any) -> Iterator[tuple[ExitStack[Any], Any]]:
        """Enter ``context``, to end with this block or with the manager, whichever comes first."""
        stack: ExitStack[Any] = ExitStack()
        try:
            with self._lock:
                if self._root is None:
                    raise RuntimeError("this TempManager is not open: write `async with TempManager() as temps:`")
                self._owned[stack] = None
                value = stack.enter_context(context)
            yield stack, value
        finally:
            stack.__exit__(*sys.exc_info())
            self._owned.pop(stack, None)
