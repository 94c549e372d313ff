"""Advice in the command's own terms.

The library's messages name Python keywords: ``if_exists="skip"``, ``headers=``, ``min_free``. Here each becomes the
flag that the running command has for it. Quoted text, paths and URLs are left alone.
"""

from __future__ import annotations

import re

import click

_PHRASES = {
    'errors="continue"': "--keep-going",
    "skip_signature=True": "--no-sign-request",
    "with Source(url, path)": "with -O NAME, or with a path column in a manifest for -i",
    "to fetch one, use ingest": "to fetch one, use cleanstop fetch",
    "or use download,": "or fetch it to a file,",
    "but quota is": "but --quota is",
    "Raise quota,": "Raise --quota,",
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
