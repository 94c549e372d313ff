"""Run one async test on several event loops, or on a virtual clock."""

import asyncio
import functools
import inspect
import selectors
import sys

import pytest
import trio
import trio.testing


def _eager_loop():
    loop = asyncio.new_event_loop()
    loop.set_task_factory(asyncio.eager_task_factory)
    return loop


_FACTORIES = {"asyncio": asyncio.new_event_loop}
if sys.platform != "win32":
    import uvloop

    _FACTORIES["uvloop"] = uvloop.new_event_loop
if sys.version_info >= (3, 12):
    _FACTORIES["eager"] = _eager_loop

LOOPS = (*_FACTORIES, "trio")


def run_on(loop_name, fn):
    """Run `fn()` as the main task of a new loop, and return its result."""
    return trio.run(fn) if loop_name == "trio" else _run_asyncio(_FACTORIES[loop_name], fn)


def on_every_loop(*names):
    """Run an async test once on each loop: `@on_every_loop`, or `@on_every_loop("asyncio", "uvloop")`.

    The names are asyncio, uvloop, eager and trio; those this platform lacks are left out. The test may
    take `loop_name`. Its fixtures must be sync.
    """
    if names and callable(names[0]):
        return _on_loops(names[0], LOOPS, run_on)
    if unknown := set(names) - {"asyncio", "uvloop", "eager", "trio"}:
        raise ValueError(f"no such loop: {unknown}")
    return lambda test: _on_loops(test, [name for name in names or LOOPS if name in LOOPS], run_on)


def on_virtual_clock(*names, patience=0.0):
    """Like `on_every_loop`, for asyncio and trio, on a clock that jumps ahead when all tasks wait.

    The clock does not see threads or sockets: it waits `patience` real seconds for them before a jump.
    """

    def run(loop_name, fn):
        if loop_name == "trio":
            return trio.run(fn, clock=trio.testing.MockClock(autojump_threshold=patience))
        return _run_asyncio(lambda: _VirtualLoop(patience), fn)

    if names and callable(names[0]):
        return _on_loops(names[0], ("asyncio", "trio"), run)
    if unknown := set(names) - {"asyncio", "trio"}:
        raise ValueError(f"no virtual clock for: {unknown}")
    return lambda test: _on_loops(test, names or ("asyncio", "trio"), run)


def _on_loops(test, names, run):
    signature = inspect.signature(test)
    wants_name = "loop_name" in signature.parameters

    @functools.wraps(test)
    def wrapper(*args, **kwargs):
        name = kwargs["loop_name"] if wants_name else kwargs.pop("loop_name")
        run(name, functools.partial(test, *args, **kwargs))

    if not wants_name:
        extra = inspect.Parameter("loop_name", inspect.Parameter.KEYWORD_ONLY)
        wrapper.__signature__ = signature.replace(parameters=[*signature.parameters.values(), extra])
    wrapper.__test__ = bool(names)
    return pytest.mark.parametrize("loop_name", names)(wrapper)


def _run_asyncio(factory, fn):
    unhandled = []
    with asyncio.Runner(loop_factory=factory) as runner:
        runner.get_loop().set_exception_handler(lambda _, context: unhandled.append(context))
        result = runner.run(fn())
    # Cancelled just as a TLS handshake ends, uvloop closes the socket, and then logs its own write to it.
    unhandled = [each for each in unhandled if not _is_uvloops_late_write(each)]
    if unhandled:
        raise AssertionError(f"the loop reported: {unhandled[0]}") from unhandled[0].get("exception")
    return result


def _is_uvloops_late_write(context):
    return context["message"] == "Fatal error on SSL protocol" and "handler is closed" in str(context.get("exception"))


class _JumpingSelector(selectors.DefaultSelector):
    def __init__(self, patience):
        super().__init__()
        self.now = 0.0
        self._patience = patience

    def select(self, timeout=None):
        if not timeout:
            return super().select(timeout)
        events = super().select(self._patience)
        if not events:
            self.now += timeout
        return events


class _VirtualLoop(asyncio.SelectorEventLoop):
    def __init__(self, patience):
        self._clock = _JumpingSelector(patience)
        super().__init__(self._clock)
        # The real clock's resolution is too coarse on Windows, and elsewhere too fine to add to a year.
        self._clock_resolution = 1e-7

    def time(self):
        return self._clock.now


def cancel_from_thread(scope):
    """A function with which another thread can cancel `scope`. For asyncio."""
    loop = asyncio.get_running_loop()
    return lambda: loop.call_soon_threadsafe(scope.cancel)
