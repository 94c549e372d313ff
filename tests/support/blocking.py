"""Fail when cleanstop's own code makes a blocking call on an asyncio loop."""

import asyncio
import linecache
import logging
import os
import sys
import warnings
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

from blockbuster import BlockBuster

import cleanstop

_LIBRARY = os.path.dirname(cleanstop.__file__) + os.sep
_EXCUSED = (
    str(Path(__file__).parents[1]) + os.sep,
    _LIBRARY + "testing" + os.sep,
    _LIBRARY + os.path.join("_core", "portal.py"),  # blocking is what the user asked for
    "<frozen importlib",
    linecache.__file__,
    logging.__file__,
    warnings.__file__,
    *getattr(find_spec("coverage"), "submodule_search_locations", ()),  # it reads a source file as its code first runs
    # Whatever lies beneath these started the loop; it is not running on it.
    asyncio.events.__file__,
    asyncio.runners.__file__,
    asyncio.base_events.__file__,
)
_LOOP_FRAMES = {"_run", "_run_once", "run_forever", "run_until_complete", "run", "close"}


def _called_by_library(frame):
    """The nearest caller decides, so a test's callback may block though cleanstop called it."""
    while frame is not None:
        code = frame.f_code
        if code.co_filename.startswith(_EXCUSED):
            if not code.co_filename.startswith(asyncio.__path__[0]) or code.co_name in _LOOP_FRAMES:
                return False
        elif code.co_filename.startswith(_LIBRARY):
            return True
        frame = frame.f_back
    return False


FORBIDDEN = True  # a test may patch this, to run plain code and relative paths on its loop


def _or_not_ours(harmless):
    return lambda *args, **kwargs: (
        not FORBIDDEN or not _called_by_library(sys._getframe(1)) or harmless(*args, **kwargs)
    )


@contextmanager
def forbid_blocking_calls():
    buster = BlockBuster()
    if sys.platform == "win32":
        del buster.functions["os.path.abspath"]  # there it works on the text alone
    for function in buster.functions.values():
        function.can_block_predicate = _or_not_ours(function.can_block_predicate)
    buster.activate()
    try:
        yield
    finally:
        buster.deactivate()
