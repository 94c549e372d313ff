"""The real copy loop against a scripted store, which gives seeded sequences of replies and failures."""

import hashlib
import logging
import random

import anyio
import pytest
from support import on_virtual_clock

from cleanstop import CleanstopError, Source, SourceError, retrying
from cleanstop._formats.checksums import Digest
from cleanstop._stores.base import Body, RestartDownload, Sink, TransientError, Version
from cleanstop._transfer.copy.job import copy
from cleanstop._transfer.copy.segments import Ramp
from cleanstop._transfer.copy.spans import OPEN_END
from cleanstop._transfer.session import CallSession
from cleanstop._transfer.settings import SessionSettings

ATTEMPTS = 4


class ScriptedBody(Body):
    divisible = True

    def __init__(self, rng):
        self.rng = rng

    async def read(self):
        if self.rng.random() < 0.3:  # so that the connections take turns
            await anyio.lowlevel.checkpoint()
        chunk = self.chunks.pop(0) if self.chunks else b""
        if isinstance(chunk, Exception):
            raise chunk
        return chunk


class Server:
    """Misbehaves for ever, at a rate of its own. Its validators are honest, where it has any."""

    label = host = "f"

    def __init__(self, rng):
        self.rng, size = rng, rng.choice([0, 1, 40])
        self.versions = [rng.randbytes(rng.choice([size, size, rng.randrange(40)])) for _ in range(3)]
        self.current, self.requests = 0, 0
        self.trouble = rng.choice([0, 0.1, 0.3, 0.6])
        self.tags = rng.choice(["strong", "strong", "weak", None])
        self.states_size = rng.random() < 0.8

    def happens(self):
        return self.rng.random() < self.trouble

    async def login(self):
        return ""

    async def open(self, start, end, held):
        rng, body = self.rng, ScriptedBody(self.rng)
        self.requests += 1
        assert self.requests < 5000, "it does not end"
        if self.happens():
            self.current = rng.randrange(3) if self.happens() else self.current
        if self.happens():
            raise rng.choice([TransientError("503"), TransientError("reset"), SourceError("403"), RestartDownload("?")])
        data = self.versions[self.current]
        tag = self.tags and f"{'W/' * (self.tags == 'weak')}{self.current}"
        size = len(data) if self.states_size else None
        body.version = Version(size, None, tag, tag if self.tags == "strong" else None)
        body.partial = held is not None and not self.happens()
        if body.partial:
            body.start = min(len(data), rng.randrange(40) if self.happens() else start)
            stop = rng.randint(body.start, len(data)) if self.happens() else min(len(data), end or OPEN_END)
            body.end, body.final = max(stop, body.start), size is not None
        else:
            body.end = size
        sent = data[body.start : body.end]
        cut = rng.randint(0, len(sent)) if self.happens() else None
        sent, step = sent[:cut], rng.randint(1, 20)
        chunks = [sent[at : at + step] for at in range(0, len(sent), step)]
        body.chunks = chunks + [TransientError("cut")] * (cut is not None)
        return body


class Bytes(Sink):
    """Takes each byte once, in any order."""

    content = None

    async def open(self, arrival):
        self.arrival = arrival

    async def restart(self, version):
        self.held = {}

    def write(self, offset, data):
        for at, byte in enumerate(data, offset):
            assert at not in self.held
            self.held[at] = byte
        assert self.arrival.received == len(self.held)
        return False

    async def takes_segments(self):
        return True

    async def commit(self):
        content, digest = bytes(self.held[at] for at in range(len(self.held))), Digest(None)
        digest.update(content)
        self.arrival.verify(digest)
        self.content, self.delivery.status = content, "done"


@on_virtual_clock("asyncio")
@pytest.mark.slow
async def test_no_sequence_joins_two_versions_and_every_one_ends(sizes, caplog):
    sizes(least_segment=2)
    caplog.set_level(logging.ERROR, "cleanstop")
    policy = retrying(attempts=ATTEMPTS, wait=0)
    done = resumed = 0
    for seed in range(3000):
        rng = random.Random(seed)
        server, sink = Server(rng), Bytes()
        wanted = rng.choice(server.versions) if rng.random() < 0.3 else None
        checksum = None if wanted is None else hashlib.sha256(wanted).hexdigest()
        source = Source("http://a/f", checksum=checksum, mirrors=["http://b/f"] * rng.randrange(2))
        session = CallSession(SessionSettings(retry=policy, segments=rng.choice([1, 4]), allow_placeholders=True))
        session.reader = lambda *_, server=server: server
        result = await copy(session, source, sink)
        assert isinstance(result.error, CleanstopError | None), f"seed {seed}: {result.error!r}"
        assert (result.error is None) == (sink.content is not None), f"seed {seed}"
        assert sink.content in (None, *(server.versions if wanted is None else [wanted])), f"seed {seed}"
        assert not result.error or server.trouble or wanted not in (None, server.versions[0]), f"seed {seed}"
        done += not result.error
        resumed += not result.error and server.requests > 2
    assert done > 1500
    assert resumed > 250


def connections_reached(throughput, busy=0.0):
    ramp, moment, received = Ramp(12, start=1), 0.0, 0
    for _ in range(50):
        moment += ramp.interval
        received += throughput(ramp.connections) * ramp.interval
        ramp.review(moment, received, busy * moment)
    return ramp.connections


@pytest.mark.parametrize(("link", "connections"), [(20, 2), (75, 8), (10_000, 12)])
def test_connections_are_added_only_while_throughput_rises(link, connections):
    assert connections_reached(lambda count: min(link, 20 * count)) == connections


def test_no_connection_is_added_when_we_are_the_limit():
    assert connections_reached(lambda count: 20 * count, busy=0.9) == 1
