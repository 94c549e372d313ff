import json
import subprocess
import sys

from support.cloud_servers import on_each_s3_server

from cleanstop import sync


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
