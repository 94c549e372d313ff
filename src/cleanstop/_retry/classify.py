"""Which errors are worth another attempt. What is particular to one client is in ``clients/``."""

from __future__ import annotations

import errno
import os
import re
import socket
import stat
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from types import UnionType
from typing import Any, TypeAlias, Union, get_args, get_origin

from .._core.cancel import causes
from .._core.errors import CleanstopError, raw_description
from .callables import Verdict, all_of, any_of, is_async, without_waiting
from .clients import (
    RETRYABLE_STATUSES,
    THROTTLING_STATUSES,
    TLS_MISMATCH,
    error_code,
    grpc_code,
    headers_of,
    look_up,
    out_of_credit,
    says,
    server_verdict,
    status_of,
)

Predicate: TypeAlias = Callable[[Exception], bool]
On: TypeAlias = type[BaseException] | Callable[[Any], object] | Iterable[type[BaseException] | Callable[[Any], object]]
Match: TypeAlias = str | re.Pattern[str] | Iterable[str | re.Pattern[str]]

WINDOWS = sys.platform == "win32"

_NETWORK_ERRNOS = {errno.ENETDOWN, errno.ENETUNREACH, errno.ENETRESET, errno.EHOSTDOWN, errno.EHOSTUNREACH}
_NETWORK_WINERRORS = {64, 121, 1225, 1231, 1232, 1236}  # connection gone, timed out, refused, unreachable, aborted
_THROTTLING_CODES = (
    "Throttl|THROTTLING|SlowDown|SLOW_DOWN|TooManyRequests|(Request|Bandwidth)LimitExceeded|ServerBusy"
    "|ProvisionedThroughputExceeded|SERVICE_UNAVAILABLE|ServiceUnavailable|HTTP status (429|503)"
    "|overloaded_error|rate_limit_(error|exceeded)"
)
_FAILURE_CODES = (
    "RequestTimeout|InternalError|OperationTimedOut|INTERNAL_FAILURE|NETWORK_CONNECTION"
    "|PriorRequestNotComplete|TransactionConflict|TransactionInProgress"
)
_STREAM_CODES = r"\b(api|server|timeout)_error"  # a model's reply may fail after its status of 200


def transient(error: BaseException) -> bool:
    """Tell whether an error is temporary, so that a retry may succeed. This is the default ``on`` of ``retrying``.

    True for connection errors, cut reads and time-outs; HTTP 408, 425, 429, 500, 502 to 504, 520 to 524 and 529;
    a database's deadlock, serialization failure, lock time-out or restart; throttling; Windows file locks; and
    a guard's refusal. False for a wrong password, a constraint, a bad certificate, a transfer that has given up,
    and any error that it does not know. A server's ``x-should-retry`` header is obeyed.

    The usual HTTP, database, cloud and model clients are known without being imported; the manual lists them.
    An operation that failed with a transient error may still have taken effect.

    Args:
        error: Any exception. A group is transient if all of its members are.

    Examples:
        ```python
        policy = retrying(on=(transient, KeyError))
        ```
    """
    error, known = look_up(error)
    if isinstance(error, BaseExceptionGroup):
        return all(map(transient, error.exceptions))
    if not isinstance(error, Exception) or any(map(_tls_mismatch, causes(error))) or out_of_credit(error):
        return False
    for verdict in (server_verdict(headers_of(error)), known):
        if verdict is not None:
            return verdict
    code = error_code(error)
    status = status_of(error)
    if code and re.search(f"{_THROTTLING_CODES}|{_FAILURE_CODES}", code):
        return True
    if status in (None, 200) and re.search(_STREAM_CODES, code):
        return True
    if isinstance(error, ConnectionError | TimeoutError) or file_locked(error):
        return True
    if status is not None:
        return status in RETRYABLE_STATUSES
    return isinstance(error, OSError) and _network_failure(error)


def throttled(error: BaseException) -> bool:
    """Tell whether an error means that the server wants fewer calls.

    True for HTTP 429, 503 and 529, gRPC's ``RESOURCE_EXHAUSTED``, and the throttling errors of the cloud and model
    SDKs. False for ``insufficient_quota``, which slowing down does not fix, and for the refusals of your own guards.

    Args:
        error: Any exception. A group is throttled if all of its members are.

    Examples:
        ```python
        policy = retrying(on=throttled, attempts=20)
        ```
    """
    error, _ = look_up(error)
    if isinstance(error, BaseExceptionGroup):
        return all(map(throttled, error.exceptions))
    if not isinstance(error, Exception) or out_of_credit(error):
        return False
    return (
        status_of(error) in THROTTLING_STATUSES
        or grpc_code(error) == "RESOURCE_EXHAUSTED"
        or re.search(_THROTTLING_CODES, error_code(error)) is not None
    )


def _tls_mismatch(error: BaseException) -> bool:
    name = type(error).__name__
    return name == "SSLCertVerificationError" or (name in ("SSLError", "ConnectionError") and says(error, TLS_MISMATCH))


def _network_failure(error: OSError) -> bool:
    if isinstance(error, socket.gaierror):
        return error.errno == socket.EAI_AGAIN
    if error.errno is not None:
        return error.errno in _NETWORK_ERRNOS or getattr(error, "winerror", None) in _NETWORK_WINERRORS
    # A host with several addresses: asyncio merges their errors as text, anyio and trio as a group in the cause.
    # One that may pass is enough, since another address may never work here, as IPv6 often does not.
    if says(error, "^OSError: Multiple exceptions: "):
        numbers = re.findall(r"\[(Errno|WinError) (\d+)\]", str(error))
        return any(
            transient(OSError(int(number), "")) or (kind == "WinError" and int(number) in _NETWORK_WINERRORS)
            for kind, number in numbers
        )
    inner = error.__cause__
    if inner is None or error in causes(inner.__cause__):
        return False
    members = inner.exceptions if isinstance(inner, BaseExceptionGroup) else [inner]
    return any(member is not error and transient(member) for member in members)


