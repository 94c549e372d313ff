"""What the library reports about itself: the ``cleanstop`` logger, and observers such as telemetry."""

from __future__ import annotations

import logging
from collections.abc import Callable
from typing import Any

logger = logging.getLogger("cleanstop")
logger.addHandler(logging.NullHandler())

observers: list[Callable[[str, dict[str, Any]], None]] = []


def notify(kind: str, /, **details: Any) -> None:
    for observer in observers:
        observer(kind, details)
