"""Helpers that all tests share."""

from .leaks import assert_no_later_write, names_under, open_files, open_sockets, snapshot
from .loops import LOOPS, on_every_loop, on_virtual_clock, run_on
from .matrix import scaled
from .storms import cancel_at_random, ctrl_c_at_random, ctrl_c_everywhere

__all__ = [
    "LOOPS",
    "assert_no_later_write",
    "cancel_at_random",
    "ctrl_c_at_random",
    "ctrl_c_everywhere",
    "names_under",
    "on_every_loop",
    "on_virtual_clock",
    "open_files",
    "open_sockets",
    "run_on",
    "scaled",
    "snapshot",
]
