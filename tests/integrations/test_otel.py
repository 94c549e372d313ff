import subprocess
import sys

import httpx
import pytest
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from cleanstop import CircuitBreaker, download, retrying, temp_file
from cleanstop.integrations import otel
from cleanstop.integrations.httpx import RetryTransport
from cleanstop.testing import Fault

TWICE = retrying(attempts=2, wait=0)


class Telemetry:
    def __init__(self):
        self.reader, self.exporter = InMemoryMetricReader(), InMemorySpanExporter()
        self.meters = MeterProvider([self.reader], shutdown_on_exit=False)
        tracers = TracerProvider(shutdown_on_exit=False)
        tracers.add_span_processor(SimpleSpanProcessor(self.exporter))
        self.span = lambda: tracers.get_tracer("test").start_as_current_span("work")

    def metrics(self):
        data = self.reader.get_metrics_data()
        found = data.resource_metrics[0].scope_metrics[0].metrics if data else []
        return {each.name: [(dict(point.attributes), point.value) for point in each.data.data_points] for each in found}

    def events(self):
        return [
            (each.name, dict(each.attributes)) for span in self.exporter.get_finished_spans() for each in span.events
        ]


@pytest.fixture
def telemetry():
    telemetry = Telemetry()
    otel.instrument(meter_provider=telemetry.meters)
    yield telemetry
    otel.uninstrument()


def fail_twice():
    @retrying(attempts=2, wait=0, name="job")
    def job():
        raise ConnectionError("hunter2")

    with pytest.raises(ConnectionError):
        job()


def test_retries_and_give_ups_are_counted_and_added_to_the_span(telemetry):
    with telemetry.span():
        fail_twice()
    few = {"cleanstop.operation": "job", "error.type": "ConnectionError"}
    assert telemetry.metrics() == {"cleanstop.retries": [(few, 1)], "cleanstop.give_ups": [(few, 1)]}
    assert telemetry.events() == [
        ("cleanstop.retry", few | {"cleanstop.name": "job", "cleanstop.attempt": 1, "cleanstop.wait": 0}),
        ("cleanstop.give_up", few | {"cleanstop.name": "job", "cleanstop.attempt": 2}),
    ]


async def test_breaker_changes_are_reported(telemetry):
    with telemetry.span(), pytest.raises(ConnectionError):
        async with CircuitBreaker(min_calls=1):
            raise ConnectionError
    change = {"cleanstop.old": "closed", "cleanstop.new": "open"}
    assert telemetry.metrics() == {"cleanstop.breaker.changes": [(change, 1)]}
    assert telemetry.events() == [("cleanstop.breaker", change)]


async def test_bytes_count_for_files_done_and_not_for_those_skipped(telemetry, server, tmp_path):
    server.put("a.bin", bytes(1234))
    for _ in range(2):
        await download(server.url("a.bin"), tmp_path / "a.bin", if_exists="skip")
    metrics = telemetry.metrics()
    assert metrics["cleanstop.bytes"] == [({}, 1234)]
    assert metrics["cleanstop.files"] == [({"cleanstop.status": "done"}, 1), ({"cleanstop.status": "skipped"}, 1)]


async def test_clean_ups_are_reported(telemetry, tmp_path):
    with telemetry.span():
        async with temp_file(dir=tmp_path):
            pass
    assert telemetry.metrics()["cleanstop.cleanups"] == [({"cleanstop.outcome": "removed"}, 1)]
    assert telemetry.events() == [("cleanstop.cleanup", {"cleanstop.outcome": "removed"})]


async def test_metrics_hold_no_url_and_events_no_secret(telemetry, server, tmp_path):
    server.put("a.bin", b"content")
    server.script("a.bin", Fault(status=503), None, Fault(status=503))
    url = server.url("a.bin").replace("//", "//user:hunter2@") + "?token=hunter2"
    with telemetry.span():
        await download(url, tmp_path / "a.bin", retry=TWICE)
        async with httpx.AsyncClient(transport=RetryTransport(retry=TWICE)) as client:
            await client.get(url)
    metrics, events = telemetry.metrics(), str(telemetry.events())
    assert [few["cleanstop.operation"] for few, _ in metrics["cleanstop.retries"]] == ["transfer", "http"]
    assert not [word for word in ("127.0.0.1", "a.bin", "hunter2") if word in str(metrics)]
    assert "a.bin" in events and "hunter2" not in events


def test_instrumenting_twice_reports_once_and_uninstrument_stops_it(telemetry):
    otel.instrument(meter_provider=telemetry.meters)
    fail_twice()
    otel.uninstrument()
    fail_twice()
    assert [count for _, count in telemetry.metrics()["cleanstop.retries"]] == [1]


def test_nothing_is_loaded_unless_asked_for():
    code = """
import sys, cleanstop.integrations.httpx
from cleanstop import *
assert not [name for name in sys.modules if name.startswith("opentelemetry")]
"""
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
