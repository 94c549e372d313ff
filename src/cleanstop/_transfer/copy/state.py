"""Which bytes of which version a download holds, from which mirror, and what to do next. No I/O happens here.

Invariants:
- Bytes from two replies are joined only if a validator shows them to be of one version, or a checksum will.
  Otherwise the sink starts again.
- Every download ends. A request that brings no new byte is a failure, all but one restart in each attempt cost an
  attempt, and attempts are given back only for getting further than ever before.

A reply to a range request is never taken for another version, since some servers send the range with nothing to mark
it as one. An end that only a closed connection marks is confirmed: by a range, a checksum, a size or a second reply.
"""

from __future__ import annotations

from dataclasses import replace
from enum import Enum, auto
from pathlib import Path
from typing import Protocol

from ..._core.errors import ChecksumError, SourceChanged, SourceError, add_note
from ..._disk.quota import MaxBytes
from ..._formats import placeholders
from ..._formats.checksums import Digest
from ..._formats.placeholders import pointer
from ..._stores.base import Body, CannotRestart, Kept, NotModified, RestartDownload, TransientError, Version, compare
from ..identity import Identity
from ..report import Result
from ..source import Source
from .ends import ADVICE, OpenEnd
from .spans import OPEN_END, Span, Spans


class Step(Enum):
    REQUEST = auto()  # ask for what `next_request` says
    RECEIVE = auto()  # read the reply into the sink
    RESTART = auto()  # empty the sink first
    RETRY = auto()  # wait and resume, if the retry policy agrees
    START_AFRESH = auto()  # at `location`, which may be the next mirror, with a full count of attempts
    VERIFY = auto()  # all bytes are in
    SKIP = auto()  # the file is not needed
    FAIL = auto()  # with `error`


class Held(Protocol):
    """What the destination has already, and may be current. Only the source can tell."""

    def cached(self, identity: Identity) -> Version | None:
        """The version to make a request conditional on."""

    def is_current(self, identity: Identity, version: Version) -> bool:
        """Is it the ``version`` that this request was given? With no evidence, it is not."""

    def check_replaceable(self, version: Version) -> None:
        """Raise if ``version`` may not take its place."""

    def result(self, source: Source, path: Path | None, size: int | None) -> Result:
        """For a copy that was skipped."""


