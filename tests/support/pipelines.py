"""What a pipeline has written, judged without the library, and storms of stops."""

import asyncio
import gzip
import hashlib
import itertools
import json
import random
import threading
import time
import uuid
from collections import Counter
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from . import numbers_job
from .matrix import scaled
from .victims import STOPS

EXAMPLES = Path(__file__).parents[2] / "examples"

# For `numbers_job`: how many numbers an earlier run has written, and the keywords of the run under test.
each_way_to_go_on = pytest.mark.parametrize(
    ("earlier", "way"),
    [(0, {}), (1, {"if_exists": "append"}), (0, {"whole": True})],
    ids=["resume", "append", "shard"],
)


class Folder:
    """A folder, with the calls of a `Bucket`."""

    def __init__(self, path):
        self._path = path

    def url(self, key):
        return str(self._path / key)

    def options(self):
        return None

    def environment(self):
        return {}

    def get(self, key):
        return (self._path / key).read_bytes()

    def names(self, prefix):
        return sorted(path.relative_to(self._path).as_posix() for path in (self._path / prefix).rglob("*"))


class Dataset:
    """A new place for shards called `part-...` and a marker called `DONE`, in a `Folder`, `Bucket` or `Container`."""

    def __init__(self, store):
        self.store = store
        self.prefix = uuid.uuid4().hex + "/"
        self.url = store.url(self.prefix[:-1])

    def names(self):
        return [name.removeprefix(self.prefix) for name in self.store.names(self.prefix)]

    def shards(self):
        return {name: self.store.get(self.prefix + name) for name in self.names() if name.startswith("part-")}

    def lines(self):
        contents = (gzip.decompress(data) if name.endswith(".gz") else data for name, data in self.shards().items())
        return b"".join(contents).decode().splitlines(keepends=True)

    def assert_begun(self, expected):
        """Returns how many records it has."""
        lines = self.lines()
        assert lines == expected[: len(lines)], "a record is doubled, missing or out of order"
        return len(lines)

    def assert_marker_is_true(self):
        if "DONE" in self.names():
            _, *listed = map(json.loads, self.store.get(self.prefix + "DONE").splitlines())
            found = {name: hashlib.sha256(content).hexdigest() for name, content in self.shards().items()}
            assert {entry["path"]: entry["sha256"] for entry in listed} == found

    def assert_finished(self, expected):
        assert self.assert_begun(expected) == len(expected), "the last records are missing"
        assert [name for name in self.names() if not name.startswith("part-")] == ["DONE"]
        self.assert_marker_is_true()

    def write_numbers(self, count, **way):
        asyncio.run(numbers_job.main(self.url, count, **{"store_options": self.store.options()} | way))


def kill_in_turn(store, earlier, way, kill_at, stride):
    """`kill_at(number, dataset, count)` runs `numbers_job` and kills it at that step. The next run must finish."""
    expected = numbers_job.numbers(earlier + 3)
    kept = set()
    for number in itertools.count(0, stride):
        dataset = Dataset(store)
        if earlier:
            dataset.write_numbers(earlier, **way)
        end = kill_at(number, dataset, len(expected))
        assert end in ("killed", "done"), end
        try:
            kept.add(dataset.assert_begun(expected))
            dataset.assert_marker_is_true()
            dataset.write_numbers(len(expected), **way)
            dataset.assert_finished(expected)
        except Exception as error:
            error.add_note(f"after a kill at step {number}: {dataset.names()}")
            raise
        if end == "done":
            break
    assert {earlier, len(expected)} <= kept
    assert stride > 1 or len(kept) == 3


def storm(victims, store, start, rounds):
    """Stop a pipeline at random instants, 200 times with `--full`, and run it again until each dataset is finished.

    `start(dataset)` starts a victim. `rounds()` yields, for a new dataset, all that it must hold after each clean end.
    """
    rng = random.Random(0)
    ends = Counter()
    stops = scaled(200, by=33)
    seconds = 0.02  # the mean wait before a stop, which follows the machine's pace

    def is_over():
        return ends["midway"] and all(map(ends.get, STOPS)) and sum(ends[how] for how in STOPS) >= stops

    while not is_over():
        dataset = Dataset(store)
        for expected in rounds():
            end, kept = None, 0
            while end != "done":
                start(dataset)
                # The first runs to its end, so that the others find its modules imported.
                how = None if is_over() or not ends["done"] else min(STOPS, key=ends.__getitem__)
                if how:
                    time.sleep(rng.expovariate(1 / seconds))
                    victims.stop(how)
                last_end, end = end, victims.wait()
                # A store may act on a killed writer's last request only after the next has begun, which then gives way.
                assert end in ("done", how) or (last_end == "killed" and "has taken over" in end), end
                before, kept = kept, dataset.assert_begun(expected)
                assert kept >= before, "a whole shard was lost"
                seconds *= 0.8 if how and end == "done" else 1.06 if kept == before else 1
                ends[end] += 1
                ends["midway"] += 0 < kept < len(expected)
            dataset.assert_finished(expected)


@contextmanager
def json_server(answer):
    """Yields its URL. `answer(path, headers, body)` gives a status and a value, or None to drop the connection."""

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        disable_nagle_algorithm = True

        def log_message(self, *args):
            pass

        def handle(self):
            with suppress(ConnectionError):
                super().handle()

        def do_GET(self):
            size = int(self.headers.get("content-length", 0))
            body = self.rfile.read(size)
            reply = answer(self.path, self.headers, json.loads(body or "null")) if len(body) == size else None
            if reply is None:
                raise ConnectionResetError
            content = json.dumps(reply[1]).encode()
            self.send_response_only(reply[0])
            self.send_header("content-type", "application/json")
            self.send_header("content-length", len(content))
            self.send_header("retry-after-ms", "1")
            self.end_headers()
            self.wfile.write(content)

        do_POST = do_GET

    class Server(ThreadingHTTPServer):
        request_queue_size = 128

    with Server(("127.0.0.1", 0), Handler) as server:
        thread = threading.Thread(target=server.serve_forever, args=[0.01])
        thread.start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
            thread.join()


def storm_api_export(victims, store):
    rows = [{"id": number} for number in range(18)]
    calls, tokens, statuses = itertools.count(), Counter(), Counter()

    def answer(path, headers, body):
        if path == "/token":
            tokens[token := uuid.uuid4().hex] = 3  # so many requests, and then it has expired
            return 200, {"token": token}
        tokens[token := headers["authorization"].removeprefix("Bearer ")] -= 1
        status = 401 if tokens[token] < 0 else 429 if next(calls) % 5 == 4 else 200
        statuses[status] += 1
        start = int(path.partition("cursor=")[2].removeprefix("after-") or 0)
        return status, {
            "rows": rows[start : start + 3],
            "next": f"after-{start + 3}" if start + 3 < len(rows) else None,
        }

    def start(dataset):
        victims.start(EXAMPLES / "api_export.py", url, dataset.url, rows=9, env=store.environment() | {"API_KEY": "k"})

    with json_server(answer) as url:
        storm(victims, store, start, lambda: iter([[json.dumps(row) + "\n" for row in rows]]))
    assert statuses[401] and statuses[429]
