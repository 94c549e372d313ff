"""Azure Blob Storage. Keys and ready tokens are used here, and every other login is left to azure-identity."""

from __future__ import annotations

import base64
import hashlib
import hmac
import importlib
import os
import re
from collections.abc import Mapping
from email.utils import formatdate
from functools import partial
from typing import Any
from urllib.parse import unquote, urlencode

from ..._retry.backoff import parse_http_date
from ..base import Version
from ..http.url import HttpUrl
from . import replies
from .client import Bucket, Page, whole
from .credentials import Credential, CredentialSource, Login, NoCredentials, needs_extra
from .replies import field
from .settings import StoreSettings, refuse_variables

_SIGNED_HEADERS = (
    *("content-encoding", "content-language", "content-length", "content-md5", "content-type", "date"),
    *("if-modified-since", "if-match", "if-none-match", "if-unmodified-since", "range"),
)
_CONNECTION_STRING = {
    "accountname": "account_name",
    "accountkey": "account_key",
    "sharedaccesssignature": "sas_key",
    "blobendpoint": "endpoint",
    "endpointsuffix": "endpoint_suffix",
    "usedevelopmentstorage": "use_emulator",
}
_AZURE_DOMAIN = re.compile(r"blob\.(core\.(windows\.net|chinacloudapi\.cn|usgovcloudapi\.net)|fabric\.microsoft\.com)")
# Each credential_type. A static one has its setting, in the order that they are tried; the others have their class.
_STATIC = {"bearer_token": "token", "access_key": "account_key", "sas_token": "sas_key"}
_IDENTITIES = {
    "auto": "DefaultAzureCredential",
    "azure_cli": "AzureCliCredential",
    "client_secret": "EnvironmentCredential",
    "managed_identity": "ManagedIdentityCredential",
    "workload_identity": "WorkloadIdentityCredential",
}
_ADVICE = "Set AZURE_STORAGE_KEY or AZURE_STORAGE_SAS_TOKEN."
_EMULATOR_ACCOUNT = "devstoreaccount1"
# Published by Microsoft, and the same for every emulator.
_EMULATOR_KEY = "Eby8vdM02xNOcqFlqUwJPLlmEtlCDXJ1OUzFT50uSRZ6IFsuFq2UVErCz4I6tq/K1SZFPTOtr/KBHBeksoGMGw=="


class AzureContainer(Bucket):
    scheme = "az"

    def _configure(self) -> None:
        settings = self.settings
        container, _, host = self.name.partition("@")
        named, _, domain = host.lower().partition(".")
        self._account = _choose_account(settings, named)
        self._base = f"{self._endpoint(domain).rstrip('/')}/{container}"
        self._headers["x-ms-version"] = "2023-11-03"
        key = settings.get("encryption_key")
        if key:
            self.customer_key = {
                "x-ms-encryption-algorithm": "AES256",
                "x-ms-encryption-key": key,
                "x-ms-encryption-key-sha256": base64.b64encode(hashlib.sha256(base64.b64decode(key)).digest()).decode(),
            }
            self.create_headers |= self.customer_key

    def _endpoint(self, domain: str) -> str:
        """The account's URL. ``domain`` is what follows the account in the source's URL, if anything does."""
        settings = self.settings
        endpoint = settings.get("endpoint")
        if settings.flag("use_emulator"):
            self._account = self._account or _EMULATOR_ACCOUNT
            settings.environment.setdefault("account_key", _EMULATOR_KEY)
            return settings.given.get("endpoint") or f"http://127.0.0.1:10000/{self._account}"
        # A key signs the account's name, so with one an endpoint is not enough.
        if not self._account and (not endpoint or settings.get("account_key")):
            raise ValueError("it names no account. Write az://container@account/, or set AZURE_STORAGE_ACCOUNT")
        if endpoint:
            return endpoint
        if not domain:
            return f"https://{self._account}.blob.{settings.get('endpoint_suffix') or 'core.windows.net'}"
        domain = re.sub(r"^dfs\.", "blob.", domain)
        # Credentials go wherever this leads, and a URL may come from a stranger's manifest.
        if not _AZURE_DOMAIN.fullmatch(domain):
            raise ValueError("its host is not one of Azure's. Give any other as the endpoint")
        return f"https://{self._account}.{domain}"

    def _credential_source(self) -> CredentialSource:
        settings = self.settings
        kind = settings.get("credential_type") or "auto"
        if kind not in _STATIC | _IDENTITIES:
            raise ValueError(f"credential_type must be one of {', '.join(_IDENTITIES | _STATIC)}")
        for layer in (settings.given, settings.environment):
            for static_kind, name in _STATIC.items():
                if name in layer and kind in ("auto", static_kind):
                    return {static_kind.removeprefix("bearer_"): str(layer[name]).strip()}
        if kind in _STATIC:
            raise ValueError(f"{kind} credentials need the option {_STATIC[kind]}")
        if kind == "auto" and settings.flag("use_azure_cli"):
            kind = "azure_cli"
        if kind == "auto":
            refuse_variables(
                {"AZURE_STORAGE_ACCOUNT_KEY": "AZURE_STORAGE_KEY", "AZURE_STORAGE_TOKEN": "the option token"}
            )
        return Login(partial(_log_in, kind), ("AZURE_", "IDENTITY_", "MSI_", "IMDS_"), kind)

    def _sign(
        self, method: str, url: HttpUrl, query: Mapping[str, str], headers: dict[str, str], credential: Credential
    ) -> HttpUrl:
        headers["x-ms-date"] = formatdate(usegmt=True)
        sas = credential.get("sas_token")
        if sas:
            if isinstance(sas, str):  # escaped or not; a plus is a plus
                pairs = (pair.partition("=") for pair in sas.strip().lstrip("?").split("&"))
                sas = [(name, unquote(value)) for name, _, value in pairs if name]
            return HttpUrl(url.text + ("&" if query else "?") + urlencode(sas))
        if "access_key" not in credential:
            headers["authorization"] = f"Bearer {credential['token']}"
            return url
        # Shared Key signing, in which a length of 0 is written as nothing.
        values = {**headers, "content-length": headers.get("content-length", "").lstrip("0")}
        lines = [
            method,
            *(values.get(name, "") for name in _SIGNED_HEADERS),
            *(f"{name}:{headers[name]}" for name in sorted(headers) if name.startswith("x-ms-")),
            f"/{self._account}{url.path}",
            *(f"{name}:{value}" for name, value in sorted(query.items())),
        ]
        signature = hmac.digest(base64.b64decode(credential["access_key"]), "\n".join(lines).encode(), "sha256")
        headers["authorization"] = f"SharedKey {self._account}:{base64.b64encode(signature).decode()}"
        return url

    async def page(self, prefix: str, position: Mapping[str, str], label: str) -> Page:
        query = {"restype": "container", "comp": "list", "include": "metadata", **position}
        if prefix:
            query["prefix"] = prefix
        text = whole((await self.send("GET", "", label, query=query)).text, "EnumerationResults", label)
        objects = []
        for entry in replies.elements(text, "Blob") + replies.elements(text, "BlobPrefix"):
            encoded = re.match(r'\s*<Name Encoded="true">([^<]*)', entry)
            key = unquote(replies.unescape(encoded[1])) if encoded else field(entry, "Name")
            if field(entry, "ResourceType") == "directory" or field(entry, "hdi_isfolder") == "true":
                key = key.removesuffix("/") + "/"
            size = field(entry, "Content-Length")
            tag = field(entry, "Etag").strip('"')
            tag = tag and f'"{tag}"'  # as the header has it
            modified = parse_http_date(field(entry, "Last-Modified"))
            mtime_ns = modified * 10**9 if modified else None
            objects.append((key, Version(int(size) if size.isdecimal() else None, mtime_ns, tag or None, tag or None)))
        marker = field(text.rpartition("</Blobs>")[2], "NextMarker")
        return Page(objects, {"marker": marker} if marker else None)


