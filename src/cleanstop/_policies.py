"""The module paths that pickles of version 0.1 name: policies, and what they hold."""

import sys
from typing import Any

import cleanstop

__path__: list[str] = []


def _restore(given: dict[str, Any]) -> cleanstop.RetryPolicy:
    return cleanstop.RetryPolicy(**given)


sys.modules[f"{__name__}.retry"] = sys.modules[__name__]
for _old in ("backoff", "budget", "classify", "schedule"):
    sys.modules[f"{__name__}.{_old}"] = cleanstop
