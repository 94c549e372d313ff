"""Keep a store's credentials fresh, and keep a login for the whole process.

Only the values of a login are kept. The library's own objects hold sockets and locks, which a fork would break, so
they are made anew for each login. That also notices a user who has logged in as somebody else meanwhile.
"""

from __future__ import annotations

import inspect
import json
import math
import os
import threading
import time
from collections.abc import Awaitable, Callable, Hashable, Mapping
from datetime import UTC, datetime
from typing import Any, NamedTuple, TypeAlias

import anyio

from ..._core.errors import SourceError, describe, missing_extra
from ..._core.threads import check_cancelled, run_in_thread, run_io
from ..._core.user_code import awaited
from ..._retry.classify import transient
from ..base import TransientError

# As a ``credential_provider`` returns it: the store's own keys, and perhaps "expires_at", a datetime or a timestamp.
Credential: TypeAlias = Mapping[str, Any]

_RENEW_AHEAD = 300
_PAUSE_AFTER_FAILURE = 10  # between tries to get a credential
_MOST_LOGINS = 256
_PUBLIC = 'A public bucket needs --no-sign-request, which in Python is store_options={"skip_signature": True}.'


class LoginError(Exception):
    """Why there are no credentials. It names no file, since it holds for them all."""

    def __init__(self, reason: str, *, may_pass: bool = False) -> None:
        super().__init__(reason)
        self.may_pass = may_pass


class NoCredentials(LoginError):
    def __init__(self, advice: str) -> None:
        super().__init__(f"no credentials were found. {advice} {_PUBLIC}")


def needs_extra(package: str, extra: str, advice: str) -> LoginError:
    return LoginError(
        f"no credentials were found without {package}. {advice} {_PUBLIC} For any other login, "
        + missing_extra(package, extra)
    )


class Login(NamedTuple):
    """Credentials from a provider's own library."""

    log_in: Callable[[], Credential]  # blocks
    variables: tuple[str, ...]  # how the names of the variables that the library reads begin
    settings: Hashable  # all else that decides whom it logs in as


# Static keys, a library's login, or a function that takes the label of the request that needs them.
CredentialSource: TypeAlias = Credential | Login | Callable[[str], Awaitable[Credential]]


class _Lease:
    """A credential and how long it serves. Threads may share one."""

    def __init__(self) -> None:
        self.credential: Credential | None = None
        self.expires = -math.inf
        self.renew_at = -math.inf
        self.lock = threading.Lock()

    def is_due(self) -> bool:
        return time.time() >= self.renew_at

    def hold(self, credential: Credential) -> None:
        expires = _timestamp(credential.get("expires_at"))
        self.credential = credential
        self.expires = expires
        # Last, since other threads take the credential without the lock once it is not due.
        self.renew_at = expires - min(_RENEW_AHEAD, (expires - time.time()) / 2)

    def renew(self, log_in: Callable[[], Credential]) -> None:
        """Blocks. Of the threads that ask at once, one logs in."""
        lock = self.lock
        while not lock.acquire(timeout=0.02):
            check_cancelled()
        try:
            if self.is_due():
                self.hold(log_in())
        finally:
            lock.release()


_leases: dict[Hashable, _Lease] = {}


def _deciding(login: Login) -> Hashable:
    """All that decides whom the library logs in as."""
    prefixes = (*login.variables, "HOME", "USERPROFILE")
    variables = tuple(sorted(item for item in os.environ.copy().items() if item[0].startswith(prefixes)))
    return login.variables, login.settings, variables


def _shared_lease(login: Login) -> _Lease:
    if len(_leases) >= _MOST_LOGINS:
        _leases.clear()
    return _leases.setdefault(_deciding(login), _Lease())


def _unlock_in_child() -> None:
    for lease in _leases.values():
        lease.lock = threading.Lock()  # a thread that held it did not come along


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_unlock_in_child)


class Credentials:
    """One bucket's. They are fetched once for all requests, and again shortly before they expire."""

    def __init__(self, source: CredentialSource) -> None:
        self._source = source
        self._lease = _shared_lease(source) if isinstance(source, Login) else _Lease()
        if isinstance(source, Mapping):
            self._lease.hold(source)
        self._library_login = repr(_deciding(source)) if isinstance(source, Login) else None
        self._failure: str | None = None  # so that each file does not wait to learn the same
        self._failed_at = 0.0  # a session outlasts the fault
        self._lock = anyio.Lock()

    async def get(self, label: str) -> Credential:
        if self._lease.is_due():
            async with self._lock:
                if self._failure is not None and time.time() < self._failed_at + _PAUSE_AFTER_FAILURE:
                    raise SourceError(f"{label}: {self._failure}")
                if self._lease.is_due():
                    await self._renew(label)
        assert self._lease.credential is not None
        return self._lease.credential

    async def login(self, label: str) -> str:
        """Who signs, as secret text. A library's login is told by its settings, which need no network."""
        return self._library_login or repr(sorted((await self.get(label)).items()))

    def reject(self, credential: Credential) -> bool:
        """The store says that it has expired. True if another may be had."""
        lease = self._lease
        if lease.expires == math.inf:
            return False
        if credential is lease.credential:
            lease.renew_at = lease.expires = -math.inf
        return True

    async def _renew(self, label: str) -> None:
        lease = self._lease
        try:
            if isinstance(self._source, Login):
                await run_io(lease.renew, self._source.log_in)
            elif callable(self._source):
                lease.hold(await self._source(label))
        except Exception as error:
            if time.time() < lease.expires:  # the old one still serves
                lease.renew_at = min(time.time() + _PAUSE_AFTER_FAILURE, lease.expires)
                return
            if isinstance(error, SourceError | ImportError):
                raise
            failure = _explained(error)
            if isinstance(failure, NoCredentials) and lease.credential is not None:
                # Libraries report a metadata service that is down as no credentials, but this one did answer before.
                raise TransientError(
                    f"{label}: the credential service no longer answers, or the login has ended"
                ) from None
            if failure.may_pass:
                raise TransientError(f"{label}: {failure}") from None
            if lease.credential is None:
                self._failure = str(failure)
                self._failed_at = time.time()
            raise SourceError(f"{label}: {failure}") from None


def _explained(error: Exception) -> LoginError:
    if isinstance(error, LoginError):
        return error
    if isinstance(error, KeyError | json.JSONDecodeError):  # whose text may quote a secret
        return LoginError("the credentials are not in the form that this store uses.")
    reason = f"the credentials could not be loaded ({describe(error)})"
    if transient(error) or getattr(error, "retryable", False) is True:  # google-auth marks its errors so
        return LoginError(reason, may_pass=True)
    return LoginError(f"{reason}. Check them, or log in again.")


def _timestamp(moment: datetime | float | None) -> float:
    if isinstance(moment, datetime):
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    return math.inf if moment is None else moment


async def from_provider(provider: Callable[[], Any], label: str) -> Credential:
    """A user's function, sync or async."""
    result = await run_in_thread(provider)
    return dict(await awaited(result) if inspect.isawaitable(result) else result)
