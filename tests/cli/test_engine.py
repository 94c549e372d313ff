import gzip

from cleanstop.testing import FlakyServer


def test_the_chosen_engine_also_reads_the_manifest_and_hashes_for_a_new_one(cli, tmp_path):
    with FlakyServer({"list.txt": b"a.gz\n", "a.gz": gzip.compress(b"a")}) as server:
        (tmp_path / "a").write_bytes(b"a")
        # A file that cleanstop did not fetch, and that is skipped unchecked, must be read again for its hash.
        flags = ("--engine", "httpx", "--decompress", "--if-exists", "skip", "--write-manifest", "new.jsonl")
        done = cli("fetch", "-i", server.url("list.txt"), *flags, env={"PYTHONPROFILEIMPORTTIME": "1"})
    assert done.returncode == 0
    assert "to hash" in done.stderr
    assert "engines.httpcore" in done.stderr
    assert "engines.curl" not in done.stderr
