"""Helpers for testing code that has to survive failures and cancellation."""

from ._cancel import cancel_everywhere
from ._faults import Fault, Request
from ._instant import instant_retries
from ._server import FlakyServer

__all__ = ["Fault", "FlakyServer", "Request", "cancel_everywhere", "instant_retries"]