def _choose_account(settings: StoreSettings, in_url: str) -> str:
    """The account to act on, or "" if nothing names one. Settings for any other are put aside, or refused."""
    given = settings.given = _with_connection_string(settings.given)
    environment = settings.environment = _with_connection_string(settings.environment)
    in_options = _account_of(given)
    if in_url and in_options and in_url != in_options:
        raise ValueError(f"it names the account {in_url}, but store_options are for {in_options}")
    account = in_url or in_options
    if "connection_string" in given:  # it says all there is to say
        environment.clear()
    in_environment = _account_of(environment)
    if not account:
        return in_environment

    is_for_another = in_environment not in ("", account)
    # To go around the environment's endpoint instead could turn from an emulator to the real account.
    if "endpoint" in environment and "endpoint" not in given and (is_for_another or not (in_environment or in_options)):
        owner = in_environment or "an account that it does not name"
        raise ValueError(f"it is in the account {account}, but the endpoint in the environment is for {owner}")
    if is_for_another:
        # One account's signature must not go to another. Both are in the same cloud, though.
        settings.environment = {"endpoint_suffix": environment.get("endpoint_suffix")}
    return account


def _with_connection_string(layer: dict[str, Any]) -> dict[str, Any]:
    found = {}
    for part in str(layer.get("connection_string", "")).split(";"):
        name, _, value = part.strip().partition("=")
        if name.lower() in _CONNECTION_STRING:
            found[_CONNECTION_STRING[name.lower()]] = value
    if found.get("use_emulator", "").lower() == "true":
        found.setdefault("endpoint", f"http://127.0.0.1:10000/{_EMULATOR_ACCOUNT}")
    return found | layer


def _account_of(layer: Mapping[str, Any]) -> str:
    """The account that these settings are for, or "" if they do not say."""
    named = str(layer.get("account_name", "")).lower()
    if "endpoint" not in layer:
        return named
    url = HttpUrl(layer["endpoint"])
    first, _, domain = url.origin[1].partition(".")
    if re.match(r"(privatelink\.|z\d+\.)?(blob|dfs)\.(core|storage|fabric)\.", domain):
        in_endpoint = first.removesuffix("-secondary")
    elif not domain or first.isdecimal():  # an emulator, which has the account in the path
        in_endpoint = url.path.strip("/").rpartition("/")[2]
    else:
        in_endpoint = ""
    if named and in_endpoint and named != in_endpoint:
        raise ValueError(f"its account is given as {named}, but the endpoint is that of {in_endpoint}")
    return named or in_endpoint


def _log_in(kind: str) -> Credential:
    try:
        identity = importlib.import_module("azure.identity")
        errors = importlib.import_module("azure.core.exceptions")
    except ImportError:
        raise needs_extra("azure-identity", "azure", _ADVICE) from None
    # Only the whole chain reads this variable for a managed identity.
    options = {"client_id": os.environ.get("AZURE_CLIENT_ID")} if kind == "managed_identity" else {}
    try:
        with getattr(identity, _IDENTITIES[kind])(**options) as credential:
            token = credential.get_token("https://storage.azure.com/.default")
    except errors.ClientAuthenticationError as error:
        if kind != "auto" and not isinstance(error, identity.CredentialUnavailableError):
            raise
        # The chain has one error for a login that is missing and one that is refused. Its text tells which.
        tried = " ".join(str(error).split())
        raise NoCredentials(f"{_ADVICE} Or run `az login`. (azure-identity says: {tried})") from None
    return {"token": token.token, "expires_at": token.expires_on}
