"""Import torch inside tests or their child processes, never at the top of a module: it takes seconds."""

import socket
import sys
import uuid
from importlib.machinery import PathFinder

import pytest
from support import cloud_servers


@pytest.fixture(scope="session", autouse=True)
def _torch_bed():
    if sys.platform != "linux" or [name for _, name in socket.if_nameindex()] != ["lo"]:
        pytest.skip(
            "testbed: torch's ranks listen on the network, so they run only where loopback is the one interface"
        )
    found = PathFinder.find_spec("torch")
    if found is None or found.origin is None:  # this folder is a namespace package of that name
        pytest.skip("testbed: torch is not installed")


@pytest.fixture(scope="session")
def s3_port(_torch_bed, tmp_path_factory):
    with cloud_servers.seaweedfs(tmp_path_factory.mktemp("weed")) as port:
        yield port


@pytest.fixture
def bucket(s3_port):
    """An empty bucket in SeaweedFS."""
    made = cloud_servers.Bucket(s3_port, f"b{uuid.uuid4().hex[:12]}")
    made.call("PUT")
    return made
