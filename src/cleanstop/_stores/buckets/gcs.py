"""Google Cloud Storage, through its XML API. Every login but a ready token is left to google-auth."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from ..._core.threads import check_cancelled
from ..http.url import HttpUrl
from .client import Bucket, Page
from .credentials import Credential, CredentialSource, Login, LoginError, NoCredentials, needs_extra
from .s3 import list_objects
from .settings import refuse_variables

_SCOPES = ["https://www.googleapis.com/auth/cloud-platform"]
_VARIABLES = ("GOOGLE_", "GCE_", "CLOUDSDK_", "APPDATA")
_ADVICE = "Run `gcloud auth application-default login`, or set GOOGLE_APPLICATION_CREDENTIALS."
_TIMEOUT = 20  # google-auth would wait for two minutes


class GcsBucket(Bucket):
    scheme = "gs"
    accept_encoding = "gzip"  # or it unpacks what is stored as gzip, and ignores ranges

    def _configure(self) -> None:
        endpoint = self.settings.get("endpoint")
        emulator = self.settings.get("emulator")
        if emulator and not endpoint:
            endpoint = emulator if "://" in emulator else f"http://{emulator}"
            self.signed = False
        self._base = f"{(endpoint or 'https://storage.googleapis.com').rstrip('/')}/{self.name}"
        project = self.settings.get("quota_project")
        if project and self.signed:
            self._headers["x-goog-user-project"] = project

    def _credential_source(self) -> CredentialSource:
        token = self.settings.get("bearer_token")
        if token:
            return {"token": token.strip()}
        key = self._given_key()
        if key is None and not os.environ.get("GOOGLE_APPLICATION_CREDENTIALS"):
            unread = ("GOOGLE_SERVICE_ACCOUNT", "GOOGLE_SERVICE_ACCOUNT_KEY")
            refuse_variables(dict.fromkeys(unread, "GOOGLE_APPLICATION_CREDENTIALS"))
        return Login(partial(_log_in, key), _VARIABLES, json.dumps(key))

    def _given_key(self) -> dict[str, Any] | None:
        """The service account's key in the options."""
        key = self.settings.value("service_account_key")
        path = self.settings.value("service_account")
        if key is None and path is None:
            return None
        try:
            if key is None:
                key = Path(path).expanduser().read_bytes()
            account = dict(json.loads(key) if isinstance(key, str | bytes) else key)
        except OSError as error:
            raise ValueError(f"its service_account cannot be read ({error.strerror})") from None
        except (ValueError, TypeError):
            raise ValueError("its service account's key is not JSON") from None
        if account.get("type", "service_account") != "service_account":
            raise ValueError("its key is not a service account's. Name any other in GOOGLE_APPLICATION_CREDENTIALS")
        return account

    def _sign(
        self, method: str, url: HttpUrl, query: Mapping[str, str], headers: dict[str, str], credential: Credential
    ) -> HttpUrl:
        headers["authorization"] = f"Bearer {credential['token']}"
        return url

    async def page(self, prefix: str, position: Mapping[str, str], label: str) -> Page:
        return await list_objects(self, prefix, position, label)


def _log_in(key: dict[str, Any] | None) -> Credential:
    """As the service account of ``key``, or else with the application default credentials."""
    auth, service_account, transport = _google_auth()
    send = transport.Request()

    def request(*args: Any, timeout: float = _TIMEOUT, **kwargs: Any) -> Any:
        check_cancelled()  # google-auth tries each request several times
        return send(*args, timeout=timeout, **kwargs)

    with send.session:
        if key is not None:
            key = {"token_uri": "https://oauth2.googleapis.com/token"} | key  # demanded, though it is not asked
            credentials = service_account.Credentials.from_service_account_info(key, scopes=_SCOPES)
        else:
            try:
                credentials, _ = auth.default(_SCOPES, request)
            except auth.exceptions.DefaultCredentialsError:
                if os.environ.get("GOOGLE_APPLICATION_CREDENTIALS"):
                    raise
                raise NoCredentials(_ADVICE) from None
        if isinstance(credentials, service_account.Credentials):
            credentials = credentials.with_always_use_jwt_access(True)  # it signs its own token, with no request
        try:
            credentials.refresh(request)
        except auth.exceptions.RefreshError as error:
            if not isinstance(error.__cause__, auth.exceptions.TransportError):
                raise
            raise LoginError("Google's credential service gave no token", may_pass=True) from None
    return {"token": os.fsdecode(credentials.token), "expires_at": credentials.expiry}


def _google_auth() -> tuple[Any, Any, Any]:
    try:
        import google.auth.transport.requests
        import google.oauth2.service_account
    except ImportError:
        raise needs_extra("google-auth", "gcs", "Give a bearer_token in store_options.") from None
    return google.auth, google.oauth2.service_account, google.auth.transport.requests
