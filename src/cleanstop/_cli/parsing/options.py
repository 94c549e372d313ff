"""Kinds of value that commands share. They are checked here so that errors name the flag."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from typing import Any

import click

from ..._core import units
from ..._core.contexts import contextmanager
from ..._core.errors import ManifestError
from ..._disk.target import local_path

_HEADER = re.compile(r"([\w!#$%&'*+.^`|~-]+):([\t -~]*)", re.ASCII)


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


def _whole(text: str) -> int:
    if not text.isdecimal():
        raise ValueError(f"it must be a whole number or auto, not {text!r}")
    return int(text)


count = _checked(lambda value: units.count(value, "it"))
seconds = _checked(lambda value: units.positive(value, "it"))
count_or_auto = _checked(lambda text: text if text == "auto" else units.count(_whole(text), "it"))
size = _checked(lambda text: units.size(text, "it"))
size_or_auto = _checked(lambda text: text if text == "auto" else units.size(text, "it"))
rate = _checked(lambda text: units.count(units.size(text.removesuffix("/s"), "it"), "it"))
headers = _checked(_headers)
path = _checked(lambda text: local_path(text, "it"))


@contextmanager
def usage_errors() -> Iterator[None]:
    """Treat the library's refusal of an argument as wrong usage."""
    try:
        yield
    except ManifestError:
        raise
    except (ValueError, TypeError) as error:
        raise click.UsageError(str(error), click.get_current_context()) from None
