import itertools
from contextlib import closing

import pytest
from support.pipelines import EXAMPLES, storm

psycopg = pytest.importorskip("psycopg", reason="testbed: psycopg is not installed")
pytest.importorskip("asyncpg", reason="testbed: asyncpg is not installed")


def test_each_row_is_exported_once_through_random_stops_and_three_nights(victims, postgres, store):
    def nights():
        database.execute("drop table if exists events; create table events (id bigint primary key, what text)")
        ids, expected = itertools.count(1, 3), []
        for count in (20, 0, 11):
            for key in itertools.islice(ids, count):
                database.execute("insert into events values (%s, %s)", [key, f"line\n{key}"])
                expected.append(f'{{"id":{key},"what":"line\\n{key}"}}\n')
            yield expected

    def start(dataset):
        options = {"rows": 8, "page_size": 4, "env": store.environment()}
        victims.start(EXAMPLES / "postgres_export.py", postgres.url, dataset.url, **options)

    with closing(psycopg.connect(postgres.url, autocommit=True)) as database:
        storm(victims, store, start, nights)
