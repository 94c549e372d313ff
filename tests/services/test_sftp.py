"""A real SFTP server."""

import os
import socket
import threading
from contextlib import suppress

import pytest
from support.remote_folders import PASSWORD, QUOTED_PASSWORD, RemoteFolderTests, new_server

from cleanstop import SourceError, download

paramiko = pytest.importorskip("paramiko", reason="testbed: .ci/bed-services.sh installs paramiko")


class Login(paramiko.ServerInterface):
    def __init__(self, heard):
        self._heard = heard

    def check_auth_password(self, username, password):
        self._heard.append(password)
        return paramiko.AUTH_SUCCESSFUL if (username, password) == ("me", PASSWORD) else paramiko.AUTH_FAILED

    def check_channel_request(self, kind, number):
        return paramiko.OPEN_SUCCEEDED


class Handle(paramiko.SFTPHandle):
    is_new = True

    def read(self, offset, length):
        if self.is_new:
            self.is_new = False
            self.server.offsets.append(offset)
        try:
            self.server.on_read(offset)
        except ConnectionResetError:
            self.connection.shutdown(socket.SHUT_RDWR)
        return super().read(offset, length)


class Files(paramiko.SFTPServerInterface):
    def __init__(self, login, server, connection):
        self._server, self._connection, self._root = server, connection, str(server.folder)

    def canonicalize(self, path):
        return os.path.realpath(self._root + path).removeprefix(self._root) or "/"

    def stat(self, path):
        try:
            return paramiko.SFTPAttributes.from_stat(os.stat(self._root + path))
        except OSError as error:
            return paramiko.SFTPServer.convert_errno(error.errno)

    def list_folder(self, path):
        try:
            entries = list(os.scandir(self._root + path))
        except OSError as error:
            return paramiko.SFTPServer.convert_errno(error.errno)
        return [paramiko.SFTPAttributes.from_stat(os.lstat(entry), entry.name) for entry in entries]

    def open(self, path, flags, attributes):
        handle = Handle(flags)
        handle.server, handle.connection = self._server, self._connection
        handle.readfile = open(self._root + path, "rb", buffering=0)  # noqa: SIM115
        return handle


class TestSftp(RemoteFolderTests):
    options = {"allow_agent": False, "look_for_keys": "false"}  # noqa: RUF012

    @pytest.fixture
    def server(self, tmp_path, monkeypatch):
        server, key, transports = new_server(tmp_path / "served"), paramiko.ECDSAKey.generate(), []

        def serve():
            while not server.release.is_set():
                with suppress(TimeoutError):
                    connection, _ = listener.accept()
                    transports.append(transport := paramiko.Transport(connection))
                    transport.add_server_key(key)
                    transport.set_subsystem_handler("sftp", paramiko.SFTPServer, Files, server, connection)
                    transport.start_server(threading.Event(), Login(server.passwords))

        with socket.create_server(("127.0.0.1", 0)) as listener:
            listener.settimeout(0.01)
            server.url = f"sftp://me:{QUOTED_PASSWORD}@127.0.0.1:{listener.getsockname()[1]}/"
            server.passwords, server.known_hosts = [], tmp_path / ".ssh" / "known_hosts"
            server.entry = f"[127.0.0.1]:{listener.getsockname()[1]} {key.get_name()} {key.get_base64()}\n"
            server.known_hosts.parent.mkdir()
            server.known_hosts.write_text(f"@cert-authority * ssh-rsa AAAA\n{server.entry}")
            monkeypatch.setenv("HOME", str(tmp_path))
            (thread := threading.Thread(target=serve)).start()
            yield server
            server.release.set()
            thread.join()
        for transport in transports:
            transport.close()
            transport.join()

    @pytest.mark.parametrize("key", ["unknown", "changed", "revoked"])
    async def test_a_host_that_is_not_known_gets_no_password(self, server, via, tmp_path, key):
        changed = f"{server.entry.rpartition(' ')[0]} {paramiko.ECDSAKey.generate().get_base64()}"
        lines = {"unknown": "", "changed": changed, "revoked": f"{server.entry}@revoked {server.entry}"}
        server.known_hosts.write_text(lines[key])
        with pytest.raises(SourceError, match=r"has not proved who it is.*known_hosts"):
            await download(server.url + "big.bin", tmp_path / "out", **via)
        assert not server.passwords
        via["store_options"] = self.options | {"host_key_policy": "auto_add"}
        await download(server.url + "big.bin", tmp_path / "out", **via)
