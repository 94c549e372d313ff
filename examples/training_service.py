"""A web service that trains on a gzipped CSV larger than memory. It needs aiohttp.

    python examples/training_service.py TEMP_FOLDER [PORT]
    curl -X POST localhost:8080/jobs -d '{"url": "https://example.com/rows.csv.gz"}'
    curl localhost:8080/jobs/1
    curl -X POST localhost:8080/jobs/1/cancel

Each job splits the CSV into temp shards under a quota. The shards are gone when the job ends, however it ends.
The service fetches any URL that it is given, so it listens on this machine only.
"""

import asyncio
import sys
import time
from dataclasses import dataclass

from aiohttp import web

from cleanstop import TempManager, check_cancelled, lines, run_in_thread, stream

SHARD_BYTES = 64 * 2**20


@dataclass
class Job:
    state: str = "splitting"
    shards: int = 0
    rows: int = 0
    error: str | None = None


async def split(url, temps, job, shard_bytes):
    """Write shards that each begin with the header. It takes a line for a row."""
    shards = []
    async with stream(url, decompress=True) as chunks:
        rows = lines(chunks)
        header, row = await anext(rows, b""), await anext(rows, None)
        while row is not None:
            async with temps.file(suffix=".csv", keep=True) as shard:
                size = await shard.write(header)
                while row is not None and size < shard_bytes:
                    size += await shard.write(row)
                    row = await anext(rows, None)
            shards.append(shard.path)
            job.shards += 1
    return shards


def train(shards, job, epochs):
    """Stands for a blocking training loop."""
    for _ in range(epochs):
        for path in shards:
            check_cancelled()
            with path.open("rb") as file:
                job.rows += sum(1 for _ in file) - 1
            time.sleep(0.01)


def make_app(folder, quota="100GB", shard_bytes=SHARD_BYTES):
    jobs = {}

    async def run(job, url, epochs):
        try:
            async with TempManager(folder, quota=quota) as temps:
                shards = await split(url, temps, job, shard_bytes)
                job.state = "training"
                await run_in_thread(train, shards, job, epochs)  # has ended before the shards go
            job.state = "done"
        except Exception as error:
            job.state, job.error = "failed", str(error)

    def find(request):
        if request.match_info["id"] not in jobs:
            raise web.HTTPNotFound(text="no such job")
        return jobs[request.match_info["id"]]

    async def start(request):
        try:
            asked = await request.json()
            url, epochs = asked["url"], int(asked.get("epochs", 1))
            if not url.startswith(("http://", "https://")):  # a path would be read from this machine's disk
                raise ValueError(url)
        except (ValueError, KeyError, TypeError, AttributeError):
            raise web.HTTPBadRequest(text='send {"url": "https://...", "epochs": 1}') from None
        job, number = Job(), str(len(jobs) + 1)
        jobs[number] = job, asyncio.create_task(run(job, url, epochs))
        return web.json_response({"id": number}, status=202)

    async def status(request):
        return web.json_response(vars(find(request)[0]))

    async def stop(job, task):
        if task.cancel():
            await asyncio.wait([task])  # once it has ended, its files are gone
            job.state = "cancelled"

    async def cancel(request):
        await stop(*find(request))
        return await status(request)

    async def stop_all(app):
        await asyncio.gather(*(stop(job, task) for job, task in jobs.values()))

    app = web.Application()
    app.add_routes([web.post("/jobs", start), web.get("/jobs/{id}", status), web.post("/jobs/{id}/cancel", cancel)])
    app.on_cleanup.append(stop_all)
    return app


if __name__ == "__main__":
    web.run_app(make_app(sys.argv[1]), host="127.0.0.1", port=int(sys.argv[2]) if sys.argv[2:] else 8080)
