"""The user's state folder: what outlives a process, and belongs in no dataset."""

from __future__ import annotations

import os


def state_path(*names: str) -> str:
    home = os.environ.get("XDG_STATE_HOME") or os.path.join(os.path.expanduser("~"), ".local", "state")
    return os.path.join(home, "cleanstop", *names)
