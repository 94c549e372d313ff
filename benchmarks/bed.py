"""What the speed benchmarks run on: nginx over TLS on loopback, its files, and a tmpfs to write to."""

from __future__ import annotations

import hashlib
import os
import random
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import trustme

MIB = 1 << 20
GIB = 1 << 30
SMALL_FILES, SMALL_SIZE = 2000, 16 << 10
ROUNDS = int(os.environ.get("ROUNDS", "3"))

_CONFIG = """
daemon off; master_process off; pid {root}/nginx.pid; error_log {root}/nginx.log;
events {{ worker_connections 1024; }}
http {{
    access_log off; keepalive_requests 1000000; default_type application/octet-stream;
    client_body_temp_path {root}; proxy_temp_path {root}; fastcgi_temp_path {root};
    uwsgi_temp_path {root}; scgi_temp_path {root};
    server {{
        listen 127.0.0.1:{port} ssl; ssl_protocols TLSv1.3;
        ssl_certificate {root}/server.pem; ssl_certificate_key {root}/server.pem;
        root {root}/www;
        location /capped/ {{ alias {root}/www/; limit_rate 20000000; }}
        location ~ ^/copies/[^/]+/(.*)$ {{ alias {root}/www/$1; }}
    }}
}}
"""


@dataclass
class Run:
    seconds: float
    peak_bytes: int


class Bed:
    """``/capped/NAME`` is NAME at 20 MB/s a connection, and ``/copies/ANY/NAME`` is NAME again."""

    def __init__(self, root: Path, memory: Path, port: int) -> None:
        self.root, self.memory, self.disk = root, memory / "out", root / "out"
        self.base = f"https://127.0.0.1:{port}/"
        self.ca = str(root / "ca.pem")
        self.sha256: dict[str, str] = {}

    def serve(self, name: str, size: int, *, sparse: bool = False) -> str:
        """Make the file, once, and give its URL."""
        if name not in self.sha256:
            path, rng = self.root / "www" / name, random.Random(name)
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("wb") as file:
                for start in range(0, 0 if sparse else size, MIB):
                    file.write(rng.randbytes(min(MIB, size - start)))
                file.truncate(size)
            self.sha256[name] = digest(path)
        return self.base + name

    def listing(self, lines: Sequence[str]) -> str:
        (path := self.root / "list.txt").write_text("".join(f"{line}\n" for line in lines))
        return str(path)

    def run(self, command: Sequence[object], out: Path, expected: Mapping[str, str]) -> Run:
        """Time a whole process, then check that ``out`` holds the ``expected`` SHA-256s and nothing else."""
        out.mkdir()
        os.sync()
        environment = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
        environment |= {"SSL_CERT_FILE": self.ca, "SSL_CERT_DIR": ""}
        environment.pop("PYTHONDONTWRITEBYTECODE", None)  # installed packages come compiled
        timed = [sys.executable, "-S", Path(__file__).with_name("stopwatch.py"), *command]
        done = subprocess.run(list(map(str, timed)), cwd=out, env=environment, stdout=subprocess.PIPE, check=True)
        found = {path.relative_to(out).as_posix(): digest(path) for path in out.rglob("*") if path.is_file()}
        shutil.rmtree(out)
        if found != expected:
            raise AssertionError(f"wrong output from {command}")
        seconds, peak = done.stdout.split()[-2:]
        return Run(float(seconds), int(peak))


def digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def best_of(contenders: Mapping[str, Callable[[], float]], rounds: int = ROUNDS) -> dict[str, float]:
    """Each one's lowest figure. They take turns, so that a slow spell of the machine hits them all."""
    figures: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, measure in contenders.items():
            figures[name].append(measure())
    return {name: min(values) for name, values in figures.items()}


@contextmanager
def running() -> Iterator[Bed]:
    if missing := [name for name in ("nginx", "curl", "aria2c", "openssl") if not shutil.which(name)]:
        raise SystemExit(f"{', '.join(missing)} not found. On Debian: apt-get install nginx-light curl aria2 openssl")
    # /tmp may be in memory, and the files to serve and the "real disk" should not be.
    with tempfile.TemporaryDirectory(dir="/var/tmp") as disk, tempfile.TemporaryDirectory(dir="/dev/shm") as memory:
        root, authority = Path(disk), trustme.CA()
        authority.cert_pem.write_to_path(root / "ca.pem")
        authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(root / "server.pem")
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        (root / "nginx.conf").write_text(_CONFIG.format(root=root, port=port))
        with subprocess.Popen(["nginx", "-e", root / "nginx.log", "-c", root / "nginx.conf"]) as nginx:
            try:
                while not (root / "nginx.pid").exists():
                    if nginx.poll() is not None:
                        raise SystemExit((root / "nginx.log").read_text())
                    time.sleep(0.01)
                yield Bed(root, Path(memory), port)
            finally:
                nginx.terminate()
