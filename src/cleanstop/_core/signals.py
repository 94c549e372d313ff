"""What the library reports about itself: the ``cleanstop`` logger, and observers such as telemetry."""

from __future__ import annotations

import logging
from collections.abc import Callable
from typing import Any

from .redact import scrub


def _scrub_record(record: logging.LogRecord) -> bool:
    """The format stays as it is, since log collectors group records by it."""
    if record.args and isinstance(record.args, tuple):
        record.args = tuple(arg if isinstance(arg, int | float) else scrub(str(arg)) for arg in record.args)
    else:
        record.msg = scrub(record.getMessage())
        record.args = ()
    return True


logger = logging.getLogger("cleanstop")
logger.addFilter(_scrub_record)
logger.addHandler(logging.NullHandler())

observers: list[Callable[[str, dict[str, Any]], None]] = []


def notify(kind: str, /, **details: Any) -> None:
    for observer in observers:
        observer(kind, {name: scrub(value) if isinstance(value, str) else value for name, value in details.items()})
