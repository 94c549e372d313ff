"""Simulate tail latency and load with and without ``hedge``, where it helps and where it does harm."""

from __future__ import annotations

import math
import random
from dataclasses import dataclass, field

from cleanstop import hedge

from . import publish
from .simulation import Service, drive, now, percentile

SEED = 1
RATE, SECONDS = 500, 20
MEDIAN, SPREAD = 0.02, 0.3
STALLED, STALL = 0.03, 0.3
SERVICES = {  # workers, and whether a stall comes from the call itself
    "Random stalls": (40, False),
    "Slow calls": (40, True),
    "Random stalls, busy": (17, False),
}
HEDGES = {"No hedge": None, "After 50 ms": 0.05, "After 20 ms": 0.02}


@dataclass
class Outcome:
    requests: int = 0
    latencies: list[float] = field(default_factory=list)


def simulate(workers: int, inherent: bool, after: float | None, seed: int = SEED) -> Outcome:
    outcome, service, seeds = Outcome(), Service(workers), random.Random(seed)

    async def request(chance: random.Random, slow: bool) -> None:
        outcome.requests += 1
        stalled = slow if inherent else chance.random() < STALLED
        await service.request(chance.lognormvariate(math.log(MEDIAN), SPREAD) + STALL * stalled)

    send = request if after is None else hedge(after)(request)

    async def call() -> None:
        # Each call has its own generator, so its first copy costs the same with a hedge as without.
        began, chance = now(), random.Random(seeds.getrandbits(64))
        await send(chance, chance.random() < STALLED)
        outcome.latencies.append(now() - began)

    drive(call, rate=RATE, seconds=SECONDS, seed=seed)
    return outcome


def _figures(outcome: Outcome) -> dict[str, str]:
    figures = {f"p{p}": f"{percentile(outcome.latencies, p) * 1000:,.0f} ms" for p in (50, 95, 99, 99.9)}
    return figures | {"Extra requests": f"{outcome.requests / len(outcome.latencies) - 1:.1%}"}


def main() -> None:
    rows = []
    with publish.plot("hedging", "Simulated tail latency", 1, len(SERVICES), sharex=True, sharey=True) as axes:
        for panel, (service, model) in zip(axes[0], SERVICES.items(), strict=True):
            for name, after in HEDGES.items():
                outcome = simulate(*model, after)
                rows.append({"Service": service, "Hedge": name, **_figures(outcome)})
                slowest = sorted((latency * 1000 for latency in outcome.latencies), reverse=True)
                panel.loglog(slowest, [100 * (n + 1) / len(slowest) for n in range(len(slowest))], label=name)
            panel.set(title=service, xlabel="Latency (ms)", ylim=(0.05, 120))
            panel.xaxis.set_major_formatter("{x:,g}")
            panel.yaxis.set_major_formatter("{x:g}%")
        axes[0, 0].set_ylabel("Calls at least this slow")
    publish.table("hedging", rows)


if __name__ == "__main__":
    main()
