"""The Python peers, each as a program: ``peers.py usual|fsspec LIST [SHA256]`` fetches into the current folder."""

import asyncio
import hashlib
import sys


async def usual(urls, expected=None):
    """The loop that most programs write: one httpx client, a semaphore, and aiofiles."""
    import aiofiles
    import httpx

    slots = asyncio.Semaphore(16)

    async def fetch(client, url):
        digest = hashlib.sha256()
        async with slots, client.stream("GET", url) as reply, aiofiles.open(url.rpartition("/")[2], "wb") as file:
            async for chunk in reply.raise_for_status().aiter_bytes():
                await file.write(chunk)
                if expected:
                    digest.update(chunk)
        assert expected in (None, digest.hexdigest())

    async with httpx.AsyncClient() as client:
        await asyncio.gather(*(fetch(client, url) for url in urls))


def with_fsspec(urls):
    import fsspec

    fsspec.filesystem("https").get(urls, ["./" + url.rpartition("/")[2] for url in urls], batch_size=16)


if __name__ == "__main__":
    with open(sys.argv[2]) as listing:
        wanted = listing.read().split()
    asyncio.run(usual(wanted, *sys.argv[3:])) if sys.argv[1] == "usual" else with_fsspec(wanted)
