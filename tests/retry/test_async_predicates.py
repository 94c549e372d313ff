import asyncio

import anyio
import httpx
import pytest
from support.loops import on_every_loop

from cleanstop import CircuitBreaker, ResultRejected, UnusedRetryWarning, download, retrying
from cleanstop.integrations.httpx import RetryTransport, SyncRetryTransport
from cleanstop.testing import Fault

on_both = on_every_loop("asyncio", "trio")


async def is_key_error(error):
    await anyio.lowlevel.checkpoint()
    return isinstance(error, KeyError)


async def is_done(result):
    await anyio.lowlevel.checkpoint()
    return result == "done"


def scripted(*outcomes):
    async def fn():
        outcome = fn.left.pop(0)
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    fn.left = list(outcomes)
    return fn


async def decorated(policy, fn):
    return await policy(fn)()


async def called_in_block(policy, fn):
    async with policy as retry:
        return await retry(fn)


async def in_attempts(policy, fn):
    async with policy as retry:
        async for attempt in retry:
            with attempt:
                return await fn()


async def iterated(policy, fn):
    async def items(start):
        yield await fn()

    async with policy.iterate(items) as results:
        return await anext(results)


every_form = pytest.mark.parametrize("form", [decorated, called_in_block, in_attempts, iterated])


@every_form
@pytest.mark.parametrize(
    "on",
    [is_key_error, lambda error: is_key_error(error), (OSError, is_done, lambda error: False, is_key_error)],
    ids=["async", "lambda", "mixed"],
)
@on_both
async def test_on_is_awaited(form, on):
    policy = retrying(on=on, wait=0)
    assert await form(policy, scripted(KeyError(), ExceptionGroup("", [KeyError(), KeyError()]), "done")) == "done"
    with pytest.raises(ValueError):
        await form(policy, scripted(KeyError(), ValueError(), "done"))
    with pytest.raises(ExceptionGroup):
        await form(policy, scripted(ExceptionGroup("", [KeyError(), ValueError()]), "done"))


@pytest.mark.parametrize("form", [decorated, called_in_block])
@pytest.mark.parametrize("until", [is_done, lambda result: is_done(result)], ids=["async", "lambda"])
@on_both
async def test_until_is_awaited(form, until):
    policy = retrying(until=until, attempts=2, wait=0)
    assert await form(policy, scripted("queued", "done")) == "done"
    with pytest.raises(ResultRejected):
        await form(policy, scripted("queued", "running"))


@every_form
@on_both
async def test_the_timeout_interrupts_a_predicate(form):
    async def hangs(error):
        await anyio.sleep_forever()

    with pytest.raises(TimeoutError):
        await form(retrying(on=hangs, timeout=0.01), scripted(KeyError()))


@every_form
async def test_a_cancellation_that_a_predicate_swallows_is_not_retried(form):
    async def swallows(error):
        task.cancel()
        try:
            await anyio.sleep_forever()
        except asyncio.CancelledError:
            return True

    fn = scripted(KeyError(), "done")
    task = asyncio.create_task(form(retrying(on=swallows, wait=0), fn))
    with pytest.raises((KeyError, asyncio.CancelledError)):
        await task
    assert fn.left == ["done"]


async def test_break_after_a_failed_attempt_raises_its_error():
    with pytest.raises(KeyError):
        async with retrying(on=is_key_error) as retry:
            async for attempt in retry:
                with attempt:
                    raise KeyError
                break


async def test_a_block_that_retried_nothing_asks_the_predicate_before_it_warns():
    with pytest.raises(ValueError):
        async with retrying(on=is_key_error):
            raise ValueError
    with pytest.warns(UnusedRetryWarning), pytest.raises(KeyError):
        async with retrying(on=is_key_error):
            raise KeyError


async def test_transports_and_transfers_await_on(server, tmp_path):
    answers = [True, False, True]

    async def on(error):
        return answers.pop(0)

    policy = retrying(on=on, wait=0)
    server.put("a", b"content")
    server.script("a", Fault(status=503), Fault(status=502), Fault(status=503))
    async with httpx.AsyncClient(transport=RetryTransport(retry=policy)) as client:
        assert (await client.get(server.url("a"))).status_code == 502
    await download(server.url("a"), tmp_path / "a", retry=policy)
    assert not answers


@pytest.mark.parametrize("options", [{"on": (OSError, is_key_error)}, {"until": is_done}])
def test_plain_code_refuses_an_async_predicate_at_once(options):
    def plain(): ...

    policy = retrying(**options)
    for use in (lambda: policy(plain), policy.__enter__, lambda: SyncRetryTransport(retry=policy)):
        with pytest.raises(TypeError, match=f"an async {next(iter(options))}"):
            use()


def test_a_coroutine_from_a_lambda_does_not_pass_for_true_in_plain_code():
    with pytest.raises(TypeError, match="`on` is async"):
        retrying(on=lambda error: is_key_error(error))(lambda: 1 / 0)()
    with pytest.raises(TypeError, match="`until` is async"):
        retrying(until=lambda result: is_done(result))(lambda: "queued")()


def test_guards_refuse_an_async_predicate():
    with pytest.raises(TypeError, match="plain function"):
        CircuitBreaker(on=is_key_error)
