"""Helpers for testing code that has to survive failures and cancellation."""

from typing import TYPE_CHECKING

from .._core.exports import Exports as _Exports

if TYPE_CHECKING:
    from ._cancel import cancel_everywhere
    from ._faults import Fault, Request, Step
    from ._instant import instant_retries
    from ._server import FlakyServer

__all__ = ["Fault", "FlakyServer", "Request", "Step", "cancel_everywhere", "instant_retries"]

# Loaded on first use: every pytest run imports this package, for its fixtures.
_HOMES = {
    "_cancel": ["cancel_everywhere"],
    "_faults": ["Fault", "Request", "Step"],
    "_instant": ["instant_retries"],
    "_server": ["FlakyServer"],
}
_exports = _Exports(__name__, _HOMES)

if not TYPE_CHECKING:

    def __getattr__(name):
        return _exports.load(name)

    def __dir__():
        return sorted({*globals(), *__all__})
