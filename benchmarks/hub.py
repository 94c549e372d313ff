"""``snapshot_download`` beside huggingface_hub's, as whole processes, from nginx dressed as the Hub.

There is no TLS, with which nginx would take much of the processor. Neither client uses Xet, and only ours hashes.
"""

from __future__ import annotations

import hashlib
import json
import random
import sys
from functools import partial

from .bed import MIB, Bed, best_of
from .transfers import CORE, FAST

THEIRS = "huggingface_hub"
_COMMIT = "c0" * 20
_IN_LFS = 10 * MIB
_OURS = (
    "import sys; from cleanstop.sync import snapshot_download as get; "
    "get(sys.argv[1], cache_dir='cache', endpoint=sys.argv[2], token=False, engine=sys.argv[3])"
)
_THEIRS = (
    "import sys; from huggingface_hub import snapshot_download as get; "
    "get(sys.argv[1], cache_dir='cache', endpoint=sys.argv[2], token=False)"
)
_SETTINGS = ("HF_HUB_DISABLE_XET=1", "HF_HUB_DISABLE_PROGRESS_BARS=1", "HF_HUB_DISABLE_TELEMETRY=1", "HF_HUB_OFFLINE=0")


def _publish(bed: Bed, repo: str, count: int, size: int) -> dict[str, str]:
    """Lay a repository out as static files, and give each file's SHA-256.

    Each name ends in its blob's, from which nginx makes the ``X-Linked-Etag``.
    """
    site, rng = bed.root / "www" / "hub", random.Random(repo)
    files, api = site / repo / "resolve" / _COMMIT, site / "api" / "models" / repo
    for folder in (files, api / "tree", api / "revision"):
        folder.mkdir(parents=True)
    entries, digests = [], {}
    for number in range(count):
        content = (rng.randbytes(min(size, MIB)) * (size // MIB + 1))[:size]
        sha256 = hashlib.sha256(content).hexdigest()
        oid = "0" * 40 if size >= _IN_LFS else hashlib.sha1(b"blob %d\0" % size + content).hexdigest()
        entry = {"type": "file", "size": size, "oid": oid}
        if size >= _IN_LFS:
            entry["lfs"] = {"oid": sha256, "size": size, "pointerSize": 130}
        name = f"{number}-{sha256 if size >= _IN_LFS else oid}"
        (files / name).write_bytes(content)
        entries.append(entry | {"path": name})
        digests[name] = sha256
    (api / "tree" / _COMMIT).write_text(json.dumps(entries))
    (api / "revision" / "main").write_text(json.dumps({"id": repo, "sha": _COMMIT}))
    return digests


def _race(bed: Bed, repo: str, count: int, size: int) -> dict[str, float]:
    expected = _publish(bed, repo, count, size)
    snapshot = bed.memory / "cache" / f"models--{repo.replace('/', '--')}" / "snapshots" / _COMMIT

    def seconds(script: str, *more: str) -> float:
        home = f"HF_HOME={bed.memory / 'home'}"
        command = ["env", *_SETTINGS, home, sys.executable, "-c", script, repo, f"{bed.base_without_tls}hub", *more]
        return bed.run(command, bed.memory, expected, within=snapshot).seconds

    contenders = {FAST: partial(seconds, _OURS, "fast"), CORE: partial(seconds, _OURS, "httpx")}
    return best_of(contenders | {THEIRS: partial(seconds, _THEIRS)}, min(bed.rounds, 2))


def small_files(bed: Bed) -> dict[str, float]:
    return _race(bed, "bench/small", bed.scaled(600), 16 << 10)


def large_files(bed: Bed) -> dict[str, float]:
    return _race(bed, "bench/large", 4, bed.scaled(128 * MIB))
