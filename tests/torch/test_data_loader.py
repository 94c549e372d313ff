import json
import os
import shutil

import pytest
from support import torch_loaders
from support.torch_jobs import run

SHARDS, SAMPLES, LINE = 80, 16, 512
BUDGET = SHARDS * SAMPLES * LINE // 10


def test_two_ranks_of_two_workers_read_each_sample_once_across_a_restart(server, small_disk, tmp_path):
    disk, used = small_disk(), []
    for shard in range(SHARDS):
        lines = (json.dumps({"x": [], "y": shard * SAMPLES + n}).ljust(LINE - 1) + "\n" for n in range(SAMPLES))
        server.put(name := f"{shard:02}.jsonl", "".join(lines).encode())
        server.always(name, lambda request: used.append(shutil.disk_usage(disk).used))

    def train(start_methods, steps):
        given = server.url("") + "{00..79}.jsonl", tmp_path, disk, BUDGET // 4, start_methods, steps
        assert run(torch_loaders.reads_shards, *given, ranks=2, scratch=tmp_path) == [0, 0]
        assert os.listdir(disk) == []
        return [n for rank in range(2) for n in json.loads((tmp_path / f"{rank}.json").read_text())["read"]]

    before = train(["fork", "fork"], 51)
    assert len(before) == 2 * 51 * 6
    server.requests.clear()
    after = train(["fork", "spawn"], None)
    assert sorted(before + after) == list(range(SHARDS * SAMPLES))
    assert sorted(int(request.name[:2]) for request in server.requests) == sorted({n // SAMPLES for n in after})
    assert 0 < max(used) <= BUDGET


@pytest.mark.parametrize(
    ("start_method", "persistent", "guard"),
    [
        ("fork", False, "worker_init_fn"),
        ("fork", True, "worker_init_fn"),
        ("fork", True, "prefetching"),
        ("spawn", True, "worker_init_fn"),
        ("forkserver", False, "prefetching"),
    ],
)
def test_workers_outlive_a_signal_to_each_process_and_then_end(start_method, persistent, guard, tmp_path):
    assert run(torch_loaders.is_signalled, tmp_path, start_method, persistent, guard, scratch=tmp_path) == [0]
    assert os.listdir(tmp_path / "run") == ["step-00000001"]
    assert not os.path.exists(f"/proc/{(tmp_path / 'run/step-00000001/worker').read_text()}")
