"""Where a URL that a stranger gave may lead. No I/O happens here.

``Connections`` applies the rules for hosts and addresses, and ``Stores`` the one for sources.
No refusal quotes a host or an address, so its text may be shown to the stranger.
"""

from __future__ import annotations

import hashlib
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_network
from typing import Any

from .._core import units
from .._core.errors import NotAllowed
from .._core.urls import RANGE
from .http.url import HttpUrl

# Our own tables, since what `ipaddress` calls global differs between Python's releases.
_NOT_PUBLIC = tuple(
    map(
        ip_network,
        [
            "0.0.0.0/8",  # unspecified, which leads to this machine
            "10.0.0.0/8",
            "100.64.0.0/10",  # behind a carrier's NAT
            "127.0.0.0/8",
            "168.63.129.16/32",  # Azure's host agent, as each of its machines sees it
            "169.254.0.0/16",  # link-local, with most clouds' metadata
            "172.16.0.0/12",
            "192.0.0.0/24",  # for protocols
            "192.0.2.0/24",  # for examples
            "192.88.99.0/24",  # 6to4 relays
            "192.168.0.0/16",
            "198.18.0.0/15",  # for benchmarks
            "198.51.100.0/24",  # for examples
            "203.0.113.0/24",  # for examples
            "224.0.0.0/3",  # multicast, reserved and broadcast
            "2001::/23",  # for protocols, such as Teredo
            "2001:db8::/32",  # for examples
            "3fff::/20",  # for examples
        ],
    )
)
_GLOBAL_UNICAST = IPv6Network("2000::/3")
_NAT64 = IPv6Network("64:ff9b::/96")
_ISATAP = (b"\0\0\x5e\xfe", b"\2\0\x5e\xfe")
_NUMBER = re.compile(r"0x(?P<hex>[0-9a-f]*)|0(?P<octal>[0-7]*)|(?P<decimal>[1-9][0-9]{0,9})")


@dataclass(frozen=True, slots=True, init=False)
class Allow:
    """Where a download may go, for a URL that you do not trust. Give it as ``allow=``.

    Each source and mirror must then be one literal ``http`` or ``https`` URL, and ``.netrc`` is not used. Each address
    that is connected to, also after a redirect, must be public or in ``networks``. Anything else is ``NotAllowed``.

    Args:
        hosts: One or more ``fnmatch`` patterns, such as ``"*.example.com"``, of which each host must match one. By
            default any host will do. A ``client`` or a proxy hides the address, so either needs ``hosts``.
        networks: Addresses or networks, such as ``"10.1.0.0/16"``, that are allowed though they are not public.
        redirects: The most redirects that a request may follow.

    Raises:
        TypeError: An argument has the wrong type.
        ValueError: A pattern or a network is not valid, or ``redirects`` is negative.

    Examples:
        ```python
        await download("https://example.com/train.csv", "import.csv", allow=Allow(hosts=["example.com"]))
        ```
    """

    hosts: tuple[str, ...] | None
    networks: tuple[IPv4Network | IPv6Network, ...]
    redirects: int

    def __init__(
        self,
        hosts: str | Iterable[str] | None = None,
        networks: str | Iterable[str | IPv4Network | IPv6Network] = (),
        redirects: int = 5,
    ) -> None:
        object.__setattr__(self, "hosts", None if hosts is None else tuple(map(_pattern, _each(hosts, "hosts"))))
        object.__setattr__(self, "networks", tuple(map(_network, _each(networks, "networks"))))
        object.__setattr__(self, "redirects", units.count(redirects, "redirects", 0))


def _each(given: Any, name: str) -> Iterable[Any]:
    if isinstance(given, str | IPv4Network | IPv6Network):  # a network would iterate over its addresses
        return [given]
    if not isinstance(given, Iterable):
        raise TypeError(f"{name} must be text or a list, not {type(given).__name__}")
    return given


