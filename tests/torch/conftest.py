"""Import torch inside tests or their child processes, never at the top of a module: it takes seconds."""

import socket
import sys
from importlib.machinery import PathFinder

import pytest


@pytest.fixture(scope="session", autouse=True)
def _torch_bed():
    if sys.platform != "linux" or [name for _, name in socket.if_nameindex()] != ["lo"]:
        pytest.skip(
            "testbed: torch's ranks listen on the network, so they run only where loopback is the one interface"
        )
    found = PathFinder.find_spec("torch")
    if found is None or found.origin is None:  # this folder is a namespace package of that name
        pytest.skip("testbed: torch is not installed")
