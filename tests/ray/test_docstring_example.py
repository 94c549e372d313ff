"""Runs the example in the docstring of Ray's `ingest`, with a folder in place of the bucket."""

from support.docstring_examples import examples_in, run_example
from support.ingestion import contents


async def test_the_example_runs(ingest, tmp_path):
    (tmp_path / "dataset").mkdir()
    (tmp_path / "dataset/a").write_bytes(b"a")
    [code] = examples_in("integrations/ray.py")
    await run_example(
        code.replace("s3://bucket", str(tmp_path)).replace("/mnt/shared", str(tmp_path)), {"ingest": ingest}
    )
    assert contents(tmp_path / "data") == {"a": b"a"}
