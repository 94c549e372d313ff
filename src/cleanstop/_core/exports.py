"""A package's public names: loaded on first use, with its errors and functions shown under the package's name."""

from __future__ import annotations

import dis
import importlib
import sys
import typing
from collections.abc import Mapping, Sequence
from types import CodeType, FunctionType
from typing import Any


def imported_by(code: CodeType) -> dict[str, list[str]]:
    """The names that a package's ``__init__`` imports from its private modules and does not rename, by module.

    The imports under ``TYPE_CHECKING`` never run, but they are compiled. So they can be read here, also in a frozen
    program that has no source files.
    """
    homes: dict[str, list[str]] = {}
    module = name = ""
    for instruction in dis.get_instructions(code):
        if instruction.opname == "IMPORT_NAME":
            module = instruction.argval
        elif instruction.opname == "IMPORT_FROM":
            name = instruction.argval
        elif instruction.opname == "STORE_NAME" and instruction.argval == name and module.startswith("_"):
            homes.setdefault(module, []).append(name)
    return homes


class Exports:
    """The names that ``package`` takes from its private modules. ``homes`` lists them by module."""

    def __init__(self, package: str, homes: Mapping[str, Sequence[str]]) -> None:
        self._package = package
        self._homes = {name: f"{package}.{module}" for module, names in homes.items() for name in names}
        self._rename_loaded()

    def load(self, name: str) -> Any:
        """Import a name into the package, or raise ``AttributeError``."""
        if name not in self._homes:
            raise AttributeError(f"module {self._package!r} has no attribute {name!r}")
        value = getattr(importlib.import_module(self._homes[name]), name)
        self._rename_loaded()
        setattr(sys.modules[self._package], name, value)
        return value

    def _rename_loaded(self) -> None:
        # Not only the name that was asked for: `ingest` can raise an `IngestError` that nobody has imported.
        adopt(self._package, [getattr(sys.modules.get(home), name, None) for name, home in self._homes.items()])


def adopt(package: str, values: Sequence[object]) -> None:
    """Give ``package``'s name to the errors and functions among ``values`` that its private modules define.

    A traceback then shows the name to catch. Other classes keep their module, where ``inspect.getsource`` and
    ``get_type_hints`` look for them.
    """
    for value in values:
        if not getattr(value, "__module__", "").startswith(f"{package}._"):
            continue
        if isinstance(value, FunctionType):
            _move_overloads(value, package)
            value.__module__ = package
        elif isinstance(value, type) and issubclass(value, BaseException):
            value.__module__ = package


def _move_overloads(function: FunctionType, package: str) -> None:
    """``typing`` files a function's overloads under its module's name."""
    for form in typing.get_overloads(function):
        form.__module__ = package
        typing.overload(form)
