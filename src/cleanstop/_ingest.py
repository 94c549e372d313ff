"""The module paths that pickles of version 0.1 name: sources, reports and their errors."""

import importlib
import sys

__path__: list[str] = []

for _old, _new in {
    "hook_errors": "_transfer.hook_errors",
    "report": "_transfer.report",
    "source": "_transfer.source",
}.items():
    sys.modules[f"{__name__}.{_old}"] = importlib.import_module(f"cleanstop.{_new}")
