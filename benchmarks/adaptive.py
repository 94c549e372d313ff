"""Simulate an AdaptiveLimit against servers whose capacity it does not know, and which halves and comes back."""

from __future__ import annotations

import asyncio
import logging
import random
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field

from cleanstop import AdaptiveLimit, Bulkhead, SourceError

from . import publish
from .simulation import now, run

SEED = 1
CALLERS, WORK, REFUSAL = 300, 0.2, 0.02  # the seconds that a served call takes on average, and a refused one
PHASES = {"At first": (range(30), 1.0), "Halved": (range(30, 60), 0.5), "Back": (range(60, 90), 1.0)}
SECONDS = 90
SERVERS = [("calls at once", 8), ("calls at once", 40), ("calls at once", 200), ("calls a second", 200)]
LIMITS = {"AdaptiveLimit()": AdaptiveLimit, "Bulkhead(8)": lambda: Bulkhead(8)}


@dataclass
class Server:
    """It answers 429 past ``capacity``, which counts calls at once, or calls a second with a second's burst."""

    kind: str
    capacity: int
    chance: random.Random
    running: int = 0
    tokens: float = 0.0  # its burst is spent at the start
    counted_at: float = 0.0
    served: Counter[int] = field(default_factory=Counter)  # by the second
    refused: Counter[int] = field(default_factory=Counter)

    def most_a_second(self, share: float) -> float:
        return self.capacity * share / (WORK if self.kind == "calls at once" else 1)

    def _admits(self) -> bool:
        capacity = self.capacity * next((share for span, share in PHASES.values() if int(now()) in span), 1)
        if self.kind == "calls at once":
            return self.running < capacity
        self.tokens, self.counted_at = min(capacity, self.tokens + (now() - self.counted_at) * capacity), now()
        if self.tokens < 1:
            return False
        self.tokens -= 1
        return True

    async def request(self) -> None:
        if not self._admits():
            self.refused[int(now())] += 1
            await asyncio.sleep(REFUSAL)
            raise SourceError("too many requests", 429)
        self.served[int(now())] += 1
        self.running += 1
        await asyncio.sleep(WORK * self.chance.uniform(0.5, 1.5))
        self.running -= 1


def simulate(kind: str, capacity: int, limit: Bulkhead, seed: int = SEED) -> dict[str, tuple[float, float]]:
    """For each phase, its first moments included: the share of the capacity used, and of the requests refused."""
    server = Server(kind, capacity, random.Random(seed))
    request = limit(server.request)

    async def caller() -> None:
        while now() < SECONDS:
            with suppress(SourceError):
                await request()

    async def callers() -> None:
        await asyncio.gather(*(caller() for _ in range(CALLERS)))

    run(callers())
    figures = {}
    for phase, (span, share) in PHASES.items():
        served, refused = (sum(counts[second] for second in span) for counts in (server.served, server.refused))
        figures[phase] = served / (server.most_a_second(share) * len(span)), refused / (served + refused)
    return figures


def main() -> None:
    logging.getLogger("cleanstop").setLevel(logging.ERROR)
    rows, missed = [], []
    for kind, capacity in SERVERS:
        for name, make in LIMITS.items():
            figures = simulate(kind, capacity, make())
            cells = {phase: f"{used:.0%} used, {refused:.1%} refused" for phase, (used, refused) in figures.items()}
            rows.append({"Server": f"{capacity} {kind}", "Limit": name, **cells})
            if make is AdaptiveLimit and any(used < 0.85 or refused >= 0.1 for used, refused in figures.values()):
                missed.append(rows[-1])
    publish.table("adaptive", rows)
    if missed:
        raise SystemExit(f"under 85% used, or 10% or more refused: {missed}")


if __name__ == "__main__":
    main()
