"""``CircuitBreaker``: stop calling what keeps failing. ``Circuit`` holds its states, with no I/O and no clock.

Invariants: at most ``probes`` calls are admitted in one half-open spell, not counting those that end with no
verdict; and a call's verdict counts only in the spell in which it was admitted.
"""

from __future__ import annotations

import asyncio
import logging
import math
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal, TypeAlias

from .._core import units
from .._core.cancel import causes, clock
from .._core.errors import CircuitOpen, describe
from .._core.signals import logger
from .._core.time_limit import ended_by_time_limit
from .._retry.backoff import STAGGER
from .._retry.budget import Window
from .._retry.callables import is_async
from .._retry.classify import On, classifier, transient
from .base import NOT_RUN, Guard, Leave, Watch, accepts, is_refusal, lock, report, start_watch, was_queued
from .slots import Release, Slots

State: TypeAlias = Literal["closed", "open", "half_open"]

_EARLY = time.get_clock_info("monotonic").resolution + 1e-6  # by so much a loop may end a sleep early
_RETURN_SHARE = 0.2  # refused calls come back at this share of the pace of calls before the circuit opened
_LONGEST_RETURN_GAP = 0.1  # a few early failures say little about the pace
_LONGEST_LINE = 300.0  # in seconds; callers that gave up still have their places, so the line must not grow for ever


@dataclass
class Circuit:
    failure_rate: float
    min_calls: int
    seconds: float
    reset_after: float
    probes: int
    state: State = "closed"
    spell: int = 0
    since: float = 0.0
    open_for: float = 0.0
    by_hand: bool = False
    probing: int = 0  # admitted in this spell and not yet given back
    passed: int = 0
    has_failed: bool = False  # False spares a success the counting
    return_gap: float = 0.0  # between two refused calls that come back
    line_ends: float = -math.inf  # when the next may; it outlasts a spell, as those calls do
    window: Window = field(init=False)
    changes: deque[tuple[State, State]] = field(default_factory=deque)  # for the owner to take and announce

    def __post_init__(self) -> None:
        self.window = Window(self.seconds)

    def state_at(self, moment: float) -> State:
        if self.state == "open" and abs(moment - self.since) + _EARLY >= self.open_for:
            self.become("half_open", moment)
        return self.state

    def admit(self, moment: float) -> int | None:
        """The spell to report to, or None for a refusal."""
        state = self.state_at(moment)
        if state == "open" or (state == "half_open" and self.probing >= self.probes):
            return None
        self.probing += state == "half_open"
        return self.spell

    def come_back_in(self, moment: float) -> float:
        """While probes are under way nobody knows, so soon."""
        if self.state != "open":
            return min(1.0, self.reset_after)
        return self.reset_after if self.open_for == math.inf else self.open_for - abs(moment - self.since)

    def line_up(self, moment: float) -> float:
        """How much later than ``come_back_in`` a call that was just refused should be retried.

        If all came back at once, they would overload the service as it recovers, and open the circuit again.
        """
        earliest = moment + self.come_back_in(moment)
        if not earliest <= self.line_ends <= earliest + _LONGEST_LINE:
            self.line_ends = earliest
        stagger = self.line_ends - earliest
        self.line_ends += self.return_gap
        return stagger

    def remembers_trouble(self, moment: float) -> bool:
        """Is it open, or did a call fail within the window? A circuit that nobody probes is not remembered for ever."""
        if self.state == "closed":
            return self.has_failed and self.window.count("failure", moment) > 0
        open_for = self.open_for if self.state == "open" else 0.0
        return abs(moment - self.since) < open_for + self.seconds

    def report(self, spell: int, failed: bool | None, moment: float) -> None:
        """``failed`` is None for a call that proved nothing."""
        if spell != self.spell:
            return
        if self.state == "half_open":
            self.probing -= failed is None
            self.passed += failed is False
            if failed or self.passed == self.probes:
                self.become("open" if failed else "closed", moment)
        elif failed is not None:
            self.window.add("call", moment)
            if failed:
                self.window.add("failure", moment)
                self.has_failed = True
            if self.has_failed:
                calls = self.window.count("call", moment)
                failures = self.window.count("failure", moment)
                self.has_failed = failures > 0
                if calls >= self.min_calls and failures / calls >= self.failure_rate:
                    self.become("open", moment)

    def become(self, state: State, moment: float) -> None:
        old = self.state
        self.state = state
        self.since = moment
        self.open_for = self.reset_after
        self.by_hand = False
        self.spell += 1
        self.probing = self.passed = 0
        if old == "closed" and state == "open":
            pace = _RETURN_SHARE * self.window.count("call", moment) / self.seconds
            self.return_gap = min(1 / pace, _LONGEST_RETURN_GAP) if pace else 0.0
        if state == "closed":
            self.window = Window(self.seconds)
        if state != old:
            self.changes.append((old, state))


