"""Log in to an FTPS or SFTP server only once it has proved who it is. fsspec would take any certificate or key."""

from __future__ import annotations

import ftplib
import os
import socket
import ssl
from contextlib import suppress
from typing import Any

from ..http import environment

_KNOWN_HOSTS = ("/etc/ssh/ssh_known_hosts", "~/.ssh/known_hosts")


class _ImplicitTls(ftplib.FTP_TLS):
    """For a server that speaks TLS from the first byte."""

    def getresp(self) -> str:
        if isinstance(self.sock, socket.socket) and not isinstance(self.sock, ssl.SSLSocket):  # before the greeting
            if self.file is not None:
                self.file.close()
            self.sock = self.context.wrap_socket(self.sock, server_hostname=self.host)
            self.file = self.sock.makefile("r", encoding=self.encoding)
        return super().getresp()


def log_in_to_ftps(fs: Any, verify: object) -> None:
    """As fsspec has it, ``fs.tls`` is True for ``AUTH TLS``, and a protocol's name for implicit TLS."""
    if not isinstance(verify, bool):
        raise ValueError("tls_verify must be true or false")
    is_implicit = isinstance(fs.tls, str)
    if is_implicit and not fs.tls.startswith(("tls", "ssl")):
        raise ValueError('tls must be true, false, or "tls" for implicit TLS')
    context = environment.authorities().tls_context()
    if not verify:
        context.check_hostname = False
        context.verify_mode = ssl.CERT_NONE
    kind = _ImplicitTls if is_implicit else ftplib.FTP_TLS
    fs.ftp = kind(context=context, timeout=fs.timeout, encoding=fs.encoding)
    fs.ftp.connect(fs.host, fs.port)
    fs.ftp.login(*fs.cred)
    fs.ftp.prot_p()  # data connections get the same context, and so the same check


def log_in_to_sftp(fs: Any, policy: Any, known_hosts: str | None) -> None:
    """``policy`` is for a host whose key is not known: one of paramiko's, or fsspec's name for it."""
    import paramiko

    named = {"reject": paramiko.RejectPolicy, "auto_add": paramiko.AutoAddPolicy, "warning": paramiko.WarningPolicy}
    if isinstance(policy, str) and policy not in named:
        raise ValueError(f"host_key_policy must be one of {', '.join(named)}, or a paramiko policy")
    policy = named[policy] if isinstance(policy, str) else policy
    policy = policy() if isinstance(policy, type) else policy
    fs.client = paramiko.SSHClient()
    fs.client.set_missing_host_key_policy(policy)
    if not isinstance(policy, paramiko.AutoAddPolicy | paramiko.WarningPolicy):
        _load_host_keys(fs.client.get_host_keys(), known_hosts)
    fs.client.connect(fs.host, **fs.ssh_kwargs)
    fs.ftp = fs.client.open_sftp()


def _load_host_keys(keys: Any, known_hosts: str | None) -> None:
    """paramiko's own loader gives up at a line with a marker, such as ``@cert-authority``."""
    from paramiko.hostkeys import HostKeyEntry

    lines: list[list[str]] = []
    for path in map(os.path.expanduser, [known_hosts] if known_hosts else _KNOWN_HOSTS):
        if os.path.isfile(path):
            with open(path, encoding="utf-8", errors="replace") as file:
                lines += [fields for line in file if len(fields := line.split()) >= 3]
        elif known_hosts:
            raise ValueError(f"known_hosts is {path}, which is not a file")
    revoked = {field for fields in lines if fields[0] == "@revoked" for field in fields[3:4]}
    for fields in lines:
        if fields[0].startswith(("#", "@")) or fields[2] in revoked:
            continue
        with suppress(Exception):  # a damaged line, or a kind of key that paramiko lacks, vouches for nobody
            entry = HostKeyEntry.from_line(" ".join(fields[:3]))
            for name in entry.hostnames:
                keys.add(name, entry.key.get_name(), entry.key)


def way_out(error: Exception) -> str | None:
    """What to do, if ``error`` says that a server has not proved who it is."""
    if isinstance(error, ssl.SSLCertVerificationError):
        return "Name its authority in SSL_CERT_FILE, or turn the check off with tls_verify=false in store_options."
    if type(error).__name__ == "BadHostKeyException" or str(error).endswith("not found in known_hosts"):
        return (
            "Check the host's key and put it in ~/.ssh/known_hosts, as logging in once with ssh does, "
            "or turn the check off with host_key_policy=auto_add in store_options."
        )
    return None
