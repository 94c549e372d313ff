"""How long to wait before the next attempt."""

from __future__ import annotations

import functools
import math
import random
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from .._core import units

RETRY_AFTER_LIMIT = 300.0
_USUAL_DATE = r"(?a)(?:Mon|Tue|Wed|Thu|Fri|Sat|Sun), (\d\d) (\w{3}) ([12]\d{3}) (\d\d):(\d\d):(\d\d) GMT"
_MONTHS = ("Jan", "Feb", "Mar", "Apr", "May", "Jun", "Jul", "Aug", "Sep", "Oct", "Nov", "Dec")

# Not the shared generator: training code seeds that one, so every node would draw the same jitter, and
# a retry would shift the numbers that the program draws next.
_random = random.SystemRandom()


@dataclass(frozen=True, slots=True)
class Backoff:
    """Wait ``min(cap, initial * factor**n) * uniform(1 - jitter, 1)`` before retry ``n``, counted from 0."""

    initial: units.Duration = 0.1
    factor: float = 2.0
    cap: units.Duration = 30.0
    jitter: float = 0.5

    def __post_init__(self) -> None:
        object.__setattr__(self, "initial", units.seconds(self.initial, "initial"))
        object.__setattr__(self, "cap", units.seconds(self.cap, "cap"))
        units.number(self.factor, "factor", 1)
        units.number(self.jitter, "jitter", 0, 1)

    def __call__(self, attempt: int, error: BaseException | None = None) -> float:
        """The wait after attempt number ``attempt``, counted from 1."""
        initial, cap = units.seconds(self.initial, "initial"), units.seconds(self.cap, "cap")
        try:
            full = initial * float(self.factor) ** (attempt - 1)
        except OverflowError:
            full = math.inf if initial else 0.0
        return min(cap, full) * _random.uniform(1 - self.jitter, 1)


def retry_after(error: BaseException) -> float:
    """The least wait that ``error`` asks for, by its ``retry_after`` or its reply's header; else 0."""
    if isinstance(error, BaseExceptionGroup):
        return max(map(retry_after, error.exceptions))
    own = getattr(error, "retry_after", None)
    if isinstance(own, int | float):
        return own if own > 0 else 0.0
    response: Any = getattr(error, "response", None)
    if isinstance(response, Mapping):  # botocore
        headers = response.get("ResponseMetadata", {}).get("HTTPHeaders")
    else:
        headers = getattr(error, "headers", None) or getattr(response, "headers", None)
    return parse_retry_after(headers) if hasattr(headers, "items") else 0.0


def parse_retry_after(headers: Any) -> float:
    """Seconds from a ``Retry-After`` header, in either form of RFC 9110 section 10.2.3; 0 for rubbish."""
    fields = {str(name).lower(): str(value).strip() for name, value in headers.items()}
    value = fields.get("retry-after", "")
    if re.fullmatch(r"[0-9]+(\.[0-9]+)?", value):
        return float(value)
    if (moment := parse_http_date(value)) is None:
        return 0.0
    # Measure from the server's own clock where we can: ours may be hours off.
    return max(0.0, moment - (parse_http_date(fields.get("date")) or time.time()))


@functools.lru_cache(maxsize=64)  # the replies of one second, and the files of one dataset, share their dates
def parse_http_date(text: str | None) -> int | None:
    """Seconds since 1970 for any of HTTP's three date forms, or None."""
    if not text:
        return None
    if usual := re.fullmatch(_USUAL_DATE, text):  # spares most programs the import of email
        day, year, hour, minute, second = map(int, usual.group(1, 3, 4, 5, 6))
        with suppress(ValueError):
            return int(datetime(year, _MONTHS.index(usual[2]) + 1, day, hour, minute, second, tzinfo=UTC).timestamp())
    from email.utils import mktime_tz, parsedate_tz

    try:
        parts = parsedate_tz(text)
        return None if parts is None else mktime_tz((*parts[:9], parts[9] or 0))
    except (ValueError, OverflowError, IndexError):
        return None
