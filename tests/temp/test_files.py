import array
import gc
import pickle

import anyio
import pytest
from aiofiles.threadpool.binary import AsyncBufferedIOBase
from aiofiles.threadpool.text import AsyncTextIOWrapper
from support import names_under, on_every_loop
from support.loops import cancel_from_thread
from support.sizes import size_of

from cleanstop import atomic_write, temp_file


@on_every_loop
async def test_a_binary_file_has_the_interface_of_aiofiles(tmp_path):
    async with temp_file(dir=tmp_path) as f:
        assert isinstance(f, AsyncBufferedIOBase)
        assert await f.write(b"one\n") == 4
        await f.writelines([b"two\n", b"three\n"])
        assert await f.tell() == 14
        await f.seek(0)
        assert (await f.peek(1))[:1] == b"o"
        assert await f.readline() == b"one\n"
        assert await f.readinto(buffer := bytearray(4)) == 4
        assert (buffer, await f.read()) == (b"two\n", b"three\n")
        await f.truncate(8)
        await f.seek(0)
        assert [line async for line in f] == [b"one\n", b"two\n"]
        assert (f.name, f.closed, await f.seekable()) == (str(f.path), False, True)
    assert f.closed
    with pytest.raises(ValueError, match="closed"):
        await f.write(b"late")


@on_every_loop
async def test_a_text_file_has_the_interface_of_aiofiles(tmp_path):
    async with temp_file("w+", dir=tmp_path, newline="\r\n") as f:
        assert isinstance(f, AsyncTextIOWrapper)
        assert await f.write("é\n") == 2
        await f.flush()
        assert (f.path.read_bytes(), f.encoding, f.mode) == (b"\xc3\xa9\r\n", "utf-8", "w+")
        await f.seek(0)
        assert await f.readlines() == ["é\r\n"]


@pytest.mark.parametrize("encoding", ["utf-16", "latin-1"])
async def test_a_text_file_that_the_caller_closed_is_committed(tmp_path, naming, encoding):
    async with atomic_write(tmp_path / "a", "w", encoding=encoding) as f:
        await f.writelines(["é", "a"])
        await f.close()
    assert (tmp_path / "a").read_bytes() == "éa".encode(encoding)


async def test_buffers_of_any_kind_and_size_are_written_in_order_and_may_be_reused(tmp_path, naming):
    expected = b""
    async with atomic_write(tmp_path / "a") as f:
        for number, size in enumerate([1, size_of("write_chunk") + 1, 0, 300_000, 300_000, 5]):
            buffer = bytearray([number + 1]) * size
            expected += buffer
            assert await f.write(buffer) == size
            buffer[:] = bytes(size)
        assert await f.write(numbers := array.array("d", [1.5])) == 8
    assert (tmp_path / "a").read_bytes() == expected + numbers.tobytes()


@pytest.mark.parametrize(("mode", "data", "hint"), [("w", b"x", "binary mode"), ("wb", "x", "text mode")])
async def test_the_wrong_type_names_the_right_mode(tmp_path, mode, data, hint):
    with pytest.raises(TypeError, match=hint):
        async with atomic_write(tmp_path / "a", mode) as f:
            await f.write(data)


@on_every_loop
async def test_even_a_gathered_write_is_a_cancellation_point(tmp_path):
    with anyio.CancelScope() as scope:
        async with atomic_write(tmp_path / "a") as f:
            scope.cancel()
            await f.write(b"x")
            pytest.fail("the write returned")
    assert names_under(tmp_path) == []


async def test_a_cancelled_write_stops_at_the_next_chunk_and_is_never_committed(tmp_path, disk_faults):
    writes = disk_faults.watch("write")
    with pytest.raises(OSError, match="incomplete"):
        async with atomic_write(tmp_path / "a") as f:
            with anyio.CancelScope() as scope:
                disk_faults.hold("write", then=cancel_from_thread(scope))
                await f.write(bytes(3 * size_of("write_chunk")))
    assert (len(writes), names_under(tmp_path)) == (1, [])


@pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")
async def test_a_write_that_nobody_awaited_fails_the_commit(tmp_path):
    with pytest.raises(RuntimeError, match="atomic_path"):
        async with atomic_write(tmp_path / "a") as f:
            pickle.dump([1], f)
    async with temp_file("w", dir=tmp_path) as f:
        f.writelines(["x"])
        with pytest.raises(RuntimeError, match="atomic_path"):
            await f.commit(tmp_path / "a")
    gc.collect()
    assert names_under(tmp_path) == []


async def test_text_that_cannot_be_encoded_fails_at_its_own_write(tmp_path):
    async with atomic_write(tmp_path / "a", "w", encoding="ascii") as f:
        await f.write("a")
        with pytest.raises(UnicodeEncodeError):
            await f.write("é")
    assert (tmp_path / "a").read_text() == "a"
