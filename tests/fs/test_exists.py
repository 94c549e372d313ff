import errno
import os

import pytest
from support.cloud_mock import error, is_listing, mock_store, page

from cleanstop import SourceError, fs


async def test_on_a_disk(tmp_path):
    (tmp_path / "file").touch()
    for name, expected in {"": True, "file": True, "missing": False, "file/below": False}.items():
        assert await fs.exists(tmp_path / name) is expected


@pytest.mark.skipif(os.name == "nt", reason="needs symbolic links")
def test_a_broken_link_is_absent_and_a_loop_is_an_error(tmp_path):
    (tmp_path / "broken").symlink_to("nothing")
    (tmp_path / "loop").symlink_to("loop")
    assert not fs.sync.exists(tmp_path / "broken")
    with pytest.raises(OSError) as caught:
        fs.sync.exists(tmp_path / "loop")
    assert caught.value.errno == errno.ELOOP


async def test_in_a_bucket():
    def answer(request):
        if "gone" in request.path:
            return error(404, "NoSuchBucket")
        if "secret" in request.path:
            return error(403, "AccessDenied")
        if is_listing(request):
            return page("s3", ["folder/object"])
        return None if request.path == "/data/folder/object" else error(404, "NoSuchKey")

    answers = {"data": True, "data/folder": True, "data/folder/": True, "data/folder/object": True}
    answers |= {"data/fold": False, "data/folder/other": False, "gone": False, "gone/object": False}
    with mock_store() as store:
        store.answer = answer
        options = {"store_options": store.options["s3"]}
        for name, expected in answers.items():
            assert await fs.exists(f"s3://{name}", **options) is fs.sync.exists(f"s3://{name}", **options) is expected
        with pytest.raises(SourceError):
            await fs.exists("s3://data/secret", **options)
