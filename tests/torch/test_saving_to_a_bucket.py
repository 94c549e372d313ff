import io

import pytest
from support.cloud_proxy import proxying

from cleanstop import SourceError, SpaceError, atomic_write, sync


@pytest.fixture
def state():
    import torch

    return {"large": torch.arange(12 << 20, dtype=torch.int32), "small": torch.ones(3)}


def test_torch_saves_straight_into_an_object(bucket, state):
    import torch

    with sync.atomic_write(bucket.url("k"), store_options=bucket.options()) as f:
        torch.save(state, f)
    loaded = torch.load(io.BytesIO(bucket.get("k")))
    assert loaded.keys() == state.keys()
    assert all(torch.equal(loaded[name], state[name]) for name in state)


@pytest.mark.parametrize(("limit", "fault", "error"), [("20MB", None, SpaceError), (None, 403, SourceError)])
def test_a_failed_write_comes_through_torch_as_itself(bucket, state, limit, fault, error):
    import torch

    bucket.put("k", b"old")
    with proxying(bucket.port) as proxy:
        proxy.script("part", fault)
        options = bucket.options(proxy.port)
        with pytest.raises(error), sync.atomic_write(bucket.url("k"), max_bytes=limit, store_options=options) as f:
            torch.save(state, f)
    assert (bucket.get("k"), bucket.uploads()) == (b"old", [])


@pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")
async def test_torch_cannot_commit_an_empty_object_through_the_async_file(bucket):
    import torch

    with pytest.raises(RuntimeError, match=r"sync\.atomic_write"):
        async with atomic_write(bucket.url("k"), store_options=bucket.options()) as f:
            torch.save(torch.ones(3), f)
    assert bucket.names() == []
