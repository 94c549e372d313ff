"""The endpoint, token, cache and offline switch, found where huggingface_hub finds them."""

from __future__ import annotations

import configparser
import importlib
import os
import sys
import time
from contextlib import suppress
from dataclasses import dataclass, field
from importlib.util import find_spec

from ..._core.errors import SourceError, describe
from ..._core.threads import run_io
from ..http.session import UserHeaders
from .address import endpoint_of

_LOG_IN = "Set HF_TOKEN, or run `hf auth login`."


@dataclass(frozen=True, slots=True)
class HubSettings:
    endpoint: str  # with no slash at its end
    token: str | None = field(repr=False)
    offline: bool
    cache: str
    renewable: bool = False  # the token expires, and huggingface_hub has the next

    @classmethod
    def read(cls, token: str | bool | None = None, endpoint: str | None = None) -> HubSettings:
        """Blocks. ``token`` is the token itself, False for none, or True to insist on the user's own."""
        env = os.environ
        shared = env.get("XDG_CACHE_HOME") or os.path.join("~", ".cache")
        home = _expanded(env.get("HF_HOME") or os.path.join(shared, "huggingface"))
        cache = _expanded(env.get("HF_HUB_CACHE") or env.get("HUGGINGFACE_HUB_CACHE") or os.path.join(home, "hub"))
        offline = is_set("HF_HUB_OFFLINE" if env.get("HF_HUB_OFFLINE") else "TRANSFORMERS_OFFLINE")
        renewable = False
        if token is True or (token is None and not is_set("HF_HUB_DISABLE_IMPLICIT_TOKEN")):
            found, renewable = _users_token(home, offline=offline)
            if token and not found:
                raise SourceError(f"There is no Hugging Face token. {_LOG_IN}")
            token = found
        token = token.strip() if token else None
        if token and not (token.isascii() and token.isprintable()):
            raise SourceError(f"The Hugging Face token is not one line of ASCII. {_LOG_IN}")
        return cls(endpoint_of(endpoint), token or None, offline, cache, renewable)

    @property
    def headers(self) -> UserHeaders:
        return _renewed_headers if self.renewable else _bearer(self.token)


def _bearer(token: str | None) -> dict[str, str]:
    return {"authorization": f"Bearer {token}"} if token else {}


async def _renewed_headers() -> dict[str, str]:
    return _bearer(await run_io(_from_huggingface_hub))


def is_set(switch: str) -> bool:
    return os.environ.get(switch, "").upper() in ("1", "ON", "YES", "TRUE")


def _expanded(path: str) -> str:
    return os.path.expandvars(os.path.expanduser(path))


def _users_token(home: str, *, offline: bool) -> tuple[str | None, bool]:
    """The token, and whether it is renewed. huggingface_hub is slow to import, so a static token is read here."""
    if os.environ.get("HF_OIDC_RESOURCE") and not offline:
        return _from_huggingface_hub(), True
    token = (os.environ.get("HF_TOKEN") or os.environ.get("HUGGING_FACE_HUB_TOKEN") or "").strip()
    if token:
        return token, False
    path = _expanded(os.environ.get("HF_TOKEN_PATH") or os.path.join(home, "token"))
    stored = _read_token(path)
    if offline:
        return stored, False
    if not stored:
        in_colab = "google.colab" in sys.modules  # where it is among the notebook's secrets
        return (_from_huggingface_hub() if in_colab and find_spec("huggingface_hub") else None), False
    expires = _expiry(stored, os.path.join(os.path.dirname(path), "stored_tokens"))
    # The `hf` command may be installed apart from this Python. Its token then serves for as long as it lasts.
    if expires is None or (expires > time.time() and not find_spec("huggingface_hub")):
        return stored, False
    return _from_huggingface_hub(), True


def _expiry(token: str, path: str) -> float | None:
    """When ``token`` expires, if the file at ``path`` has it as a browser login that can be renewed."""
    logins = configparser.RawConfigParser()
    with suppress(configparser.Error, KeyError, ValueError):
        logins.read(path, "utf-8")
        for login in logins.values():
            if login.get("hf_token") == token and "refresh_token" in login:
                return float(login["expires_at"])
    return None


def _from_huggingface_hub() -> str | None:
    """Blocks. The library keeps the token for the process, and renews it when that is due."""
    try:
        token: str | None = importlib.import_module("huggingface_hub").get_token()
    except ImportError:
        raise SourceError(
            "This Hugging Face login needs huggingface_hub to get a fresh token. Install it with: "
            "pip install huggingface_hub. Or set HF_TOKEN."
        ) from None
    except Exception as error:
        raise SourceError(f"The Hugging Face login failed ({describe(error)}). {_LOG_IN}") from None
    return token


def _read_token(path: str) -> str | None:
    try:
        with open(path, encoding="utf-8-sig", errors="replace") as file:
            return file.read().strip()
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise SourceError(
            f"The Hugging Face token in {path} cannot be read ({describe(error)}). Set HF_TOKEN, or "
            "HF_HUB_DISABLE_IMPLICIT_TOKEN=1 to go without one."
        ) from None
