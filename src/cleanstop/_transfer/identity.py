"""When two requests are for the same thing. The cache, kept partials, records and fetched objects all ask here.

Two requests are for the same thing only if they have one checksum, or one place and one login.

- A place is a URL without its password, its tokens, and a signature of a known kind.
- A login is all that may make the server answer one caller differently from another: headers, passwords, tokens, all
  of ``.netrc``, and a store's endpoint and keys. Only a salted hash of it is kept.
- What was seen under one login holds for another only once the server has confirmed its strong ETag.
"""

from __future__ import annotations

import hashlib
import hmac
import os
import re
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from .._core.errors import SpaceError
from .._core.state import state_path
from .._core.threads import run_io
from .._core.urls import is_local
from .._disk.staging import write_file
from .._stores.base import Reader, Version
from .._stores.trust import signature_fields

_TOKEN = re.compile(r"(access_|auth_|private_)?token|api_?key|jwt")
_FILE_NAME = re.compile(r"://[^/]+/.*\.(?!(php\d?|aspx?|ashx|jsp|cgi|pl|py|do|action|html?)$)\w+$", re.IGNORECASE)
_SALT_SIZE = 32

_salts: dict[str, bytes] = {}  # by the path that each is kept at


class Identity(NamedTuple):
    """Who asks for what."""

    location: str  # the URL as given, which may hold secrets and is never stored
    login: str = ""  # a salted hash; empty for none

    @property
    def place(self) -> str:
        return place_of(self.location)

    @property
    def key(self) -> str:
        """Equal for equal identities."""
        return self.login or self.place  # the place is in the login's hash

    @property
    def is_signed(self) -> bool:
        """Only the server can tell whether a signature is good."""
        return _parts(self.location).is_signed

    def trusted(self, version: Version, login: str) -> Version:
        """What ``version``, which was seen under ``login``, proves for this request.

        Two users' files may well have one size and one date, and a weak ETag is often made of just those.
        """
        if login == self.login:
            return version
        strong = version.tag if version.tag == version.proof else None
        return replace(version, mtime_ns=None, tag=strong, proof=strong)


async def identify(reader: Reader, location: str) -> Identity:
    return await identity_of(location, await reader.login())


async def identity_of(location: str, login: str) -> Identity:
    """``login`` is as a reader gives it. What the URL itself holds is added."""
    if "?" in location or "@" in location:
        login += _parts(location).login
    if not login:
        return Identity(location)
    path = _salt_path(os.environ.get("XDG_STATE_HOME"), os.environ.get("HOME"))
    salt = _salts.get(path) or await run_io(_load_salt, path)
    # The place goes in too, so that two records do not show that one login fetched both.
    text = f"{place_of(location)} {login}".encode(errors="surrogatepass")
    return Identity(location, hmac.new(salt, text, "sha256").hexdigest()[:32])


def place_of(location: str) -> str:
    """The same for every URL of one object, whoever asks and however it is signed."""
    if is_local(location):
        location = location if location.startswith(("file:", "stream:")) else os.path.abspath(location)
    elif "?" in location or "@" in location:
        location = _parts(location).address
    return hashlib.sha256(location.encode(errors="surrogatepass")).hexdigest()[:32]


class _Parts(NamedTuple):
    address: str
    login: str = ""
    is_signed: bool = False


def _parts(url: str) -> _Parts:
    if is_local(url):
        return _Parts(url)
    if url[:4].lower() != "http":
        # Here the user may decide what a path means, so only the password goes.
        match = re.match(r"([^/]*//[^/:]*):([^/]*)(@.*)", url, re.DOTALL)
        return _Parts(match[1] + match[3], match[2]) if match else _Parts(url)

    match = re.match(r"([^/]*//)([^/?]*@)?([^?]*)\??(.*)", url, re.DOTALL)
    if match is None:
        return _Parts(url)
    address = match[1] + match[3]
    fields = [(field.partition("=")[0].lower(), field) for field in match[4].split("&") if field]
    signature = signature_fields([name for name, _ in fields])
    # In `/download?token=...` the token may be all that names the file.
    has_token = _FILE_NAME.search(address) and any(_TOKEN.fullmatch(name) for name, _ in fields)
    kept = []
    login = [match[2]] if match[2] else []
    for name, field in fields:
        if name in signature:
            continue
        if has_token and (_TOKEN.fullmatch(name) or name == "expires"):
            login.append(field)
        else:
            kept.append(field)
    return _Parts(f"{address}?{'&'.join(kept)}" if kept else address, "&".join(login), bool(signature))


@lru_cache(maxsize=1)
def _salt_path(*environment: str | None) -> str:
    """Each file asks, and it changes only with ``environment``."""
    return state_path("salt-1")


def _load_salt(path: str) -> bytes:
    """It is secret, so that whoever can read a record cannot try passwords against it. Blocks.

    Where it cannot be kept, each process has its own. Every login then looks new, which costs requests but is safe.
    """
    salt = os.urandom(_SALT_SIZE)
    with suppress(OSError, SpaceError):
        if not os.path.lexists(path):
            os.makedirs(os.path.dirname(path), 0o700, exist_ok=True)
            write_file(path, salt, mode=0o600, overwrite=False)
    with suppress(OSError), open(path, "rb") as file:
        kept = file.read(_SALT_SIZE)
        salt = kept if len(kept) == _SALT_SIZE else salt
    return _salts.setdefault(path, salt)
