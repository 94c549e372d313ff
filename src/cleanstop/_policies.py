"""The module paths that pickles of version 0.1 name: policies, and what they hold."""

import importlib
import sys

__path__: list[str] = []

for _old, _new in {
    "backoff": "_retry.backoff",
    "budget": "_retry.budget",
    "classify": "_retry.classify",
    "retry": "_retry.policy",
    "schedule": "_retry.schedule",
}.items():
    sys.modules[f"{__name__}.{_old}"] = importlib.import_module(f"cleanstop.{_new}")
