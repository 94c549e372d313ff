"""The user's retry policy, told about hosts and the errors of transfers; and the one retry of a request."""

from __future__ import annotations

import math
import sys
from collections.abc import Awaitable, Callable
from typing import TypeVar

import anyio

from .._core.cancel import stop_if_cancelled
from .._core.errors import NotAllowed, SourceChanged, SourceError, SpaceError
from .._core.recent import Recent
from .._core.tasks import reraise
from .._core.units import plural
from .._retry import loop
from .._retry.backoff import with_jitter
from .._retry.callables import Verdict
from .._retry.schedule import Schedule
from .._retry.settings import Settings
from .base import AlreadyExists, RestartDownload, TransientError
from .hosts import Host, tick
from .stall import StallTimer

T = TypeVar("T")

PATIENCE = 75.0  # seconds: an outage of a minute, with room to spare
_LONGEST_BACKOFF = 10.0  # so that the end of an outage is noticed soon


class _TimedOut(TransientError, TimeoutError):
    pass


class TransferSchedule(Schedule):
    """Its subject is a source or a label. What it raises at the end is not ``transient``, unless it is the user's."""

    timeout_error = _TimedOut
    host: Host | None = None  # of the current attempt; without one, `attempts` is all there is
    has_mirror = False  # there is a mirror to try before waiting out an outage
    cut_short = False  # it gave up only because of that
    _outage: tuple[float, int] = (0.0, 0)  # at the first of the failures in `spent`: `_clock`, and the host's `served`
    _queued = 0.0  # seconds spent waiting for the host's slots
    _why: str | None = None
    _attempt_deadline: float | None = None
    _out_of_time = False

    @property
    def name(self) -> str:
        return self.settings.name or str(self.subject)

    @property
    def operation(self) -> str:
        return self.settings.name or "transfer"

    def retryable(self, error: Exception) -> Verdict:
        if isinstance(error, SpaceError | NotAllowed):
            return False
        return isinstance(error, RestartDownload) or super().retryable(error)

    def explain(self, error: Exception) -> str:
        ours = isinstance(error, TransientError | RestartDownload)
        return str(error).removeprefix(self.name).lstrip(": ") if ours else super().explain(error)

    def has_attempts_left(self, error: Exception) -> bool:
        """Unless the user chose ``attempts`` or ``wait``, go on through an outage of a host that has answered."""
        host, left = self.host, super().has_attempts_left(error)
        if host is None or not self.settings.default_pace:
            return left
        if self.spent == 1:
            self._outage = self._clock(), host.served
        if left or not _is_outage(error, host):
            return left
        began, served = self._outage
        if self._clock() - began >= PATIENCE:
            host.down = host.down or host.served == served  # or each of a million files would wait as long
            return False
        self.cut_short = self.has_mirror
        return not (self.has_mirror or host.down)

    def backoff(self, error: Exception) -> float:
        wait = super().backoff(error)
        return min(wait, with_jitter(_LONGEST_BACKOFF)) if self.settings.default_pace else wait

    def _clock(self) -> float:
        return self.now() - self.started - self._queued  # `instant_retries` moves `started`

    async def wait_for_slot(self, host: Host) -> None:
        """``host.acquire``, within ``timeout``. It is no part of an attempt, nor of an outage."""
        self._refuse_hopeless_wait(host.seconds_held_off)
        if self.deadline == math.inf:
            return await self._acquire(host)
        await loop.within(self.deadline, lambda: self._acquire(host), self._call_timed_out)

    def _refuse_hopeless_wait(self, seconds: float) -> None:
        """Another file or call may have been told to wait, so this one would time out with no hint of why."""
        limit = min(self.deadline, self.started + self.settings.give_up_after)
        if seconds and self.now() + seconds > limit:
            error = SourceError(
                f"{self.name} was not asked for: its host has told us to wait {seconds:.0f} s more, which is longer "
                "than the retry policy allows. Try again later.",
                429,
            )
            error._keep_reply({"retry-after": str(math.ceil(seconds))}, b"")
            raise error

    async def _acquire(self, host: Host) -> None:
        await host.wait()
        began = self.now()
        await host.acquire()
        self._queued += self.now() - began

    def cancelled(self, error: BaseException | None, handling: BaseException | None) -> bool:
        if stopped := super().cancelled(error, handling):
            self._why = "cancelled"
        return stopped

    def give_up(self, error: Exception, why: str) -> None:
        self._why = why
        super().give_up(error, why)

    def start_afresh(self) -> None:
        """Another mirror, or a second try for wrong bytes, has a full count of attempts."""
        self.attempt += 1
        self.spent, self._attempt_deadline, self.cut_short = 0, None, False

    async def in_time(self, work: Callable[[], Awaitable[T]]) -> T:
        """Await a part of the current attempt, within the policy's time-outs."""
        if self._attempt_deadline is None:
            self._attempt_deadline = anyio.current_time() + self.settings.attempt_timeout
        if self._attempt_deadline < self.deadline:
            return await loop.within(self._attempt_deadline, work, self.attempt_timed_out)
        return await loop.within(self.deadline, work, self._call_timed_out)

    def _call_timed_out(self, cancellation: BaseException) -> Exception:
        self._out_of_time = True
        return self.timed_out(cancellation)

    async def wait_to_retry(self, error: Exception) -> None:
        """Run the hooks and wait, as the policy says. Raises if it gives up."""
        self._attempt_deadline = None

        async def wait() -> None:
            with self:
                await anyio.sleep(await loop.after_failure(self, error, always=isinstance(error, _TimedOut)))
                await stop_if_cancelled()

        try:
            if self._out_of_time:
                reraise(error)
            await (wait() if self.deadline == math.inf else loop.within(self.deadline, wait, self._call_timed_out))
        except (TransientError, RestartDownload):
            await loop.report_give_up(self)
            raise self.final_error(sys.exception()) from sys.exception()

    def final_error(self, error: BaseException | None) -> Exception:
        assert error is not None
        error.__traceback__ = None  # reports keep errors, and these frames hold buffers
        why = self._why or "the retry policy does not retry this error"
        text = f"{error}. Gave up after {plural(self.attempt, 'attempt')}: {why}."
        if isinstance(error, RestartDownload) and error.changed:
            return SourceChanged(text)
        return error._reworded(text) if isinstance(error, SourceError) else SourceError(text)


