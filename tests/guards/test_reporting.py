import logging
from contextlib import suppress

import anyio
import pytest
from support import on_virtual_clock

from cleanstop import AdaptiveLimit, Bulkhead, BulkheadFull, CircuitBreaker, fallback, hedge, timeout

# In order: the event, the guard's name, its counter, and a further log field.
EVENTS = [
    ("hedge", "twice", "hedges", {}),
    ("timeout", "slow", "timeouts", {"seconds": 2}),
    ("limit", "api", "limit.changes", {"limit": 3}),
    ("breaker", "db", "breaker.changes", {"old": "closed", "new": "open"}),
    ("fallback", "spare", "fallbacks", {"error": "TimeoutError"}),
    ("refusal", "db", "refusals", {"error": "CircuitOpen"}),
    ("fallback", "spare", "fallbacks", {"error": "CircuitOpen"}),
    ("refusal", "pool", "refusals", {"error": "BulkheadFull"}),
]


async def cause_each_event():
    @fallback(repr, name="spare")
    @CircuitBreaker(min_calls=1, name="db")
    @AdaptiveLimit(on=TimeoutError, name="api")
    @timeout(2, name="slow")
    @hedge(1, name="twice")
    async def hang():
        await anyio.sleep_forever()

    assert "slow" in await hang()
    assert "db" in await hang()
    with Bulkhead(1, queue=0, name="pool") as pool, suppress(BulkheadFull):
        await pool(hang)()


@on_virtual_clock
async def test_each_event_is_logged_with_its_name_and_fields(caplog):
    caplog.set_level(logging.DEBUG, "cleanstop")
    await cause_each_event()
    for record, (event, name, _, more) in zip(caplog.records, EVENTS, strict=True):
        fields = {key.removeprefix("cleanstop_"): value for key, value in vars(record).items() if "cleanstop_" in key}
        assert fields == {"event": event, "guard": name, **more}
        assert name in record.getMessage()


@on_virtual_clock
async def test_each_event_is_counted_under_its_name():
    pytest.importorskip("opentelemetry.sdk", reason="testbed: opentelemetry-sdk is not installed")
    from opentelemetry.sdk.metrics import MeterProvider
    from opentelemetry.sdk.metrics.export import InMemoryMetricReader

    from cleanstop.integrations import otel

    reader = InMemoryMetricReader()
    otel.instrument(meter_provider=MeterProvider([reader], shutdown_on_exit=False))
    try:
        await cause_each_event()
    finally:
        otel.uninstrument()
    metrics = reader.get_metrics_data().resource_metrics[0].scope_metrics[0].metrics
    counted = [
        (metric.name, point.attributes["cleanstop.guard"], point.value)
        for metric in metrics
        for point in metric.data.data_points
    ]
    assert sorted(counted) == sorted((f"cleanstop.{counter}", name, 1) for _, name, counter, _ in EVENTS)


def test_a_secret_in_a_name_reaches_no_log_field(caplog):
    CircuitBreaker(name="https://user:hunter2@example.com").open()
    assert "example.com" in caplog.records[0].cleanstop_guard
    assert "hunter2" not in repr(vars(caplog.records[0]))
