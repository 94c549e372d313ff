"""A package's public names: loaded on first use, and shown and pickled under the package's name."""

from __future__ import annotations

import importlib
import sys
import typing
from collections.abc import Mapping, Sequence
from types import FunctionType
from typing import Any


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
    """Give ``package``'s name to the classes and functions among ``values`` that its private modules define."""
    for value in values:
        if isinstance(value, type | FunctionType) and value.__module__.startswith(f"{package}._"):
            if isinstance(value, type):
                _resolve_annotations(value)
            else:
                _move_overloads(value, package)
            value.__module__ = package


def _resolve_annotations(cls: type) -> None:
    """Evaluate them now: ``get_type_hints`` would look for their names in the class's new module."""
    annotations = vars(cls).get("__annotations__", {})
    fields = vars(cls).get("__dataclass_fields__", {})
    home = cls.__module__
    for name, text in annotations.items():
        if isinstance(text, str):
            try:
                annotations[name] = eval(text, vars(sys.modules[home]))
            except NameError:  # imported only for type checkers, or another thread is still loading the module
                annotations[name] = typing.ForwardRef(text, module=home)
            if name in fields:
                fields[name].type = annotations[name]


def _move_overloads(function: FunctionType, package: str) -> None:
    """``typing`` files a function's overloads under its module's name."""
    for form in typing.get_overloads(function):
        form.__module__ = package
        typing.overload(form)
