"""Azure Blob Storage."""

from __future__ import annotations

import base64
import hashlib
import hmac
import os
import re
from collections.abc import Mapping
from email.utils import formatdate
from urllib.parse import unquote, urlencode

from ..._retry.backoff import parse_http_date
from ..base import Version
from ..http.url import HttpUrl
from . import azure_credentials, replies
from .client import Bucket, Page, whole
from .credentials import Credential
from .replies import field

_SIGNED_HEADERS = (
    *("content-encoding", "content-language", "content-length", "content-md5", "content-type", "date"),
    *("if-modified-since", "if-match", "if-none-match", "if-unmodified-since", "range"),
)
_CONNECTION_STRING = {
    "accountname": "account_name",
    "accountkey": "account_key",
    "sharedaccesssignature": "sas_key",
    "blobendpoint": "endpoint",
    "usedevelopmentstorage": "use_emulator",
}
# Published by Microsoft, and the same for every emulator.
_EMULATOR_KEY = "Eby8vdM02xNOcqFlqUwJPLlmEtlCDXJ1OUzFT50uSRZ6IFsuFq2UVErCz4I6tq/K1SZFPTOtr/KBHBeksoGMGw=="


class AzureContainer(Bucket):
    scheme = "az"

    def _configure(self) -> None:
        settings = self.settings
        pairs = (part.strip().partition("=") for part in (settings.get("connection_string") or "").split(";"))
        parts = {name.lower(): value for name, _, value in pairs}
        found = {setting: parts[name] for name, setting in _CONNECTION_STRING.items() if name in parts}
        if "connection_string" in settings.given:
            settings.given = found | settings.given
        else:
            settings.fallback = found

        container, _, host = self.name.partition("@")
        account, _, domain = host.partition(".")
        account = account or settings.get("account_name") or ""
        endpoint = settings.get("endpoint")
        if settings.flag("use_emulator"):
            account = account or "devstoreaccount1"
            endpoint = f"{os.environ.get('AZURITE_BLOB_STORAGE_URL', 'http://127.0.0.1:10000').rstrip('/')}/{account}"
            settings.fallback.setdefault("account_key", _EMULATOR_KEY)
        if not account and not (endpoint and not settings.get("account_key")):
            raise ValueError("it names no account. Write az://container@account/, or set AZURE_STORAGE_ACCOUNT_NAME")
        if not endpoint:
            suffix = "fabric.microsoft.com" if settings.flag("use_fabric_endpoint") else "core.windows.net"
            domain = re.sub(r"^dfs\.", "blob.", domain) or f"blob.{parts.get('endpointsuffix', suffix)}"
            # Credentials go wherever this leads, and a URL may come from a stranger's manifest.
            if "." in host and not re.fullmatch(
                r"blob\.(core\.(windows\.net|chinacloudapi\.cn|usgovcloudapi\.net)|fabric\.microsoft\.com)", domain
            ):
                raise ValueError("its host is not one of Azure's. Give any other as the endpoint")
            endpoint = f"https://{account}.{domain}"
        self._account, self._base = account, f"{endpoint.rstrip('/')}/{container}"
        self._headers["x-ms-version"] = "2023-11-03"
        if key := settings.get("encryption_key"):
            self.customer_key = {
                "x-ms-encryption-algorithm": "AES256",
                "x-ms-encryption-key": key,
                "x-ms-encryption-key-sha256": base64.b64encode(hashlib.sha256(base64.b64decode(key)).digest()).decode(),
            }
            self.create_headers |= self.customer_key

    async def _find_credential(self, label: str) -> Credential:
        return await azure_credentials.find(self.settings, self._connections, label)

    def _sign(
        self, method: str, url: HttpUrl, query: Mapping[str, str], headers: dict[str, str], credential: Credential
    ) -> HttpUrl:
        headers["x-ms-date"] = formatdate(usegmt=True)
        if sas := credential.get("sas_token"):
            if isinstance(sas, str):  # escaped or not; a plus is a plus
                pairs = (pair.partition("=") for pair in sas.strip().lstrip("?").split("&"))
                sas = [(name, unquote(value)) for name, _, value in pairs if name]
            return HttpUrl(url.text + ("&" if query else "?") + urlencode(sas))
        if "access_key" not in credential:
            headers["authorization"] = f"Bearer {credential['token']}"
            return url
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
            size, tag = field(entry, "Content-Length"), field(entry, "Etag").strip('"')
            modified, tag = parse_http_date(field(entry, "Last-Modified")), tag and f'"{tag}"'
            mtime_ns = modified * 10**9 if modified else None
            objects.append((key, Version(int(size) if size.isdecimal() else None, mtime_ns, tag or None, tag or None)))
        marker = field(text.rpartition("</Blobs>")[2], "NextMarker")
        return Page(objects, {"marker": marker} if marker else None)
