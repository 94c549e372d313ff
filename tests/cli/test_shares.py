import pytest
from support.ingestion import contents


@pytest.mark.slow
def test_each_rank_fetches_what_its_dry_run_says(cli, server, tmp_path):
    for rank, name in enumerate(["a.csv", "b.csv"]):
        command = ["fetch", server.url("b.csv"), server.url("a.csv"), "-o", rank, "--rank", rank, "--world-size", 2]
        [planned] = cli(*command, "--dry-run").stdout.splitlines()
        assert planned.endswith(server.url(name))
        assert cli(*command, "--engine", "httpx").returncode == 0
        assert list(contents(tmp_path / str(rank))) == [name]


@pytest.mark.parametrize(
    "flags",
    [
        "--rank 0",
        "--world-size 2",
        "--rank 2 --world-size 2",
        "--rank 0 --world-size 2 --write-manifest lock",
        "--rank 0 --world-size 2 --all-or-nothing",
        "--rank 0 --world-size 2 --ray 127.0.0.1:1 --dry-run",
        "--all-or-nothing --ray 127.0.0.1:1 --dry-run",
    ],
)
def test_flags_that_cannot_work_together_are_wrong_usage(cli, server, flags):
    done = cli("fetch", server.url("a.csv"), *flags.split())
    assert (done.returncode, server.requests) == (2, [])
    assert flags.split()[0] in done.stderr or "--world-size" in done.stderr
