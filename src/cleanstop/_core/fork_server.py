"""``multiprocessing``'s fork server imports this when it starts. See ``loader_workers``."""

import sys

from .loader_workers import outlive_signals_as_fork_server

if "multiprocessing.forkserver import main" in " ".join(sys.orig_argv):
    outlive_signals_as_fork_server()
