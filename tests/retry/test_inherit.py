from cleanstop import retrying
from cleanstop._retry.block import inherit


async def test_transfers_take_part_of_the_block():
    default = retrying(attempts=9)._settings
    async with retrying(attempts=3, wait=0, on=KeyError, on_retry=print):
        taken = inherit(default)
    assert (taken.attempts, taken.on_retry, taken.retryable) == (3, print, default.retryable)
    assert inherit(default) is default
