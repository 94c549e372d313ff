"""Amazon S3, and the servers that speak its protocol."""

from __future__ import annotations

import base64
import functools
import hashlib
import hmac
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime
from urllib.parse import unquote_plus

from ..._core.errors import SourceError
from ..base import Version
from ..http.engines.base import Response
from ..http.session import dismiss
from ..http.url import HttpUrl
from . import aws, replies
from .client import Bucket, Page, query_string, whole
from .credentials import Credential, Credentials, CredentialSource
from .replies import field

_SSE = "x-amz-server-side-encryption"
_EMPTY = hashlib.sha256().hexdigest()
_REGION = re.compile(r"[\w-]{1,64}", re.ASCII)
_AMAZON = re.compile(
    r"(https://(?:[^/]+\.)?s3(?:-fips)?(?:\.dualstack)?)(?:[.-][a-z]+-[a-z-]+-\d+)?(\.amazonaws\.com.*)"
)
_HOST_NAME = re.compile("[a-z0-9][a-z0-9.-]{1,61}[a-z0-9]")
_DOMAINS = {"cn": "amazonaws.com.cn", "eusc": "amazonaws.eu"}  # by the first word of a region


class S3Bucket(Bucket):
    scheme = "s3"

    def _configure(self) -> None:
        settings = self.settings
        self._profile = aws.load_profile(settings)
        self._endpoint = settings.get("endpoint")
        if settings.flag("ignore_configured_endpoint_urls"):
            self._endpoint = settings.given.get("endpoint")
        self._express = settings.flag("s3_express") or (self.name.endswith("--x-s3") and not self._endpoint)
        self._region = settings.get("region") or aws.DEFAULT_REGION
        if not _REGION.fullmatch(self._region):
            raise ValueError("its region is not valid")
        self._base = self._address()
        if settings.flag("request_payer"):
            self._headers["x-amz-request-payer"] = "requester"
        self._configure_encryption()
        if settings.get("conditional_put"):
            self.heeds_conditions = settings.get("conditional_put") != "disabled"
        elif self._endpoint and not _AMAZON.fullmatch(self._base):
            self.heeds_conditions = None

    def _configure_encryption(self) -> None:
        settings = self.settings
        kind = settings.get("server_side_encryption")
        if kind == "sse-c":
            key = settings.get("sse_customer_key_base64")
            if not key:
                raise ValueError("sse-c needs sse_customer_key_base64")
            digest = hashlib.md5(base64.b64decode(key), usedforsecurity=False).digest()
            self.customer_key = {
                f"{_SSE}-customer-algorithm": "AES256",
                f"{_SSE}-customer-key": key,
                f"{_SSE}-customer-key-md5": base64.b64encode(digest).decode(),
            }
            self.create_headers |= self.customer_key
        elif kind:
            self.create_headers[_SSE] = kind
            key = settings.get("sse_kms_key_id")
            if key:
                self.create_headers[f"{_SSE}-aws-kms-key-id"] = key
            if settings.get("sse_bucket_key_enabled"):
                self.create_headers[f"{_SSE}-bucket-key-enabled"] = str(settings.flag("sse_bucket_key_enabled")).lower()

    def _address(self) -> str:
        """The bucket's URL, with its name in the host or in the path as botocore would have it."""
        settings = self.settings
        scheme, _, site = (self._endpoint or self._amazon_endpoint()).rstrip("/").partition("://")
        if "virtual_hosted_style_request" in settings.given:
            virtual = settings.flag("virtual_hosted_style_request")
            if virtual and self._endpoint and site.startswith(f"{self.name}."):
                return f"{scheme}://{site}"  # the bucket's own endpoint
        else:
            style = settings.get("addressing_style")
            virtual = style == "virtual" or (style != "path" and not self._endpoint)

        host = HttpUrl(f"{scheme}://{site}/").origin[1]
        is_address = ":" in host or host.replace(".", "").isdecimal()
        # A wildcard certificate covers one label, so not a name with a dot.
        fits_host = _HOST_NAME.fullmatch(self.name) and not (scheme == "https" and "." in self.name)
        if virtual and fits_host and not is_address:
            return f"{scheme}://{self.name}.{site}"
        return f"{scheme}://{site}/{self.name}"

    def _amazon_endpoint(self) -> str:
        settings = self.settings
        domain = _DOMAINS.get(self._region.partition("-")[0], "amazonaws.com")
        fips = "-fips" if settings.flag("use_fips_endpoint") else ""
        dualstack = ".dualstack" if settings.flag("use_dualstack_endpoint") else ""
        if self._express:
            zone = re.search(r"--([a-z0-9-]+?)--xa?-s3$", self.name)
            if zone is None:
                raise ValueError("with s3_express, its name must end in --ZONE--x-s3")
            return f"https://s3express{fips}-{zone[1]}{dualstack}.{self._region}.{domain}"
        if settings.flag("use_accelerate_endpoint"):
            return f"https://s3-accelerate{dualstack}.{domain}"
        return f"https://s3{fips}{dualstack}.{self._region}.{domain}"

    async def _moved(self, asked: str, response: Response, text: str) -> bool:
        status = response.status
        request = response.request
        if status not in (301, 307, 400):
            return False
        region = response.headers.get("x-amz-bucket-region") or field(text, "Region")
        if not region and (status == 301 or request.method == "HEAD" or "IllegalLocationConstraint" in text):
            # S3 names a bucket's region even as it refuses an unsigned HEAD.
            probe = await self._in_time("HEAD", self._url("", {}), dict(self._headers), request.label)
            await dismiss(probe)
            region = probe.headers.get("x-amz-bucket-region", "")
        if region == asked or not _REGION.fullmatch(region):
            return False
        self._region = region
        self._base = _AMAZON.sub(rf"\1.{region}\2", self._address())  # a given endpoint may name the old region
        return True

    def _credential_source(self) -> CredentialSource:
        return aws.credential_source(self.settings, self._profile)

    def _open_credentials(self) -> Credentials:
        identity = super()._open_credentials()
        return Credentials(functools.partial(self._create_session, identity)) if self._express else identity

    async def _create_session(self, identity: Credentials, label: str) -> Credential:
        """An Express bucket gives out short-lived keys of its own."""
        query = {"session": ""}
        headers = dict(self._headers)
        url = self._sign("GET", self._url("", query), query, headers, await identity.get(label))
        response = await self._in_time("GET", url, headers, label)
        text = await replies.text_of(response)
        if response.status >= 300:
            raise replies.refusal(label, response.status, response.headers, text, signed=True)
        expires = datetime.fromisoformat(field(text, "Expiration"))
        keys = aws.keys(
            field(text, "AccessKeyId"), field(text, "SecretAccessKey"), field(text, "SessionToken"), expires
        )
        return {**keys, "token_header": "x-amz-s3session-token"}

    def _sign(
        self, method: str, url: HttpUrl, query: Mapping[str, str], headers: dict[str, str], credential: Credential
    ) -> HttpUrl:
        """Signature Version 4."""
        stamp = headers["x-amz-date"] = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime())
        has_body = headers.get("content-length", "0") != "0"
        payload = headers.setdefault("x-amz-content-sha256", "UNSIGNED-PAYLOAD" if has_body else _EMPTY)
        scheme, _, port = url.origin
        site = url.text.split("/", 3)[2]
        headers["host"] = site.removesuffix(f":{port}") if (scheme, port) in (("http", 80), ("https", 443)) else site
        if credential.get("token"):
            headers[credential.get("token_header", "x-amz-security-token")] = credential["token"]

        # Proxies rewrite the others.
        names = sorted(name for name in headers if name.startswith(("x-amz-", "host", "content-md5", "content-type")))
        lines = [f"{name}:{' '.join(headers[name].split())}" for name in names]
        canonical = "\n".join([method, url.path, query_string(query), *lines, "", ";".join(names), payload])
        scope = f"{stamp[:8]}/{self._region}/{'s3express' if self._express else 's3'}/aws4_request"
        text = f"AWS4-HMAC-SHA256\n{stamp}\n{scope}\n{hashlib.sha256(canonical.encode()).hexdigest()}"
        signer = _signer(credential["secret_access_key"], scope).copy()
        signer.update(text.encode())
        headers["authorization"] = (
            f"AWS4-HMAC-SHA256 Credential={credential['access_key_id']}/{scope}, "
            f"SignedHeaders={';'.join(names)}, Signature={signer.hexdigest()}"
        )
        return url

    async def page(self, prefix: str, position: Mapping[str, str], label: str) -> Page:
        return await list_objects(self, prefix, position, label)


