"""All that the commands print: results on stdout, everything else on stderr.

No text and no state of a stream causes a traceback. Control characters, which a server can put in a name or
an error, are shown escaped, and messages are scrubbed of secrets.
"""

from __future__ import annotations

import io
import logging
import os
import select
import sys
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import TextIO

from ..._core.contexts import contextmanager
from ..._core.errors import CleanstopError, add_note, add_way_out, explain
from ..._core.redact import printable, scrub
from ..._core.signals import logger
from .advice import with_flags


def wants_bar() -> bool:
    return sys.stderr.isatty()


def _beside_the_bar() -> AbstractContextManager[object]:
    bars = getattr(sys.modules.get("cleanstop._transfer.progress"), "bars", None)
    return type(bars[0]).external_write_mode(sys.stderr) if bars else nullcontext()


class OutputError(CleanstopError):
    """Results cannot be printed any more."""


def prepare() -> None:
    """Make both streams take any text, and Python's warnings one line each."""
    for name in ("stdout", "stderr"):
        stream = getattr(sys, name)
        if stream is None:  # started with it closed
            setattr(sys, name, open(os.devnull, "w", encoding="utf-8", errors="replace"))  # noqa: SIM115
        elif isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    warnings.showwarning = lambda message, *_, **__: say(with_flags(f"warning: {message}"))


def show_log() -> None:
    """Print the library's log, which has a line for each retry."""
    logger.addHandler(_LogLines())
    logger.setLevel(logging.INFO)
    warnings.filterwarnings("ignore", "cleanstop ", RuntimeWarning)  # these are in the log too


class _LogLines(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(with_flags(record.getMessage()))


def emit(*lines: str) -> None:
    """Print lines of results. Raises ``OutputError``, once, if stdout takes no more."""
    try:
        _write(sys.stdout, *lines)
    except OSError as error:
        _abandon(sys.stdout)
        raise OutputError(f"cannot write to standard output: {error.strerror}") from error


def say(line: str) -> None:
    """Print a message, if anyone is there to read it."""
    with tolerating(sys.stderr):
        _write(sys.stderr, scrub(line))


def explained(error: BaseException) -> str:
    """An error and its notes, with any advice in terms of flags."""
    add_way_out(error)
    if isinstance(error, FileNotFoundError):
        try:
            os.getcwd()
        except FileNotFoundError:
            add_note(error, "the current folder has been deleted: change to one that exists")
    return with_flags(explain(error))


def complain(error: BaseException, subject: str = "") -> None:
    """Print an error with its notes, and with ``subject`` unless it names that itself."""
    text = explained(error)
    say(f"error: {text}" if subject in text else f"error: {subject}: {text}")


def flush() -> None:
    """Flush stdout now, since Python reports a failure at exit in its own words and with its own status."""
    with tolerating(sys.stdout):
        sys.stdout.flush()


@contextmanager
def tolerating(stream: TextIO) -> Iterator[None]:
    """Give up on ``stream`` if the block cannot write to it."""
    try:
        yield
    except OSError:
        _abandon(stream)


def abandon_if_blocked() -> None:
    """Give up on a pipe that nobody empties, so that a write to it cannot hold up a stop."""
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError, AttributeError):  # Windows can ask this only of sockets
            if not stream.isatty() and not select.select([], [stream], [], 0)[1]:
                _abandon(stream)


def _write(stream: TextIO, *lines: str) -> None:
    with _beside_the_bar():
        stream.write("\n".join([*map(printable, lines), ""]))
        stream.flush()


def _abandon(stream: TextIO) -> None:
    with suppress(OSError), open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), stream.fileno())