def _pattern(given: object) -> str:
    if not isinstance(given, str):
        raise TypeError(f"each of hosts must be text, not {type(given).__name__}")
    pattern = given.lower().removesuffix(".")
    if not pattern.isascii():
        pattern = pattern.encode("idna").decode()
    if not (re.fullmatch(r"[\w.*?!\[\]~-]+", pattern) or address_of(pattern)):
        raise ValueError("each of hosts must be one host with no scheme, port or path, such as *.example.com")
    return pattern


def _network(given: object) -> IPv4Network | IPv6Network:
    if not isinstance(given, str | IPv4Network | IPv6Network | IPv4Address | IPv6Address):
        raise TypeError(f"each of networks must be text or a network, not {type(given).__name__}")
    try:
        return ip_network(given)
    except ValueError as error:
        raise ValueError(f'each of networks must be an address or a network, such as "10.1.0.0/16": {error}') from None


def address_of(host: str) -> IPv4Address | IPv6Address | None:
    """The address that ``host`` spells in any way that a resolver or libcurl would take. None for a name."""
    if ":" in host:
        with suppress(ValueError):
            address = IPv6Address(host.partition("%")[0])
            return address.ipv4_mapped or address
        return None
    numbers = []
    for part in host.lower().removesuffix(".").split("."):
        match = _NUMBER.fullmatch(part)
        if match is None:
            return None
        base = {"hex": 16, "octal": 8, "decimal": 10}[str(match.lastgroup)]
        numbers.append(int(match[str(match.lastgroup)] or "0", base))
    *leading, last = numbers  # the last one fills all the bytes that are left
    room = 4 - len(leading)
    if room < 1 or last >= 256**room or any(number > 255 for number in leading):
        return None
    return IPv4Address(bytes(leading) + last.to_bytes(room))


def is_public(address: IPv4Address | IPv6Address) -> bool:
    """One that a gateway turns into an IPv4 address is no more public than that."""
    if isinstance(address, IPv6Address):
        tail = IPv4Address(address.packed[12:])
        if address in _NAT64:
            return is_public(tail)
        carried = [address.sixtofour, tail if address.packed[8:12] in _ISATAP else None]
        if address not in _GLOBAL_UNICAST or not all(map(is_public, filter(None, carried))):
            return False
    return not any(address in network for network in _NOT_PUBLIC)


def permits_address(allows: Iterable[Allow], text: str) -> bool:
    """May a socket connect to it?"""
    address = address_of(text)
    if address is None:
        return False
    return is_public(address) or all(any(address in network for network in allow.networks) for allow in allows)


def permits_host(allow: Allow, host: str, *, is_direct: bool) -> bool:
    """As far as a URL's host can tell. Without ``is_direct``, a client or a proxy connects, and this is all we see."""
    if "%" in host:  # a zone, or an escape that libcurl would read as another host
        return False
    name = host.lower().removesuffix(".")
    if allow.hosts is not None and not any(fnmatchcase(name, pattern) for pattern in allow.hosts):
        return False
    is_vouched_for = not is_direct and name in (allow.hosts or ())  # as a name would be, by being listed
    return is_vouched_for or address_of(name) is None or permits_address([allow], name)


def check_literal(location: str) -> None:
    """Raise ``NotAllowed`` unless a source or mirror is one HTTP URL."""
    if re.match("https?://", location, re.IGNORECASE | re.ASCII) and not RANGE.search(location):
        with suppress(ValueError):
            HttpUrl(location)
            return
    raise NotAllowed("The source is not allowed: it must be one http or https URL, with no range.")


def require_hosts(allows: Iterable[Allow]) -> None:
    """For when a client or a proxy makes the connections, so that only names can be checked."""
    if any(allow.hosts is None for allow in allows):
        raise ValueError("allow cannot see what address a client or a proxy connects to. Give it Allow(hosts=[...])")


def scope_of(allows: tuple[Allow, ...]) -> str:
    """Marks what is kept of a download, since bytes that came under other rules may be from inside. Empty for none."""
    return " allow:" + hashlib.sha256(repr(allows).encode()).hexdigest()[:32] if allows else ""


def out_of_bounds() -> NotAllowed:
    """One text for every cause, or a stranger could find out which names exist inside."""
    return NotAllowed("The URL is not allowed: it leads to a host that is unknown, or that may not be reached.")
