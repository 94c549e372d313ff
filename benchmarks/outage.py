"""Simulate retries through an outage and the recovery: with no guard, with a budget and with a breaker."""

from __future__ import annotations

import logging
import random
from collections import Counter
from dataclasses import dataclass, field

from cleanstop import Backoff, CircuitBreaker, CircuitOpen, RetryBudget, retrying, timeout

from . import publish
from .simulation import Service, drive, now, percentile

SEED = 1
RATE, SECONDS = 50, 90
DOWN, BACK = 20, 40
WORKERS, WORK, QUEUE = 4, 0.05, 200
OUTAGES = ("Refuses", "Hangs")
GUARDS = ("No guard", "Budget", "Breaker around", "Breaker inside", "Budget and breaker", "Patient, breaker")


@dataclass
class Outcome:
    calls: int = 0
    failed_after: int = 0  # of the calls that began with the service back
    refused_after: int = 0  # those of them that the breaker ended
    sent: Counter[int] = field(default_factory=Counter)  # by the second
    served: Counter[int] = field(default_factory=Counter)
    latencies: list[float] = field(default_factory=list)


def simulate(outage: str, guard: str, seed: int = SEED) -> Outcome:
    outcome, service, chance = Outcome(), Service(WORKERS, QUEUE, pause=(DOWN, BACK)), random.Random(seed)
    backoff = Backoff(jitter=0)

    def wait(attempt: int, error: BaseException | None) -> float:
        return backoff(attempt) * chance.uniform(0.5, 1)  # the default jitter, which cannot be seeded

    @timeout(1)
    async def request() -> None:
        outcome.sent[int(now())] += 1
        if outage == "Refuses" and DOWN <= now() < BACK:
            raise ConnectionRefusedError("the service is down")
        await service.request(WORK)

    policy = retrying(attempts=5, timeout=10, wait=wait)
    budgeted = policy.replace(budget=RetryBudget())
    breaker = CircuitBreaker(window=5, reset_after=10)
    send = {
        "No guard": policy(request),
        "Budget": budgeted(request),
        "Breaker around": breaker(policy(request)),
        "Breaker inside": policy(breaker(request)),
        "Budget and breaker": budgeted(breaker(request)),
        "Patient, breaker": policy.replace(attempts=8, timeout=600)(CircuitBreaker()(request)),
    }[guard]

    async def call() -> None:
        began = now()
        outcome.calls += 1
        try:
            await send()
        except (ConnectionRefusedError, TimeoutError, CircuitOpen) as error:
            outcome.failed_after += began >= BACK
            outcome.refused_after += began >= BACK and isinstance(error, CircuitOpen)
        else:
            outcome.served[int(now())] += 1
            outcome.latencies.append(now() - began)

    drive(call, rate=RATE, seconds=SECONDS, seed=seed)
    return outcome


def _figures(outcome: Outcome) -> dict[str, str]:
    return {
        "Requests sent": f"{outcome.sent.total():,}",
        "Sent while down": f"{sum(outcome.sent[second] for second in range(DOWN, BACK)):,}",
        "Most in a second": f"{max(outcome.sent.values()):,}",
        "Calls served": f"{outcome.served.total():,} ({outcome.served.total() / outcome.calls:.0%})",
        "Served p99": f"{percentile(outcome.latencies, 99):.2f} s",
        "Failed once back": f"{outcome.failed_after:,}",
        "Of those, refused by the breaker": f"{outcome.refused_after:,}",
    }


def main() -> None:
    logging.getLogger("cleanstop").setLevel(logging.ERROR)
    rows, seconds = [], range(SECONDS)
    title = f"Simulated outage (shaded): {RATE} calls a second, capacity {WORKERS / WORK:.0f} (dotted)"
    with publish.plot("outage", title, 2, len(OUTAGES), sharex=True, sharey="row") as axes:
        for (sent, served), outage in zip(axes.T, OUTAGES, strict=True):
            for guard in GUARDS:
                outcome = simulate(outage, guard)
                rows.append({"Service": outage, "Guard": guard, **_figures(outcome)})
                sent.plot([outcome.sent[second] for second in seconds], label=guard)
                served.plot([outcome.served[second] for second in seconds])
            for panel in sent, served:
                panel.axvspan(DOWN, BACK, color="black", alpha=0.07, linewidth=0)
                panel.axhline(WORKERS / WORK, color="black", linestyle=":", linewidth=0.8)
            sent.set_title(f"The service {outage.lower()}")
            served.set_xlabel("Seconds")
        axes[0, 0].set_ylabel("Requests sent a second")
        axes[1, 0].set_ylabel("Calls served a second")
    publish.table("outage", rows)


if __name__ == "__main__":
    main()