class CopyState:
    """``existing`` is what the destination has already. With ``refetch``, wrong bytes get a second try."""

    version: Version | None = None  # of the bytes that the sink holds
    login: str | None = None  # at the location, as an ``Identity`` has it
    received = 0
    checksum: str | None = None  # of those bytes, once they are verified
    content_type: str | None = None
    skipped = False
    allow_placeholders = False
    error: Exception | None = None  # for RETRY and FAIL
    label = ""  # of the location, for errors
    _mirror = 0
    _kept_under: str | None = None  # the login of the run that left the bytes that we hold
    _postponed: tuple[str, ...] = ()  # locations to go back to after the mirrors
    _errors: tuple[Exception, ...] = ()  # one for each location that has failed
    _mismatch: ChecksumError | None = None  # what `verify` last raised at this location
    _refetched = False
    _restarted = False  # in this attempt
    _furthest = 0
    _placeholder: str | None = None
    _at_edge = False  # the last reply stopped where our bytes do, and named no size
    _on_network = False
    _open_end: OpenEnd | None = None  # if only another whole reply can confirm the end of the bytes that we hold
    _unlike_label: str | None = None  # the checksum of earlier bytes that did not match their object's label

    def __init__(
        self, source: Source, existing: Held | None = None, refetch: bool = True, max_bytes: MaxBytes | None = None
    ) -> None:
        self.source = source
        self.location = source.url
        self.server = ServerCapabilities()
        self.spans = Spans([], [])
        self._existing = existing
        self._refetch = refetch
        self._max_bytes = max_bytes
        self._required_size = source._required_size

    @property
    def size(self) -> int | None:
        """As the source states it, or else as the user did."""
        return self.source.size if self.version is None or self.version.size is None else self.version.size

    @property
    def identity(self) -> Identity:
        assert self.login is not None
        return Identity(self.location, self.login)

    @property
    def held(self) -> Version | None:
        """What to tell the reader that we have."""
        if self.version is None and self._existing is not None:
            return self._existing.cached(self.identity)
        if self.version is None or self._confirming:
            return None
        if self.source.checksum and self._on_network:
            # The servers behind one name may each have validators of their own, and the checksum reveals a mix.
            return Version(self.version.size, resumable=self.version.resumable)
        return self.version

    @property
    def is_checked(self) -> bool:
        stated = self.version and self.version.checksum
        return (self.source.checksum, self.source.size, stated) != (None, None, None)

    @property
    def _confirming(self) -> bool:
        """The whole file is asked for again, to see where it ends."""
        return self._open_end is not None and self._open_end.closed > 0

    @property
    def has_untried_mirror(self) -> bool:
        return self._mirror < len(self.source.mirrors)

    def postpone(self) -> None:
        """This location is busy or away. Come back to it if no mirror has the file."""
        self._postponed += (self.location,)

    def is_mismatch(self, step: Step, error: Exception) -> bool:
        """Does ``error`` say that the bytes are not the expected ones, while others could still take their place?"""
        ours = error is self._mismatch if step is Step.VERIFY else step is Step.REQUEST
        if not (ours and self._refetch and isinstance(error, ChecksumError)) or self._placeholder:
            return False
        return error.expected in (self.source.checksum, str(self.source.size))  # a store's checksum is of this form

    def start_over(self) -> Step:
        """The same location will now give other bytes."""
        self._forget()
        self._furthest = 0
        return Step.REQUEST

    def adopt(self, kept: Kept) -> None:
        """Go on from bytes that the sink already holds."""
        self.version = kept.version
        self.spans = Spans.missing(kept.version.size, kept.ranges)
        self.received = sum(end - start for start, end in kept.ranges)
        self._kept_under = kept.login

    def log_in(self, identity: Identity) -> None:
        """Before the first request to a location."""
        self.login = identity.login
        if self.version is not None and self._kept_under is not None:
            self.version = identity.trusted(self.version, self._kept_under)
        self._kept_under = None

    def next_request(self, label: str, on_network: bool) -> tuple[Span, int, int | None]:
        """The span for the first connection, and the range to ask for. With no ``version``, that is the whole file."""
        self.label, held = label, self.version
        self._on_network = on_network
        if self._confirming:
            self.spans = Spans([], [span := Span(self.received, OPEN_END)])
            return span, 0, None
        self._open_end = None
        if held is not None and not (self.received and can_prove(held, self.source)):
            self._forget()
        if held is None or self.version is None:
            self.spans = Spans([], [span := Span(0, OPEN_END)])
            return span, 0, None
        # With nothing missing, the last byte is asked for again, to see that the source is still the same.
        span = self.spans.split(1) or Span(self.received, self.received)
        # A reply with bytes in it shows the version and the size; a 416 might not.
        overlap = span.start == held.size or (held.size is None and on_network and not self._at_edge)
        return span, span.start - 1 if overlap else span.start, None if span.end in (OPEN_END, held.size) else span.end

    def on_reply(self, span: Span, body: Body) -> Step:
        """The reply to ``next_request``: RECEIVE, RESTART or SKIP. Raises if it is of no use."""
        if isinstance(body, NotModified):
            self.skipped = True
            return Step.SKIP
        if self._confirming:
            if body.start != 0 or body.partial or (body.placeholder and not self.allow_placeholders):
                raise RestartDownload(f"{self.label}: the second reply is not the file. {ADVICE}")
            span.position = 0
            return Step.RECEIVE
        held, step = self.version and self.held, Step.RECEIVE
        if held is not None and not ignores_range(body, held):
            self.on_segment_reply(span, body)
        else:
            if held is not None:
                self.server.distrust_ranges()
                self._forget()
                self.spans.claimed = [span]
            if self.allow_placeholders:
                body.placeholder = None
            self._placeholder = body.placeholder
            check_first(self.label, body, self.source)
            self.version, step = body.version, Step.RESTART
            self.content_type = None
            span.start, span.position = 0, 0
            span.end = OPEN_END if body.version.size is None else body.version.size
            if not (body.final or body.partial or self.server.can_ask_for_more(body) or self.is_checked):
                self._open_end = OpenEnd(self.label)
        assert self.version is not None
        if self._existing is not None:
            self.skipped = self._existing.is_current(self.identity, self.version)
            if not self.skipped:
                self._existing.check_replaceable(self.version)
        if self.skipped:
            return Step.SKIP
        if self._max_bytes is not None:
            known = (self.version.size, body.encoded_size, self._required_size, self.received)
            self._max_bytes.check(max(size or 0 for size in known), self.source)
        self.content_type = self.content_type or body.version.headers.get("content-type") or None
        return step

    def on_segment_reply(self, span: Span, body: Body) -> None:
        """Raise unless ``body`` holds ``span`` of the version that we hold."""
        held = self.held
        assert held is not None and self.version is not None
        check_next(self.label, body, held, span.start, self.source)
        span.position = body.start
        if held.size is None and body.version.size is not None:
            self.version, span.end = replace(self.version, size=body.version.size), body.version.size

    def on_chunk(self, span: Span, body: Body, chunk: bytes) -> bytes:
        """The part of ``chunk`` that is new. It ends at ``span.start``, which has moved."""
        assert span.position is not None
        offset = span.position
        span.position = position = offset + len(chunk)
        if body.end is not None and position > body.end:
            raise RestartDownload(f"{self.label}: the server sent more bytes than it announced")
        if offset == 0 and not self.allow_placeholders and (kind := pointer(chunk)):  # on a disk or in a bucket too
            self._placeholder = kind
            if not self.source.checksum:
                raise placeholder_error(self.label, kind)
        if self._open_end is not None:
            self._open_end.on_chunk(offset, chunk, self.received)
        while position >= span.end != body.end and self.spans.extend(span):
            pass
        if offset < span.start or position > span.end:
            chunk = chunk[span.start - offset : span.end - offset]
        if self._required_size is not None and self.received + len(chunk) > self._required_size:
            raise size_error(self.label, self.source.size, f"more than {self.source.size}")
        if self._max_bytes is not None:
            self._max_bytes.check(self.received + len(chunk), self.source)
        span.start += len(chunk)
        span.received += len(chunk)
        self.received += len(chunk)
        return chunk

    def on_end(self, span: Span, body: Body) -> None:
        """The reply has no more bytes. Raises if it was cut, or brought nothing."""
        assert self.version is not None and span.position is not None
        position = span.position
        if body.end is not None and position < body.end:
            raise TransientError(f"{self.label}: the connection closed after {position:,} of {body.end:,} bytes")
        if self._open_end is not None and position < span.start:
            if body.final:
                raise RestartDownload(f"{self.label} changed its size while it was read", changed=True)
            self._open_end.on_doubt(position, span.start)
        if self.version.size is not None or position < span.start:
            stuck = span.start < span.end and not span.received
        else:
            if body.partial:
                ended = body.final or (self._at_edge and body.start == position == span.start)
            else:
                ended = self.server.is_the_end(self.label, body, position, checked=self.is_checked)
                if self._open_end is not None and not ended:
                    self._open_end.on_doubt(position, span.start)
            if ended:
                self.version, span.end = replace(self.version, size=span.start), span.start
            at_edge = body.partial and not span.received
            stuck, self._at_edge = at_edge and self._at_edge and not ended, at_edge
        if stuck:
            raise RestartDownload(f"{self.label}: the server keeps sending bytes that we have")

    def new_digest(self) -> Digest:
        """For the sink. A given checksum says all that the store's could, so that one is then left out."""
        if self.source.checksum or self.version is None:
            return Digest(self.source.checksum, self.source.size)
        return Digest(None, also=self.version.checksum)

    def verify(self, digest: Digest) -> None:
        """For the sink, once it has hashed all the bytes."""
        assert digest.size == self.received, "the sink has a hole"
        expected, actual = self.source.checksum, digest.checksum
        if self._required_size not in (None, digest.size):
            self._mismatch = size_error(self.label, self.source.size, digest.size)
        elif expected not in (None, actual):
            self._mismatch = ChecksumError(
                f"{self.label} has the checksum {actual}, not the expected {expected}. Either the file or "
                "the checksum is out of date, or the file was damaged on its way.",
                expected,
                actual,
            )
        elif expected is None and (damage := self._damage(digest)):
            self._mismatch = damage
        else:
            self.checksum = actual
            return
        raise self._mismatch

    def _damage(self, digest: Digest) -> ChecksumError | None:
        """The error for bytes that are not as their store describes them."""
        version = self.version or Version()
        stated, actual = version.checksum or version.label, digest.second_checksum
        if stated in (None, actual):
            return None
        if version.checksum is None:
            if actual == self._unlike_label:  # the same bytes came twice, so it is the label that is wrong
                return None
            self._unlike_label = actual
        return ChecksumError(
            f"{self.label} has the checksum {actual}, but its server states {stated}. It was damaged on its way or "
            "where it is stored. If it is the server that is wrong, give the file's checksum.",
            stated,
            actual,
        )

    def on_failure(self, step: Step, error: Exception) -> Step:
        """What follows an ``error`` in ``step``. One in RETRY means that the policy has given up."""
        self.error, self._at_edge = error, False
        if step is Step.VERIFY and not isinstance(error, RestartDownload):  # which is a store that lost our parts
            return self._after_mismatch(error) if error is self._mismatch and self._refetch else Step.FAIL
        if step is Step.RETRY:
            if self._confirming and isinstance(error, SourceError) and ADVICE not in str(error):
                add_note(error, ADVICE)
            if self._refetched and self.source._stream is not None:  # it may be one that can be read only once
                self.error = self._errors[0]
            elif isinstance(error, SourceError | SourceChanged | ChecksumError):
                return self._next_mirror(error)
            return Step.FAIL
        if isinstance(error, CannotRestart):
            return Step.FAIL
        if isinstance(error, RestartDownload):
            self._forget()
            if not error.changed:
                self.server.distrust_ranges()
            if not self._restarted:  # learning that old bytes are of no use is not a failure, once in each attempt
                self._restarted = True
                return Step.REQUEST
        self._restarted = False
        return Step.RETRY

    def got_further(self, by: float) -> bool:
        """Has this attempt passed all earlier ones by ``by`` bytes or more?"""
        further = self.received - self._furthest >= by
        self._furthest = max(self._furthest, self.received)
        return further

    def _after_mismatch(self, error: Exception) -> Step:
        self._forget()
        if self._refetched and self.source._stream is not None:
            self.error = self._errors[0]
            return Step.FAIL
        if self._refetched or self._placeholder:
            return self._next_mirror(error)
        self._refetched, self._furthest = True, 0
        if self.source._stream is not None:
            self._errors = (error,)
        return Step.START_AFRESH

    def _next_mirror(self, error: Exception) -> Step:
        if isinstance(error, ChecksumError) and self._placeholder:
            error = placeholder_error(self.label, self._placeholder)
        self._errors += (error,)
        locations = (*self.source.mirrors, *self._postponed)
        if self._mirror == len(locations):
            self.error = _main_error(self._errors)
            return Step.FAIL
        self.location = locations[self._mirror]
        self.login = None
        self._open_end = None
        self._mirror += 1
        self.server, self._refetched, self._restarted, self._furthest = ServerCapabilities(), False, False, 0
        if self.version is not None:  # the next mirror's validators say nothing about this one's
            self.version = Version(self.version.size, resumable=self.version.resumable)
        return Step.START_AFRESH

    def _forget(self) -> None:
        if self.version is not None:
            self.server.saw(self.version, self.received)
        self.version, self.spans, self.received = None, Spans([], []), 0
        self._open_end = None


