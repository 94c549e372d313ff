import pytest
from support import names_under
from support.ingestion import QUICK, sha256

from cleanstop import ChecksumError, Source, SourceError, SpaceError, download


@pytest.mark.parametrize("size", [5000, 90_000_000])
async def test_a_streams_size_is_checked_before_it_is_read(tmp_path, size):
    async def unread(offset):
        pytest.fail("it was read")
        yield

    with pytest.raises(SpaceError, match="quota"):
        await download(Source.from_stream(unread, "a", size=size), tmp_path / "a", quota=1000)


@pytest.mark.parametrize("again", ["raises", "is empty", "is the same generator"])
@pytest.mark.parametrize("attempts", [1, 5])
async def test_a_stream_that_can_be_read_once_gets_its_checksum_error(tmp_path, again, attempts):
    calls = []

    async def body():
        if len(calls) == 1:
            yield b"abc"
        elif again == "raises":
            raise RuntimeError("Stream consumed")

    def factory(offset):
        calls.append(calls[0] if calls and again == "is the same generator" else body())
        return calls[-1]

    source = Source.from_stream(factory, "a", checksum=sha256(b"xyz"))
    with pytest.raises(ChecksumError) as caught:
        await download(source, tmp_path / "a", retry=QUICK.replace(attempts=attempts))
    assert caught.value.actual == sha256(b"abc")
    assert len(calls) == min(attempts, 2)
    assert names_under(tmp_path) == []


async def test_a_generator_that_broke_off_does_not_pass_for_an_empty_file(tmp_path):
    async def body():
        yield b"abc"
        raise ConnectionError

    only = body()
    with pytest.raises(SourceError, match="cannot be read again"):
        await download(Source.from_stream(lambda offset: only, "a"), tmp_path / "a", retry=QUICK)
    assert names_under(tmp_path) == []