def file_locked(error: BaseException) -> bool:
    """Tell whether an error is what Windows raises while another process has a file open.

    Windows also says "Access denied" for a read-only file, and for a folder where a file should be. A retry cannot
    fix those, so this looks at the paths in the error and returns False for them.

    Args:
        error: Any exception.
    """
    if not isinstance(error, OSError):
        return False
    code = getattr(error, "winerror", None)
    if code in (32, 33, 1224):  # sharing violation, lock violation, mapped into memory
        return True
    if code == 145:
        return not _holds_live_child(error.filename)
    # open() goes through the C runtime, which keeps no Windows code.
    denied = code == 5 or (code is None and WINDOWS and error.errno == errno.EACCES)
    return denied and not _denied_for_good(error)


def _denied_for_good(error: OSError) -> bool:
    source = _mode(error.filename)
    target = _mode(error.filename2)
    if error.filename2 is None:
        return source is not None and (stat.S_ISDIR(source) or not source & stat.S_IWRITE)
    return target is not None and (stat.S_ISDIR(target) or not target & stat.S_IWRITE)


def _holds_live_child(folder: Any) -> bool:
    """A child that is deleted but still open stays listed, though nobody can open it again."""
    try:
        paths = [os.path.join(folder, name) for name in os.listdir(os.fspath(folder))]
    except (OSError, TypeError, ValueError):
        return False
    for path in paths:
        with suppress(OSError):
            if os.path.isdir(path):
                os.listdir(path)
            else:
                os.close(os.open(path, os.O_RDONLY | getattr(os, "O_NONBLOCK", 0)))
            return True
    return False


def _mode(path: Any) -> int | None:
    try:
        return os.lstat(path).st_mode
    except (OSError, TypeError, ValueError):
        return None


class _Classifier:
    """A guard's ``on``, checked and made into one test. Guards cannot await it."""

    def __init__(self, on: On | None) -> None:
        if any(map(is_async, entries_of(on))):
            raise TypeError("on must be a plain function, not an async one")
        self._on = on
        if on is not None:
            on = [_FOR_GUARDS.get(id(entry), entry) for entry in entries_of(on)]
        self._test = retry_test(on, None)

    def matches(self, error: Exception) -> bool:
        return without_waiting(self._test(error), "on")

    def __reduce__(self) -> tuple[Any, ...]:
        return _Classifier, (self._on,)  # the test is made of closures, which do not pickle


def classifier(on: On | None) -> Predicate:
    """Check ``on``, and return its test as a function that pickles if ``on`` does."""
    return _Classifier(on).matches


def _or_given_up_on(test: Predicate) -> Predicate:
    """A transfer that has given up must not be retried again, but to a guard its upstream has failed all the same."""

    def wider(error: Exception) -> bool:
        link: BaseException = error
        while isinstance(link, CleanstopError) and isinstance(link.__cause__, CleanstopError) and not test(link):
            link = link.__cause__
        return isinstance(link, Exception) and test(link)

    return wider


_FOR_GUARDS = {id(test): _or_given_up_on(test) for test in (transient, throttled)}


def retry_test(on: On | None, match: Match | None) -> Callable[[Exception], Verdict]:
    """Check ``on`` and ``match``, and join them into one test. A group passes when every leaf does."""
    kind = (transient if match is None else _anything) if on is None else _by_kind(on)
    patterns = None if match is None else _patterns(match)

    def test(error: Exception) -> Verdict:
        if isinstance(error, ExceptionGroup):
            return all_of(map(test, error.exceptions))
        return (patterns is None or _holds(error, patterns)) and kind(error)

    return test


def _anything(error: Exception) -> bool:
    return True


def entries_of(on: object) -> list[Any]:
    """The classes and predicates in ``on``, however they are nested."""
    if isinstance(on, tuple | list | set | frozenset):
        return [entry for member in on for entry in entries_of(member)]
    return entries_of(get_args(on)) if get_origin(on) in (Union, UnionType) else [on]


def _by_kind(on: On) -> Callable[[Exception], Verdict]:
    classes: list[type[BaseException]] = []
    predicates: list[Callable[[Exception], object]] = []
    for entry in entries_of(on):
        if isinstance(entry, type) and issubclass(entry, BaseException):
            classes.append(entry)
        elif not callable(entry) or isinstance(entry, type) or get_origin(entry) is not None:
            raise TypeError(f"on must be an exception class, a predicate, or a tuple or list of them, not {on!r}")
        else:
            predicates.append(entry)
    kinds = tuple(classes)
    return lambda error: isinstance(error, kinds) or any_of(predicate(error) for predicate in predicates)


def _patterns(match: Match) -> list[re.Pattern[str]]:
    entries = list(match) if isinstance(match, Iterable) and not isinstance(match, str) else [match]
    if not all(isinstance(getattr(entry, "pattern", entry), str) for entry in entries):
        raise TypeError(f"match must be substrings or compiled patterns, not {match!r}")
    return [entry if isinstance(entry, re.Pattern) else re.compile(re.escape(str(entry))) for entry in entries]


def _holds(error: Exception, patterns: list[re.Pattern[str]]) -> bool:
    text = raw_description(error).partition(": ")[2]
    return any(pattern.search(text) for pattern in patterns)
