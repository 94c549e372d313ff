"""Helpers for testing code that has to survive failures."""

from cleanstop.testing._faults import Fault, Request
from cleanstop.testing._server import FlakyServer

__all__ = ["Fault", "FlakyServer", "Request"]
