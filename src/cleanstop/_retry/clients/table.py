"""Each client's errors, by top-level package and class name. To teach `transient` a client, add a row.

The nearest class in an error's ancestry that has a row decides. The row holds the answer, or a function of the error
that returns the answer, another error to judge in its place, or None to go by the HTTP status and the built-in classes.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeAlias

from . import databases
from .replies import attribute, grpc_code, says, status_of

Verdict: TypeAlias = bool | BaseException | None
Rule: TypeAlias = bool | Callable[[Exception], Verdict]

# The words of OpenSSL, rustls and asyncpg for a bad certificate, or a peer that speaks no TLS or none that we do.
TLS_MISMATCH = (
    "(?i)certificate.verify.failed|InvalidCertificate|wrong.version.number|record.layer.failure|InvalidContentType"
    "|packet.length.too.long|(unknown|unsupported).protocol|rejected SSL upgrade|Hostname Verification Check failed"
    "|alert.(handshake.failure|protocol.version|unknown.ca|bad.certificate|certificate)"
)
_REDIRECT_LOOP = r"Exceeded \d+ redirects"
_PROXY_REFUSAL = r"(: |HTTP )40[37]\b"


def _inside(name: str, otherwise: Verdict = None) -> Rule:
    """For a wrapper, which keeps the real error in the attribute ``name``."""
    return lambda error: inner if isinstance(inner := attribute(error, name), BaseException) else otherwise


def _unless(pattern: str) -> Rule:
    return lambda error: not says(error, pattern)


def _urllib3_gave_up(error: Exception) -> Verdict:
    if status_of(error) is not None:
        return None
    return not says(error, "too many redirects|Tunnel connection failed: 40[37]")


def _azure_transport(error: Exception) -> Verdict:
    inner = attribute(error, "inner_exception")
    return not isinstance(inner, ValueError) and not says(error, f"{TLS_MISMATCH}|{_REDIRECT_LOOP}")


def _azure_reply(error: Exception) -> Verdict:
    return attribute(error, "inner_exception") if attribute(error, "response") is None else None


def _grpc(error: Exception) -> Verdict:
    code = grpc_code(error)
    if code == "UNAVAILABLE":
        return not says(error, TLS_MISMATCH)
    return code in ("DEADLINE_EXCEEDED", "RESOURCE_EXHAUSTED", "ABORTED") or (
        code == "INTERNAL" and says(error, "RST_STREAM")
    )


def _websocket_closed(error: Exception) -> Verdict:
    # The first close frame tells why: going away, internal error or missed ping, restart, try later, bad gateway.
    sent, received = attribute(error, "sent"), attribute(error, "rcvd")
    first = received if sent is None or attribute(error, "rcvd_then_sent") else sent
    return first is None or first.code in (1001, 1011, 1012, 1013, 1014)


def _obstore(error: Exception) -> Verdict:
    if says(error, r"status code: \d{3}"):
        return says(error, "<Code>RequestTimeout<") or None
    return says(error, "HTTP error|response body") and not says(error, f"{TLS_MISMATCH}|builder error|redirect")


_ROWS: list[tuple[str, str, Rule]] = [
    ("cleanstop", "CleanstopError", False),
    ("cleanstop", "CircuitOpen BulkheadFull TransientError", True),
    # Event loops and the standard library
    ("asyncio", "IncompleteReadError", True),
    ("anyio", "BrokenResourceError ConnectionFailed EndOfStream IncompleteRead", True),
    ("trio", "BrokenResourceError TooSlowError", True),
    ("ssl", "SSLEOFError SSLSyscallError SSLZeroReturnError", True),
    ("http", "IncompleteRead", True),
    ("urllib", "ContentTooShortError", True),
    ("urllib", "URLError", _inside("reason")),
    # HTTP, WebSocket and gRPC
    ("httpx httpx2", "TransportError", True),
    ("httpx httpx2", "UnsupportedProtocol LocalProtocolError", False),
    ("httpcore httpcore2", "NetworkError TimeoutException RemoteProtocolError", True),
    ("httpx httpx2 httpcore httpcore2 websockets", "ProxyError", _unless(_PROXY_REFUSAL)),
    ("aiohttp", "ClientConnectionError ClientPayloadError", True),
    ("aiohttp", "ServerFingerprintMismatch", False),
    ("requests", "ConnectionError Timeout ChunkedEncodingError", True),
    ("requests", "ProxyError RetryError", _urllib3_gave_up),
    ("urllib3", "ProtocolError TimeoutError EmptyPoolError", True),
    ("urllib3", "MaxRetryError", _urllib3_gave_up),
    ("websockets", "ConnectionClosed", _websocket_closed),
    ("websockets", "InvalidMessage", lambda error: isinstance(error.__cause__, EOFError | OSError)),
    ("grpc", "RpcError", _grpc),
    ("grpc", "FutureTimeoutError", True),
    # Clouds and models
    ("botocore", "ConnectionError HTTPClientError IncompleteReadError", True),
    ("boto3 s3transfer", "RetriesExceededError", _inside("last_exception")),
    ("azure", "ServiceRequestError ServiceResponseError", _azure_transport),
    ("azure", "IncompleteReadError", True),
    ("azure", "HttpResponseError", _azure_reply),
    ("google", "TransportError", _unless(_REDIRECT_LOOP)),
    ("google", "TimeoutError Aborted", True),
    ("google", "RetryError", _inside("cause")),
    ("google", "RefreshError", lambda error: bool(attribute(error, "retryable"))),
    ("google", "DataLoss", False),
    ("obstore", "BaseError", _obstore),
    ("openai anthropic", "APIConnectionError", _inside("__cause__", True)),
    ("openai anthropic", "APITimeoutError RetryableError", True),
    # Databases
    ("asyncpg", "PostgresError", databases.postgres),
    ("asyncpg", "InterfaceError", databases.asyncpg_interface),
    ("asyncpg", "TargetServerAttributeNotMatched", True),
    ("psycopg psycopg2", "Error", databases.postgres),
    ("psycopg psycopg_pool", "ConnectionTimeout PoolTimeout TooManyRequests", True),
    ("sqlalchemy", "DBAPIError", databases.sqlalchemy),
    ("sqlalchemy", "Error", _inside("__cause__")),  # its adapter for asyncpg
    ("sqlalchemy", "DisconnectionError TimeoutError", True),
    ("sqlite3", "OperationalError", databases.sqlite),
    ("pymysql MySQLdb mysql", "Error", databases.mysql),
    ("mysql", "ConnectionTimeoutError ReadTimeoutError WriteTimeoutError", True),
    ("pymongo", "PyMongoError", databases.mongodb),
    ("pymongo", "ConnectionFailure", _unless(TLS_MISMATCH)),
    ("redis", "ConnectionError TimeoutError WatchError ReadOnlyError TryAgainError ClusterDownError", True),
    ("redis", "SlotNotCoveredError RedisClusterUnreachableError", True),
    ("redis", "AuthenticationError AuthorizationError", False),
    ("redis", "ResponseError", databases.redis_reply),
]
_RULES = {
    (package, name): rule for packages, names, rule in _ROWS for package in packages.split() for name in names.split()
}


def look_up(error: BaseException) -> tuple[BaseException, bool | None]:
    """The error inside any wrappers, and the table's answer for it if there is one."""
    for _ in range(16):  # wrappers might form a ring
        keys = ((cls.__module__.partition(".")[0], cls.__name__) for cls in type(error).__mro__)
        rule = next((_RULES[key] for key in keys if key in _RULES), None)
        verdict = rule(error) if callable(rule) else rule  # type: ignore[arg-type]
        if not isinstance(verdict, BaseException):
            return error, verdict
        error = verdict
    return error, False
