"""Google Cloud Storage, through its XML API."""

from __future__ import annotations

import importlib
import json
import os
from collections.abc import Mapping
from functools import partial
from typing import Any

from ..._core.errors import SourceError, requiring
from ..._core.threads import run_io
from ..base import TransientError
from ..http.url import HttpUrl
from .client import Bucket, Page
from .credentials import METADATA_TIMEOUT, Credential, NoCredentials, oauth_token
from .s3 import list_objects

_SCOPE = "https://www.googleapis.com/auth/cloud-platform"
_ADVICE = "Run `gcloud auth application-default login`, or set GOOGLE_APPLICATION_CREDENTIALS."


class GcsBucket(Bucket):
    scheme = "gs"
    accept_encoding = "gzip"  # or it unpacks what is stored as gzip, and ignores ranges

    def _configure(self) -> None:
        self._account = self._load_account()
        emulator = os.environ.get("STORAGE_EMULATOR_HOST")
        if emulator and "://" not in emulator:
            emulator = f"http://{emulator}"
        base = self.settings.get("base_url") or self._account.get("gcs_base_url")
        self._base = f"{(base or emulator or 'https://storage.googleapis.com').rstrip('/')}/{self.name}"
        if self._account.get("disable_oauth") or (emulator and not base):
            self.signed = False
        if self.signed and (project := os.environ.get("GOOGLE_CLOUD_QUOTA_PROJECT")):
            self._headers["x-goog-user-project"] = project

    def _load_account(self) -> dict[str, Any]:
        """The JSON of a key, or of the application default credentials."""
        settings = self.settings
        source = settings.value("service_account_key", "service_account", "application_credentials")
        if source is None:
            home = os.environ.get("APPDATA", "") if os.name == "nt" else os.path.expanduser("~/.config")
            folder = os.environ.get("CLOUDSDK_CONFIG") or os.path.join(home, "gcloud")
            source = os.path.join(folder, "application_default_credentials.json")
            if not os.path.isfile(source):
                return {}
        try:
            if source is settings.value("service_account_key"):
                return dict(json.loads(source) if isinstance(source, str | bytes) else source)
            with open(os.path.expanduser(source), "rb") as file:
                return dict(json.load(file))
        except (OSError, ValueError, TypeError) as error:
            if not self.signed or settings.provider or settings.get("bearer_token"):
                return {}
            reason = error.strerror if isinstance(error, OSError) else "it is not JSON"
            raise ValueError(f"its key, or GOOGLE_APPLICATION_CREDENTIALS, cannot be read ({reason})") from None

    async def _find_credential(self, label: str) -> Credential:
        account = self._account
        if token := self.settings.get("bearer_token"):
            return {"token": token.strip()}
        if account.get("type") == "authorized_user":
            form = {key: account[key] for key in ("client_id", "client_secret", "refresh_token")}
            url = account.get("token_uri", "https://oauth2.googleapis.com/token")
            return oauth_token(
                await self._connections.ask("POST", url, label, form=form | {"grant_type": "refresh_token"})
            )
        if account:
            return await run_io(_from_google_auth, account)
        host = os.environ.get("GCE_METADATA_HOST") or os.environ.get("GCE_METADATA_IP") or "169.254.169.254"
        url = f"http://{host}/computeMetadata/v1/instance/service-accounts/default/token"
        try:
            headers = {"metadata-flavor": "Google"}
            return oauth_token(await self._connections.ask("GET", url, label, headers, timeout=2 * METADATA_TIMEOUT))
        except SourceError as error:
            if isinstance(error, TransientError) and error.status is not None:
                raise
            raise NoCredentials.at(label, _ADVICE) from None

    def _sign(
        self, method: str, url: HttpUrl, query: Mapping[str, str], headers: dict[str, str], credential: Credential
    ) -> HttpUrl:
        headers["authorization"] = f"Bearer {credential['token']}"
        return url

    async def page(self, prefix: str, position: Mapping[str, str], label: str) -> Page:
        return await list_objects(self, prefix, position, label)


def _from_google_auth(account: dict[str, Any]) -> Credential:
    """Service accounts, impersonation and workload identity federation. Blocks."""
    kind = account.get("type", "service_account")
    if kind == "service_account":  # it signs its own token, with no request
        credentials = _google_auth("jwt").Credentials.from_service_account_info(
            account, audience=None, additional_claims={"scope": _SCOPE}
        )
    elif kind == "impersonated_service_account":
        impersonated = _google_auth("impersonated_credentials").Credentials
        credentials = impersonated.from_impersonated_service_account_info(account, scopes=[_SCOPE])
    elif kind == "external_account_authorized_user":
        credentials = _google_auth(kind).Credentials.from_info(account)
    elif kind == "external_account":
        source = account["credential_source"]
        module = "aws" if "environment_id" in source else "pluggable" if "executable" in source else "identity_pool"
        credentials = _google_auth(module).Credentials.from_info(account, scopes=[_SCOPE])
    else:
        raise ValueError(f"their type, {kind!r}, is not known")
    if kind == "service_account":
        credentials.refresh(None)
    else:
        credentials.refresh(partial(_google_auth("transport.requests").Request(), timeout=20))
    return {"token": os.fsdecode(credentials.token), "expires_at": credentials.expiry}


def _google_auth(module: str) -> Any:
    with requiring("cloud"):
        return importlib.import_module(f"google.auth.{module}")
