"""Export the table `events` by key, each row once: python examples/postgres_export.py DATABASE_URL FOLDER_OR_BUCKET

Run it every night: it appends the new rows. Stop it in any way, even with kill -9, and the next run goes on. Rows must
be committed in the order of their ids; if writers overlap, leave out those younger than your longest transaction.
"""

import asyncio
import sys

import asyncpg

from cleanstop import retrying, shard_writer

QUERY = "select id, row_to_json(events)::text as json from events where id > $1 order by id limit $2"


async def main(database, folder, rows=100_000, page_size=1000):
    async def pages(last_id):  # called again after a lost connection, from the last page's key
        connection = await asyncpg.connect(database)
        try:
            while page := await connection.fetch(QUERY, last_id, page_size):
                yield page
                last_id = page[-1]["id"]
        finally:
            connection.terminate()

    async with (
        shard_writer(folder + "/part-{:05}.jsonl.gz", max_records=rows, marker="DONE", if_exists="append") as out,
        retrying(attempts=8).iterate(pages, start=out.state or 0, cursor=lambda page: page[-1]["id"]) as items,
    ):
        async for page in items:
            await out.write_many([row["json"] + "\n" for row in page], state=page[-1]["id"])


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
