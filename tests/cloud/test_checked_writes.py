"""Each request that carries bytes lets the store check them, and a condition is trusted only where it is heeded."""

import pytest
from support.cloud import large
from support.cloud_memory import DAMAGE, memory_store
from support.ingestion import QUICK

from cleanstop import IngestError, SourceError, atomic_write, upload
from cleanstop.testing import Fault


@pytest.fixture
def store():
    with memory_store() as store:
        yield store


@pytest.mark.parametrize("kind", ["put", "part"])
@pytest.mark.parametrize(
    ("scheme", "options"),
    [("gs", {}), ("az", {}), ("s3", {"unsigned_payload": True}), ("s3", {"checksum_algorithm": "md5"})],
)
async def test_damaged_bytes_are_sent_again(store, tmp_path, scheme, options, kind):
    content = large() if kind == "part" else b"weights"
    (tmp_path / "a").write_bytes(content)
    store.faults[kind].append(DAMAGE)
    report = await upload(tmp_path / "a", f"{scheme}://box/a", store_options=store.options(scheme) | options)
    assert (store.objects["a"][0] == content, report.done[0].attempts) == (True, 2)


async def test_a_large_file_that_gcs_needs_in_one_request_is_checked(store, big):
    store.faults["put"].append(DAMAGE)
    await upload(big, "gs://box/a", if_exists="error", store_options=store.options("gs"), retry=QUICK)
    assert (store.objects["a"][0] == large(), len(store.seen["put"])) == (True, 2)


async def test_a_store_that_ignores_conditions_is_not_trusted_with_one(store):
    store.heeds_conditions = False
    with pytest.raises(SourceError, match="cannot be told not to overwrite"):
        async with atomic_write("s3://box/a", overwrite=False, store_options=store.options("s3")) as file:
            await file.write(b"ours")
    assert store.objects == {}


@pytest.mark.parametrize(("options", "requests"), [({}, 3), ({"conditional_put": "etag"}, 0)])
async def test_a_run_tests_its_store_once(store, tmp_path, options, requests):
    for name in "abc":
        (tmp_path / name).write_text(name)
    await upload(tmp_path, "s3://box/", if_exists="skip", store_options=store.options("s3") | options)
    assert (sorted(store.objects), len(store.seen["probe"])) == (["a", "b", "c"], requests)


async def test_a_web_server_that_replaced_a_file_is_not_said_to_have_kept_it(server, tmp_path):
    (tmp_path / "a").write_text("ours")
    server.always("a", lambda request: Fault(status=204) if request.method == "PUT" else None)
    with pytest.raises(IngestError, match="replaced a file"):
        await upload(tmp_path / "a", server.url("a"), if_exists="error")
