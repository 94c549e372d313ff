"""Find AWS credentials, in the places and the order that the AWS tools use."""

from __future__ import annotations

import configparser
import json
import os
import re
import time
from datetime import datetime
from typing import NamedTuple

from ..._core.errors import SourceError
from ..._core.threads import run_io
from ..base import TransientError
from .connections import Connections
from .credentials import METADATA_TIMEOUT, Credential, NoCredentials, read_secret
from .replies import field
from .settings import StoreSettings

_NEEDS_BOTOCORE = ("role_arn", "sso_session", "sso_start_url", "credential_process", "login_session")
_ADVICE = "Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE."


class Profile(NamedTuple):
    name: str
    values: dict[str, str]


def domain(region: str) -> str:
    return "amazonaws.com.cn" if region.startswith("cn-") else "amazonaws.com"


def load_profile(settings: StoreSettings) -> Profile:
    """Read ``~/.aws``, and let the settings fall back on the profile's region, endpoint and authority. Blocks."""
    chosen = settings.get("profile") or os.environ.get("AWS_DEFAULT_PROFILE")
    name = chosen or "default"
    if "profile" not in settings.given and ("access_key_id" in settings.given or settings.provider):
        return Profile(name, {})  # another account's endpoint must not get these credentials
    config = _read(os.environ.get("AWS_CONFIG_FILE", "~/.aws/config"))
    keys = _read(os.environ.get("AWS_SHARED_CREDENTIALS_FILE", "~/.aws/credentials"))
    sections = [config.get(f"profile {name}"), config.get(name) if name == "default" else None, keys.get(name)]
    has_other_way = "access_key_id" in settings.environment or settings.flag("skip_signature")
    if chosen and sections == [None] * 3 and ("profile" in settings.given or not has_other_way):
        raise ValueError(f"the profile {name!r} is in neither ~/.aws/config nor ~/.aws/credentials")
    values = {key: value for section in sections for key, value in (section or {}).items()}

    for_s3 = config.get(f"services {values.get('services')}", {}).get("s3", "")
    nested = re.search(r"endpoint_url\s*=\s*(\S+)", for_s3)
    found = {
        "region": values.get("region"),
        "endpoint": nested[1] if nested else values.get("endpoint_url"),
        "root_certificate": os.path.expanduser(values.get("ca_bundle", "")),
    }
    settings.fallback = {key: value for key, value in found.items() if value}
    return Profile(name, values)


def _read(path: str) -> dict[str, dict[str, str]]:
    parser = configparser.RawConfigParser(strict=False)
    try:
        parser.read(os.path.expanduser(path), "utf-8-sig")
    except (configparser.Error, UnicodeError):  # whose text may quote a secret
        raise ValueError(f"{path} is not a valid AWS configuration file") from None
    return {" ".join(re.sub("['\"]", "", name).split()): dict(parser[name]) for name in parser.sections()}


async def find(
    settings: StoreSettings, profile: Profile, region: str, connections: Connections, label: str
) -> Credential:
    explicit_profile = "profile" in settings.given
    for layer in [settings.given] if explicit_profile else [settings.given, settings.environment]:
        if "access_key_id" in layer:
            secret = settings.get("secret_access_key")
            if secret is None:
                raise SourceError(f"{label}: there is an access key id but no secret. Set AWS_SECRET_ACCESS_KEY.")
            same_key = layer["access_key_id"] == settings.environment.get("access_key_id")
            token = settings.get("session_token") if same_key else layer.get("session_token")
            return _keys(str(layer["access_key_id"]), secret, token)
    if settings.get("web_identity_token_file") and settings.get("role_arn") and not explicit_profile:
        return await _from_web_identity(settings, region, connections, label)
    values = profile.values
    if any(key in values for key in _NEEDS_BOTOCORE):
        return await run_io(_from_botocore, profile.name, label)
    if "aws_access_key_id" in values:
        return _keys(values["aws_access_key_id"], values["aws_secret_access_key"], values.get("aws_session_token"))
    if settings.get("container_credentials_relative_uri", "container_credentials_full_uri"):
        return await _from_container(settings, connections, label)
    if os.environ.get("AWS_EC2_METADATA_DISABLED", "").lower() == "true" and not settings.get("metadata_endpoint"):
        raise NoCredentials.at(label, _ADVICE)
    return await _from_instance(settings, connections, label)