def _main_error(errors: tuple[Exception, ...]) -> Exception:
    main = next((error for error in errors if isinstance(error, ChecksumError)), errors[0])
    for error in errors:
        if error is not main:
            add_note(main, f"also tried: {error}")
    return main


class ServerCapabilities:
    """What one location has shown of itself. It outlasts fresh starts."""

    may_split = True
    ranges_work = True
    _proof: str | None = None
    _least = 0  # the size that the version with that proof has at least
    _closed_at: int | None = None

    def distrust_ranges(self) -> None:
        self.may_split = self.ranges_work = False

    def saw(self, version: Version, received: int) -> None:
        if version.proof is not None:
            known = self._least if version.proof == self._proof else 0
            self._proof, self._least = version.proof, max(known, received, version.size or 0)

    def can_ask_for_more(self, body: Body) -> bool:
        return self.ranges_work and body.divisible and body.version.proof is not None

    def is_the_end(self, label: str, body: Body, position: int, *, checked: bool) -> bool:
        """Is a whole reply of no stated size over at ``position``? False asks for another request.

        A file that is ``checked`` afterwards needs none, but a range is cheaper than a mismatch.
        """
        if self._proof is not None and body.version.proof == self._proof and position < self._least:
            raise TransientError(f"{label}: the connection closed after {position:,} of at least {self._least:,} bytes")
        again, self._closed_at = position == self._closed_at, position
        if position and self.can_ask_for_more(body):
            return body.final
        return body.final or checked or again


