"""Export a paginated API, each row once: python examples/api_export.py URL FOLDER_OR_BUCKET

It waits when it is throttled, and logs in again when its token has expired. Stop it in any way, even with kill -9, and
run it again: it goes on after the last whole shard. Set API_KEY.
"""

import asyncio
import json
import os
import sys

import httpx

from cleanstop import retrying, shard_writer, transient


def token_expired(error):
    return isinstance(error, httpx.HTTPStatusError) and error.response.status_code == 401


async def main(url, folder, rows=100_000):
    async def pages(cursor):  # called again after each failure, from the last page's cursor
        async with httpx.AsyncClient(base_url=url) as client:
            login = await client.post("/token", json={"key": os.environ["API_KEY"]})
            client.headers["authorization"] = "Bearer " + login.raise_for_status().json()["token"]
            while True:
                reply = await client.get("/rows", params={"cursor": cursor or ""})
                yield (page := reply.raise_for_status().json())
                cursor = page["next"]

    policy = retrying(on=(transient, token_expired), attempts=8)
    pattern = folder + "/part-{:05}.jsonl.gz"
    async with shard_writer(pattern, max_records=rows, marker="DONE", if_exists="resume") as out:
        if not out.finished:
            async with policy.iterate(pages, start=out.state, cursor=lambda page: page["next"]) as items:
                async for page in items:
                    await out.write_many([json.dumps(row) + "\n" for row in page["rows"]], state=page["next"])


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
