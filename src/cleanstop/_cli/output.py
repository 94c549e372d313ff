"""All that the commands print: results on stdout, everything else on stderr.

No text and no state of a stream causes a traceback. Control characters, which a server can put in a name or
an error, are shown escaped, and messages are scrubbed of secrets.

The library's messages name Python keywords: ``if_exists="skip"``, ``headers=``, ``min_free``. ``with_flags`` turns each
into the flag that the running command has for it, and leaves quoted text, paths and URLs alone.
"""

from __future__ import annotations

import io
import logging
import os
import re
import select
import sys
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import TextIO

import click

from .._core.contexts import contextmanager
from .._core.errors import CleanstopError, add_note, add_way_out, explain
from .._core.redact import printable, scrub
from .._core.signals import logger


def wants_bar() -> bool:
    return sys.stderr.isatty()


def _beside_the_bar() -> AbstractContextManager[object]:
    bars = getattr(sys.modules.get("cleanstop._transfer.bar"), "bars", None)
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


_PHRASES = {
    'errors="continue"': "--keep-going",
    "skip_signature=True": "--no-sign-request",
    "with Source(url, path)": "with -O NAME, or with a path column in a manifest for -i",
    "to fetch one, use ingest": "to fetch one, use cleanstop fetch",
    "or use download,": "or fetch it to a file,",
    "but max_bytes is": "but --max-bytes is",
    "Raise max_bytes": "Raise --max-bytes",
    "but quota is": "but --quota is",
    "Raise quota,": "Raise --quota,",
    "leave out extract": "leave out --extract",
    "extract needs a local": "--extract needs a local",
    "cache needs a local": "--cache needs a local",
    "quota needs a local": "--quota needs a local",
    "delete needs a": "--delete needs a",
    "delete would": "--delete would",
    "marker needs one": "--marker needs one",
    "marker must": "--marker must",
    "marker and if_exists": "--marker and if_exists",
}
_TOKEN = r"""(?x)
    (?<!\w) '[^']*'
    | (?<![^\s(]) (?:retry=)? retrying\( (?P<policy>attempts|timeout) = (?P<setting>[^(),]*) \)
    | (?<![^\s(]) (?P<keyword>[a-z_]+) (?P<equals>= (?P<value> "[^"]*" | '[^']*' | \w+(?:\.\d\w*)? | \.\.\. )? )?
      (?= [.,;:)]* (?:\s|$) )
"""

_command: click.Command | None = None


def deletion(path: str, *, as_json: bool) -> str:
    """A dry run's line for what ``--delete`` would remove."""
    import json

    return json.dumps({"delete": path}) if as_json else f"delete {printable(path)}"


def use_flags_of(command: click.Command) -> None:
    global _command
    _command = command


def with_flags(text: str) -> str:
    """``text`` with flags in place of keywords."""
    parameters = _command.params if _command is not None else []
    flags = {each.name: max(each.opts, key=len) for each in parameters if isinstance(each, click.Option)}

    def flag_for(match: re.Match[str]) -> str:
        keyword, value = match["keyword"] or match["policy"], match["value"] or match["setting"]
        is_plain_word = match["keyword"] and not match["equals"] and "_" not in keyword
        if keyword not in flags or is_plain_word:
            return match[0]
        if value in (None, "True", "..."):
            return flags[keyword]
        if value in ("False", "None"):
            return f"no {flags[keyword]}"
        return flags[keyword] + " " + value.strip("\"'")

    for phrase, ours in _PHRASES.items():
        text = text.replace(phrase, ours)
    return re.sub(_TOKEN, flag_for, text)