@dataclass(frozen=True, slots=True)
class CircuitBreakerStatistics:
    """A snapshot of a ``CircuitBreaker``.

    Attributes:
        state: ``"closed"``, ``"open"`` or ``"half_open"``.
        calls: The calls in the current window.
        failures: How many of those failed.
        rejected: The calls refused since the breaker was made.
    """

    state: State
    calls: int
    failures: int
    rejected: int


class CircuitBreaker(Guard):
    """A guard that refuses calls for a while once too many have failed.

    It is a decorator for async and plain functions, and an ``async with`` or ``with`` block. Threads and loops may
    share one. A call that one of cleanstop's time-outs ends from outside is a failure. Any other cancellation, and
    another guard's refusal, count as nothing and cost no probe.

    Args:
        on: The errors that are failures, as for ``retrying``. Any other is a success: the other side did answer.
        failure_rate: The share of the calls in ``window`` that must fail for the circuit to open.
        min_calls: The circuit does not open with fewer calls than this in ``window``.
        window: How long a call is counted, in seconds or as a ``timedelta``.
        reset_after: How long the circuit stays open before it lets trial calls (probes) through.
        probes: How many probes it lets through. It closes if they all succeed, and opens again if one fails.
        name: Its name in errors, logs and metrics.
        on_change: A plain function, called with the old state and the new one. What it raises is logged.

    Raises:
        CircuitOpen: From a call that is refused. Its ``__cause__`` is the last failure.

    Examples:
        ```python
        breaker = CircuitBreaker(name="search")  # one for each service


        @breaker
        async def search(client, url):
            return (await client.get(url)).raise_for_status()
        ```
    """

    def __init__(
        self,
        *,
        on: On = transient,
        failure_rate: float = 0.5,
        min_calls: int = 10,
        window: units.Duration = 30,
        reset_after: units.Duration = 30,
        probes: int = 1,
        name: str | None = None,
        on_change: Callable[[State, State], object] | None = None,
    ) -> None:
        super().__init__(name)
        self._is_failure = classifier(on)
        self._circuit = Circuit(
            units.positive(units.number(failure_rate, "failure_rate", 0, 1), "failure_rate"),
            units.count(min_calls, "min_calls"),
            units.positive(units.seconds(window, "window"), "window"),
            units.seconds(reset_after, "reset_after"),
            units.count(probes, "probes"),
        )
        if on_change is not None and (not callable(on_change) or is_async(on_change) or not accepts(on_change, 2)):
            raise TypeError(f"on_change must be a plain function of the old state and the new one, not {on_change!r}")
        self._on_change = on_change
        self._rejected = 0
        self._last_failure: BaseException | None = None
        self._probes: Slots | None = None  # those of one half-open spell that are running
        self._probes_spell = -1

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_last_failure": None}

    @property
    def state(self) -> State:
        """``"closed"``, ``"open"`` or ``"half_open"``."""
        return self.statistics().state

    def statistics(self) -> CircuitBreakerStatistics:
        """The state, the calls and failures in the window, and all the calls ever rejected."""
        with lock:
            circuit = self._circuit
            moment = clock()
            counts = circuit.window.count("call", moment), circuit.window.count("failure", moment)
            statistics = CircuitBreakerStatistics(circuit.state_at(moment), *counts, self._rejected)
        self._announce()
        return statistics

    def open(self, seconds: units.Duration | None = None) -> None:
        """Open the circuit now. Calls that are running go on, and no longer count.

        Args:
            seconds: How long until it lets probes through; by default ``reset_after``. With ``math.inf``, it stays
                open until ``reset``.
        """
        open_for = self._circuit.reset_after if seconds is None else units.seconds(seconds, "seconds")
        with lock:
            self._circuit.become("open", clock())
            self._circuit.open_for = open_for
            self._circuit.by_hand = True
        self._announce()

    def reset(self) -> None:
        """Close the circuit now, and forget the calls so far."""
        with lock:
            self._circuit.become("closed", clock())
            self._circuit.line_ends = -math.inf
            self._last_failure = None
        self._announce()

    def _in_use(self) -> bool:
        return self._circuit.remembers_trouble(clock()) or self._running_probes().taken > 0

    def _try_enter(self, loop: asyncio.AbstractEventLoop | None) -> Leave | None:
        spell = self._circuit.spell  # first, with no lock: a change in between then only leaves this call uncounted
        return partial(self._leave, spell, start_watch(loop is not None)) if self._circuit.state == "closed" else None

    async def _enter(self) -> Leave:
        return self._enter_blocking()

    def _enter_blocking(self) -> Leave:
        with lock:
            admitted = self._admit(clock())
            cause = self._last_failure
        try:
            self._announce()
        except BaseException:
            if not isinstance(admitted, CircuitOpen):
                admitted(NOT_RUN)
            raise
        if not isinstance(admitted, CircuitOpen):
            return admitted
        try:
            report("refusal", "%s", str(admitted), guard=self.name, error=admitted)
            raise admitted from cause
        finally:
            del admitted  # its traceback holds this frame, and the cycle would keep the caller's frames alive

    def _admit(self, moment: float) -> Leave | CircuitOpen:
        circuit = self._circuit
        if circuit.state_at(moment) == "half_open":
            circuit.probing = circuit.passed + self._running_probes().taken
        spell = circuit.admit(moment)
        if spell is None:
            return self._refusal(moment)
        leave = partial(self._leave, spell, start_watch())
        if circuit.state == "closed":
            return leave
        return partial(_end_probe, leave, self._running_probes().hold_blocking())  # admit saw that one is free

    def _running_probes(self) -> Slots:
        """They are slots so that a probe on a closed loop, or in a fork's parent, is not waited for."""
        if self._probes is None or self._probes_spell != self._circuit.spell:
            self._probes = Slots(self._circuit.probes)
            self._probes_spell = self._circuit.spell
        self._probes.forget_closed_loops()
        return self._probes

    def _refusal(self, moment: float) -> CircuitOpen:
        circuit = self._circuit
        self._rejected += 1
        wait = circuit.come_back_in(moment)
        why = "open() was called" if circuit.by_hand else "too many calls failed"
        message = f"{self._called('circuit')} is open, because {why}. Try again in {wait:.3g} s."
        error = CircuitOpen(message, wait, name=self.name)
        vars(error)[STAGGER] = circuit.line_up(moment)
        return error

    def _leave(self, spell: int, watch: Watch, error: BaseException | None) -> None:
        circuit = self._circuit
        failed = None
        try:
            if error is None:
                failed = False
            elif error is NOT_RUN or isinstance(error, KeyboardInterrupt | SystemExit | GeneratorExit):
                pass
            elif watch.cancelled(error):
                if _timed_out(error):
                    failed = True
                    error = TimeoutError("the call did not finish before its time-out")
            elif isinstance(error, Exception) and not is_refusal(error):
                failed = bool(self._is_failure(error))
        finally:  # `on` may raise
            with lock:
                if failed and spell == circuit.spell:
                    self._last_failure = error
                circuit.report(spell, failed, clock())
                if not circuit.has_failed and circuit.state == "closed":
                    self._last_failure = None
            if circuit.changes:
                self._announce()

    def _announce(self) -> None:
        while True:
            try:
                old, new = self._circuit.changes.popleft()
            except IndexError:
                return
            called = "a circuit breaker" if self.name is None else self._called("circuit breaker")
            level = logging.WARNING if new == "open" else logging.INFO
            report("breaker", "%s went from %s to %s", called, old, new, level=level, guard=self.name, old=old, new=new)
            if self._on_change is not None:
                try:
                    self._on_change(old, new)
                except Exception as error:  # it must not take the place of the result of the call that got here
                    logger.error("on_change of %s failed (%s)", called, describe(error))


def _end_probe(leave: Leave, release: Release, error: BaseException | None) -> None:
    try:
        leave(error)
    finally:
        release(error)


def _timed_out(error: BaseException) -> bool:
    """Did a time-out of ours interrupt the call itself? It may have wrapped that cancellation in another error."""
    if isinstance(error, BaseExceptionGroup) and any(map(_timed_out, error.exceptions)):
        return True
    return any(ended_by_time_limit(link) and not was_queued(link) for link in causes(error))
