"""Which system the tests run on, and marks for those that have no meaning on some."""

import ctypes
import sys

import pytest

WINDOWS = sys.platform == "win32"
WINE = WINDOWS and hasattr(ctypes.WinDLL("ntdll"), "wine_get_version")

only_windows = pytest.mark.skipif(not WINDOWS, reason="this is about Windows")
