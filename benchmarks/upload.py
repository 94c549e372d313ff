"""Whole processes that upload one large file to SeaweedFS: ours beside boto3 and rclone."""

from __future__ import annotations

import hashlib
import json
import os
import runpy
import subprocess
import sys
from pathlib import Path

from .bed import GIB, Bed, Command, Run, require

_ROOT = Path(__file__).parents[1]
_OURS = """
import json, sys
from cleanstop import sync
sync.upload(sys.argv[1], "s3://bench/large.bin", store_options=json.loads(sys.argv[2]))
"""
_BOTO3 = """
import boto3, json, sys
given = json.loads(sys.argv[2])
boto3.client(
    "s3", given["region"], endpoint_url=given["endpoint"],
    aws_access_key_id=given["access_key_id"], aws_secret_access_key=given["secret_access_key"],
).upload_file(sys.argv[1], "bench", "large.bin")
"""


def _find_seaweedfs() -> None:
    """Unless the environment names one, use the test beds' copy, which is fetched if it is missing."""
    if not os.environ.get("CLEANSTOP_TEST_WEED"):
        script = """
            CACHE="${CLEANSTOP_CI_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/cleanstop-ci}"
            source .ci/lib.sh && need_seaweedfs && printf %s "$CLEANSTOP_TEST_WEED"
        """
        os.environ["CLEANSTOP_TEST_WEED"] = subprocess.check_output(["bash", "-c", script], cwd=_ROOT, text=True)
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"


def _commands(path: Path, options: dict[str, str]) -> dict[str, Command]:
    flags = [f"--s3-{name.replace('_', '-')}={value}" for name, value in options.items()]
    rclone = ["rclone", "copyto", "-q", "--config=", "--s3-provider=SeaweedFS", "--s3-no-check-bucket", *flags]
    return {
        "cleanstop": [sys.executable, "-c", _OURS, path, json.dumps(options)],
        "boto3": [sys.executable, "-c", _BOTO3, path, json.dumps(options)],
        # rclone cannot start with the variable set, and there is no TLS here.
        "rclone": ["env", "-u", "AWS_CA_BUNDLE", *rclone, path, ":s3:bench/large.bin"],
    }


def large(bed: Bed) -> dict[str, Run]:
    """One turn each, with default settings. Every object is read back and compared."""
    require("rclone")
    _find_seaweedfs()
    servers = runpy.run_path(str(_ROOT / "tests/support/cloud_servers.py"))
    bed.serve("large.bin", bed.scaled(GIB))
    (folder := bed.root / "seaweedfs").mkdir()
    runs = {}
    with servers["seaweedfs"](folder) as port:
        bucket = servers["Bucket"](port, "bench")
        bucket.call("PUT")
        bucket.put("warm-up", bytes(bed.scaled(GIB // 16)))  # or the first would pay for the bucket's volumes
        for name, command in _commands(bed.root / "www/large.bin", bucket.options()).items():
            runs[name] = bed.run(command, bed.memory, {})
            if hashlib.sha256(bucket.get("large.bin")).hexdigest() != bed.sha256["large.bin"]:
                raise AssertionError(f"wrong object from {name}")
            bucket.call("DELETE", "large.bin")
    return runs
