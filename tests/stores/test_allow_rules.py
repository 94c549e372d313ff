"""The rules alone. Nothing here opens a connection."""

import dataclasses
import pickle
from ipaddress import IPv4Address, ip_address, ip_network

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cleanstop import Allow, NotAllowed
from cleanstop._stores.allow import address_of, check_literal, permits_address, permits_host

INSIDE = [
    *("0.0.0.0", "0.1.2.3", "10.0.0.1", "100.64.0.0", "100.127.255.255", "127.0.0.1", "168.63.129.16"),
    *("169.254.169.254", "172.16.0.0", "172.31.255.255", "192.0.0.192", "192.0.2.1", "192.88.99.1", "192.168.1.1"),
    *("198.19.255.255", "198.51.100.1", "203.0.113.1", "224.0.0.1", "239.1.1.1", "240.0.0.1", "255.255.255.255"),
]
OUTSIDE = ["1.1.1.1", "9.255.255.255", "11.0.0.0", "100.63.255.255", "100.128.0.0", "172.32.0.0", "223.255.255.255"]


def spellings(text):
    address = IPv4Address(text)
    a, b, c, d = address.packed
    number = int(address)
    groups = f"{number >> 16:x}:{number & 0xFFFF:x}"
    return [
        *(text, f"{text}.", str(number), hex(number), f"0X{number:016X}", f"0{number:o}"),
        *(f"0{a:o}.0{b:o}.0{c:o}.0{d:o}", f"{a:#x}.{b}.0{c:o}.{d:#x}", f"{a}.{number & 0xFFFFFF}"),
        *(f"{a}.{b}.{number & 0xFFFF}", f"::ffff:{text}", f"0:0:0:0:0:FFFF:{groups}"),
        *(f"64:ff9b::{text}", f"2002:{groups}::1", f"2600::5efe:{text}", f"2600::200:5efe:{text}"),
    ]


@pytest.mark.parametrize("address", INSIDE + OUTSIDE)
def test_every_spelling_of_an_address_gets_its_verdict(address):
    for host in spellings(address):
        assert permits_address([Allow()], host) is (address in OUTSIDE), host
        assert permits_host(Allow(), host, is_direct=True) is (address in OUTSIDE), host


@given(st.ip_addresses(v=4))
def test_spellings_are_read_as_the_same_address(address):
    assert {address_of(host) for host in spellings(str(address))[:12]} == {address}


@pytest.mark.parametrize(
    "host",
    [
        *("::", "::1", "::1.1.1.1", "::ffff:0:1.1.1.1", "64:ff9b:1::1.1.1.1", "100::1", "2001::1", "2001:db8::1"),
        *("3fff::1", "5f00::1", "fc00::1", "fd00:ec2::254", "fe80::1", "fe80::1%eth0", "fec0::1", "ff0e::1"),
        *("2600::1%25eth0", "%31%32%37.0.0.1", "a%2eexample.com"),
    ],
)
def test_hosts_that_are_never_public(host):
    assert not permits_host(Allow(), host, is_direct=True)


@pytest.mark.parametrize("text", ["", "a.com", "1.2.3.4.5", "256.1.1.1", "1.1.65536", "08.1.1.1", "9" * 5000, "::g"])
def test_no_socket_may_connect_to_what_is_no_address(text):
    assert not permits_address([Allow(networks=["0.0.0.0/0", "::/0"])], text)


def test_networks_add_to_the_public_addresses_and_all_allows_must_agree():
    wide, narrow = Allow(networks=["10.0.0.0/8", "fd00::/8"]), Allow(networks=ip_network("10.1.0.0/16"))
    assert all(permits_address([wide], each) for each in ["10.2.0.1", "::ffff:10.2.0.1", "fd00::1", "2600::1"])
    assert not permits_address([wide], "64:ff9b::10.2.0.1")  # the gateway's network, not ours
    assert not permits_address([Allow(networks="::/0")], "::ffff:10.2.0.1")
    assert permits_address([wide, narrow], "10.1.0.1")
    assert not permits_address([wide, narrow], "10.2.0.1")


def test_hosts_match_whole_names():
    allow = Allow(hosts=["*.Example.com", "bücher.example"])
    hosts = ["a.example.com", "a.b.example.com.", "xn--bcher-kva.example", "example.com", "a.example.com.evil.test"]
    assert [permits_host(allow, host, is_direct=True) for host in hosts] == [True, True, True, False, False]
    assert not permits_host(Allow(hosts=[]), "example.com", is_direct=True)


def test_behind_a_proxy_only_its_own_entry_vouches_for_a_private_address():
    assert permits_host(Allow(hosts="10.0.0.1"), "10.0.0.1", is_direct=False)
    assert not permits_host(Allow(hosts="10.0.0.1"), "10.0.0.1", is_direct=True)
    assert not permits_host(Allow(hosts="*"), "10.0.0.1", is_direct=False)


@pytest.mark.parametrize(
    "location",
    [
        *("/etc/passwd", "a.csv", "*.csv", "file:///a", "s3://b/k", "hf://a/b", "ftp://h/a", "//h/a", " http://h/a"),
        *("http:/h/a", "http://", "http://h:0/", "http://[/", "http://h/{1..9}", "stream:a", "http\u017f://h/a"),
    ],
)
def test_what_is_not_one_http_url_is_refused(location):
    with pytest.raises(NotAllowed):
        check_literal(location)


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"hosts": "https://example.com"}, ValueError),
        ({"hosts": "example.com:80"}, ValueError),
        ({"hosts": [1]}, TypeError),
        ({"hosts": 1}, TypeError),
        ({"networks": "10.0.0.1/8"}, ValueError),
        ({"networks": "example.com"}, ValueError),
        ({"networks": [1]}, TypeError),
        ({"redirects": -1}, ValueError),
        ({"redirects": "5"}, TypeError),
    ],
)
def test_bad_arguments_are_named(options, error):
    with pytest.raises(error, match=next(iter(options))):
        Allow(**options)


def test_an_allow_is_a_value():
    allow = Allow(iter(["a.com"]), [ip_address("10.0.0.1")], 1)
    assert {allow} == {pickle.loads(pickle.dumps(allow)), Allow("A.com", "10.0.0.1/32", 1)}
    with pytest.raises(dataclasses.FrozenInstanceError):
        allow.hosts = None
