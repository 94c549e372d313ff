"""OpenTelemetry metrics and span events. Until ``instrument()`` is called, none of this is even loaded."""

from __future__ import annotations

from typing import Any

from .._core import signals
from .._core.errors import requiring

with requiring("otel"):
    from opentelemetry import metrics, trace

__all__ = ["instrument", "uninstrument"]

_FEW = {"error.type", *(f"cleanstop.{name}" for name in ("operation", "guard", "old", "new", "status", "outcome"))}


class _Observer:
    """Metrics get attributes with few values only; names of files and URLs go to span events."""

    def __init__(self, meter: metrics.Meter) -> None:
        def counter(name: str, unit: str, description: str) -> metrics.Counter:
            return meter.create_counter(f"cleanstop.{name}", unit, description)

        self._bytes = counter("bytes", "By", "Bytes of the files that were transferred")
        self._counters = {
            "retry": counter("retries", "{retry}", "Failed attempts that were retried"),
            "give_up": counter("give_ups", "{call}", "Calls that were retried no further"),
            "breaker": counter("breaker.changes", "{change}", "Changes of a circuit breaker's state"),
            "refusal": counter("refusals", "{call}", "Calls that a guard did not let through"),
            "timeout": counter("timeouts", "{call}", "Calls and attempts that a time-out ended"),
            "fallback": counter("fallbacks", "{call}", "Errors that a fallback replaced"),
            "hedge": counter("hedges", "{call}", "Further copies of a call that a hedge started"),
            "limit": counter("limit.changes", "{change}", "Changes of an adaptive limit"),
            "file": counter("files", "{file}", "Files that were done, skipped or failed"),
            "cleanup": counter("cleanups", "{file}", "Temp files and folders removed, swept or left"),
        }

    def __call__(self, kind: str, details: dict[str, Any]) -> None:
        attributes = {f"cleanstop.{name}": value for name, value in details.items() if value is not None}
        error = attributes.pop("cleanstop.error", None)
        if error is not None:
            public = next(cls for cls in type(error).__mro__ if not cls.__name__.startswith("_"))
            attributes["error.type"] = public.__name__
        few = {name: value for name, value in attributes.items() if name in _FEW}
        if kind in self._counters:
            self._counters[kind].add(1, few)
        if kind == "file" and details["status"] == "done":
            self._bytes.add(details["size"] or 0)
        trace.get_current_span().add_event(f"cleanstop.{kind}", attributes)


def instrument(*, meter_provider: metrics.MeterProvider | None = None) -> None:
    """Report retries, guard events, transfers and clean-ups to OpenTelemetry, as counters and span events.

    Events go to the current span. A second call replaces the first, so nothing is reported twice.

    Args:
        meter_provider: Where the counters go. The default is the global provider.
    """
    uninstrument()
    signals.observers.append(_Observer(metrics.get_meter("cleanstop", meter_provider=meter_provider)))


def uninstrument() -> None:
    """Stop reporting to OpenTelemetry. It does nothing if ``instrument`` was not called."""
    signals.observers[:] = [observer for observer in signals.observers if not isinstance(observer, _Observer)]
