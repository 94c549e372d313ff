import errno
import socket
import ssl

import anyio
import httpx
import pytest

from cleanstop import SourceError, SpaceError, retrying, transient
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
