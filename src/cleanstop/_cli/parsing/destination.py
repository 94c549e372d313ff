"""What ``-o`` and ``-O`` mean together. curl and wget give these letters other meanings, so slips are pointed out."""

from __future__ import annotations

import os
import re
import stat
from collections.abc import Sequence
from typing import TYPE_CHECKING

import click

from ..printing import output
from .sources import count_files

if TYPE_CHECKING:
    from cleanstop import Source

_FILE_SUFFIX = r"(?i)[^/\\.]\.(?!v\d+$|d$)(\d?[a-z][a-z0-9]{0,6}|safetensors)$"
_NOT_WITH_A_NAME = {"all_or_nothing", "include", "exclude", "keep_paths", "rank", "world_size", "ray", "write_manifest"}
_NOT_WITH_A_STREAM = {"as_json", "extract", "keep_going", "keep_partial", "quota"}


def warn_if_file_like(dest: str, sources: Sequence[Source]) -> None:
    if dest == "-":
        output.say("warning: -o names a folder, so this makes one called -. For standard output, use -O -.")
    elif re.search(_FILE_SUFFIX, dest) and not os.path.lexists(dest) and count_files(sources) == 1:
        output.say(
            f"warning: -o names a folder, so the file goes inside {dest}{os.sep}. To name the file, use -O {dest}."
        )


def named_file(name: str, dest: str, sources: Sequence[Source]) -> tuple[str, bool]:
    """The path that ``-O name`` stands for, and whether it is a stream. Standard output is ``-``."""
    path = "-" if name in ("-", "/dev/stdout") else name if dest == "." else os.path.join(dest, name)
    streams = path == "-" or _is_pipe_or_device(path)
    context = click.get_current_context()
    for option in context.command.params:
        unusable = option.name in _NOT_WITH_A_NAME or (streams and option.name in _NOT_WITH_A_STREAM)
        value = context.params.get(option.name or "")
        if unusable and value is not None and value is not False:
            raise click.UsageError(f"give -O {name} or {option.opts[-1]}, not both")
    if not streams and (os.path.basename(path) in ("", ".", "..") or _is_folder(path, context.params["extract"])):
        raise click.UsageError(f"-O needs the name of a file, and {path} is a folder; to fetch into it, use -o")
    files = count_files(sources)
    if files is None or (files != 1 and not streams):
        raise click.UsageError("-O is for one file; for several, a folder or a prefix, use -o DIR")
    return path, streams


def _is_folder(path: str, extracting: bool) -> bool:
    """With ``--extract``, the name is that of the archive's folder."""
    return not extracting and os.path.isdir(path)


def _is_pipe_or_device(path: str) -> bool:
    try:
        mode = os.stat(path).st_mode
    except OSError:
        return False
    return stat.S_ISFIFO(mode) or stat.S_ISCHR(mode)
