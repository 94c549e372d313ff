"""The download's state machine against seeded sequences of replies and failures, with no I/O."""

import hashlib
import random

import pytest

from cleanstop import Source, SourceError
from cleanstop._formats.checksums import Digest
from cleanstop._stores.base import Body, RestartDownload, TransientError, Version
from cleanstop._transfer.copy.ramp import Ramp
from cleanstop._transfer.copy.spans import OPEN_END
from cleanstop._transfer.copy.state import DownloadState, Step

ATTEMPTS = 4


class Server:
    """Misbehaves for ever, at a rate of its own. Its validators are honest, where it has any."""

    def __init__(self, rng):
        self.rng, size = rng, rng.choice([0, 1, 40])
        self.versions = [rng.randbytes(rng.choice([size, size, rng.randrange(40)])) for _ in range(3)]
        self.current, self.requests = 0, 0
        self.trouble = rng.choice([0, 0.1, 0.3, 0.6])
        self.tags = rng.choice(["strong", "strong", "weak", None])
        self.states_size = rng.random() < 0.8

    def happens(self):
        return self.rng.random() < self.trouble

    def open(self, start, end, held):
        """A body, and its chunks, which may end in an error."""
        rng, body = self.rng, Body()
        self.requests += 1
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
        return body, chunks + [TransientError("cut")] * (cut is not None)


class Download:
    """Carries the steps out as the job does, with the connections taking turns at random."""

    def __init__(self, rng, server, source):
        self.rng, self.server, self.state = rng, server, DownloadState(source)
        self.sink, self.spent = {}, 0

    def run(self):
        state, step = self.state, Step.REQUEST
        for _ in range(5000):
            if step is Step.FAIL:
                return None
            try:
                if step is Step.VERIFY:
                    content = bytes(self.sink[at] for at in range(len(self.sink)))
                    digest = Digest(None)
                    digest.update(content)
                    state.verify(digest)
                    return content
                step = self.fetch() if step is Step.REQUEST else self.next_attempt(step)
            except AssertionError:
                raise
            except Exception as error:
                assert not isinstance(error, LookupError | TypeError | ValueError | AttributeError)
                step = state.on_failure(step, error)
        raise AssertionError("it does not end")

    def next_attempt(self, step):
        if step is Step.START_AFRESH or self.state.got_further(by=1):
            self.spent = 0
        if step is Step.RETRY:
            self.spent += 1
            if self.spent == ATTEMPTS or not isinstance(self.state.error, TransientError | RestartDownload):
                raise SourceError("gave up")
        return Step.REQUEST

    def fetch(self):
        state = self.state
        span, start, end = state.next_request("f", True)
        connections = {span: None}
        try:
            body, _ = connections[span] = self.server.open(start, end, state.version)
            if state.on_reply(span, body) is Step.RESTART:
                self.sink.clear()
            version = state.version
            divisible = version.size and (version.proof or state.source.checksum)
            while connections:
                if divisible and state.server.may_split and self.rng.random() < 0.3 and (more := state.spans.split(2)):
                    connections[more] = None
                self.check_spans()
                self.take_turn(self.rng.choice(list(connections)), connections)
        finally:
            for each in connections:
                state.spans.release(each)
        return Step.REQUEST if state.spans.gaps else Step.VERIFY

    def take_turn(self, span, connections):
        state = self.state
        if connections[span] is None:
            try:
                if span.start < span.end:
                    reply = self.server.open(span.start, None, state.version)
                    state.on_segment_reply(span, reply[0])
                    connections[span] = reply
                    return
            except (TransientError, SourceError, RestartDownload) as error:
                state.server.may_split = False
                if getattr(error, "changed", False):
                    raise
        elif chunks := connections[span][1]:
            if isinstance(chunk := chunks.pop(0), Exception):
                raise chunk
            new = state.on_chunk(span, body := connections[span][0], chunk)
            for at, byte in enumerate(new, span.start - len(new)):
                assert at not in self.sink
                self.sink[at] = byte
            if not span.start == span.end != body.end:
                return
        else:
            state.on_end(span, connections[span][0])
        state.spans.release(span)
        del connections[span]

    def check_spans(self):
        state = self.state
        assert state.received == len(self.sink)
        if state.version.size is not None:
            missing = [at for span in (*state.spans.gaps, *state.spans.claimed) for at in range(span.start, span.end)]
            assert sorted([*missing, *self.sink]) == list(range(state.version.size))


def test_no_sequence_joins_two_versions_and_every_one_ends():
    done = resumed = 0
    for seed in range(6000):
        rng = random.Random(seed)
        server = Server(rng)
        wanted = rng.choice(server.versions) if rng.random() < 0.3 else None
        checksum = None if wanted is None else hashlib.sha256(wanted).hexdigest()
        source = Source("http://a/f", checksum=checksum, mirrors=["http://b/f"] * rng.randrange(2))
        content = Download(rng, server, source).run()
        assert content is None or content in (server.versions if wanted is None else [wanted]), f"seed {seed}"
        assert content is not None or server.trouble or wanted not in (None, server.versions[0]), f"seed {seed}"
        done += content is not None
        resumed += content is not None and server.requests > 2
    assert done > 3000
    assert resumed > 500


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
