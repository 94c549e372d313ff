"""A store's settings, from ``store_options`` and then the environment. The names are those that obstore uses."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from datetime import timedelta
from typing import Any

_PREFIXES = {"s3": "aws_", "gs": "google_", "az": "azure_(?:storage_)?"}
# Each word is a setting, with its other names after any "=".
_CLIENT = """
    skip_signature allow_http allow_invalid_certificates root_certificate=ca_bundle proxy_url proxy_excludes
    proxy_ca_certificate timeout read_timeout connect_timeout user_agent default_content_type default_headers
"""
_WITHOUT_EFFECT = """
    bucket bucket_name container_name copy_if_not_exists disable_tagging disable_bulk_delete imdsv1_fallback http1_only
    http2_only http2_keep_alive_interval http2_keep_alive_timeout http2_keep_alive_while_idle http2_max_frame_size
    pool_idle_timeout pool_max_idle_per_host randomize_addresses
"""
_STORES = {
    "s3": """
        access_key_id secret_access_key session_token=token profile region default_region endpoint=endpoint_url
        endpoint_url_s3 virtual_hosted_style_request s3_express request_payer unsigned_payload checksum_algorithm
        conditional_put server_side_encryption sse_kms_key_id sse_bucket_key_enabled sse_customer_key_base64
        metadata_endpoint=ec2_metadata_service_endpoint container_credentials_relative_uri
        container_credentials_full_uri container_authorization_token container_authorization_token_file
        web_identity_token_file role_arn role_session_name sts_endpoint=endpoint_url_sts
    """,
    "gs": """
        service_account=service_account_path service_account_key application_credentials bearer_token
        base_url=endpoint
    """,
    "az": """
        account_name=account account_key=access_key=master_key=key sas_key=sas_token token=bearer_token
        connection_string endpoint use_emulator use_fabric_endpoint credential_type client_id client_secret
        tenant_id=authority_id authority_host federated_token_file msi_endpoint=identity_endpoint object_id
        msi_resource_id use_azure_cli encryption_key fabric_token_service_url fabric_workload_host
        fabric_session_token fabric_cluster_identifier
    """,
}
# Variables that people set for a provider's other services.
_FOREIGN = re.compile("AZURE_(KEY|ACCESS_KEY|ACCOUNT|(BEARER_)?TOKEN|CONNECTION_STRING)|GOOGLE_ENDPOINT")
_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400}
_DURATION = re.compile(r"(\d+(?:\.\d+)?) *(?:(ms)(?:ec)?|(m)illis\w*|([smhd])[a-z]*)? *")


class StoreSettings:
    """Raises ``ValueError``, which quotes no value, for an option that the store does not have."""

    def __init__(self, scheme: str, options: Mapping[str, Any]) -> None:
        options = dict(options)
        self.provider = options.pop("credential_provider", None)
        options.pop("retry_config", None)  # the retry policy alone decides
        nested = [getattr(self.provider, "config", None), options.pop("config", None)]
        nested.append(options.pop("client_options", None))

        prefix = re.compile(f"^{_PREFIXES[scheme]}")
        words = (_STORES[scheme] + _CLIENT + _WITHOUT_EFFECT).split()
        names = {alias: word.partition("=")[0] for word in words for alias in word.split("=")}
        self.given: dict[str, Any] = {}
        for group in (*nested, options):
            for key, value in dict(group or {}).items():
                name = names.get(prefix.sub("", str(key).lower(), count=1))
                if name is None:
                    raise ValueError(f"{key!r} is not an option of {scheme}:// stores")
                if value is not None:
                    self.given[name] = value
        self.environment: dict[str, Any] = {}
        for key, value in os.environ.items():
            found = prefix.match(key.lower())
            if found and value and not _FOREIGN.fullmatch(key) and (name := names.get(key[found.end() :].lower())):
                self.environment[name] = value
        self.fallback: dict[str, Any] = {}  # from a profile or a connection string
        self.timeout = self.seconds("timeout")

    def value(self, *names: str) -> Any:
        """The first of these that is given, or else the first in the environment."""
        layers = self.given, self.environment, self.fallback
        return next((layer[name] for layer in layers for name in names if name in layer), None)

    def get(self, *names: str) -> str | None:
        value = self.value(*names)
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
        if value is None or isinstance(value, timedelta):
            return None if value is None else value.total_seconds()
        if not re.fullmatch(f"(?:{_DURATION.pattern})++", str(value)):
            raise ValueError(f'{name} must be a duration, such as "60s"')
        parts = _DURATION.findall(str(value))
        return sum(float(number) * _SECONDS["ms" if ms or milli else unit or "s"] for number, ms, milli, unit in parts)
