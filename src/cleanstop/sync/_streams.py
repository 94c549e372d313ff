"""The blocking ``ingesting`` and ``stream``."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from typing import ParamSpec, Self, TypeVar

import cleanstop

from .._core.threads.portal import Portal, blocking_block

_P = ParamSpec("_P")
_T = TypeVar("_T")
_W = TypeVar("_W")

_BLOCKING = """This is the blocking form: write ``with`` and ``for``, and no ``await``. Ctrl-C cancels it.
A forked process, such as a DataLoader's worker, must open a block of its own."""


class Run:
    """What ``sync.ingesting`` gives. Iterate it for each file's ``Result``.

    A result that has not been taken holds its slot, so a slow consumer slows the run down.

    Attributes:
        report: The results so far. It is live, and still right after Ctrl-C.
    """

    def __init__(self, portal: Portal, run: cleanstop.Run) -> None:
        self.report = run.report
        self._portal = portal
        self._run = run
        self._results = portal.iterate(run)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> cleanstop.Result:
        return next(self._results)

    @property
    def progress(self) -> cleanstop.Progress:
        """How far the run has come. Any thread may read it, also after the block."""
        return self._run.progress

    def wait(self) -> cleanstop.Report:
        """Let the run finish without looking at each result, and return the report.

        Raises:
            IngestError: A file failed, with ``errors="raise"``.
        """
        return self._portal.call(self._run.wait)


def _twin(
    fn: Callable[_P, AbstractAsyncContextManager[_T]], wrap: Callable[[Portal, _T], _W], returns: object
) -> Callable[_P, AbstractContextManager[_W]]:
    @functools.wraps(fn, assigned=("__name__", "__qualname__"))
    def call(*args: _P.args, **kwargs: _P.kwargs) -> AbstractContextManager[_W]:
        return blocking_block(fn(*args, **kwargs), wrap)

    summary, _, rest = (inspect.getdoc(fn) or "").partition("\n\n")
    call.__doc__ = "\n\n".join([summary, _BLOCKING, rest])
    call.__annotations__ = fn.__annotations__ | {"return": returns}
    vars(call)["__signature__"] = inspect.signature(fn).replace(return_annotation=returns)
    return call


ingesting = _twin(cleanstop.ingesting, Run, AbstractContextManager[Run])
stream = _twin(cleanstop.stream, Portal.iterate, AbstractContextManager[Iterator[bytes]])
