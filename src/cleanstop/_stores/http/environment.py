"""What the environment says about HTTP: proxies, trusted certificates and ``.netrc``. Loading these blocks."""

from __future__ import annotations

import ipaddress
import os
from contextlib import suppress
from typing import TYPE_CHECKING, NamedTuple

import anyio

from ..._core.errors import SourceError
from ..._core.signals import logger
from ..._core.threads import run_io
from .url import Origin

if TYPE_CHECKING:
    import ssl


class Authorities(NamedTuple):
    """Where the certificates to trust are."""

    file: bytes | None
    folder: bytes | None

    def tls_context(self) -> ssl.SSLContext:
        import ssl

        try:
            return ssl.create_default_context(cafile=self.file, capath=self.folder)
        except OSError as error:
            raise self.unusable(error) from error

    def unusable(self, reason: object) -> SourceError:
        place = os.fsdecode(self.file or self.folder or b"")
        return SourceError(f"no certificates can be loaded from {place} ({reason}). Check SSL_CERT_FILE.")


def authorities() -> Authorities:
    file = os.environ.get("SSL_CERT_FILE", "")
    folder = os.environ.get("SSL_CERT_DIR", "")
    if not (file or folder):
        import certifi

        file = certifi.where()
    return Authorities(os.fsencode(file) or None, os.fsencode(folder) or None)


def proxy_for(origin: Origin) -> str | None:
    proxy = _variable(f"{origin[0]}_proxy") or _variable("all_proxy")
    if not proxy or is_excluded(origin, _variable("no_proxy")):
        return None
    return proxy if "://" in proxy else f"http://{proxy}"


def has_proxy() -> bool:
    """For some host at least."""
    return any(proxy_for((scheme, "", 0)) for scheme in ("http", "https"))


def is_excluded(origin: Origin, hosts: str) -> bool:
    """Is ``origin`` among ``hosts``, a list in the form of NO_PROXY?"""
    _, host, port = origin
    return any(_covers(entry, host, port) for entry in hosts.lower().replace(",", " ").split())


def _variable(name: str) -> str:
    # Under CGI a client can set HTTP_PROXY, by sending a Proxy header.
    upper = "" if name == "http_proxy" and "REQUEST_METHOD" in os.environ else os.environ.get(name.upper(), "")
    return os.environ.get(name, upper).strip()


def _covers(entry: str, host: str, port: int) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host) in ipaddress.ip_network(entry.strip("[]"), strict=False)
    name = entry.removesuffix(f":{port}").lstrip("*.").strip("[]")
    return entry == "*" or host == name or host.endswith(f".{name}")


class Netrc:
    """The logins of ``.netrc``, which is read once."""

    def __init__(self) -> None:
        self._logins: dict[str, tuple[str, str]] | None = None
        self._reading = anyio.Lock()

    async def logins(self) -> dict[str, tuple[str, str]]:
        if self._logins is None:
            async with self._reading:
                if self._logins is None:
                    self._logins = await run_io(netrc_logins)
        return self._logins


def netrc_logins() -> dict[str, tuple[str, str]]:
    """By host. A ``default`` entry is left out, since it is bound to no origin."""
    paths = [os.environ["NETRC"]] if "NETRC" in os.environ else map(os.path.expanduser, ("~/.netrc", "~/_netrc"))
    for path in filter(os.path.isfile, paths):
        import netrc

        try:
            hosts = netrc.netrc(path).hosts
            return {host.lower(): (entry[0], entry[2] or "") for host, entry in hosts.items() if host != "default"}
        except (OSError, ValueError, netrc.NetrcParseError):  # whose text may quote a password
            logger.warning("%s cannot be read as a netrc file, so it is ignored", path)
    return {}
