import json
import subprocess

from support.mds import folders_in, partition, write_partitions


def test_a_dataset_is_merged_fetched_and_verified(cli, tmp_path):
    write_partitions(tmp_path / "set", "10", "9", packed=True)
    assert "Merged 2 shards" in cli("merge-index", "set").stderr
    assert cli("fetch", "-i", "set/index.json", "-o", "out", "--decompress").returncode == 0
    assert folders_in((tmp_path / "out/index.json").read_bytes()) == ["9", "10"]
    (tmp_path / "out/9/shard.mds").write_bytes(b"x")
    done = cli("verify", "-i", "out/index.json", "--decompress", "out")
    assert "wrong: 9/shard.mds" in done.stdout
    assert "Verified 2 of 3" in done.stderr


def test_listed_indexes_keep_their_order(cli, tmp_path):
    assert cli("merge-index", ".", *write_partitions(tmp_path, "b", "a")).returncode == 0
    assert folders_in((tmp_path / "index.json").read_bytes()) == ["b", "a"]


def test_a_root_without_partitions_is_wrong_usage(cli):
    done = cli("merge-index", "nowhere")
    assert (done.returncode, "no folder beneath" in done.stderr) == (2, True)


def test_an_index_url_is_read_with_the_headers_and_recorded_as_last(cli, server, tmp_path):
    for name, content in partition().items():
        server.put(name, content)
    done = cli("fetch", "-i", server.url("index.json"), "-H", "X-Key: k", "-o", "out", "--write-manifest", "lock")
    assert done.returncode == 0, done.stderr
    assert [request.headers["x-key"] for request in server.requests] == ["k"] * 3
    server.put("shard.mds", b"SAMPLES")
    assert cli("fetch", "-i", "lock", "-o", "again", "--keep-going", "--attempts", "1").returncode == 1
    assert not (tmp_path / "again/index.json").exists()


def test_an_index_from_stdin_is_the_one_committed(start, finish, server, tmp_path):
    server.put("shard.mds", b"samples")
    index = json.dumps(json.loads(partition()["index.json"]))
    done = finish(start("fetch", "-i", "-", "--base-url", server.url(), "-o", "out", stdin=subprocess.PIPE), index)
    assert done.returncode == 0, done.stderr
    assert (tmp_path / "out/index.json").read_text() == index
