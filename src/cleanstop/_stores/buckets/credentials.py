"""Keep a store's credentials fresh, wherever they come from."""

from __future__ import annotations

import inspect
import json
import math
import time
from collections.abc import Awaitable, Callable, Mapping
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, TypeAlias

import anyio

from ..._core.errors import SourceError, describe
from ..._core.threads import run_in_thread, run_io
from ..._core.user_code import awaited
from ..._retry.classify import transient
from ..base import TransientError

# As a ``credential_provider`` returns it: the store's own keys, and perhaps "expires_at", a datetime or a timestamp.
Credential: TypeAlias = Mapping[str, Any]

METADATA_TIMEOUT = 2  # off the cloud, nothing answers at a metadata address
_RENEW_AHEAD = 300


class NoCredentials(SourceError):
    @classmethod
    def at(cls, label: str, advice: str) -> NoCredentials:
        return cls(
            f"{label}: no credentials were found. {advice} A public bucket needs --no-sign-request, which in Python "
            'is store_options={"skip_signature": True}.'
        )


class Credentials:
    """Calls ``find(label)`` once for all requests, and again shortly before its result expires."""

    def __init__(self, find: Callable[[str], Awaitable[Credential]]) -> None:
        self._find = find
        self._held: Credential | None = None
        self._renew_at = self._expires = -math.inf
        self._failure: tuple[str, int | None] | None = None  # so that each file does not wait to learn the same
        self._lock = anyio.Lock()

    async def get(self, label: str) -> Credential:
        if time.time() >= self._renew_at:
            async with self._lock:
                if self._failure is not None:
                    raise SourceError(label + self._failure[0], self._failure[1])
                if time.time() >= self._renew_at:
                    await self._renew(label)
        assert self._held is not None
        return self._held

    def reject(self, credential: Credential) -> bool:
        """The store says that it has expired. True if another may be had."""
        if credential is self._held and self._expires < math.inf:
            self._renew_at = self._expires = -math.inf
        return self._expires < math.inf

    async def _renew(self, label: str) -> None:
        try:
            found = await self._search(label)
        except SourceError as error:
            if time.time() < self._expires:  # the old one still serves
                self._renew_at = min(time.time() + 10, self._expires)
                return
            if self._held is not None and isinstance(error, NoCredentials):  # it did answer before
                raise TransientError(f"{label}: the credential service no longer answers") from None
            if self._held is None and not isinstance(error, TransientError):
                self._failure = str(error).removeprefix(label), error.status
            raise
        self._held, self._expires = found, _timestamp(found.get("expires_at"))
        self._renew_at = self._expires - min(_RENEW_AHEAD, (self._expires - time.time()) / 2)

    async def _search(self, label: str) -> Credential:
        try:
            return await self._find(label)
        except SourceError:
            raise
        except (KeyError, json.JSONDecodeError):  # whose text may quote a secret
            raise SourceError(f"{label}: the credentials are not in the form that this store uses.") from None
        except ImportError:
            raise
        except Exception as error:
            cause = f"{label}: the credentials could not be loaded ({describe(error)})"
            if transient(error) or getattr(error, "retryable", False) is True:
                raise TransientError(cause) from None
            raise SourceError(f"{cause}. Check them, or log in again.") from None


def _timestamp(moment: datetime | float | None) -> float:
    if isinstance(moment, datetime):
        return (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()
    return math.inf if moment is None else moment


async def from_provider(provider: Callable[[], Any]) -> Credential:
    """A user's function, sync or async."""
    result = await run_in_thread(provider)
    return dict(await awaited(result) if inspect.isawaitable(result) else result)


def oauth_token(text: str) -> Credential:
    reply = json.loads(text)
    expires = time.time() + float(reply["expires_in"]) if "expires_in" in reply else float(reply["expires_on"])
    return {"token": reply["access_token"], "expires_at": expires}


async def read_secret(path: str) -> str:
    return (await run_io(Path(path).expanduser().read_text, "utf-8")).strip()
