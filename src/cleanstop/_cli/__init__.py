"""The ``cleanstop`` command. A command's file parses, calls the library and prints; ``group`` lists them."""

from __future__ import annotations

import gc

from . import output, signals


def main() -> int:
    """Run the command line and return its exit status. It takes over the process's signals and streams for good."""
    try:
        with signals.caught():
            gc.set_threshold(20_000)  # loading modules and naming files make much that lives and little garbage
            output.prepare()
            from .group import dispatch  # after the handlers are in, so that an early Ctrl-C shows no traceback

            return dispatch()
    except signals.Stopped as stop:
        output.say(f"{stop}.")
        return stop.status
    finally:
        gc.freeze()  # spares the interpreter a last walk over every module, which takes as long as a small fetch
