import asyncio
import errno
import socket
import sqlite3
import ssl
from contextlib import closing

import anyio
import httpx
import pytest
import trio

from cleanstop import BulkheadFull, SourceError, SpaceError, retrying, throttled, transient
from cleanstop.testing import Fault, FlakyServer


def error_from(fault, timeout=30):
    with FlakyServer({"a": b"content"}) as server, pytest.raises(httpx.HTTPError) as caught:
        server.script("a", fault)
        httpx.get(server.url("a"), timeout=timeout, verify=False).raise_for_status()
    return caught.value


@pytest.mark.parametrize("status", [400, 401, 404, 408, 425, 429, 500, 501, 502, 503, 504])
def test_only_passing_statuses_are_transient(status):
    assert transient(error_from(Fault(status=status))) == (status not in (400, 401, 404, 501))


def test_a_dropped_cut_or_silent_reply_is_transient():
    assert transient(error_from(Fault(drop=True)))
    assert transient(error_from(Fault(cut_after=2)))
    assert transient(error_from(Fault(delay=1000), timeout=0.05))


def cloud_error(code, status):
    error = Exception()
    error.response = {"Error": {"Code": code}, "ResponseMetadata": {"HTTPStatusCode": status}}
    return error


def bad_certificate():
    error = httpx.ConnectError("")
    error.__cause__ = ssl.SSLCertVerificationError()
    return error


@pytest.mark.parametrize(
    "error",
    [
        ConnectionResetError(),
        TimeoutError(),
        anyio.BrokenResourceError(),
        OSError(errno.ENETUNREACH, ""),
        socket.gaierror(socket.EAI_AGAIN, ""),
        cloud_error("ThrottlingException", 400),
        ExceptionGroup("", [TimeoutError(), ExceptionGroup("", [ConnectionError()])]),
    ],
    ids=repr,
)
def test_errors_that_may_pass_are_transient(error):
    assert transient(error)


@pytest.mark.parametrize(
    "error",
    [
        ValueError(),
        FileNotFoundError(errno.ENOENT, ""),
        KeyboardInterrupt(),
        httpx.UnsupportedProtocol(""),
        bad_certificate(),
        cloud_error("AccessDenied", 403),
        SourceError("", 503),
        SpaceError(""),
        ExceptionGroup("", [TimeoutError(), ValueError()]),
    ],
    ids=repr,
)
def test_lasting_errors_are_not_transient(error):
    assert not transient(error)


def test_a_real_request_is_retried_until_it_succeeds():
    with FlakyServer({"a": b"content"}) as server, httpx.Client() as client:
        server.script("a", Fault(drop=True), Fault(status=503))
        assert retrying(wait=0)(lambda: client.get(server.url("a")).raise_for_status())().content == b"content"
        assert len(server.requests) == 3


def reply(status, headers=None, **body):
    response = httpx.Response(status, headers=headers, json=body)
    return httpx.HTTPStatusError("", request=httpx.Request("GET", "http://127.0.0.1/"), response=response)


def test_a_cdn_whose_origin_is_away_is_transient_but_not_one_with_bad_tls():
    assert [status for status in range(505, 600) if transient(reply(status))] == [520, 521, 522, 523, 524, 529]


def test_x_should_retry_overrides_the_status():
    assert transient(reply(409, {"X-Should-Retry": "true"}))
    assert not transient(reply(503, {"X-Should-Retry": "false"}))


def test_throttled_is_true_only_when_the_server_wants_fewer_calls():
    assert [status for status in range(400, 600) if throttled(reply(status))] == [429, 503, 529]
    assert throttled(ExceptionGroup("", [cloud_error("ThrottlingException", 400), reply(429)]))
    no_credit = reply(429, error={"code": "insufficient_quota"})
    assert not any(map(throttled, [no_credit, cloud_error("InternalError", 500), TimeoutError(), BulkheadFull("")]))


def merged(*numbers):
    errors = [OSError(number, "failed") for number in numbers]
    grouped = OSError("all attempts failed")
    grouped.__cause__ = ExceptionGroup("", errors)
    return grouped, OSError(f"Multiple exceptions: {', '.join(map(str, errors))}")


def test_one_address_that_may_come_back_is_enough():
    assert all(map(transient, merged(errno.EADDRNOTAVAIL, errno.ECONNREFUSED)))
    assert not any(map(transient, merged(errno.EADDRNOTAVAIL, errno.EPERM)))


def test_the_cut_reads_and_time_outs_of_each_loop_are_transient():
    errors = [asyncio.IncompleteReadError(b"", 1), anyio.IncompleteRead(), anyio.EndOfStream(), trio.TooSlowError()]
    assert all(map(transient, [*errors, trio.BrokenResourceError()]))
    assert not any(map(transient, [trio.ClosedResourceError(), EOFError()]))


def test_sqlite_is_retried_only_while_it_is_busy(tmp_path):
    path = tmp_path / "a"
    with closing(sqlite3.connect(path)) as holder, closing(sqlite3.connect(path, timeout=0)) as other:
        with pytest.raises(sqlite3.OperationalError) as missing:
            other.execute("select * from missing")
        holder.execute("begin exclusive")
        with pytest.raises(sqlite3.OperationalError) as busy:
            other.execute("create table t(x)")
    assert (transient(busy.value), transient(missing.value)) == (True, False)


def test_an_error_with_broken_attributes_comes_through_as_itself():
    class Odd(ConnectionError):
        response = headers = code = retry_after = property(lambda self: 1 / 0)

    def fail():
        raise Odd

    with pytest.raises(Odd) as caught:
        retrying(attempts=2, wait=0)(fail)()
    assert "after 2 attempts" in caught.value.__notes__[0]


def test_on_mixes_classes_and_predicates():
    errors = [ValueError(), IndexError(), KeyError(), TimeoutError()]

    def fail():
        raise errors.pop()

    with pytest.raises(ValueError):
        retrying(on=(transient, KeyError | IndexError), wait=0)(fail)()
    assert not errors


@pytest.mark.parametrize("bad", ["KeyError", int, None, list[int]])
def test_a_bad_member_of_on_is_refused(bad):
    with pytest.raises(TypeError, match="on must"):
        retrying(on=(transient, bad))
