"""Helpers for testing code that has to survive failures and cancellation."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ._cancel import cancel_everywhere
    from ._faults import Fault, Request
    from ._instant import instant_retries
    from ._server import FlakyServer

__all__ = ["Fault", "FlakyServer", "Request", "cancel_everywhere", "instant_retries"]

# Loaded on first use: every pytest run imports this package, for its fixtures.
_LAZY = {
    "Fault": "_faults",
    "FlakyServer": "_server",
    "Request": "_faults",
    "cancel_everywhere": "_cancel",
    "instant_retries": "_instant",
}

if not TYPE_CHECKING:

    def __getattr__(name):
        if name not in _LAZY:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f".{_LAZY[name]}", __name__), name)

    def __dir__():
        return sorted({*globals(), *__all__})
