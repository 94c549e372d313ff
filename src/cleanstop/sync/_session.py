"""The blocking ``Session``: an async one, on a loop in a thread of its own."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import copy_context
from functools import partial
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

import cleanstop

from .._core.contexts import contextmanager
from .._core.portal import Portal, blocking_block
from .._datasets.session import Configured, as_method
from . import _transfers

P = ParamSpec("P")
T = TypeVar("T")

_DOC = "The blocking form of ``cleanstop.{}``, on this session. Ctrl-C cancels it."


def _call(function: Callable[P, T]) -> Callable[Concatenate[Session, P], T]:
    """The blocking ``function`` on a session."""

    def method(self: Session, /, *args: Any, **kwargs: Any) -> Any:
        portal, start = self._prepare(function.__name__, args, kwargs)
        return portal.call(start, copy_context())

    as_method(method, function, _DOC.format(function.__name__))
    return method


def _block(function: Callable[P, T], wrap: Callable[[Portal, Any], Any]) -> Callable[Concatenate[Session, P], T]:
    """As ``_call``, for one that gives a block. ``wrap`` is as for ``blocking_block``."""

    @contextmanager
    def opened(portal: Portal, manager: Any) -> Any:
        with portal.enter(manager, copy_context()) as value:
            yield wrap(portal, value)

    def method(self: Session, /, *args: Any, **kwargs: Any) -> Any:
        portal, start = self._prepare(function.__name__, args, kwargs)

        async def make() -> Any:
            return start()

        return opened(portal, portal.call(make))

    as_method(method, function, _DOC.format(function.__name__))
    return method


class Session(Configured):
    """The blocking form of ``cleanstop.Session``, which explains the parameters. Open it with ``with``.

    Any thread may call it, and several at once. The work runs in one other thread, so that is where hooks are called.
    """

    _opened: tuple[Portal, cleanstop.Session] | None = None

    def __enter__(self) -> Self:
        if self._opened is not None:
            raise RuntimeError("a session can be opened only once: make another")
        session = cleanstop.Session()
        session._settings = self._settings
        session._cache = self._cache
        self._block = blocking_block(session, lambda portal, session: (portal, session))
        self._opened = self._block.__enter__()
        return self

    def __exit__(self, *exc_info: Any) -> None:
        self._block.__exit__(*exc_info)

    def _prepare(self, name: str, args: Any, kwargs: Any) -> tuple[Portal, Callable[[], Any]]:
        if self._opened is None:
            raise RuntimeError("the session is not open yet: use it inside `with`")
        portal, session = self._opened
        return portal, partial(getattr(session, name), *args, **kwargs)

    download = _call(_transfers.download)
    ingest = _call(_transfers.ingest)
    ingesting = _block(_transfers.ingesting, _transfers.Run)
    stream = _block(_transfers.stream, _transfers.Reply)
    upload = _call(_transfers.upload)
