"""Whole processes that send to MinIO and fetch from it: ours beside s5cmd, both with default settings."""

from __future__ import annotations

import os
import runpy
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from .bed import Bed, Command, Run, fetch

OURS, S5CMD = "cleanstop[fast]", "s5cmd"
_ROOT = Path(__file__).parents[1]
_FIND = """
CACHE="${CLEANSTOP_CI_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/cleanstop-ci}"
mkdir -p "$CACHE" && source .ci/lib.sh && need_minio && need_s5cmd || exit
printf '%s\\n' "$CLEANSTOP_TEST_MINIO" "$S5CMD"
"""


class Minio:
    """A bucket whose objects are in memory, so that no disk sets the pace."""

    def __init__(self, bed: Bed, bucket: Any, s5cmd: str) -> None:
        self._bed = bed
        settings = bucket.environment() | {"AWS_EC2_METADATA_DISABLED": "true"}
        unset = [f"--unset={name}" for name in os.environ if name.startswith("AWS_")]
        self._env = ["env", *unset, *(f"{name}={value}" for name, value in settings.items())]
        self._s5cmd = [s5cmd, "--log=error", f"--endpoint-url={settings['AWS_ENDPOINT_URL']}"]
        self._url = bucket.url("files/")

    def _run(self, command: Command, expected: Mapping[str, str]) -> Run:
        return self._bed.run([*self._env, *command], self._bed.memory, expected)

    def round_trip(self, name: str, folder: Path, expected: Mapping[str, str]) -> tuple[Run, Run]:
        """Send ``folder`` to an empty prefix and fetch it again, which shows that both were right."""
        if name == OURS:
            send = [sys.executable, "-m", "cleanstop", "upload", "-q", "--engine=fast", folder, self._url]
            back = fetch("--engine=fast", self._url)
        else:
            send = [*self._s5cmd, "cp", f"{folder}/", self._url]
            back = [*self._s5cmd, "cp", f"{self._url}*", "."]
        runs = self._run(send, {}), self._run(back, expected)
        self._run([*self._s5cmd, "rm", f"{self._url}*"], {})
        return runs


@contextmanager
def minio(bed: Bed) -> Iterator[Minio]:
    """The test beds' copies of MinIO and s5cmd, which are fetched if they are missing."""
    server, s5cmd = subprocess.check_output(["bash", "-c", _FIND], cwd=_ROOT, text=True).splitlines()
    os.environ["CLEANSTOP_TEST_MINIO"] = server
    servers = runpy.run_path(str(_ROOT / "tests/support/cloud_servers.py"))
    with tempfile.TemporaryDirectory(dir=bed.memory.parent) as folder, servers["minio"](Path(folder)) as port:
        bucket = servers["Bucket"](port, "bench")
        bucket.call("PUT")
        yield Minio(bed, bucket, s5cmd)


@contextmanager
def _files(bed: Bed, count: int, size: int) -> Iterator[tuple[Path, dict[str, str]]]:
    """A folder, and the SHA-256 of each file in it."""
    folder = f"bucket-{count}-{size}"
    names = [f"{number}.bin" for number in range(count)]
    for name in names:
        bed.serve(f"{folder}/{name}", size)
    yield bed.root / "www" / folder, {name: bed.sha256.pop(f"{folder}/{name}") for name in names}
    shutil.rmtree(bed.root / "www" / folder)


def race(bed: Bed, store: Minio, count: int, size: int) -> tuple[dict[str, Run], dict[str, Run]]:
    """Each one's best run up, and its best run down."""
    with _files(bed, count, size) as files:
        rounds = [{name: store.round_trip(name, *files) for name in (OURS, S5CMD)} for _ in range(min(bed.rounds, 2))]
    up, down = ({name: min(runs[name][way] for runs in rounds) for name in (OURS, S5CMD)} for way in (0, 1))
    return up, down


def ours(bed: Bed, store: Minio, count: int, size: int) -> tuple[Run, Run]:
    with _files(bed, count, size) as files:
        return store.round_trip(OURS, *files)
