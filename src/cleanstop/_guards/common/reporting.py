"""What guards say about themselves, in the log and to telemetry."""

from __future__ import annotations

import logging

from ..._core.redact import scrub
from ..._core.signals import logger, notify


def report(event: str, message: str, *args: object, level: int = logging.DEBUG, **fields: object) -> None:
    """Log ``message % args`` with each field as a ``cleanstop_`` attribute of the record, and tell the observers."""
    if logger.isEnabledFor(level):
        extra = {f"cleanstop_{name}": _loggable(value) for name, value in {"event": event, **fields}.items()}
        logger.log(level, message, *args, extra=extra)
    notify(event, **fields)


def _loggable(value: object) -> object:
    if isinstance(value, BaseException):  # a handler that keeps records would keep its frames
        return type(value).__name__
    return scrub(value) if isinstance(value, str) else value
