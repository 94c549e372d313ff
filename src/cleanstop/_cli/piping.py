"""``fetch -O -``: sources' bytes to standard output, or to a pipe or device that ``-O`` names."""

from __future__ import annotations

import inspect
import os
import stat
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

import anyio

import cleanstop

from .._core.errors import CleanstopError
from .._core.units import format_size, plural
from .._transfer.planning import braces, names
from .._transfer.source import Source
from . import output
from .running import run
from .signals import Stopped


def pipe(sources: list[Source], target: str, keywords: dict[str, Any], *, quiet: bool) -> int:
    """Write the sources one after another. Returns the exit status."""
    taken = inspect.signature(cleanstop.stream).parameters
    given = {name: value for name, value in keywords.items() if name in taken and name != "base_url"}
    shown, started = "standard output" if target == "-" else target, time.monotonic()
    files = written = 0

    async def copy(descriptor: int) -> None:
        nonlocal files, written
        on_screen = os.isatty(descriptor)
        for source in _files(sources, keywords.get("base_url")):
            async with cleanstop.stream(source, progress=not (quiet or on_screen), **given) as chunks:
                async for chunk in chunks:
                    if on_screen and b"\0" in chunk:
                        raise CleanstopError(f"{source} is not text. Send it to a pipe, or to a file with -O NAME.")
                    rest = memoryview(chunk)
                    while rest:
                        count = await _write(descriptor, rest, shown)
                        rest, written = rest[count:], written + count
            files += 1

    def untrusted() -> str:
        return f"Do not use the {format_size(written)} written to {shown}." if written else "Nothing was written."

    try:
        with ExitStack() as stack:
            descriptor = _open(target, stack)
            run(lambda: copy(descriptor))
    except Stopped as stop:
        output.say(f"{stop}. {untrusted()}")
        return stop.status
    except (CleanstopError, OSError) as error:
        output.complain(error)
        if not (quiet or isinstance(error, output.OutputError)):
            output.say(untrusted())
        return 1
    if not quiet:
        elapsed = time.monotonic() - started
        output.say(f"Fetched {plural(files, 'file')} ({format_size(written)}) to {shown} in {elapsed:.1f} s.")
    return 0


def _files(sources: list[Source], base_url: str | None) -> Iterator[Source]:
    for given in sources:
        source = names.resolve(given, base_url)
        yield from braces.expand(source) if braces.is_range(source) else [source]


def _open(target: str, stack: ExitStack) -> int:
    """A pipe is made non-blocking for the while, so that a reader that has stalled cannot hold up a stop."""
    if target == "-":
        descriptor = os.dup(sys.stdout.fileno())
    else:
        descriptor = os.open(target, os.O_WRONLY | getattr(os, "O_BINARY", 0))
    stack.callback(os.close, descriptor)
    if sys.platform != "win32":
        mode = os.fstat(descriptor).st_mode
        if stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode):
            stack.callback(os.set_blocking, descriptor, os.get_blocking(descriptor))
            os.set_blocking(descriptor, False)
    return descriptor


async def _write(descriptor: int, data: memoryview, shown: str) -> int:
    try:
        if sys.platform == "win32" or os.get_blocking(descriptor):
            return await cleanstop.run_in_thread(os.write, descriptor, data)
        return os.write(descriptor, data)
    except BlockingIOError:
        await anyio.wait_writable(descriptor)
        return 0
    except OSError as error:
        raise output.OutputError(f"cannot write to {shown}: {error.strerror}") from error
