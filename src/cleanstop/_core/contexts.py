"""``contextmanager`` and ``asynccontextmanager`` that let every exception through as itself.

The standard ones assign to the ``__traceback__`` of an exception that passes through. One that refuses attributes,
such as a frozen dataclass, is then replaced by an ``AttributeError``.
"""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import AsyncIterator, Callable, Iterator
from inspect import CO_ASYNC_GENERATOR, CO_GENERATOR
from typing import TYPE_CHECKING, Any

__all__ = ["asynccontextmanager", "contextmanager"]


def _came_from_assignment(failure: Exception, error: BaseException | None) -> bool:
    """Did ``failure`` come from a call of contextlib's own while it passed ``error`` on, not from the generator?"""
    step = failure.__traceback__ and failure.__traceback__.tb_next  # contextlib's frame
    inner = step and step.tb_next
    if error is None or failure.__context__ is not error or inner is None:
        return False
    return not inner.tb_frame.f_code.co_flags & (CO_GENERATOR | CO_ASYNC_GENERATOR)


if TYPE_CHECKING:
    from contextlib import asynccontextmanager, contextmanager
else:

    class _Manager(contextlib._GeneratorContextManager):
        def __exit__(self, kind: Any, error: Any, traceback: Any) -> bool | None:
            try:
                return super().__exit__(kind, error, traceback)
            except Exception as failure:
                if not _came_from_assignment(failure, error):
                    raise
                return False

    class _AsyncManager(contextlib._AsyncGeneratorContextManager):
        async def __aenter__(self) -> Any:
            # A loop that ends closes every generator that it knows, all at once. This one is for its block to close,
            # which may be in a generator of the user's that is being closed too.
            hooks = sys.get_asyncgen_hooks()
            try:
                sys.set_asyncgen_hooks(firstiter=None)
                entering = anext(self.gen)
            finally:
                sys.set_asyncgen_hooks(*hooks)
            del self.args, self.kwds, self.func  # as contextlib does, so that a block is entered once
            return await entering

        async def __aexit__(self, kind: Any, error: Any, traceback: Any) -> bool | None:
            try:
                return await super().__aexit__(kind, error, traceback)
            except Exception as failure:
                if not _came_from_assignment(failure, error):
                    raise
                return False

    def contextmanager(fn: Callable[..., Iterator[Any]]) -> Callable[..., Any]:
        return functools.wraps(fn)(lambda *args, **kwargs: _Manager(fn, args, kwargs))

    def asynccontextmanager(fn: Callable[..., AsyncIterator[Any]]) -> Callable[..., Any]:
        return functools.wraps(fn)(lambda *args, **kwargs: _AsyncManager(fn, args, kwargs))
