"""A circuit breaker's states. No I/O happens here, and the time is an argument.

Invariants: at most ``probes`` calls are admitted in one half-open spell, not counting those that end with no
verdict; and a call's verdict counts only in the spell in which it was admitted.
"""

from __future__ import annotations

import math
import time
from collections import deque
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

from .._retry.window import Window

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
                calls, failures = self.window.count("call", moment), self.window.count("failure", moment)
                self.has_failed = failures > 0
                if calls >= self.min_calls and failures / calls >= self.failure_rate:
                    self.become("open", moment)

    def become(self, state: State, moment: float) -> None:
        old, self.state, self.since = self.state, state, moment
        self.open_for, self.by_hand = self.reset_after, False
        self.spell += 1
        self.probing = self.passed = 0
        if old == "closed" and state == "open":
            pace = _RETURN_SHARE * self.window.count("call", moment) / self.seconds
            self.return_gap = min(1 / pace, _LONGEST_RETURN_GAP) if pace else 0.0
        if state == "closed":
            self.window = Window(self.seconds)
        if state != old:
            self.changes.append((old, state))
