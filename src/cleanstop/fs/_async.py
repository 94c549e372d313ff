"""The operations of ``fs.sync``, each in a thread that no cancellation can orphan."""

from __future__ import annotations

import functools
import inspect
import math
import os
from collections.abc import Callable, Coroutine, Generator
from contextlib import ExitStack
from typing import Any, ParamSpec, TypeVar, cast

import aiofiles.threadpool
import anyio

from .._core import units
from .._core.threads import run_io, run_to_completion
from .._disk.target import StrPath, cloud_url, local_path
from . import sync

P = ParamSpec("P")
T = TypeVar("T")


def _in_thread(operation: Callable[P, T]) -> Callable[P, Coroutine[Any, Any, T]]:
    @functools.wraps(operation, assigned=("__name__", "__qualname__", "__doc__", "__annotations__"))
    async def call(*args: P.args, **kwargs: P.kwargs) -> T:
        return await run_io(operation, *args, **kwargs)

    return call


def _here_or_in_cloud(operation: Callable[P, T]) -> Callable[P, Coroutine[Any, Any, T]]:
    @functools.wraps(operation, assigned=("__name__", "__qualname__", "__doc__", "__annotations__"))
    async def call(*args: P.args, **kwargs: P.kwargs) -> T:
        url = cloud_url(args[0] if args else kwargs.get("path"))
        if url is None:
            return await run_io(operation, *args, **kwargs)
        from . import _cloud

        bound = inspect.signature(operation).bind(*args, **kwargs)  # a misspelt argument must not be ignored
        bound.arguments["path"] = url
        return cast(T, await getattr(_cloud, operation.__name__)(*bound.args, **bound.kwargs))

    return call


copy = _in_thread(sync.copy)
exists = _here_or_in_cloud(sync.exists)
listdir = _here_or_in_cloud(sync.listdir)
makedirs = _in_thread(sync.makedirs)
move = _in_thread(sync.move)
remove = _here_or_in_cloud(sync.remove)
rename = _in_thread(sync.rename)
replace = _in_thread(sync.replace)
rmdir = _in_thread(sync.rmdir)
rmtree = _here_or_in_cloud(sync.rmtree)
stat = _here_or_in_cloud(sync.stat)


async def wait_for_file(path: StrPath, *, timeout: units.Duration | None = None) -> None:
    """Wait until ``path`` exists. It holds no thread while it waits, and a cancellation ends the wait.

    Args:
        path: A local file or folder.
        timeout: How many seconds to wait. By default there is no limit.

    Raises:
        TimeoutError: It did not appear in time.
    """
    local_path(path)
    limit = math.inf if timeout is None else units.seconds(timeout, "timeout")
    end = anyio.current_time() + limit
    while not await run_io(os.path.exists, path):
        left = end - anyio.current_time()
        if left <= 0:
            raise sync._never_appeared(path, limit)
        await anyio.sleep(min(left, sync._POLL_SECONDS))


class _Calls:
    """A stand-in for aiofiles' event loop, which sends its calls to our threads."""

    def __init__(self, file: Any) -> None:
        self._close = file.close

    def run_in_executor(self, executor: None, fn: Callable[[], T]) -> Coroutine[Any, Any, T]:
        return (run_to_completion if getattr(fn, "func", None) == self._close else run_io)(fn)


class Opening:
    """The result of ``fs.open``. Await it for the file, or use ``async with`` to close it even when cancelled.

    Args:
        opener: Opens the blocking file. ``fs.open`` supplies it.
    """

    def __init__(self, opener: Callable[[], Any]) -> None:
        self._opener = opener
        self._owner = ExitStack()

    def __await__(self) -> Generator[Any, None, Any]:
        return self.__aenter__().__await__()

    async def __aenter__(self) -> Any:
        try:
            file = await run_io(lambda: self._owner.enter_context(self._opener()))
        except BaseException:
            await self.__aexit__()
            raise
        return aiofiles.threadpool.wrap(file, loop=_Calls(file))

    async def __aexit__(self, *details: object) -> None:
        await run_to_completion(self._owner.close)


def _opening(operation: Callable[P, Any]) -> Callable[P, Opening]:
    @functools.wraps(operation, assigned=("__name__", "__qualname__"))
    def call(*args: P.args, **kwargs: P.kwargs) -> Opening:
        """The built-in ``open``, giving a file with aiofiles' interface. Await it, or use ``async with``.

        Only the opening waits for a lock. A cancellation while it opens, or in the block, closes the file. What was
        written stays; to write a file whole or not at all, use ``atomic_write``.

        Args:
            file: A local path, or a file descriptor.
            mode: Such as ``"r"`` or ``"wb"``.
            buffering: The buffer's size, as in the built-in ``open``.
            encoding: For a text mode. By default the locale's.
            errors: For a text mode, how to handle encoding errors.
            newline: For a text mode, how to translate line endings.
            closefd: If false, closing the file leaves a given descriptor open.
            opener: Called with the path and the flags, to get a descriptor.
            lock_timeout: How many seconds to wait while another process has the file locked.

        Raises:
            ValueError: ``file`` is a URL.
            OSError: It cannot be opened. ``PermissionError`` if the lock outlasted ``lock_timeout``.
        """
        return Opening(functools.partial(operation, *args, **kwargs))

    call.__annotations__ = operation.__annotations__ | {"return": Opening}
    return call


open = _opening(sync.open)
