"""From a URL to one connection through fsspec. All calls block, and only ``interrupt`` may run beside another."""

from __future__ import annotations

import errno
import ftplib
import re
import socket
import ssl
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial
from typing import Any
from urllib.parse import unquote

from ..._core.errors import SourceError, missing_extra
from ..._core.redact import redact
from ..._core.urls import scheme_of
from ..base import Version
from . import logins

_TIMEOUT = 30  # seconds for making a connection, the one step of FTP and SFTP that cannot be interrupted
_TAGS = ("ETag", "etag", "sha", "md5", "md5Hash", "content_hash", "generation")
_TIMES = ("mtime", "modify", "LastModified", "last_modified", "timeModified", "updated", "modification_time")


class Client:
    """Any filesystem. It has at most one file open."""

    def __init__(self) -> None:
        self.fs: Any = None
        self._file: Any = None

    def connect(self, location: Location) -> None:
        self.fs = location.kind(**location.settings)

    def version(self, path: str) -> Version:
        """As it is now, not as a listing remembers it."""
        self.fs.invalidate_cache()
        info = self.fs.info(path)
        if info["type"] == "directory":
            raise IsADirectoryError(errno.EISDIR, "it is a folder")
        time = next((info[key] for key in _TIMES if info.get(key)), None)
        tag = next((str(info[key]) for key in _TAGS if info.get(key)), None)
        if time is None and tag is None:
            with suppress(NotImplementedError):
                time = self.fs.modified(path)
        return _version(info.get("size"), time, tag)

    def entries(self, folder: str) -> list[dict[str, Any]]:
        self.fs.invalidate_cache()
        return list(self.fs.ls(folder, detail=True))

    def identity(self, path: str, info: dict[str, Any]) -> str:
        """The same for a folder and for links to it, where the server tells."""
        return str(info.get("unique", path))

    def open(self, path: str, start: int) -> int:
        """Returns where reading begins, which is 0 if the file cannot be read from ``start``."""
        self._file = self.fs.open(path, "rb")
        if start and not self._file.seekable():
            return 0
        if start:
            self._file.seek(start)
        return start

    def read(self, size: int) -> bytes:
        return bytes(self._file.read(size))

    def finish(self) -> None:
        """Close a file that was read to its end."""
        file = self._file
        self._file = None
        file.close()

    def interrupt(self) -> None:
        """Make the call under way fail, if that can be done. The connection is of no use afterwards."""

    def close(self) -> None:
        """Raises nothing. The filesystem itself is left to fsspec, which shares it."""
        self.interrupt()
        if self._file is not None:
            with suppress(Exception):
                Client.finish(self)


class _OwnConnection(Client):
    """A filesystem that is not shared, and is known before it has connected so that logging in can be interrupted."""

    def _start(self, kind: Any, settings: dict[str, Any], log_in: Callable[[Any], None] | None) -> None:
        """``log_in(fs)`` takes the place of fsspec's own way to connect."""
        if log_in is not None and not hasattr(kind, "_connect"):
            raise ValueError("with this version of fsspec the server cannot be checked; upgrade cleanstop")
        self.fs = kind.__new__(kind)
        if log_in is not None:
            self.fs._connect = partial(log_in, self.fs)
        try:
            self.fs.__init__(**{"timeout": _TIMEOUT} | settings)
        finally:
            vars(self.fs).pop("_connect", None)  # it makes a cycle


class SftpClient(_OwnConnection):
    def connect(self, location: Location) -> None:
        settings: dict[str, Any] = dict(location.settings)
        policy = settings.pop("host_key_policy", None) or "reject"
        known_hosts = settings.pop("known_hosts", None)
        self._start(location.kind, settings, partial(logins.log_in_to_sftp, policy=policy, known_hosts=known_hosts))

    def identity(self, path: str, info: dict[str, Any]) -> str:
        return str(self.fs.ftp.normalize(path or "/"))

    def interrupt(self) -> None:
        with suppress(AttributeError):  # it has not got that far
            _shut_down(self.fs.client.get_transport().sock)

    def close(self) -> None:
        super().close()
        with suppress(Exception):
            self.fs.client.close()


class FtpClient(_OwnConnection):
    """Reads a file in one transfer. fsspec's own file would start and abort one for every block."""

    def connect(self, location: Location) -> None:
        settings: dict[str, Any] = dict(location.settings)
        log_in = partial(logins.log_in_to_ftps, verify=settings.pop("tls_verify", True))
        try:
            self._start(location.kind, settings, log_in if settings.get("tls") else None)
        finally:
            if self.fs is not None:
                vars(self.fs).setdefault("ftp", ftplib.FTP())  # its __del__ needs one

    def version(self, path: str) -> Version:
        ftp = self.fs.ftp
        ftp.voidcmd("TYPE I")
        try:
            size = ftp.size(path)
        except ftplib.error_perm:  # the folder's listing tells why, or does instead
            return super().version(path)
        try:
            return _version(size, ftp.voidcmd(f"MDTM {path}")[4:].strip(), None)
        except ftplib.error_perm:
            return Version(size)

    def entries(self, folder: str) -> list[dict[str, Any]]:
        try:
            self.fs.ftp.cwd(folder)  # LIST would also take a file, or a pattern
        except ftplib.error_perm as error:
            if "denied" in str(error).lower():
                raise
            raise FileNotFoundError(folder) from None
        entries = super().entries(folder)
        if folder not in self.fs.dircache:  # fsspec takes a refusal for an empty folder
            raise PermissionError(errno.EACCES, f"the server did not list {folder}")
        return entries

    def open(self, path: str, start: int) -> int:
        ftp = self.fs.ftp
        ftp.voidcmd("TYPE I")
        try:
            self._file = ftp.transfercmd(f"RETR {path}", start or None)
        except ftplib.error_perm:
            if not start:
                raise
            return self.open(path, 0)
        return start

    def read(self, size: int) -> bytes:
        return bytes(self._file.recv(size))

    def finish(self) -> None:
        if isinstance(self._file, ssl.SSLSocket):
            self._file.unwrap()
        super().finish()
        self.fs.ftp.voidresp()  # says whether all was sent

    def interrupt(self) -> None:
        _shut_down(self._file)
        with suppress(AttributeError):  # it has not got that far
            _shut_down(self.fs.ftp.sock)

    def close(self) -> None:
        super().close()
        with suppress(Exception):
            self.fs.ftp.close()


