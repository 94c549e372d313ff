"""What other libraries' errors mean. They are known by name, and never imported.

To teach ``transient`` a client, add a row to the table at the end, by top-level package and class name.

The nearest class in an error's ancestry that has a row decides. The row holds the answer, or a function of the error
that returns the answer, another error to judge in its place, or None to go by the HTTP status and the built-in classes.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

from .._core.errors import raw_description

# 520 to 524 are a CDN's, whose origin failed, is down or is slow. 529 is "overloaded".
RETRYABLE_STATUSES = frozenset({408, 425, 429, 500, 502, 503, 504, 520, 521, 522, 523, 524, 529})
THROTTLING_STATUSES = frozenset({429, 503, 529})
PUSHBACK = "grpc-retry-pushback-ms"


def attribute(holder: object, *path: str) -> Any:
    """The attribute at the end of ``path``, or None. A property that raises must not hide the user's error."""
    try:
        for name in path:
            holder = holder.get(name) if isinstance(holder, dict) else getattr(holder, name, None)
    except Exception:
        return None
    return holder


def says(error: BaseException, pattern: str) -> bool:
    return re.search(pattern, raw_description(error)) is not None


def status_of(error: BaseException) -> int | None:
    response = attribute(error, "response")
    if isinstance(response, dict):  # botocore
        found: Any = [attribute(response, "ResponseMetadata", "HTTPStatusCode")]
    elif type(error).__module__.startswith("obstore") or type(error).__name__ in ("MaxRetryError", "RetryError"):
        found = map(int, re.findall(r"(?:status code:|too many) (\d{3})\b", raw_description(error)))
    else:
        found = (attribute(holder, name) for holder in (response, error) for name in ("status_code", "status", "code"))
    return next((int(value) for value in found if isinstance(value, int) and 100 <= value < 600), None)


def headers_of(error: BaseException) -> dict[str, str]:
    """The reply's headers, or its gRPC trailers, by lower-case name."""
    response = attribute(error, "response")
    return lowered(
        attribute(response, "ResponseMetadata", "HTTPHeaders")
        or attribute(error, "trailing_metadata")
        or attribute(response, "trailing_metadata")
        or attribute(error, "headers")
        or attribute(response, "headers")
    )


def lowered(headers: Any) -> dict[str, str]:
    """Any client's headers as a dict. Values of one name are joined, as HTTP allows."""
    fields: dict[str, str] = {}
    try:
        # websockets' items() raises if a name comes twice.
        pairs = headers if callable(headers) else attribute(headers, "raw_items") or headers.items
        for key, value in pairs():
            name = str(key).lower()
            text = str(value).strip()
            fields[name] = text if fields.get(name, text) == text else f"{fields[name]}, {text}"
    except Exception:
        return {}
    return fields


def server_verdict(headers: Mapping[str, str]) -> bool | None:
    """Whether the server said to try again, if it said."""
    if not re.fullmatch("[0-9]+", headers.get(PUSHBACK, "0")):
        return False
    return {"true": True, "false": False}.get(headers.get("x-should-retry", "").lower())


def retryable_reply(status: int, headers: Any) -> bool:
    """Is a reply with this status and these headers worth another request?"""
    verdict = server_verdict(lowered(headers)) if status >= 400 else False
    return status in RETRYABLE_STATUSES if verdict is None else verdict


def error_code(error: BaseException) -> str:
    """The name that a cloud's or a model's API gave to the failure, or ""."""
    found = [
        attribute(error, "response", "Error", "Code"),  # botocore
        attribute(error, "error_code"),  # azure
        attribute(error, "body", "error", "type"),  # anthropic
        attribute(error, "body", "code"),  # openai
        attribute(error, "body", "type"),
    ]
    names = [name for name in found if isinstance(name, str)]
    if names:
        return " ".join(names)
    # Arrow's S3 filesystem and boto3's transfer manager give it only as text.
    told = re.search(r"AWS Error (UNKNOWN \(HTTP status \d+|\w+)|An error occurred \((\w+)", raw_description(error))
    return told[1] or told[2] if told else ""


def out_of_credit(error: BaseException) -> bool:
    """OpenAI and those that copy its API answer 429 for this too, though only a payment helps."""
    body = attribute(error, "response", "_content")  # httpx and requests; `content` might read from the network
    return "insufficient_quota" in error_code(error) or (isinstance(body, bytes) and b'"insufficient_quota"' in body)


def grpc_code(error: BaseException) -> str:
    code = attribute(error, "code")
    is_grpc = callable(code) and any(cls.__name__ == "RpcError" for cls in type(error).__mro__)
    name = attribute(code(), "name") if is_grpc else None
    if name == "RESOURCE_EXHAUSTED" and says(error, "larger than max|metadata size exceeds"):
        return "INVALID_ARGUMENT"  # the message will be as large next time
    return name or ""


