"""An exception that refuses attributes comes through every block and hook as itself."""

import dataclasses

import pytest
from support import on_every_loop

import cleanstop
from cleanstop import Source, sync, testing


@dataclasses.dataclass(frozen=True)
class Frozen(Exception):
    code: int


async def chunks(offset):
    yield b"data"


BLOCKS = {
    "atomic_write": lambda folder: cleanstop.atomic_write(folder / "a"),
    "atomic_path": lambda folder: cleanstop.atomic_path(folder / "a"),
    "atomic_dir": lambda folder: cleanstop.atomic_dir(folder / "a"),
    "temp_file": lambda folder: cleanstop.temp_file(dir=folder),
    "temp_dir": lambda folder: cleanstop.temp_dir(dir=folder),
    "TempManager": cleanstop.TempManager,
    "ingesting": lambda folder: cleanstop.ingesting([], folder),
    "stream": lambda folder: cleanstop.stream(Source.from_stream(chunks, "a")),
    "retrying": lambda folder: cleanstop.retrying(timeout=60),
    "timeout": lambda folder: cleanstop.timeout(60),
    "CircuitBreaker": lambda folder: cleanstop.CircuitBreaker(),
}


@pytest.mark.parametrize("block", BLOCKS)
@on_every_loop
async def test_through_an_async_block(tmp_path, block):
    with pytest.raises(Frozen):
        async with BLOCKS[block](tmp_path):
            raise Frozen(1)


@pytest.mark.parametrize("name", ["atomic_write", "atomic_path", "atomic_dir", "temp_file", "temp_dir"])
def test_through_a_blocking_block(tmp_path, name):
    block = getattr(sync, name)
    with (
        pytest.raises(Frozen),
        testing.instant_retries(),
        block(tmp_path / "a") if "atomic" in name else block(dir=tmp_path),
    ):
        raise Frozen(1)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("hook", ["cleanup", "on_retry"])
@on_every_loop
async def test_from_an_attempt_or_a_retry_hook(hook):
    async def fail(*args):
        raise Frozen(len(args))

    for policy in (cleanstop.retrying(on=Frozen, wait=0), cleanstop.retrying(on=Frozen, **{hook: fail})):
        with pytest.raises(Frozen):
            async with policy as retry:
                await retry(fail)


@pytest.mark.parametrize("hook", ["transform", "on_event"])
@on_every_loop
async def test_from_a_transfers_hook(tmp_path, hook):
    def fail(argument):
        raise Frozen(1)

    with pytest.raises(Frozen):
        await cleanstop.download(Source.from_stream(chunks, "a"), tmp_path / "a", **{hook: fail})
