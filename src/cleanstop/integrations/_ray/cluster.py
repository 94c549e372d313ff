"""Finding the cluster, and placing actors on its nodes. Everything here blocks, except ``nodes_at``."""

from __future__ import annotations

import logging
import threading
from typing import Any

import anyio

from ..._core.errors import CleanstopError, describe, requiring
from ..._core.redact import redact
from ..._core.tasks import REMOTE_GRACE
from ..._core.threads import run_io

with requiring("ray"):
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

_connecting = threading.Lock()


async def nodes_at(address: str | None) -> list[str]:
    """Connect, unless this process is connected, and list the nodes that take work. Never starts a cluster."""
    if address not in (None, "auto"):
        host, _, port = str(address).removeprefix("ray://").rpartition(":")
        if not (host and port.isdecimal() and int(port) < 1 << 16):
            raise ValueError(
                f'the address of a Ray cluster is HOST:PORT, ray://HOST:PORT or "auto", not {redact(str(address))!r}'
            )
        if not await run_io(ray.is_initialized):
            await _knock(host, int(port))
    return await run_io(_nodes, address)


async def _knock(host: str, port: int) -> None:
    """Ray would try a wrong address for minutes, in a call that cannot be cancelled."""
    try:
        with anyio.fail_after(REMOTE_GRACE):
            await (await anyio.connect_tcp(host.strip("[]"), port)).aclose()
    except OSError as error:
        raise CleanstopError(f"No Ray cluster answers at {host}:{port}. Check the address, or start one.") from error


_joined: str | None = None


def _nodes(address: str | None) -> list[str]:
    global _joined
    with _connecting:
        if not ray.is_initialized():
            try:
                ray.init(address or "auto", logging_level=logging.ERROR, log_to_driver=False)
            except ConnectionError as error:
                raise CleanstopError(f"No Ray cluster was found. Give its address. ({describe(error)})") from error
            _joined = address
        elif address not in (None, "auto", _joined) and address != (current := ray.get_runtime_context().gcs_address):
            raise ValueError(
                f"this process is connected to Ray at {current}, not {redact(str(address))}; leave address out"
            )
    alive = [node for node in ray.nodes() if node["Alive"]]
    # A head node without CPUs is meant to be spared.
    return [node["NodeID"] for node in [node for node in alive if node["Resources"].get("CPU")] or alive]


def place(code: Any, node: str | None, **options: Any) -> Any:
    """A class or function, ready for ``.remote()`` on ``node`` or on ours. It asks for no CPU, so it never queues."""
    # Given the choice, Ray may put two nodes' workers on one.
    where = NodeAffinitySchedulingStrategy(node or ray.get_runtime_context().get_node_id(), soft=node is None)
    return ray.remote(code).options(num_cpus=0, scheduling_strategy=where, **options)