_SQLSTATES = {
    "08000",  # connection_exception
    "08001",  # sqlclient_unable_to_establish_sqlconnection
    "08003",  # connection_does_not_exist
    "08006",  # connection_failure
    "25P03",  # idle_in_transaction_session_timeout
    "40001",  # serialization_failure
    "40P01",  # deadlock_detected
    "53300",  # too_many_connections
    "55P03",  # lock_not_available
    "57P01",  # admin_shutdown
    "57P02",  # crash_shutdown
    "57P03",  # cannot_connect_now
    "57P05",  # idle_session_timeout
}
# PgBouncer calls all its errors protocol violations.
_PGBOUNCER = "no more connections allowed|server conn crashed|query_wait_timeout|server_login_retry"
# libpq gives no SQLSTATE while it connects, or once the connection is gone. Its text may cover several addresses.
_LIBPQ_PERMANENT = "authentication failed|no password supplied|does not exist|pg_hba|certificate|does not support SSL"
_LIBPQ_TRANSIENT = (
    "Is the server running|Connection (refused|reset|timed out)|timeout expired|Temporary failure in name"
    "|server closed the connection|connection (is|already) (closed|lost)|closed unexpectedly|no connection to the"
    "|SSL SYSCALL|unexpected eof|could not (send|receive) data|terminating connection|the database system is"
    f"|too many (clients|connections)|remaining connection slots|{_PGBOUNCER}"
)
_MYSQL_CODES = {
    *(1040, 1203, 1637),  # too many connections, or transactions
    1053,  # shutting down
    *(1158, 1159, 1160, 1161),  # the server could not read or write
    *(1205, 3572),  # lock wait time-out, NOWAIT
    *(1213, 1614, 3101),  # deadlock, XA deadlock, conflict in a replication group
    *(2002, 2003),  # cannot connect
    *(2006, 2013, 2055, 4031),  # connection lost, or closed for being idle
}
_MONGODB_CODES = {
    *(6, 7, 89, 9001),  # the network between its own nodes
    *(24, 112, 262),  # lock time-out, write conflict, an internal time limit
    *(91, 11600),  # shutting down
    *(134, 189, 10058, 10107, 11602, 13435, 13436),  # an election
}
_MONGODB_LABELS = ("TransientTransactionError", "RetryableWriteError", "RetryableError")


def postgres(error: Exception) -> bool:
    state = attribute(error, "sqlstate") or attribute(error, "pgcode")
    if state:
        return state in _SQLSTATES or (state == "08P01" and says(error, _PGBOUNCER))
    return says(error, _LIBPQ_TRANSIENT) and not says(error, _LIBPQ_PERMANENT)


def asyncpg_interface(error: Exception) -> bool | BaseException:
    # A pool takes back a lost connection at once, and leaving the transaction's block then hides the loss.
    if says(error, "released back to the pool"):
        return error.__context__ or False
    return says(error, "connection is closed")


def sqlalchemy(error: Exception) -> bool | BaseException:
    return bool(attribute(error, "connection_invalidated")) or attribute(error, "orig") or False


def sqlite(error: Exception) -> bool:
    # Any other locked table is locked by the caller's own connection.
    return attribute(error, "sqlite_errorname") == "SQLITE_LOCKED_SHAREDCACHE" or says(error, ": database is locked")


def mysql(error: Exception) -> bool:
    code = error.args[0] if error.args else None
    return isinstance(code, int) and code in _MYSQL_CODES


def mongodb(error: Exception) -> bool:
    has_label = attribute(error, "has_error_label")
    return any(map(has_label, _MONGODB_LABELS)) or attribute(error, "code") in _MONGODB_CODES


def redis_reply(error: Exception) -> bool:
    return says(error, r"BUSY \w+ is busy|NOREPLICAS ")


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

    def judge(error: BaseException) -> Any:
        inner = attribute(error, name)
        return inner if isinstance(inner, BaseException) else otherwise

    return judge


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
    sent = attribute(error, "sent")
    received = attribute(error, "rcvd")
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
    ("asyncpg", "PostgresError", postgres),
    ("asyncpg", "InterfaceError", asyncpg_interface),
    ("asyncpg", "TargetServerAttributeNotMatched", True),
    ("psycopg psycopg2", "Error", postgres),
    ("psycopg psycopg_pool", "ConnectionTimeout PoolTimeout TooManyRequests", True),
    ("sqlalchemy", "DBAPIError", sqlalchemy),
    ("sqlalchemy", "Error", _inside("__cause__")),  # its adapter for asyncpg
    ("sqlalchemy", "DisconnectionError TimeoutError", True),
    ("sqlite3", "OperationalError", sqlite),
    ("pymysql MySQLdb mysql", "Error", mysql),
    ("mysql", "ConnectionTimeoutError ReadTimeoutError WriteTimeoutError", True),
    ("pymongo", "PyMongoError", mongodb),
    ("pymongo", "ConnectionFailure", _unless(TLS_MISMATCH)),
    ("redis", "ConnectionError TimeoutError WatchError ReadOnlyError TryAgainError ClusterDownError", True),
    ("redis", "SlotNotCoveredError RedisClusterUnreachableError", True),
    ("redis", "AuthenticationError AuthorizationError", False),
    ("redis", "ResponseError", redis_reply),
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
