"""The module paths that pickles of version 0.1 name: sources, reports and their errors."""

import sys

import cleanstop

from ._core import tasks

__path__: list[str] = []

sys.modules[f"{__name__}.hook_errors"] = tasks
for _old in ("report", "source"):
    sys.modules[f"{__name__}.{_old}"] = cleanstop
