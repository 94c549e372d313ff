"""AWS profiles and credentials. Static keys are read here, and every other kind is left to botocore."""

from __future__ import annotations

import configparser
import os
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime
from functools import partial
from typing import Any, NamedTuple

from ..._retry.clients import RETRYABLE_STATUSES
from .credentials import Credential, CredentialSource, Login, LoginError, NoCredentials, needs_extra
from .settings import StoreSettings

# With any of these in a profile, botocore may pass over the keys beside them.
_NOT_STATIC = (
    "role_arn",
    "web_identity_token_file",
    "sso_session",
    "sso_start_url",
    "login_session",
    "credential_process",
)
DEFAULT_REGION = "us-east-1"
_ADVICE = "Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE."
_SHORTEST_SESSION = 900  # seconds


class Profile(NamedTuple):
    """One profile's sections in the two files."""

    config: dict[str, str]
    credentials: dict[str, str]


def load_profile(settings: StoreSettings) -> Profile:
    """Read ``~/.aws``, and let the settings fall back on the profile. Blocks."""
    given = settings.given
    if "profile" not in given and ("access_key_id" in given or "credential_provider" in given):
        return Profile({}, {})  # another account's endpoint must not get these credentials
    chosen = settings.get("profile")
    name = chosen or "default"
    config = _read(os.environ.get("AWS_CONFIG_FILE", "~/.aws/config"))
    credentials = _read(os.environ.get("AWS_SHARED_CREDENTIALS_FILE", "~/.aws/credentials"))
    section = "default" if name == "default" and "profile default" not in config else f"profile {name}"
    if chosen and section not in config and name not in credentials:
        raise ValueError(f"the profile {name!r} is in neither ~/.aws/config nor ~/.aws/credentials")
    profile = Profile(config.get(section, {}), credentials.get(name, {}))

    values = profile.config | profile.credentials
    s3 = _nested(values.get("s3", ""))
    service = _nested(config.get(f"services {values.get('services')}", {}).get("s3", ""))
    found = {
        "region": values.get("region"),
        "endpoint": service.get("endpoint_url") or values.get("endpoint_url"),
        "root_certificate": values.get("ca_bundle"),
        "addressing_style": s3.get("addressing_style"),
        "use_accelerate_endpoint": s3.get("use_accelerate_endpoint"),
        "use_dualstack_endpoint": s3.get("use_dualstack_endpoint") or values.get("use_dualstack_endpoint"),
        "use_fips_endpoint": values.get("use_fips_endpoint"),
        "ignore_configured_endpoint_urls": values.get("ignore_configured_endpoint_urls"),
    }
    settings.profile = {key: value for key, value in found.items() if value}
    return profile


def _read(path: str) -> dict[str, dict[str, str]]:
    parser = configparser.RawConfigParser(strict=False)
    try:
        parser.read(os.path.expanduser(os.path.expandvars(path)), "utf-8-sig")
    except (configparser.Error, UnicodeError):  # whose text may quote a secret
        raise ValueError(f"{path} is not a valid AWS configuration file") from None
    # A section may be written [profile "name"].
    return {" ".join(re.sub("['\"]", "", name).split()): dict(parser[name]) for name in parser.sections()}


def _nested(text: str) -> dict[str, str]:
    """The indented settings beneath a key."""
    return dict(re.findall(r"(\w+) *= *(\S+)", text))


def credential_source(settings: StoreSettings, profile: Profile) -> CredentialSource:
    """Static keys where botocore would choose them too, and else botocore."""
    if "access_key_id" in settings.given:
        # The environment may complete its own key, and no other.
        is_same = settings.given["access_key_id"] == settings.environment.get("access_key_id")
        secret = {"secret_access_key": settings.value("secret_access_key")}
        return _static((settings.environment if is_same else secret) | settings.given)

    named = settings.given.get("profile")  # this puts the environment's credentials aside, as AWS_PROFILE does not
    if not named and "access_key_id" in settings.environment:
        return _static(settings.environment)

    values = profile.config | profile.credentials
    has_web_identity = not named and os.environ.get("AWS_WEB_IDENTITY_TOKEN_FILE")
    if not has_web_identity and values.keys().isdisjoint(_NOT_STATIC):
        for section in (profile.credentials, profile.config):
            if "aws_access_key_id" in section:
                found = {name.removeprefix("aws_"): value for name, value in section.items()}
                return _static(found | {"session_token": found.get("security_token") or found.get("session_token")})

    region = settings.get("region") or DEFAULT_REGION
    return Login(partial(_log_in, named, region), ("AWS_", "BOTO_"), (named, region, frozenset(values.items())))


def _static(found: Mapping[str, str | None]) -> Credential:
    secret = found.get("secret_access_key")
    if not secret:
        raise ValueError("there is an access key id but no secret. Set AWS_SECRET_ACCESS_KEY")
    return keys(str(found["access_key_id"]), str(secret), found.get("session_token"))


def keys(key: str, secret: str, token: str | None, expires: datetime | float | None = None) -> Credential:
    """Stripped, since a secret that came from a file often ends in a newline."""
    return {
        "access_key_id": key.strip(),
        "secret_access_key": secret.strip(),
        "token": token and token.strip(),
        "expires_at": expires,
    }


def _log_in(profile: str | None, region: str) -> Credential:
    try:
        from botocore import exceptions  # type: ignore[import-untyped, import-not-found, unused-ignore]
        from botocore.session import Session  # type: ignore[import-untyped, import-not-found, unused-ignore]
    except ImportError:
        raise needs_extra("botocore", "aws", _ADVICE) from None
    session = Session(profile=profile)
    session.set_config_variable("region", region)  # that of the STS to ask
    statuses = _watch_instance_service(session)
    try:
        credentials = session.get_credentials()
        frozen = credentials and credentials.get_frozen_credentials()
    except (exceptions.SSOError, exceptions.TokenRetrievalError):
        name = session.profile or "default"
        raise LoginError(f"the SSO login has expired. Run: aws sso login --profile {name}") from None
    except exceptions.CredentialRetrievalError as error:
        if error.kwargs["provider"] != "container-role":
            raise
        # The error has no status, and its text quotes the reply.
        raise LoginError("the container's credential service gave no credentials", may_pass=True) from None
    if frozen is None and not RETRYABLE_STATUSES.isdisjoint(statuses):
        raise LoginError("the instance's credential service is busy", may_pass=True)
    if frozen is None:
        raise NoCredentials(_ADVICE)
    # botocore has no public name for the expiry. Where there is none, as for some processes, ask again now and then.
    expires = getattr(credentials, "_expiry_time", None) or time.time() + _SHORTEST_SESSION
    return keys(frozen.access_key, frozen.secret_key, frozen.token, expires)


def _watch_instance_service(session: Any) -> list[int]:
    """A list that fills with the statuses of its replies. botocore takes one that throttles for one that is absent."""
    statuses: list[int] = []
    with suppress(AttributeError):  # these names are not public
        http = session.get_component("credential_provider").get_provider("iam-role")._role_fetcher._session
        send = http.send

        def watched(request: Any) -> Any:
            response = send(request)
            statuses.append(response.status_code)
            return response

        http.send = watched
    return statuses