def client_for(location: Location) -> Client:
    module = location.kind.__module__.removeprefix("fsspec.implementations.")
    return {"ftp": FtpClient, "sftp": SftpClient}.get(module, Client)()


def _shut_down(connection: object) -> None:
    if isinstance(connection, socket.socket) and connection.fileno() != -1:
        with suppress(OSError):
            socket.socket.shutdown(connection, socket.SHUT_RDWR)  # beneath any TLS, which another thread is using
        if sys.platform == "win32":  # there, a shutdown does not wake a thread that waits for the socket
            import ctypes

            ctypes.WinDLL("kernel32").CancelIoEx(ctypes.c_void_p(connection.fileno()), None)


def _version(size: int | None, time: object, tag: str | None) -> Version:
    """With neither a tag nor a time there is no proof, so only a checksum lets it resume."""
    mtime_ns = _nanoseconds(time)
    if tag is None and mtime_ns is not None:
        tag = f"{mtime_ns}-{size}"
    return Version(size, mtime_ns, tag, proof=tag)


def _nanoseconds(time: object) -> int | None:
    with suppress(ValueError, OverflowError, OSError):
        if isinstance(time, str):  # FTP writes 20240131235959
            time = datetime.fromisoformat(re.sub(r"^(\d{8})(?=\d{6})", r"\1T", time))
        if isinstance(time, datetime):
            time = time.replace(tzinfo=time.tzinfo or UTC).timestamp()
        if isinstance(time, int | float):
            return round(time * (1e3 if time > 1e11 else 1e6)) * 1000  # some count milliseconds
    return None


# fsspec would cut a path at these, or drop them, and so read another file. It is shown private characters instead.
_SPECIAL = "?#\t\r\n"
_STAND_INS = "\U0010fff0\U0010fff1\U0010fff2\U0010fff3\U0010fff4"
_HIDE = str.maketrans(_SPECIAL, _STAND_INS)
_RESTORE = str.maketrans(_STAND_INS, _SPECIAL)
_SECRET_NAME = re.compile("pass|secret|token|key|credential", re.IGNORECASE)


def filesystem_class(url: str) -> Any:
    """Raises ``SourceError``, which says what to install."""
    scheme = scheme_of(url)[:40]
    problem = f"{redact(url)} cannot be used: {scheme}:// is not supported"
    try:
        import fsspec
    except ImportError:
        raise SourceError(f"{problem} without fsspec. Check the scheme. {missing_extra('fsspec', 'fsspec')}") from None
    try:
        return fsspec.get_filesystem_class(scheme)
    except ImportError as error:
        raise SourceError(f"{problem} until a package is installed. fsspec says: {error}") from None
    except ValueError:
        raise SourceError(
            f"{problem}. The schemes are http, https, file, s3, gs, az, hf and those of fsspec. Check the spelling, "
            "or install the package that has an fsspec filesystem for it."
        ) from None


def server_of(url: str) -> str:
    """The URL up to its path, with any login."""
    return "/".join(_spelled_out(url).split("/", 3)[:3])


class Location:
    """``settings`` are for ``kind``, the filesystem's class. What the URL says wins over ``store_options``."""

    def __init__(self, url: str, store_options: Mapping[str, Any]) -> None:
        self.kind = filesystem_class(url)
        address = _spelled_out(url).translate(_HIDE)
        try:
            self.path: str = self.kind._strip_protocol(address).translate(_RESTORE)
            from_url = dict(self.kind._get_kwargs_from_urls(address))
        except Exception:  # its text may quote a part of the password
            raise SourceError(
                f"{redact(url)} is not a valid URL. Percent-encode the password, or give it in store_options."
            ) from None
        for name in from_url.keys() & {"username", "password"}:
            from_url[name] = unquote(from_url[name].translate(_RESTORE))
        self.settings = {name: _typed(name, value) for name, value in store_options.items()} | from_url

    def without_secrets(self, text: str) -> str:
        """For what a server or a client says, where a bare password cannot be recognised otherwise."""
        for name, value in self.settings.items():
            if value and isinstance(value, str) and _SECRET_NAME.search(name):
                text = text.replace(value, "***")
        return text


def _spelled_out(url: str) -> str:
    scheme, _, rest = url.partition(":")
    return f"{scheme.lower()}:{rest if rest.startswith('//') else '//' + rest}"  # dbfs:/path


def _typed(name: str, value: object) -> object:
    """The command line gives only text."""
    if not isinstance(value, str):
        return value
    if (name == "port" or name.endswith("timeout")) and value.isdecimal():
        return int(value)
    return value if name in ("username", "password") else {"true": True, "false": False}.get(value.lower(), value)
