"""``fallback``."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from .._core.cancel import stop_if_cancelled
from .._core.tasks import call_hook
from .._retry.callables import require_function
from .._retry.classify import On, classifier, transient
from .guard import AsyncF, Watch, wrap_async


def fallback(handler: Callable[[Any], object], *, on: On = transient) -> Callable[[AsyncF], AsyncF]:
    """Return ``handler(error)``, sync or async, in place of an error that ``on`` matches. Never when cancelled."""
    require_function(handler, "handler")
    matches = classifier(on)

    async def around(call: Callable[[], Any]) -> Any:
        await stop_if_cancelled()
        watch = Watch()
        try:
            return await call()
        except Exception as error:
            if watch.cancelled(error) or not matches(error):
                raise
            return await call_hook(handler, error)

    return lambda fn: wrap_async(fn, "fallback", around)
