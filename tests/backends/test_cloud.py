"""What needs no real store."""

import pytest

from cleanstop import CleanstopError, download, ingest, mds, retrying, upload
from cleanstop.testing import Fault, FlakyServer

pytest.importorskip("obstore")


@pytest.mark.parametrize("how", ["download", "list", "upload", "merge"])
@pytest.mark.parametrize("url", ["s3://id:hush@data/a", "s3://id:hush/hush@data/a", "s3://data/a?sig=hush"])
async def test_no_error_shows_a_secret_in_a_cloud_url(tmp_path, how, url):
    (file := tmp_path / "file").write_bytes(b"1")
    async with FlakyServer({"data": b""}) as server:
        server.always("data", Fault(status=403))
        endpoint = server.url("data").removesuffix("/data")
        store = {"endpoint": endpoint, "access_key_id": "dummy", "secret_access_key": "dummy", "region": "here"}
        via = {"store_options": store, "retry": retrying(attempts=1)}
        with pytest.raises(CleanstopError, match="s3://data/a") as caught:
            await {
                "download": lambda: download(url, tmp_path / "out", **via),
                "list": lambda: ingest(f"{url}/", tmp_path / "out", **via),
                "upload": lambda: upload(file, url, **via),
                "merge": lambda: mds.merge_index(url, **via),
            }[how]()
    assert "hush" not in str(caught.value)
