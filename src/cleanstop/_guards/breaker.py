"""``CircuitBreaker``: stop calling what keeps failing."""

from __future__ import annotations

import logging
from dataclasses import dataclass

from .._core import units
from .._core.cancel import clock
from .._core.errors import CircuitOpen, Refusal
from .._core.signals import logger, notify
from .._retry.classify import On, classifier, transient
from .circuit import Circuit, State
from .guard import Guard, Leave
from .watch import Watch


@dataclass(frozen=True, slots=True)
class CircuitBreakerStatistics:
    state: State
    calls: int
    failures: int
    rejected: int


class CircuitBreaker(Guard):
    """Refuse calls with ``CircuitOpen`` once ``failure_rate`` of those in the last ``window`` seconds have failed.

    It needs ``min_calls`` of them to judge. After ``reset_after`` it lets ``probes`` calls through, and closes if
    they all succeed. An error that ``on`` does not match counts as a success: the other side did answer. A
    cancellation and another guard's refusal count as nothing.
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
    ) -> None:
        super().__init__()
        self._is_failure = classifier(on)
        self._circuit = Circuit(
            units.positive(units.number(failure_rate, "failure_rate", 0, 1), "failure_rate"),
            units.count(min_calls, "min_calls"),
            units.positive(units.seconds(window, "window"), "window"),
            units.seconds(reset_after, "reset_after"),
            units.count(probes, "probes"),
            _announce,
        )
        self._rejected = 0

    @property
    def state(self) -> State:
        """``"closed"``, ``"open"`` or ``"half_open"``."""
        return self._circuit.state_at(clock())

    def statistics(self) -> CircuitBreakerStatistics:
        """The calls and failures in the window, and all the calls ever rejected."""
        window, moment = self._circuit.window, clock()
        counts = window.count("call", moment), window.count("failure", moment)
        return CircuitBreakerStatistics(self.state, *counts, self._rejected)

    def _try_enter(self, task: bool) -> Leave:
        circuit, watch = self._circuit, Watch()
        if (spell := circuit.admit(moment := clock())) is None:
            self._rejected += 1
            wait = circuit.come_back_in(moment)
            raise CircuitOpen(f"the circuit is open, because too many calls failed. Try again in {wait:.3g} s.", wait)

        def leave(error: BaseException | None) -> None:
            failed = None
            try:
                if error is None:
                    failed = False
                elif isinstance(error, Exception) and not (watch.cancelled(error) or _is_refusal(error)):
                    failed = bool(self._is_failure(error))
            finally:  # `on` may raise
                circuit.report(spell, failed, clock())

        return leave


_is_refusal = classifier(Refusal)


def _announce(old: State, new: State) -> None:
    logger.log(logging.WARNING if new == "open" else logging.INFO, "a circuit breaker went from %s to %s", old, new)
    notify("breaker", old=old, new=new)
