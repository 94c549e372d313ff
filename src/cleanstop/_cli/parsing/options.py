"""Kinds of value that commands share. They are checked here so that errors name the flag."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from typing import Any

import click

from ..._core import units
from ..._core.contexts import contextmanager
from ..._core.errors import ManifestError
from ..._core.urls import scheme_of
from ..._disk.target import local_path
from ..printing.advice import with_flags

_HEADER = re.compile(r"([\w!#$%&'*+.^`|~-]+):([\t -~]*)", re.ASCII)
_SECONDS = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}


def _checked(parse: Callable[[Any], object]) -> Callable[[click.Context, click.Parameter, Any], object]:
    def callback(ctx: click.Context, param: click.Parameter, value: Any) -> object:
        try:
            return None if value is None else parse(value)
        except ValueError as error:
            raise click.BadParameter(str(error)) from None

    return callback


def _headers(lines: tuple[str, ...]) -> dict[str, str] | None:
    found: dict[str, str] = {}
    for line in lines:
        if not (match := _HEADER.fullmatch(line)):
            raise ValueError("it must be 'Name: value', in ASCII, on one line")  # not echoed: it may hold a token
        name, value = match[1].lower(), match[2].strip()
        found[name] = f"{found[name]}{'; ' if name == 'cookie' else ', '}{value}" if name in found else value
    return found or None


def _store_options(pairs: tuple[str, ...]) -> dict[str, Any] | None:
    found: dict[str, Any] = {}
    for pair in pairs:
        if not (match := re.fullmatch(r"(?:(\w+)\.)?([\w-]+)=(.*)", pair, re.DOTALL)):
            raise ValueError("it must be KEY=VALUE, such as region=eu-west-1")  # not echoed: it may hold a secret
        group, key, text = match.groups()
        within = found.setdefault(group, {}) if group else found
        if not isinstance(within, dict):
            raise ValueError(f"give {group} or {group}.{key}, not both")
        within[key.replace("-", "_")] = text
    return found or None


def _size_as_typed(text: str) -> str:
    """Errors repeat it in the user's own units."""
    units.size(text, "it")
    return text


def _file_name(text: str) -> str:
    if scheme_of(text):  # as in curl -O URL
        raise ValueError("it takes the name to save under, not a URL. Without -O, a file keeps its own name")
    return local_path(text, "it")


def age(ctx: click.Context, param: click.Parameter, text: str | None) -> float | None:
    if text is None:
        return None
    if not (match := re.fullmatch(r"(\d+\.?\d*|\.\d+)([smhd]?)", text, re.ASCII)):
        raise click.BadParameter(f"it must be seconds, or a time such as 30m, 12h or 7d, not {text!r}")
    return float(match[1]) * _SECONDS[match[2]]


def _whole(text: str) -> int:
    if not text.isdecimal():
        raise ValueError(f"it must be a whole number or auto, not {text!r}")
    return int(text)


count = _checked(lambda value: units.count(value, "it"))
seconds = _checked(lambda value: units.positive(value, "it"))
count_or_auto = _checked(lambda text: text if text == "auto" else units.count(_whole(text), "it"))
size = _checked(_size_as_typed)
size_or_auto = _checked(lambda text: text if text == "auto" else _size_as_typed(text))
rate = _checked(lambda text: units.count(units.size(text.removesuffix("/s"), "it"), "it"))
patterns = _checked(lambda given: given or None)
headers = _checked(_headers)
store_options = _checked(_store_options)
file_name = _checked(_file_name)
path = _checked(lambda text: local_path(text, "it"))


@contextmanager
def usage_errors() -> Iterator[None]:
    """Treat the library's refusal of an argument as wrong usage."""
    try:
        yield
    except ManifestError:
        raise
    except (ValueError, TypeError) as error:
        raise click.UsageError(with_flags(str(error)), click.get_current_context()) from None
