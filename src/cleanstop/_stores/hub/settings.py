"""The endpoint, token, cache and offline switch, found where huggingface_hub finds them."""

from __future__ import annotations

import os
from dataclasses import dataclass, field

from ..._core.errors import SourceError, describe
from ..http.url import HttpUrl


@dataclass(frozen=True, slots=True)
class HubSettings:
    endpoint: str  # with no slash at its end
    token: str | None = field(repr=False)
    offline: bool
    cache: str

    @classmethod
    def read(cls, token: str | bool | None = None, endpoint: str | None = None) -> HubSettings:
        """Blocks. ``token`` is the token itself, False for none, or True to insist on the user's own."""
        env = os.environ
        shared = env.get("XDG_CACHE_HOME") or os.path.join("~", ".cache")
        home = _expanded(env.get("HF_HOME") or os.path.join(shared, "huggingface"))
        cache = _expanded(env.get("HF_HUB_CACHE") or env.get("HUGGINGFACE_HUB_CACHE") or os.path.join(home, "hub"))
        if token is True or (token is None and not is_set("HF_HUB_DISABLE_IMPLICIT_TOKEN")):
            found = _stored_token(home)
            if token and not found:
                raise SourceError("There is no Hugging Face token. Set HF_TOKEN, or run `hf auth login`.")
            token = found
        token = token.strip() if token else None
        if token and not (token.isascii() and token.isprintable()):
            raise SourceError("The Hugging Face token is not one line of ASCII. Set HF_TOKEN, or run `hf auth login`.")
        offline = is_set("HF_HUB_OFFLINE" if env.get("HF_HUB_OFFLINE") else "TRANSFORMERS_OFFLINE")
        return cls(endpoint_of(endpoint), token or None, offline, cache)

    @property
    def headers(self) -> dict[str, str]:
        return {"authorization": f"Bearer {self.token}"} if self.token else {}


def endpoint_of(given: str | None) -> str:
    endpoint = (given or os.environ.get("HF_ENDPOINT") or "https://huggingface.co").rstrip("/")
    try:
        HttpUrl(endpoint + "/")
    except ValueError as error:
        raise SourceError(f"The Hub's endpoint cannot be used: {error}. Check HF_ENDPOINT.") from None
    return endpoint


def is_set(switch: str) -> bool:
    return os.environ.get(switch, "").upper() in ("1", "ON", "YES", "TRUE")


def _expanded(path: str) -> str:
    return os.path.expandvars(os.path.expanduser(path))


def _stored_token(home: str) -> str | None:
    if token := (os.environ.get("HF_TOKEN") or os.environ.get("HUGGING_FACE_HUB_TOKEN") or "").strip():
        return token
    path = _expanded(os.environ.get("HF_TOKEN_PATH") or os.path.join(home, "token"))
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
