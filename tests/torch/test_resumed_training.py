import json
import signal

import pytest
from support.torch_jobs import run
from support.torch_training import save_and_load_sharded, train


def finish(folder, scratch, ranks, bucket=None):
    result = scratch / "result"
    assert run(train, folder, result, bucket, ranks=ranks, scratch=scratch) == [0] * ranks
    return [json.loads(result.with_suffix(f".{rank}").read_text()) for rank in range(ranks)]


@pytest.fixture(scope="module", params=[1, 2], ids=["one rank", "two ranks"])
def ranks(request):
    return request.param


@pytest.fixture(scope="module")
def weights(ranks, tmp_path_factory):
    """Of a run that is never stopped."""
    scratch = tmp_path_factory.mktemp("unstopped")
    return finish(scratch / "disk", scratch, ranks)[0]["weights"]


@pytest.mark.parametrize(
    ("stop", "exit_code", "first"),
    [((6, signal.SIGKILL), -signal.SIGKILL, 4), ((5, signal.SIGTERM), 0, 6)],
    ids=["killed while saving", "SIGTERM"],
)
def test_a_run_restored_from_s3_ends_with_the_same_weights(stop, exit_code, first, ranks, weights, bucket, tmp_path):
    stopped = run(train, tmp_path / "lost", tmp_path / "result", bucket, stop, ranks=ranks, scratch=tmp_path)
    assert stopped == [exit_code] * ranks
    assert finish(tmp_path / "empty", tmp_path, ranks, bucket) == [{"first": first, "weights": weights}] * ranks
    assert {name.split("/")[1] for name in bucket.names() if "/step-" in name} == {"step-00000006", "step-00000009"}
    assert bucket.uploads() == []


def test_torchs_own_distributed_writer_works_in_a_save_with_ranks(tmp_path):
    assert run(save_and_load_sharded, tmp_path / "run", ranks=2, scratch=tmp_path) == [0, 0]
