"""Set up libcurl's handles, with all that it would do by itself turned off."""

from __future__ import annotations

import ipaddress
import math
import re
import socket
import time
from dataclasses import dataclass, field
from urllib.parse import quote_from_bytes

import pycurl

from ...environment import Authorities
from ..addresses import look_up, permitted_addresses
from ..base import Request, network_error, proxy_of

_ADDRESS_LIFETIME = 60


def _own_name_cache() -> pycurl.CurlShare:
    share = pycurl.CurlShare()
    share.setopt(pycurl.SH_SHARE, pycurl.LOCK_DATA_DNS)
    return share


@dataclass
class Route:
    """The options that lead to one origin, good until the addresses in them expire."""

    options: dict[int, object]
    expires: float
    # libcurl never drops the addresses that it is given, so they go into a cache that ends with the route.
    names: pycurl.CurlShare = field(default_factory=_own_name_cache)


def check_usable() -> None:
    """Raise ``ImportError`` for a pycurl that something else installed, and that cannot do the work."""
    version = tuple(map(int, re.findall("[0-9]+", pycurl.version)[:2]))
    if version < (7, 49) or not hasattr(pycurl, "PREREQFUNCTION"):
        raise ImportError(
            "the fast engine needs pycurl 7.49 or later. Install it with: pip install -U 'cleanstop[fast]'"
        )


def trust_options(authorities: Authorities) -> dict[int, object]:
    """Where libcurl finds the certificates to trust, for servers and for proxies. Blocks."""
    try:
        if authorities.file is not None:
            open(authorities.file, "rb").close()
    except OSError as error:
        raise authorities.unusable(error.strerror) from error
    files = dict.fromkeys((pycurl.CAINFO, pycurl.PROXY_CAINFO), authorities.file)
    return {**files, pycurl.CAPATH: authorities.folder, pycurl.PROXY_CAPATH: authorities.folder}


def can_set_authorities() -> bool:
    """False where libcurl uses the system's TLS, as on Windows. That reads no folder, and under Wine no file."""
    with pycurl.Curl() as easy:
        try:
            easy.setopt(pycurl.CAPATH, ".")
        except pycurl.error:
            return False
    return True


async def find_route(request: Request, trust: dict[int, object], expired: Route | None) -> Route:
    _, host, port = request.url.origin
    options: dict[int, object] = {
        pycurl.HTTP_VERSION: pycurl.CURL_HTTP_VERSION_1_1,
        pycurl.NOSIGNAL: 1,
        pycurl.PATH_AS_IS: 1,
        pycurl.BUFFERSIZE: 64 << 10,  # one call reads up to about ten times this
        pycurl.PROXY: "",  # else libcurl would read the environment, by rules of its own
        pycurl.NOPROXY: "",
        **trust,
    }
    if request.proxy is not None:
        scheme, host, port, login = proxy_of(request)
        scheme = "socks5h" if scheme == "socks5" else scheme  # the proxy looks names up
        userinfo = "" if login is None else ":".join(quote_from_bytes(part, "") for part in login) + "@"
        options[pycurl.PROXY] = f"{scheme}://{userinfo}{_bracketed(host)}:{port}"
    if _is_address(host):
        return Route(options, math.inf)
    try:
        # The look-up holds nothing of ours, so a cancellation need not wait for it. libcurl would wait for its own.
        if request.permits is None:
            found = await look_up(host, port)
        else:
            found = await permitted_addresses(host, port, request.permits)
    except UnicodeError:
        raise network_error(request, socket.gaierror(socket.EAI_NONAME, "not a name"), "no reply") from None
    except OSError as error:
        if expired is None:
            raise network_error(request, error, "no reply") from None
        options = expired.options  # its connections may well be alive
    else:
        addresses = ",".join(_bracketed(str(address[0])) for *_, address in found)
        options[pycurl.RESOLVE] = [f"{host}:{port}:{addresses}"]
    return Route(options, time.monotonic() + _ADDRESS_LIFETIME)


def set_route(easy: pycurl.Curl, route: Route) -> None:
    easy.unsetopt(pycurl.SHARE)
    easy.setopt(pycurl.SHARE, route.names)
    for option, value in route.options.items():
        easy.setopt(option, value)


def header_lines(headers: dict[str, str]) -> list[bytes]:
    # To libcurl, "name:" removes a header of its own, and "name;" is one with no value.
    lines = [
        (f"{name}: {value}" if value else f"{name};").encode("utf-8", "surrogateescape")
        for name, value in headers.items()
    ]
    return lines if "expect" in headers else [*lines, b"expect:"]


def _is_address(host: str) -> bool:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return False
    return True


def _bracketed(host: str) -> str:
    return f"[{host}]" if ":" in host else host