def can_prove(version: Version, source: Source) -> bool:
    return version.resumable and (version.proof or source.checksum) is not None


def check_first(label: str, body: Body, source: Source) -> None:
    """Raise unless ``body`` can begin the file."""
    version = body.version
    if body.start != 0 or not (body.end == version.size or can_prove(version, source)):
        raise RestartDownload(f"{label}: the server sent only a part of the file, and no way to get the rest")
    if body.placeholder and not source.checksum:
        error = placeholder_error(label, body.placeholder)
        error._keep_reply(version.headers, body.placeholder_text)
        raise error
    if None not in (source._required_size, version.size) and source.size != version.size:
        raise size_error(label, source.size, version.size)


def ignores_range(body: Body, held: Version) -> bool:
    """Is this reply to a range request the same file, from start to end?"""
    same_size = held.size is not None and body.version.size == held.size
    return not body.partial and same_size and compare(held, body.version) != "changed"


def check_next(label: str, body: Body, held: Version, position: int, source: Source) -> None:
    """Raise unless ``body`` holds more of ``held`` from ``position``."""
    seen = body.version
    verdict = compare(held, seen)
    if verdict == "changed":
        # An error page, or a range that is not marked as one, differs in size too, but is no new version.
        new_validator = seen.tag != held.tag if seen.tag else seen.mtime_ns not in (None, held.mtime_ns)
        if not body.placeholder and (new_validator or body.partial):
            raise RestartDownload(f"{label} changed while it was read", changed=True)
    if body.start > position or not body.partial or body.placeholder:
        raise RestartDownload(f"{label}: the server did not send the range that was asked for")
    if (verdict == "unproven" and not source.checksum) or not seen.resumable:
        raise RestartDownload(f"{label} cannot be shown to be unchanged; give its checksum")
    shorter = seen.size is not None and seen.size < position
    longer = held.size is not None and body.end is not None and body.end > held.size
    if shorter or longer:
        raise RestartDownload(f"{label} changed its size while it was read", changed=True)


def placeholder_error(label: str, kind: str) -> SourceError:
    status = 200 if label.startswith(("http:", "https:")) else None
    return SourceError(f"{label} looks like {kind}, not the file. {placeholders.advice(kind)}", status)


def size_error(label: str, expected: object, actual: object) -> ChecksumError:
    message = f"{label} has {actual} bytes, but its size was given as {expected}. One of the two is out of date."
    return ChecksumError(message, str(expected), str(actual))
