"""A real SFTP server."""

import os
import socket
import threading
from contextlib import suppress

import pytest
from support.remote_folders import PASSWORD, QUOTED_PASSWORD, RemoteFolderTests, new_server

paramiko = pytest.importorskip("paramiko", reason="testbed: .ci/bed-services.sh installs paramiko")


class Login(paramiko.ServerInterface):
    def check_auth_password(self, username, password):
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
    def server(self, tmp_path):
        server, key, transports = new_server(tmp_path / "served"), paramiko.ECDSAKey.generate(), []

        def serve():
            while not server.release.is_set():
                with suppress(TimeoutError):
                    connection, _ = listener.accept()
                    transports.append(transport := paramiko.Transport(connection))
                    transport.add_server_key(key)
                    transport.set_subsystem_handler("sftp", paramiko.SFTPServer, Files, server, connection)
                    transport.start_server(threading.Event(), Login())

        with socket.create_server(("127.0.0.1", 0)) as listener:
            listener.settimeout(0.01)
            server.url = f"sftp://me:{QUOTED_PASSWORD}@127.0.0.1:{listener.getsockname()[1]}/"
            (thread := threading.Thread(target=serve)).start()
            yield server
            server.release.set()
            thread.join()
        for transport in transports:
            transport.close()
            transport.join()