def _keys(key: str, secret: str, token: str | None, expires: datetime | float | None = None) -> Credential:
    """Stripped, since a secret that came from a file often ends in a newline."""
    return {
        "access_key_id": key.strip(),
        "secret_access_key": secret.strip(),
        "token": token and token.strip(),
        "expires_at": expires,
    }


def from_xml(text: str) -> Credential:
    expires = datetime.fromisoformat(field(text, "Expiration"))
    return _keys(field(text, "AccessKeyId"), field(text, "SecretAccessKey"), field(text, "SessionToken"), expires)


def _from_json(text: str) -> Credential:
    reply = json.loads(text)
    expires = datetime.fromisoformat(reply["Expiration"]) if reply.get("Expiration") else None
    return _keys(reply["AccessKeyId"], reply["SecretAccessKey"], reply.get("Token"), expires)


def _from_botocore(profile: str, label: str) -> Credential:
    """SSO, assumed roles and credential processes. Blocks."""
    try:
        from botocore.session import Session  # type: ignore[import-untyped, import-not-found, unused-ignore]
    except ImportError:
        raise SourceError(
            f"{label}: the profile {profile!r} uses SSO, a role or a process, which needs boto3: pip install boto3"
        ) from None
    try:
        credentials = Session(profile=profile).get_credentials()
        frozen = credentials and credentials.get_frozen_credentials()
    except Exception as error:
        if re.search("SSO|TokenRetrieval", type(error).__name__):
            raise SourceError(f"{label}: the SSO login has expired. Run: aws sso login --profile {profile}") from None
        raise
    if frozen is None:
        raise NoCredentials.at(label, _ADVICE)
    expires = getattr(credentials, "_expiry_time", None) or time.time() + 900  # the least that AWS grants
    return _keys(frozen.access_key, frozen.secret_key, frozen.token, expires)


async def _from_web_identity(settings: StoreSettings, region: str, connections: Connections, label: str) -> Credential:
    form = {
        "Action": "AssumeRoleWithWebIdentity",
        "Version": "2011-06-15",
        "RoleArn": settings.value("role_arn"),
        "RoleSessionName": settings.get("role_session_name") or "cleanstop",
        "WebIdentityToken": await read_secret(settings.value("web_identity_token_file")),
    }
    url = settings.get("sts_endpoint") or f"https://sts.{region}.{domain(region)}"
    return from_xml(await connections.ask("POST", url, label, form=form))


async def _from_container(settings: StoreSettings, connections: Connections, label: str) -> Credential:
    relative = settings.get("container_credentials_relative_uri")
    url = f"http://169.254.170.2{relative}" if relative else settings.value("container_credentials_full_uri")
    file = settings.get("container_authorization_token_file")
    token = await read_secret(file) if file else settings.get("container_authorization_token")
    return _from_json(await connections.ask("GET", url, label, {"authorization": token} if token else {}))


async def _from_instance(settings: StoreSettings, connections: Connections, label: str) -> Credential:
    base = (settings.get("metadata_endpoint") or "http://169.254.169.254").rstrip("/") + "/latest"
    headers = {}
    try:
        ttl = {"x-aws-ec2-metadata-token-ttl-seconds": "600"}
        token = await connections.ask("PUT", f"{base}/api/token", label, ttl, timeout=METADATA_TIMEOUT)
        headers["x-aws-ec2-metadata-token"] = token.strip()
    except TransientError as error:
        if error.status is None:
            raise NoCredentials.at(label, _ADVICE) from None
        raise
    except SourceError:  # it may know only version 1, which has no token
        if os.environ.get("AWS_EC2_METADATA_V1_DISABLED", "").lower() == "true":
            raise NoCredentials.at(label, _ADVICE) from None
    roles = f"{base}/meta-data/iam/security-credentials/"
    try:
        role = (await connections.ask("GET", roles, label, headers)).strip().partition("\n")[0]
    except TransientError:
        raise
    except SourceError:
        raise NoCredentials.at(label, _ADVICE) from None
    return _from_json(await connections.ask("GET", roles + role, label, headers))
