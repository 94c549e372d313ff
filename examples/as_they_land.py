"""Use each file as soon as it lands: python examples/as_they_land.py FOLDER URL...

Downloads run only a few files ahead of the loop, so the disk never holds the whole dataset.
"""

import asyncio
import sys

from cleanstop import ingesting, run_in_thread


def consume(path):
    with path.open("rb") as file:
        count = sum(1 for _ in file)
    path.unlink()
    return count


async def main(folder, *urls):
    async with ingesting(urls, folder, concurrency=4, decompress=True) as run:
        async for result in run:
            print(result.path.name, await run_in_thread(consume, result.path), "lines")


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