def _is_outage(error: Exception, host: Host) -> bool:
    if not host.name or not isinstance(error, TransientError) or isinstance(error, _TimedOut):
        return False
    return (error.status is not None or host.answered > 0) if error.outage is None else error.outage


class Retrier:
    """A call's view of the hosts, and the retry of any request that is not a copy's."""

    def __init__(self, settings: Settings, min_rate: int, hosts: Recent[tuple[str | None, bool, float], Host]) -> None:
        self.settings = settings
        self.min_rate = min_rate
        self.failing: dict[TransferSchedule, Exception] = {}  # what is being retried now, and why
        self._hosts = hosts
        self._began = tick()

    def has_answered(self, name: str) -> bool:
        """Since this call began, whatever it did earlier in a session."""
        return self.host(name).answered > self._began

    def host(self, name: str | None, *, writing: bool = False) -> Host:
        """Sources that are not on the network share one host, with no name.

        Writes have slots of their own: a source in the same bucket holds one of the others until we have written.
        """
        longest_wait = self.settings.max_retry_after  # no call is held up for longer than its own policy allows
        key = name, writing, longest_wait
        return self._hosts.get(key) or self._hosts.put(key, Host(name or "", longest_wait))

    async def request(
        self,
        host: Host,
        label: str,
        send: Callable[[StallTimer], Awaitable[T]],
        *,
        min_rate: int = 1,
        before_retry: Callable[[], Awaitable[None]] | None = None,
    ) -> T:
        """Retry ``send``, within the host's limit and the waits that it announces. Raises ``SourceError`` at the end.

        ``send`` tells the timer of the bytes that it moves; one that tells of none must end within the timer's window,
        unless ``min_rate`` is 0. It must not call this, since it holds one of the host's slots.
        """
        schedule = loop.begin(self.settings, label, TransferSchedule)
        schedule.host = host

        async def timed() -> T:
            with StallTimer(label, min_rate) as timer:
                return await send(timer)

        async def attempt() -> T | AlreadyExists | RestartDownload:
            if schedule.attempt > 1 and before_retry is not None:
                await before_retry()
            try:
                return await host.call(timed)
            except (AlreadyExists, RestartDownload) as answer:  # no policy may repeat these
                return answer
            except Exception as error:
                self.failing[schedule] = error
                raise

        try:
            outcome = await loop.run(schedule, attempt)
        except TransientError as error:
            raise schedule.final_error(error) from error
        finally:
            self.failing.pop(schedule, None)
        if isinstance(outcome, AlreadyExists | RestartDownload):
            raise outcome
        return outcome  # type: ignore[no-any-return]


def gave_up(error: BaseException) -> bool:
    """Is this the end of the retries, rather than a refusal?"""
    return isinstance(error.__cause__, TransientError)
