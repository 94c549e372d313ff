import json
import subprocess
import sys

import pytest
from support.cloud_servers import on_each_s3_server

from cleanstop import SourceError, fs, retrying, sync


@on_each_s3_server
def test_the_command_lists_and_verifies_a_bucket(bucket, s3_port, tmp_path):
    url, store = f"s3://{bucket.name}/run", bucket.options(s3_port)
    for step in 1, 2:
        with sync.checkpoints(tmp_path / "run", remote=url, store_options=store) as run, run.save(step) as folder:
            (folder / "model.pt").write_bytes(b"weights")
    (tmp_path / "other").write_bytes(b"Weights")
    sync.upload(tmp_path / "other", f"{url}/step-00000002/model.pt", store_options=store, if_exists="overwrite")
    flags = [f"--store-option={key}={value}" for key, value in store.items()]

    def statuses(command):
        done = subprocess.run(
            [sys.executable, "-m", "cleanstop", "checkpoints", command, url, "--json", *flags], capture_output=True
        )
        return done.returncode, [json.loads(line)["status"] for line in done.stdout.splitlines()]

    assert statuses("ls") == (0, ["unchecked", "unchecked"])
    assert statuses("verify") == (1, ["ok", "damaged"])


@on_each_s3_server
@pytest.mark.parametrize("keep", [1, None])
def test_a_run_rotates_a_bucket_and_resumes_from_it(bucket, s3_port, tmp_path, keep):
    options = {"remote": f"s3://{bucket.name}/run", "store_options": bucket.options(s3_port), "keep": keep}
    name = "a b/[0]%25#?.pt"
    for step, content in [(1, "old"), (2, "first"), (2, "again")]:
        with sync.checkpoints(tmp_path / "a", **options) as run, run.save(step) as folder:
            (folder / name).parent.mkdir()
            (folder / name).write_text(content)
    names = fs.sync.listdir(options["remote"], store_options=options["store_options"])
    assert names == [".cleanstop-run.json", *["step-00000001", "step-00000002"][keep or 0 :]]
    with sync.checkpoints(tmp_path / "b", **options) as run:
        assert (run.latest().path / name).read_text() == "again"


def test_the_retry_policy_governs_listings(bucket, proxy, tmp_path):
    options = {"remote": f"s3://{bucket.name}/run", "store_options": bucket.options(proxy.port)}
    proxy.script("list", 503, 503, 503)
    with sync.checkpoints(tmp_path, retry=retrying(attempts=2, wait=0), **options) as run:
        with pytest.raises(SourceError, match="after 2 attempts"):
            run.latest()
        assert run.latest() is None