@functools.lru_cache(maxsize=8)
def _signer(secret: str, scope: str) -> hmac.HMAC:
    """To be copied. ``hmac.digest`` would hand the interpreter lock to another thread for every request."""
    key = f"AWS4{secret}".encode()
    for part in scope.split("/"):
        key = hmac.digest(key, part.encode(), "sha256")
    return hmac.new(key, digestmod="sha256")


async def list_objects(bucket: Bucket, prefix: str, position: Mapping[str, str], label: str) -> Page:
    """ListObjectsV2, which GCS has too."""
    query = {"list-type": "2", "encoding-type": "url", **({"prefix": prefix} if prefix else {}), **position}
    text = whole((await bucket.send("GET", "", label, query=query)).text, "ListBucketResult", label)
    encoded = field(text, "EncodingType") == "url"  # not every server does as it was asked

    def decoded(key: str) -> str:
        return unquote_plus(key, errors="surrogateescape") if encoded else key

    objects = []
    for entry in replies.elements(text, "Contents"):
        size = field(entry, "Size")
        tag = field(entry, "ETag")
        if tag and not tag.endswith('"'):
            tag = f'"{tag}"'  # as the header has it
        modified = _nanoseconds(field(entry, "LastModified"))
        version = Version(int(size) if size.isdecimal() else None, modified, tag or None, tag or None)
        objects.append((decoded(field(entry, "Key")), version))
    for entry in replies.elements(text, "CommonPrefixes"):
        objects.append((decoded(field(entry, "Prefix")), Version(0)))

    token = field(text, "NextContinuationToken")
    truncated = field(text, "IsTruncated").lower()
    if token and truncated != "false":
        return Page(objects, {"continuation-token": token})
    if truncated != "true":
        return Page(objects, None)
    if not objects:
        raise SourceError(f"{label}: the store says that the listing goes on, but not where.")
    last = max(key for key, _ in objects)
    return Page(objects, {"start-after": last, "marker": last})  # it knows only version 1


def _nanoseconds(text: str) -> int | None:
    """To the second, as Last-Modified has it."""
    with suppress(ValueError):
        moment = datetime.fromisoformat(text)
        return max(0, int(moment.replace(tzinfo=moment.tzinfo or UTC).timestamp())) * 10**9 or None
    return None
