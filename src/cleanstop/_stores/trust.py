"""Where a caller's secrets may go. ``Stores.at`` and every HTTP request ask here, and so does whatever writes a URL.

A secret is a header, a client's auth and parameters, or a login in ``store_options``. It is bound to an origin when it
comes in: that of ``base_url``, of a manifest on a server, or of a URL that the caller listed. A redirect, a mirror or
a manifest that leads elsewhere does not take it along, unless ``trusted_hosts`` names that host.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any, NamedTuple
from urllib.parse import unquote

from .._core.errors import SourceError
from .._core.urls import is_local, scheme_of
from .http.url import HttpUrl, Origin
from .hub.address import endpoint_of

_SITE = re.compile(r"[^:]*:(?://[^/]*)?")
_PORTS = {"ftp": 21, "sftp": 22, "ssh": 22}
_HOST_PATTERN = re.compile(r"([a-z][a-z0-9+.-]*://)?[^\s/,]+")
# A filesystem may take a login under any name, so these are the options that are known to hold none.
_PUBLIC_OPTIONS = {"block_size", "encoding", "host_key_policy", "known_hosts", "port", "timeout", "tls", "tls_verify"}

# The known kinds of signature: the field that holds it, one that must come with it, and all of its fields.
# Alone, `sig` may as well name a signal, and `st` a state.
_SIGNER = r"key-pair-id|keyname|(aws|oss)accesskeyid|googleaccessid"
_SIGNATURES = (
    ("x-amz-signature", r"x-amz-signature", r"x-amz-[\w-]+"),
    ("x-goog-signature", r"x-goog-signature", r"x-goog-[\w-]+"),
    ("signature", _SIGNER, rf"signature|expires|policy|{_SIGNER}|x-amz-[\w-]+"),
    ("sig", r"sv", r"sig|s[etvprsi]|sip|spr|srt|sk(oid|tid|[etsv])|jwt"),
)
_SECRET_FIELD = (
    r"(token|secret|passw(or)?d|passphrase|signature|credentials?|key|key_?id|authorization|session_?id)[_\]]*$"
    r"|(^|[_.-])(auth|pass|pwd?|sig|sign|jwt|hmac|session|sid|ticket|hdnts)$"
)
_SECRET_VALUE = r"^eyJ[\w-]+\.|^(hf_|gh[pousr]_|github_pat_|glpat-)[\w-]{16}"


class Trust(NamedTuple):
    """Who may see the secrets of one request."""

    homes: tuple[Origin, ...] = ()  # what they are bound to
    hosts: tuple[str, ...] = ()  # from `checked_hosts`
    second_hand: bool = False  # a server chose the URL, and not the caller

    def at(self, home: Origin) -> Trust:
        return Trust((home,), self.hosts)

    def allows(self, origin: Origin | None) -> bool:
        if origin is None:
            return False
        if origin in self.homes:
            return True
        scheme, host, port = origin
        if (scheme, port) == ("https", 443) and ("http", host, 80) in self.homes:
            return True
        names = [f"{scheme}://{host}", f"{scheme}://{host}:{port}"]
        bare_names = [] if self.is_downgrade(origin) else [host, f"{host}:{port}"]
        return any(fnmatchcase(name, each) for each in self.hosts for name in (names if "://" in each else bare_names))

    def may_sign_for(self, origin: Origin | None) -> bool:
        """For a bucket that ``allows`` denies. Keys go only to their own endpoint, so the caller's mirror may use them.

        But a server may not choose what they open, and each Azure account is an endpoint of its own.
        """
        account = origin[1].partition("@")[2] if origin and origin[0] == "az" else ""
        own_accounts = [host.partition("@")[2] for scheme, host, _ in self.homes if scheme == "az"]
        is_elsewhere = account and own_accounts and account not in own_accounts
        return not (self.second_hand or is_elsewhere)

    def is_downgrade(self, origin: Origin) -> bool:
        """Would what was meant for TLS go there in the clear?"""
        return origin[0] == "http" and any(home[0] == "https" for home in self.homes)

    def explain(self, error: SourceError, origin: Origin | None) -> SourceError:
        """``error``, which came from an origin that was denied the secrets. If that may be its cause, it says so."""
        if origin is None or type(error) is not SourceError or error.status not in (401, 403):
            return error
        name = f"http://{origin[1]}" if self.is_downgrade(origin) else origin[1]
        cause = str(error).removesuffix(" Send credentials with headers=.")
        advice = f"Your credentials are for another origin, and were not sent. To send them, name {name} in"
        return error._reworded(f"{cause} {advice} trusted_hosts=.")


def checked_hosts(given: str | Iterable[str] | None) -> tuple[str, ...]:
    hosts = [given] if isinstance(given, str) else () if given is None else given
    if not isinstance(hosts, Iterable):
        raise TypeError(f"trusted_hosts must be a host or a list of them, not {type(given).__name__}")
    patterns = []
    for host in hosts:
        if not isinstance(host, str):
            raise TypeError(f"each of trusted_hosts must be text, not {type(host).__name__}")
        pattern = host.lower().removesuffix("/")
        if not _HOST_PATTERN.fullmatch(pattern):
            raise ValueError("each of trusted_hosts must be one host with no path, such as *.example.com")
        patterns.append(pattern)
    return tuple(patterns)


def origin_of(location: str) -> Origin | None:
    """The server or bucket that a URL leads to. None for a local file, or a URL that is not valid."""
    site = _SITE.match(location)
    if site is None:
        return None
    is_hub = site[0][:5].lower() == "hf://"
    return _origin_of_site((endpoint_of(None) if is_hub else site[0]) + "/")


def origins_of(*locations: str | None) -> tuple[Origin, ...]:
    return tuple(filter(None, map(origin_of, filter(None, locations))))


@functools.lru_cache(maxsize=64)  # a dataset has many files and few sites
def _origin_of_site(site: str) -> Origin | None:
    if is_local(site):
        return None
    scheme = scheme_of(site)
    if scheme in ("http", "https"):
        try:
            return HttpUrl(site).origin
        except ValueError:
            return None
    server = site.partition(":")[2].strip("/").lower()
    if scheme != "az":  # container@account is no login
        server = server.rpartition("@")[2]
    match = re.fullmatch(r"(.*):([0-9]{1,5})", server)
    return (scheme, match[1], int(match[2])) if match else (scheme, server, _PORTS.get(scheme, 0))


def public_options(store_options: Mapping[str, Any]) -> dict[str, Any]:
    """What a filesystem gets for a server that may not see the login."""
    return {name: value for name, value in store_options.items() if name in _PUBLIC_OPTIONS}


def signature_fields(names: list[str]) -> set[str]:
    """Those of a query's field ``names``, in lower case, that make up a signature of a known kind."""
    found: set[str] = set()
    for holder, companion, members in _SIGNATURES:
        if holder in names and any(re.fullmatch(companion, name) for name in names):
            found.update(name for name in names if re.fullmatch(members, name))
    return found


