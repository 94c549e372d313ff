"""A database cursor as a source: python examples/database_export.py DATABASE 'SELECT ...' OUT.csv

The CSV appears whole or not at all. If the database is locked, the query runs again.
"""

import asyncio
import csv
import io
import sqlite3
import sys
from contextlib import closing

from cleanstop import Source, download, retrying, run_in_thread


def as_csv(rows):
    text = io.StringIO()
    csv.writer(text).writerows(rows)
    return text.getvalue().encode()


async def main(database, query, path):
    async def chunks(offset):  # not resumable, so the offset is always 0
        with closing(sqlite3.connect(database, check_same_thread=False)) as connection:
            cursor = await run_in_thread(connection.execute, query)
            yield as_csv([[column[0] for column in cursor.description]])
            while rows := await run_in_thread(cursor.fetchmany, 1000):
                yield as_csv(rows)

    when_locked = retrying(on=sqlite3.OperationalError, match="locked")
    result = await download(Source.from_stream(chunks, "query.csv"), path, retry=when_locked)
    print(result.path, result.size, result.checksum)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
