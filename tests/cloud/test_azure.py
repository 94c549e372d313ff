import uuid

import pytest
from support.cloud import SMALL, folder_of, large
from support.ingestion import contents, sha256
from support.storms import cancel_at_random

from cleanstop import IngestError, ingest, upload


@pytest.fixture
def place(container):
    return f"{container.url(uuid.uuid4().hex)}/", {"store_options": container.options()}


async def test_a_checkpoint_goes_up_once_and_comes_back_identical(place, tmp_path):
    url, options = place
    folder = folder_of(tmp_path / "up", files := SMALL | {"model.bin": large()})
    await upload(folder, url, marker="DONE", **options)
    assert len((await upload(folder, url, marker="DONE", **options)).skipped) == len(files)
    await ingest(url, tmp_path / "down", **options)
    fetched = contents(tmp_path / "down")
    assert fetched.pop("DONE")
    assert {name: sha256(each) for name, each in fetched.items()} == {name: sha256(files[name]) for name in files}


async def test_a_cancelled_upload_leaves_no_partial_blob(place, big, tmp_path):
    url, options = place
    urls = []

    async def send():
        urls.append(f"{url}{len(urls)}")
        await upload(big, urls[-1], **options)

    await cancel_at_random(send, lambda: None, trials=10)
    report = await ingest(url, tmp_path / "down", **options)
    assert {each.size for each in report.done} == {big.stat().st_size}


async def test_a_wrong_key_is_not_retried(place, big):
    url, options = place
    with pytest.raises(IngestError, match="HTTP 403") as caught:
        await upload(big, url, store_options=options["store_options"] | {"account_key": "d3Jvbmc="})
    assert caught.value.report.failed[0].attempts == 1


@pytest.mark.parametrize("in_parts", [False, True])
async def test_the_put_itself_does_not_overwrite(place, tmp_path, monkeypatch, in_parts):
    async def blind(*_):
        return None

    url, options = place
    await upload(folder_of(tmp_path / "first", {"a": b"precious"}), url, if_exists="error", **options)
    monkeypatch.setattr("cleanstop._stores.buckets.store.BucketStore.find", blind)
    folder = folder_of(tmp_path / "second", {"a": large() if in_parts else b"new"})
    assert (await upload(folder, url, if_exists="skip", **options)).skipped
    await ingest(url, tmp_path / "down", **options)
    assert contents(tmp_path / "down") == {"a": b"precious"}


async def test_a_container_is_a_destination_that_can_be_pruned(place, tmp_path):
    url, options = place
    folder = folder_of(tmp_path / "up", {"a": b"a", "model.bin": large()})
    await ingest(folder, url, **options)
    assert len((await ingest(folder, url, **options)).skipped) == 2
    await ingest(url, tmp_path / "down", **options)
    assert sha256((tmp_path / "down/model.bin").read_bytes()) == sha256((folder / "model.bin").read_bytes())
    (folder / "model.bin").unlink()
    assert (await upload(folder, url, delete=True, **options)).deleted == [url + "model.bin"]
