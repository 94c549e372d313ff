"""Durations, sizes and counts as users give them. Each error names the argument."""

from __future__ import annotations

import math
import numbers
import operator
import re
from datetime import timedelta
from typing import Any, TypeAlias

Duration: TypeAlias = float | timedelta
Size: TypeAlias = int | str

_DECIMAL_UNITS = ("B", "kB", "MB", "GB", "TB", "PB", "EB")
_BINARY_UNITS = ("B", "KiB", "MiB", "GiB", "TiB")
_SIZE = r"(\d{1,30})?(?:\.(\d{0,30}))?(?:([kmgtpe])(ib?|b)?|b)?"


def number(value: Any, name: str, low: float = 0, high: float = math.inf) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, not {value!r}")
    if not low <= float(value) <= high:
        bounds = f"{low:g} or more" if high == math.inf else f"from {low:g} to {high:g}"
        raise ValueError(f"{name} must be {bounds}, not {value!r}")
    return float(value)


def seconds(value: Any, name: str) -> float:
    if isinstance(value, timedelta):
        value = value.total_seconds()
    elif not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be seconds or a timedelta, not {value!r}")
    return number(value, name)


def positive(value: float, name: str) -> float:
    if not 0 < value < math.inf:
        raise ValueError(f"{name} must be more than 0 and finite, not {value:g}")
    return value


def count(value: Any, name: str, low: int = 1) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be a whole number, not {value!r}")
    if value < low:
        raise ValueError(f"{name} must be {low} or more, not {value!r}")
    return operator.index(value)


def size(value: Any, name: str) -> int:
    """Bytes, from a number or text: ``10GB`` is 10**10; ``10GiB`` and ``10G`` are binary."""
    if not isinstance(value, str):
        return count(math.floor(value) if isinstance(value, float) and math.isfinite(value) else value, name, 0)
    match = re.fullmatch(_SIZE, "".join(value.lower().split()), re.ASCII)
    if not match or not (match[1] or match[2]):
        raise ValueError(f"{name} must be a size such as 4096, '500MB' or '1.5GiB', not {value!r}")
    whole, fraction, prefix, suffix = match.groups("")
    unit = (1000 if suffix == "b" else 1024) ** ("kmgtpe".index(prefix) + 1) if prefix else 1
    return int(int(whole + fraction) * unit // 10 ** len(fraction))


def choice(value: Any, name: str, *allowed: str) -> None:
    if value not in allowed:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, allowed))}, not {value!r}")


def format_size(amount: float, like: object = None) -> str:
    """In binary units, or in decimal ones if ``like``, a size that the user gave, is in those."""
    decimal = isinstance(like, str) and re.search(r"[kmgtpe]\s*b", like, re.IGNORECASE)
    step, names = (1000, _DECIMAL_UNITS) if decimal else (1024, _BINARY_UNITS)
    for unit in names:
        if abs(amount) < step or unit == names[-1]:
            break
        amount /= step
    return f"{amount:.0f} B" if unit == "B" else f"{amount:.1f} {unit}"


def format_excess(amount: int, limit: int, like: object) -> tuple[str, str]:
    """An amount and the limit that it passes, as by ``format_size``, or in bytes if they would look the same."""
    shown = format_size(amount, like), format_size(limit, like)
    return shown if shown[0] != shown[1] else (f"{amount:,} bytes", f"{shown[1]} ({limit:,} bytes)")


def plural(amount: int, noun: str) -> str:
    many = f"{noun[:-1]}ies" if noun.endswith("ry") else f"{noun}s"
    return f"{amount:,} {noun if amount == 1 else many}"
