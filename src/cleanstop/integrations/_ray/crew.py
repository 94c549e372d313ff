"""The driver's side: find the cluster, place actors on its nodes, and call them."""

from __future__ import annotations

import logging
import os
import threading
from collections.abc import AsyncIterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import anyio
import ray
from ray.exceptions import ActorUnschedulableError, RayActorError, RayError

from ..._core.contexts import asynccontextmanager
from ..._core.errors import CleanstopError, describe, requiring
from ..._core.redact import redact
from ..._core.signals import logger
from ..._core.tasks import REMOTE_GRACE, TaskGroup
from ..._core.threads import entered_in_thread, run_io, run_to_completion
from ..._core.units import Size, size
from ..._temp import blocking
from .actor import Actor, Ledger, sweep_here


@dataclass
class Worker:
    actor: Any
    node: str
    files: int = 0
    opened: bool = False
    lost: bool = False


class WorkerPool:
    """A worker on each of ``nodes``, which may repeat. ``concurrency`` is that of one worker."""

    def __init__(self, nodes: list[str], concurrency: int, quota: Size | None) -> None:
        self._nodes = nodes
        self._concurrency = concurrency
        self._quota = quota
        self._workers: list[Worker] = []
        self._ledger: Any = None
        self._free = anyio.Condition()

    async def open(self, root: str, packed: bytes, *, listening: bool) -> None:
        async def one(worker: Worker, probe: str) -> None:
            try:
                worker.opened = await worker.actor.open.remote(probe, packed, self._ledger, listening)
            except (RayActorError, ActorUnschedulableError) as error:
                raise CleanstopError(
                    f"A worker could not start on the Ray node {worker.node}. Is cleanstop installed there? {error}"
                ) from error
            if not worker.opened:
                raise CleanstopError(
                    f"{root} is not shared: the Ray node {worker.node} does not see what is written there. Mount it "
                    "at the same path on every node, or give each node its own share with rank and world_size."
                )

        await run_io(self._hire)
        async with entered_in_thread(blocking.temp_dir(root)) as probe, TaskGroup() as group:
            for worker in self._workers:
                group.start_soon(one, worker, os.fspath(probe))

    def _hire(self) -> None:
        if self._quota is not None:
            self._ledger = place(Ledger, None).remote(size(self._quota, "quota"))
        calls = 2 * self._concurrency + 1  # for each file a wait and a halt
        for node in self._nodes:
            self._workers.append(Worker(place(Actor, node, max_concurrency=calls).remote(), node))

    @asynccontextmanager
    async def free_worker(self) -> AsyncIterator[Worker | None]:
        """A slot on the least busy worker, or None if all are lost. The block ends quietly if that one is lost."""
        async with self._free:
            while (worker := self._least_busy()) and worker.files >= self._concurrency:
                await self._free.wait()
            if worker is not None:
                worker.files += 1
        try:
            yield worker
        except RayActorError as error:
            assert worker is not None
            self._lose(worker, error)
        finally:
            if worker is not None:
                worker.files -= 1
            with anyio.CancelScope(shield=True):
                async with self._free:
                    self._free.notify_all()

    def _least_busy(self) -> Worker | None:
        return min((each for each in self._workers if not each.lost), key=lambda each: each.files, default=None)

    def _lose(self, worker: Worker, error: Exception) -> None:
        if not worker.lost:
            worker.lost = True
            logger.warning("a worker on the Ray node %s was lost: %s", worker.node, error)
            ray.kill(worker.actor)  # it may only have been out of reach

    async def close(self, root: str) -> set[str]:
        """End every actor. Returns the folders that they made."""
        made: set[str] = set()

        async def one(worker: Worker) -> None:
            try:
                if worker.opened and not worker.lost:
                    made.update(await worker.actor.close.remote())
            except RayActorError as error:
                self._lose(worker, error)

        async def sweep(node: str) -> None:
            task = await run_to_completion(place, sweep_here, node, max_retries=0)
            with anyio.move_on_after(3 * REMOTE_GRACE), suppress(RayError):  # the node may be gone too
                await task.remote(root)

        try:
            async with TaskGroup() as group:
                for worker in self._workers:
                    group.start_soon(one, worker)
            async with TaskGroup() as group:
                for node in {worker.node for worker in self._workers if worker.lost}:
                    group.start_soon(sweep, node)
        finally:
            for actor in filter(None, [self._ledger, *(worker.actor for worker in self._workers)]):
                await run_to_completion(ray.kill, actor)
        return made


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
