"""A store's settings: ``store_options``, and then the variables that the store's own clients read."""

from __future__ import annotations

import difflib
import os
import re
import ssl
from collections.abc import Mapping
from datetime import timedelta
from typing import Any

from ..._core.urls import as_text
from ..http import environment
from ..http.url import Origin

_COMMON_OPTIONS = """
    endpoint skip_signature credential_provider timeout read_timeout user_agent default_headers default_content_type
    proxy_url proxy_excludes proxy_ca_certificate root_certificate allow_invalid_certificates allow_http
"""
_OPTIONS = {
    "s3": """
        access_key_id secret_access_key session_token profile region virtual_hosted_style_request s3_express
        request_payer unsigned_payload checksum_algorithm conditional_put server_side_encryption sse_kms_key_id
        sse_bucket_key_enabled sse_customer_key_base64
    """,
    "gs": "service_account service_account_key bearer_token",
    "az": """
        account_name account_key sas_key token connection_string credential_type use_azure_cli use_emulator
        encryption_key
    """,
}
_FLAGS = """
    skip_signature allow_invalid_certificates allow_http virtual_hosted_style_request s3_express request_payer
    unsigned_payload sse_bucket_key_enabled use_azure_cli use_emulator
"""
# The variables for each setting, of which the first that is set counts. Azure's are those of the `az` command.
_VARIABLES = {
    "s3": {
        "access_key_id": "AWS_ACCESS_KEY_ID",
        "secret_access_key": "AWS_SECRET_ACCESS_KEY",
        "session_token": "AWS_SECURITY_TOKEN AWS_SESSION_TOKEN",
        "profile": "AWS_DEFAULT_PROFILE AWS_PROFILE",
        "region": "AWS_REGION AWS_DEFAULT_REGION",
        "endpoint": "AWS_ENDPOINT_URL_S3 AWS_ENDPOINT_URL",
        "root_certificate": "AWS_CA_BUNDLE",
        "use_fips_endpoint": "AWS_USE_FIPS_ENDPOINT",
        "use_dualstack_endpoint": "AWS_USE_DUALSTACK_ENDPOINT",
        "ignore_configured_endpoint_urls": "AWS_IGNORE_CONFIGURED_ENDPOINT_URLS",
    },
    "gs": {"emulator": "STORAGE_EMULATOR_HOST", "quota_project": "GOOGLE_CLOUD_QUOTA_PROJECT"},
    "az": {
        "account_name": "AZURE_STORAGE_ACCOUNT",
        "account_key": "AZURE_STORAGE_KEY",
        "sas_key": "AZURE_STORAGE_SAS_TOKEN",
        "connection_string": "AZURE_STORAGE_CONNECTION_STRING",
        "endpoint": "AZURE_STORAGE_SERVICE_ENDPOINT",
    },
}
_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400}
_DURATION = re.compile(r"(\d+(?:\.\d+)?) *(?:(ms)(?:ec)?|(m)illis\w*|([smhd])[a-z]*)? *")


class StoreSettings:
    """Raises ``ValueError``, which quotes no value, for an option that the store does not have or cannot read."""

    def __init__(self, scheme: str, options: Mapping[str, Any]) -> None:
        self.given = _checked(scheme, options)
        self.environment: dict[str, Any] = {}
        for name, variables in _VARIABLES[scheme].items():
            values = [os.environ[variable] for variable in variables.split() if os.environ.get(variable)]
            if values:
                self.environment[name] = values[0]
        self.profile: dict[str, Any] = {}  # from ~/.aws
        self.timeout = self.seconds("timeout")
        self.seconds("read_timeout")
        for name in self.given.keys() & _FLAGS.split():
            self.flag(name)

    def value(self, name: str) -> Any:
        for layer in (self.given, self.environment, self.profile):
            if name in layer:
                return layer[name]
        return None

    def get(self, name: str) -> str | None:
        value = self.value(name)
        return None if value is None else str(value)

    def flag(self, name: str) -> bool:
        word = (self.get(name) or "false").lower()
        if word in ("1", "true", "on", "yes", "y", "requester"):
            return True
        if word in ("0", "false", "off", "no", "n"):
            return False
        raise ValueError(f"{name} must be true or false")

    def seconds(self, name: str) -> float | None:
        value = self.value(name)
        if value is None:
            return None
        if isinstance(value, timedelta):
            return value.total_seconds()
        if not re.fullmatch(f"(?:{_DURATION.pattern})++", str(value)):
            raise ValueError(f'{name} must be a duration, such as "60s"')
        parts = _DURATION.findall(str(value))
        return sum(float(number) * _SECONDS["ms" if ms or milli else unit or "s"] for number, ms, milli, unit in parts)

    def proxy_for(self, origin: Origin) -> str | None:
        if environment.is_excluded(origin, self.get("proxy_excludes") or ""):
            return None
        return self.get("proxy_url") or environment.proxy_for(origin)

    def tls_context(self) -> ssl.SSLContext | None:
        """None unless the settings change which certificates are trusted. Blocks."""
        authorities = list(filter(None, map(self.value, ("root_certificate", "proxy_ca_certificate"))))
        unchecked = self.flag("allow_invalid_certificates")
        if not (authorities or unchecked):
            return None
        context = environment.authorities().tls_context()
        try:
            for authority in map(os.fsdecode, authorities):
                if "-----BEGIN" in authority:
                    context.load_verify_locations(cadata=authority)
                else:
                    context.load_verify_locations(os.path.expanduser(authority))
        except OSError as error:
            raise ValueError(f"its certificate authority cannot be loaded ({error})") from None
        if unchecked:
            context.check_hostname = False
            context.verify_mode = ssl.CERT_NONE
        return context


def _checked(scheme: str, options: Mapping[str, Any]) -> dict[str, Any]:
    options = dict(options)
    if list(options.get("client_options") or ()) == ["timeout"]:  # as in --store-option client_options.timeout=60s
        options = options.pop("client_options") | options
    known = (_OPTIONS[scheme] + _COMMON_OPTIONS).split()
    for name in options:
        if name not in known:
            nearest = difflib.get_close_matches(str(name).lower(), known, n=1)
            guess = f" (the nearest is {nearest[0]!r})" if nearest else ""
            raise ValueError(
                f"{name!r} is not an option of {scheme}:// stores{guess}. "
                "docs/buckets.md lists them, and CHANGELOG.md those that were removed"
            )
    return {name: as_text(value) for name, value in options.items() if value is not None}


def refuse_variables(replacements: Mapping[str, str]) -> None:
    """Refuse variables that only other libraries read. To pass over one would be to act as somebody else."""
    for variable, replacement in replacements.items():
        if os.environ.get(variable):
            raise ValueError(f"{variable} is not read, since the store's own clients do not read it. Use {replacement}")