def shareable(url: str) -> str:
    """``url`` as a file may hold it: without its password, tokens and signature, but with what names the file."""
    if is_local(url):
        return url
    if scheme_of(url) not in ("http", "https"):
        return re.sub(r"^([^/]*//[^/:]*):[^/]*@", r"\1@", url)  # the user may decide what a path means
    address, _, query = url.partition("#")[0].partition("?")
    address = re.sub(r"^([^/]*//)[^/]*@", r"\1", address)  # a token often stands in for the user
    fields = [(unquote(field.partition("=")[0]).lower(), field) for field in query.split("&")]
    signature = signature_fields([name for name, _ in fields])
    kept = "&".join(field for name, field in fields if not (name in signature or _is_secret(name, field)))
    return f"{address}?{kept}" if kept else address


def _is_secret(name: str, field: str) -> bool:
    value = unquote(field.partition("=")[2])
    if not value.strip("="):
        return bool(re.fullmatch(r"[\w+/-]{16,}", name))  # a bare token, unlike `?download`
    if name == "key" and re.search(r"\.[a-z][a-z0-9]{0,7}$", value) and not re.search(_SECRET_VALUE, value):
        return False  # an object's, such as set/a.csv
    holds_secret_url = bool(scheme_of(value)) and shareable(value) != value
    return holds_secret_url or bool(re.search(_SECRET_FIELD, name) or re.search(_SECRET_VALUE, value))
