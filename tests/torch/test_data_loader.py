import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

EXAMPLE = Path(__file__).parents[2] / "examples" / "torch_loader.py"
SHARDS, SAMPLES, LINE = 80, 16, 512
BUDGET = SHARDS * SAMPLES * LINE // 10


def test_two_ranks_of_two_workers_read_each_sample_once_across_a_restart(server, small_disk, tmp_path):
    disk, used = small_disk(), []
    for shard in range(SHARDS):
        lines = (json.dumps({"id": shard * SAMPLES + n}).ljust(LINE - 1) + "\n" for n in range(SAMPLES))
        server.put(name := f"{shard:02}.jsonl", "".join(lines).encode())
        server.always(name, lambda request: used.append(shutil.disk_usage(disk).used))

    def train(start_methods, *more):
        command = [sys.executable, EXAMPLE, server.url("") + "{00..79}.jsonl", tmp_path, "--dir", disk, *more]
        ranks = [
            subprocess.Popen(
                [*command, "--budget", str(BUDGET // 2), "--start-method", method],
                env=os.environ | {"RANK": str(rank), "WORLD_SIZE": "2"},
                stdout=subprocess.PIPE,
            )
            for rank, method in enumerate(start_methods)
        ]
        printed = [rank.communicate()[0] for rank in ranks]
        assert [rank.returncode for rank in ranks] == [0, 0]
        assert os.listdir(disk) == []
        return [int(word) for output in printed for word in output.split()]

    before = train(["fork", "fork"], "--steps", "51")
    assert len(before) == 2 * 51 * 6
    server.requests.clear()
    after = train(["fork", "spawn"])
    assert sorted(before + after) == list(range(SHARDS * SAMPLES))
    assert sorted(int(request.name[:2]) for request in server.requests) == sorted({n // SAMPLES for n in after})
    assert 0 < max(used) <= BUDGET
