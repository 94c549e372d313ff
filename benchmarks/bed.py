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
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import trustme

MIB = 1 << 20
ROUNDS = int(os.environ.get("ROUNDS", "3"))

Command = Sequence[object]

_CONFIG = """
daemon off; master_process off; pid {root}/nginx.pid; error_log {root}/nginx.log;
events {{ worker_connections 1024; }}
http {{
    access_log off; keepalive_requests 1000000; default_type application/octet-stream;
    client_body_temp_path {root}; proxy_temp_path {root}; fastcgi_temp_path {root};
    uwsgi_temp_path {root}; scgi_temp_path {root};
    server {{
        listen 127.0.0.1:{plain_port};
        listen 127.0.0.1:{port} ssl; ssl_protocols TLSv1.3;
        ssl_certificate {root}/server.pem; ssl_certificate_key {root}/server.pem;
        root {root}/www;
        location ~ "^/hub/.*/resolve/([0-9a-f]{{40}})/.*-([0-9a-f]+)$" {{
            add_header X-Repo-Commit $1; add_header X-Linked-Etag $2; sendfile on;
        }}
        location /capped/ {{ alias {root}/www/; limit_rate 20000000; }}
        location ~ ^/copies/[^/]+/(.*)$ {{ alias {root}/www/$1; }}
    }}
}}
"""


@dataclass(order=True)
class Run:
    seconds: float
    peak_bytes: int


class Bed:
    """``/capped/NAME`` is NAME at 20 MB/s a connection, and ``/copies/ANY/NAME`` is NAME again."""

    def __init__(self, root: Path, memory: Path, port: int, plain_port: int, rounds: int, shrink: int) -> None:
        self.rounds, self._shrink = rounds, shrink
        self.output = memory / "stdout"
        self.root, self.memory, self.disk = root, memory / "out", root / "out"
        self.base = f"https://127.0.0.1:{port}/"
        self.base_without_tls = f"http://127.0.0.1:{plain_port}/"
        self.ca = str(root / "ca.pem")
        self.sha256: dict[str, str] = {}

    def scaled(self, amount: int) -> int:
        """``amount``, or less of it in a trial."""
        return max(2, amount // self._shrink)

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

    def listing(self, lines: Sequence[str], name: str = "list.txt") -> str:
        (path := self.root / name).write_text("".join(f"{line}\n" for line in lines))
        return str(path)

    def run(
        self,
        command: Command,
        out: Path,
        expected: Mapping[str, str],
        *,
        keep: bool = False,
        within: Path | None = None,
    ) -> Run:
        """Time a whole process, then check that ``out`` holds the ``expected`` SHA-256s and nothing else.

        With ``keep``, the files stay there for the next run. With ``within``, only that folder of ``out`` is checked.
        """
        out.mkdir(exist_ok=True)
        os.sync()
        environment = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
        environment |= {"SSL_CERT_FILE": self.ca, "SSL_CERT_DIR": ""}
        environment.pop("PYTHONDONTWRITEBYTECODE", None)  # installed packages come compiled
        timed = [sys.executable, "-S", Path(__file__).with_name("stopwatch.py"), *command]
        with self.output.open("wb") as output:  # not a pipe, whose reader would compete for the processor
            subprocess.run(list(map(str, timed)), cwd=out, env=environment, stdout=output, check=True)
        top = within or out
        found = {path.relative_to(top).as_posix(): digest(path) for path in top.rglob("*") if path.is_file()}
        if not keep:
            shutil.rmtree(out)
        if found != expected:
            raise AssertionError(f"wrong output from {command}")
        seconds, peak = self.output.read_bytes()[-200:].split()[-2:]
        return Run(float(seconds), int(peak))

    def race(
        self, commands: Mapping[str, Command], out: Path, expected: Mapping[str, str], once: Collection[str] = ()
    ) -> dict[str, float]:
        """Each command's best seconds. Those in ``once`` are long enough to be steady, and run one time."""

        def seconds(command: Command) -> float:
            return self.run(command, out, expected).seconds

        return best_of({name: partial(seconds, command) for name, command in commands.items()}, self.rounds, once)


def fetch(*arguments: object) -> Command:
    return [sys.executable, "-m", "cleanstop", "fetch", "-q", *arguments]


def require(*programs: str) -> None:
    if missing := [name for name in programs if not shutil.which(name)]:
        packages = "nginx-light curl aria2 openssl unzip"
        raise SystemExit(f"{', '.join(missing)} not found. On Debian: apt-get install {packages}")


def digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def best_of(contenders: Mapping[str, Callable[[], float]], rounds: int, once: Collection[str] = ()) -> dict[str, float]:
    """Each one's lowest figure. They take turns, so that a slow spell of the machine hits them all."""
    figures: dict[str, list[float]] = {name: [] for name in contenders}
    for turn in range(rounds):
        for name, measure in contenders.items():
            if turn == 0 or name not in once:
                figures[name].append(measure())
    return {name: min(values) for name, values in figures.items()}


@contextmanager
def running(rounds: int = ROUNDS, shrink: int = 1) -> Iterator[Bed]:
    require("nginx")
    # /tmp may be in memory, and the files to serve and the "real disk" should not be.
    with tempfile.TemporaryDirectory(dir="/var/tmp") as disk, tempfile.TemporaryDirectory(dir="/dev/shm") as memory:
        root, authority = Path(disk), trustme.CA()
        authority.cert_pem.write_to_path(root / "ca.pem")
        authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(root / "server.pem")
        with socket.create_server(("127.0.0.1", 0)) as probe, socket.create_server(("127.0.0.1", 0)) as other:
            port, plain_port = probe.getsockname()[1], other.getsockname()[1]
        (root / "nginx.conf").write_text(_CONFIG.format(root=root, port=port, plain_port=plain_port))
        with subprocess.Popen(["nginx", "-e", root / "nginx.log", "-c", root / "nginx.conf"]) as nginx:
            try:
                while not (root / "nginx.pid").exists():
                    if nginx.poll() is not None:
                        raise SystemExit((root / "nginx.log").read_text())
                    time.sleep(0.01)
                yield Bed(root, Path(memory), port, plain_port, rounds, shrink)
            finally:
                nginx.terminate()
