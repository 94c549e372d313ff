"""The fixed cost of one call on a session, and the session's memory as it meets more and more hosts.

python -m benchmarks.session [SHRINK], where 10 does a tenth of the calls for memory. It needs Linux, where all of
127.0.0.0/8 is loopback.
"""

from __future__ import annotations

import asyncio
import gc
import os
import resource
import shutil
import socket
import ssl
import sys
import time
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path

import aiofiles
import httpx

from cleanstop import EngineName, Session

from .bed import MIB, Bed, best_of, digest, running

FILES = 500
CALLS = 100_000
ADDRESSES = 10_000
ENGINES: tuple[EngineName, ...] = ("fast", "httpx")


async def with_session(engine: EngineName, url: str, paths: list[Path]) -> None:
    async with Session(engine=engine) as session:
        for path in paths:
            await session.download(url, path)


async def with_httpx(authority: str, url: str, paths: list[Path]) -> None:
    async with httpx.AsyncClient(verify=ssl.create_default_context(cafile=authority)) as client:
        for path in paths:
            async with client.stream("GET", url) as response, aiofiles.open(path, "wb") as file:
                response.raise_for_status()
                async for chunk in response.aiter_bytes():
                    await file.write(chunk)


def one_after_another(bed: Bed, clock: Callable[[], float]) -> dict[str, float]:
    """Seconds by ``clock`` for files of 16 KiB, over TLS and into a tmpfs."""
    url = bed.serve("small.bin", 16 << 10)
    paths = [bed.memory / f"{number}.bin" for number in range(FILES)]

    def seconds(fetch: Callable[[str, list[Path]], Awaitable[None]]) -> float:
        async def timed() -> float:
            start = clock()
            await fetch(url, paths)
            return clock() - start

        bed.memory.mkdir()
        taken = asyncio.run(timed())
        assert {digest(path) for path in paths} == {bed.sha256["small.bin"]}
        shutil.rmtree(bed.memory)
        return taken

    contenders = {f"Session, {engine}": partial(seconds, partial(with_session, engine)) for engine in ENGINES}
    contenders["httpx and aiofiles"] = partial(seconds, partial(with_httpx, bed.ca))
    return best_of(contenders, bed.rounds)


async def answer(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    try:
        while await reader.readuntil(b"\r\n\r\n"):
            writer.write(b"HTTP/1.1 200 OK\r\ncontent-length: 2\r\n\r\nok")
    except (asyncio.IncompleteReadError, ConnectionError):
        pass
    finally:
        writer.close()


def resident_mib() -> float:
    gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize() / MIB


async def memory(engine: EngineName, path: Path, calls: int) -> list[float]:
    """MiB after each fifth of the calls, which go round the addresses."""
    listener = socket.socket()
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b"lo")  # every address, but only of loopback
    listener.bind(("", 0))
    port = listener.getsockname()[1]
    samples = []
    async with await asyncio.start_server(answer, sock=listener), Session(engine=engine) as session:
        for number in range(calls):
            high, low = divmod(number % ADDRESSES, 250)
            await session.download(f"http://127.1.{high}.{low + 1}:{port}/f", path, if_exists="overwrite")
            if (number + 1) % (calls // 5) == 0:
                samples.append(resident_mib())
    return samples


def main(shrink: int = 1) -> None:
    with running() as bed:
        os.environ.update(SSL_CERT_FILE=bed.ca, NO_PROXY="*", no_proxy="*")
        for label, clock in (("elapsed", time.perf_counter), ("processor", time.process_time)):
            for name, seconds in one_after_another(bed, clock).items():
                print(f"{FILES} downloads, {name}: {seconds:.2f} s {label}")
        for engine in ENGINES:
            samples = asyncio.run(memory(engine, bed.memory / "f", CALLS // shrink))
            print(f"{CALLS // shrink:,} calls, {engine}: {', '.join(f'{each:.1f}' for each in samples)} MiB")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
