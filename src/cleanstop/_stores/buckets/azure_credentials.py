"""Find Azure credentials: a key, a token, a service principal, a managed identity, or the login of ``az``."""

from __future__ import annotations

import json
import os
import shutil
import subprocess
import time
from datetime import datetime
from urllib.parse import urlencode

from ..._core.errors import SourceError
from ..._core.threads import check_cancelled, run_io
from ..base import TransientError
from .connections import Connections
from .credentials import METADATA_TIMEOUT, Credential, NoCredentials, oauth_token, read_secret
from .settings import StoreSettings

_RESOURCE = "https://storage.azure.com"
_ADVICE = "Run `az login`, or set AZURE_STORAGE_ACCOUNT_KEY or AZURE_STORAGE_SAS_TOKEN."
# Each credential_type, in the order that they are tried, and the setting that shows that it is meant.
_KINDS = {
    "fabric": "fabric_session_token",
    "bearer_token": "token",
    "access_key": "account_key",
    "workload_identity": "federated_token_file",
    "client_secret": "client_secret",
    "sas_token": "sas_key",
}


async def find(settings: StoreSettings, connections: Connections, label: str) -> Credential:
    kind = settings.get("credential_type") or "auto"
    if kind == "auto":
        layers = settings.given, settings.environment, settings.fallback
        kinds = [kind for layer in layers for kind, name in _KINDS.items() if name in layer]
        if not (settings.get("client_id") and settings.get("tenant_id")):
            kinds = [kind for kind in kinds if kind not in ("workload_identity", "client_secret")]
        kind = kinds[0] if kinds else "auto"
    if kind == "azure_cli" or (kind == "auto" and settings.flag("use_azure_cli")):
        return await run_io(_from_cli, label)
    if kind in ("auto", "managed_identity"):
        try:
            return await _from_managed_identity(settings, connections, label)
        except NoCredentials:
            if kind != "auto":
                raise
        return await run_io(_from_cli, label)
    if kind not in _KINDS:
        raise SourceError(f"{label}: credential_type must be auto, azure_cli, managed_identity, {', '.join(_KINDS)}.")

    def needed(name: str) -> str:
        value = settings.get(name)
        if value is None:
            raise SourceError(f"{label}: {kind} credentials need {name}. Set AZURE_{name.upper()}.")
        return value.strip()

    secret = needed(_KINDS[kind])
    if kind in ("bearer_token", "access_key", "sas_token"):
        return {kind.removeprefix("bearer_"): secret}
    if kind == "fabric":
        cluster = needed("fabric_cluster_identifier")
        headers = {"x-ms-partner-token": secret, "x-ms-proxy-host": needed("fabric_workload_host")}
        headers |= {"x-ms-cluster-identifier": cluster, "x-ms-workload-resource-moniker": cluster}
        url = f"{needed('fabric_token_service_url')}?{urlencode({'resource': _RESOURCE})}"
        return {"token": (await connections.ask("GET", url, label, headers)).strip(), "expires_at": time.time() + 600}
    form = {"client_id": needed("client_id"), "scope": f"{_RESOURCE}/.default", "grant_type": "client_credentials"}
    if kind == "client_secret":
        form["client_secret"] = secret
    else:
        form["client_assertion_type"] = "urn:ietf:params:oauth:client-assertion-type:jwt-bearer"
        form["client_assertion"] = await read_secret(secret)
    authority = (settings.get("authority_host") or "login.microsoftonline.com").rstrip("/")
    url = f"{'' if '://' in authority else 'https://'}{authority}/{needed('tenant_id')}/oauth2/v2.0/token"
    return oauth_token(await connections.ask("POST", url, label, form=form))


async def _from_managed_identity(settings: StoreSettings, connections: Connections, label: str) -> Credential:
    named = settings.get("msi_endpoint") or os.environ.get("IDENTITY_ENDPOINT")
    query = {"api-version": "2019-08-01", "resource": _RESOURCE}
    for parameter, name in (("object_id", "object_id"), ("msi_res_id", "msi_resource_id"), ("client_id", "client_id")):
        if value := settings.get(name):
            query[parameter] = value
            break
    headers = {"metadata": "true"}
    if secret := os.environ.get("IDENTITY_HEADER"):
        headers["x-identity-header"] = secret
    url = f"{named or 'http://169.254.169.254/metadata/identity/oauth2/token'}?{urlencode(query)}"
    try:
        return oauth_token(await connections.ask("GET", url, label, headers, timeout=2 * METADATA_TIMEOUT))
    except SourceError as error:
        if named or (isinstance(error, TransientError) and error.status is not None):
            raise
        raise NoCredentials.at(label, _ADVICE) from None


def _from_cli(label: str) -> Credential:
    """Blocks, until it is cancelled."""
    program = shutil.which("az")
    if program is None:
        raise NoCredentials.at(label, _ADVICE)
    command = [program, "account", "get-access-token", "--output", "json", "--resource", _RESOURCE]
    with subprocess.Popen(
        command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
    ) as child:
        try:
            while True:
                try:
                    output, _ = child.communicate(timeout=0.05)
                    break
                except subprocess.TimeoutExpired:
                    check_cancelled()
        finally:
            child.kill()
    if child.returncode:
        raise NoCredentials.at(label, _ADVICE)
    reply = json.loads(output)
    expires = reply.get("expires_on") or datetime.fromisoformat(reply["expiresOn"]).timestamp()  # in local time
    return {"token": reply["accessToken"], "expires_at": float(expires)}
