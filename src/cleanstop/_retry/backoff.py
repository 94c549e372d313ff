"""How long to wait before the next attempt."""

from __future__ import annotations

import functools
import math
import random
import re
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from .._core import units
from .clients import PUSHBACK, THROTTLING_STATUSES, attribute, headers_of, look_up, lowered, status_of

RETRY_AFTER_LIMIT = 300.0
STAGGER = "_cleanstop_stagger"  # on a refusal: the seconds to add to its retry_after, so that callers return in turn
_USUAL_DATE = r"(?a)(?:Mon|Tue|Wed|Thu|Fri|Sat|Sun), (\d\d) (\w{3}) ([12]\d{3}) (\d\d):(\d\d):(\d\d) GMT"
_MONTHS = ("Jan", "Feb", "Mar", "Apr", "May", "Jun", "Jul", "Aug", "Sep", "Oct", "Nov", "Dec")

# Not the shared generator: training code seeds that one, so every node would draw the same jitter, and
# a retry would shift the numbers that the program draws next.
_random = random.SystemRandom()


@dataclass(frozen=True, slots=True)
class Backoff:
    """Exponential backoff with jitter, for ``retrying(wait=...)``.

    The wait before retry ``n``, counted from 0, is ``min(cap, initial * factor**n) * uniform(1 - jitter, 1)``.

    Args:
        initial: The first wait, in seconds or as a ``timedelta``.
        factor: What each wait is multiplied by to give the next; at least 1.
        cap: The longest wait.
        jitter: The largest share of a wait that is taken off at random, from 0 to 1.

    Raises:
        TypeError: An argument is not a number or a duration.
        ValueError: An argument is out of range.
    """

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
        initial = units.seconds(self.initial, "initial")
        cap = units.seconds(self.cap, "cap")
        try:
            full = initial * float(self.factor) ** (attempt - 1)
        except OverflowError:
            full = math.inf if initial else 0.0
        return min(cap, full) * _random.uniform(1 - self.jitter, 1)


def with_jitter(asked: float) -> float:
    """A server's wait and up to a tenth more, so that the clients that it told do not all come back at once."""
    return asked + _random.uniform(0, min(asked / 10, 5))


def retry_after(error: BaseException) -> float:
    """The least wait that ``error`` asks for, by its ``retry_after`` or its reply's headers; else 0."""
    error, _ = look_up(error)
    if isinstance(error, BaseExceptionGroup):
        return max(map(retry_after, error.exceptions))
    own = attribute(error, "retry_after")
    if isinstance(own, int | float):
        return own if own > 0 else 0.0
    return parse_retry_after(headers_of(error), status_of(error))


def parse_retry_after(headers: Any, status: int | None = None) -> float:
    """The seconds that a reply asks us to wait, from the most exact header that it has; 0 for none, or rubbish."""
    fields = lowered(headers)
    for name in ("retry-after-ms", "x-ms-retry-after-ms", PUSHBACK):
        milliseconds = _number(fields.get(name))
        if milliseconds is not None:
            return milliseconds / 1000
    value = fields.get("retry-after")  # either form of RFC 9110 section 10.2.3
    seconds = _number(value)
    if seconds is not None:
        return seconds
    moment = parse_http_date(value)
    if moment is not None:
        return _until(moment, fields)
    # These come with every reply, so they are a wait only for a limit that is used up.
    refused = status is None or status in THROTTLING_STATUSES
    waits = [_reset(reset, fields) for left, reset in _limits(fields) if _number(left) == 0 or (refused and not left)]
    return max(waits, default=0.0)


def _limits(fields: dict[str, str]) -> Iterator[tuple[str | None, str]]:
    """What remains of each rate limit, and when it resets."""
    for prefix in ("ratelimit", "x-ratelimit", "x-rate-limit"):
        reset = fields.get(f"{prefix}-reset")
        if reset:
            yield fields.get(f"{prefix}-remaining"), reset
    # `"burst";r=0;t=5, "day";r=90;t=600`, or in earlier drafts `limit=10, remaining=0, reset=5`
    text = re.sub(r'"[^"]*"', "", fields.get("ratelimit", ""))
    for policy in [text] if "reset=" in text else text.split(","):
        values = dict(re.findall(r"\b(r|t|remaining|reset)=([^;,\s]+)", policy))
        reset = values.get("t") or values.get("reset")
        if reset:
            yield values.get("r") or values.get("remaining"), reset


def _reset(text: str, fields: dict[str, str]) -> float:
    """Servers give seconds from now, seconds or milliseconds since 1970, or a date."""
    number = _number(text)
    if number is not None:
        return number if number < 1e9 else _until(number if number < 1e12 else number / 1000, fields)
    with suppress(ValueError):
        moment = datetime.fromisoformat(text)
        return _until(moment.replace(tzinfo=moment.tzinfo or UTC).timestamp(), fields)
    return _until(parse_http_date(text) or 0, fields)


def _number(text: str | None) -> float | None:
    found = re.fullmatch(r"([0-9]+(\.[0-9]+)?)(,.*)?", text or "")  # a proxy may repeat the header
    return float(found[1]) if found else None


def _until(moment: float, fields: dict[str, str]) -> float:
    # Measure from the server's own clock where we can: ours may be hours off.
    return max(0.0, moment - (parse_http_date(fields.get("date")) or time.time()))


@functools.lru_cache(maxsize=64)  # the replies of one second, and the files of one dataset, share their dates
def parse_http_date(text: str | None) -> int | None:
    """Seconds since 1970 for any of HTTP's three date forms, or None."""
    if not text:
        return None
    usual = re.fullmatch(_USUAL_DATE, text)
    if usual:  # spares most programs the import of email
        day, year, hour, minute, second = map(int, usual.group(1, 3, 4, 5, 6))
        with suppress(ValueError):
            return int(datetime(year, _MONTHS.index(usual[2]) + 1, day, hour, minute, second, tzinfo=UTC).timestamp())
    from email.utils import mktime_tz, parsedate_tz

    try:
        parts = parsedate_tz(text)
        return None if parts is None else mktime_tz((*parts[:9], parts[9] or 0))
    except (ValueError, OverflowError, IndexError):
        return None
