import glob
import os
import shutil
import socket
import subprocess
import tempfile
import time

import pytest
from support.cloud_servers import Bucket, minio
from support.pipelines import Folder


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class Postgres:
    def __init__(self, programs, folder):
        self._programs, self._folder = programs, folder
        self._as_user = {"user": "nobody"} if os.getuid() == 0 else {}  # it refuses to run as root
        if self._as_user:
            shutil.chown(folder, "nobody")
        self.port = free_port()
        self.url = f"postgresql://tester@127.0.0.1:{self.port}/postgres"
        self._run("initdb", "--username=tester", "--auth=trust", "--no-sync")
        with open(f"{folder}/postgresql.conf", "a") as settings:
            print(f"listen_addresses='127.0.0.1'\nport={self.port}\nunix_socket_directories=''", file=settings)
            print("fsync=off\ndeadlock_timeout=100ms\nmax_connections=40", file=settings)

    def _run(self, program, *arguments):
        command = [f"{self._programs}/{program}", "--pgdata", self._folder, *arguments]
        subprocess.run(command, cwd="/", check=True, stdout=subprocess.DEVNULL, **self._as_user)

    def start(self):
        self._run("pg_ctl", "--wait", "--log", f"{self._folder}/log", "start")

    def stop(self, mode="fast"):
        self._run("pg_ctl", "--wait", "--mode", mode, "stop")


@pytest.fixture(scope="session")
def postgres():
    programs = glob.glob("/usr/lib/postgresql/*/bin/initdb") or [shutil.which("initdb")]
    if programs[-1] is None:
        pytest.skip("testbed: PostgreSQL is not installed; .ci/bed-services.sh installs it")
    with tempfile.TemporaryDirectory() as folder:
        server = Postgres(os.path.dirname(programs[-1]), folder)
        server.start()
        yield server
        server.stop("immediate")


class Redis:
    """A redis-server that keeps nothing on disk, so that ``stop()`` and ``start()`` empty it."""

    def __init__(self, folder):
        self._folder, self.process = folder, None
        self.port = free_port()
        self.url = f"redis://127.0.0.1:{self.port}/0"

    def start(self, *options):
        command = ["redis-server", "--bind", "127.0.0.1", "--port", str(self.port), "--save", "", *options]
        self.process = subprocess.Popen(command, cwd=self._folder, stdout=subprocess.DEVNULL)
        while self.process.poll() is None:
            try:
                with socket.create_connection(("127.0.0.1", self.port)) as probe:
                    probe.sendall(b"PING\r\n")
                    if not probe.recv(100).startswith(b"-LOADING"):
                        return
            except ConnectionError:
                time.sleep(0.005)
        raise RuntimeError(f"redis-server ended with status {self.process.returncode}")

    def stop(self):
        self.process.kill()
        self.process.wait()


@pytest.fixture
def redis_server(tmp_path):
    if shutil.which("redis-server") is None:
        pytest.skip("testbed: redis-server is not installed; .ci/bed-services.sh installs it")
    server = Redis(tmp_path)
    server.start()
    yield server
    server.stop()


@pytest.fixture(scope="session")
def bucket(tmp_path_factory):
    with minio(tmp_path_factory.mktemp("minio")) as port:
        yield Bucket(port, "ready")


@pytest.fixture(params=["disk", "s3"])
def store(request, tmp_path):
    """Where a pipeline writes."""
    return Folder(tmp_path) if request.param == "disk" else request.getfixturevalue("bucket")
