"""``keyed``: a guard for each host or tenant."""

from __future__ import annotations

import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from itertools import islice
from typing import Any, Generic, TypeVar

from .._core import units
from .._core.locks import ProcessLock
from .._retry.budget import RetryBudget
from .._retry.callables import is_async, require_function
from .base import Guard, accepts, lock

K = TypeVar("K", bound=Hashable)
G = TypeVar("G")


class Keyed(Generic[K, G]):
    """A collection with one guard for each key. Make one with ``keyed``, which explains the parameters.

    ``guards[key]`` returns that key's guard, and makes it on first use. ``in``, ``len`` and iteration make none.
    """

    def __init__(self, factory: Callable[[K], G], max_keys: int) -> None:
        self._factory = factory
        self._max_keys = max_keys
        self._guards: OrderedDict[K, G] = OrderedDict()  # the least recently used comes first
        self._making = ProcessLock()
        self._dropped: weakref.WeakValueDictionary[K, Any] = weakref.WeakValueDictionary()  # but held by a caller
        self._searches_to_skip = 0

    def __getstate__(self) -> dict[str, Any]:
        return {"_factory": self._factory, "_max_keys": self._max_keys, "_guards": self._guards}

    def __setstate__(self, state: dict[str, Any]) -> None:
        Keyed.__init__(self, state["_factory"], state["_max_keys"])
        self._guards = state["_guards"]

    def __getitem__(self, key: K) -> G:
        """The guard of ``key``, which is made on first use."""
        with lock:
            if key in self._guards:
                self._guards.move_to_end(key)
                return self._guards[key]
        with self._making.get():
            if key in self._guards:  # another thread has just made it
                return self[key]
            guard: G = self._dropped.pop(key, None) or self._factory(key)
            with lock:
                self._make_room()
                self._guards[key] = guard
            return guard

    def _make_room(self) -> None:
        """Drop the least recently used guards that are idle."""
        if self._searches_to_skip:
            self._searches_to_skip -= 1
            return
        excess = max(0, len(self._guards) + 1 - self._max_keys)
        idle = list(islice((key for key, guard in self._guards.items() if not _in_use(guard)), excess))
        for key in idle:
            guard = self._guards.pop(key)
            if isinstance(guard, Guard):  # whoever still has it may enter it, and the key must not get a second one
                self._dropped[key] = guard
        if len(idle) < excess:  # looking at them all for each new key would take quadratic time
            self._searches_to_skip = len(self._guards) // 16

    def __contains__(self, key: object) -> bool:
        return key in self._guards

    def __len__(self) -> int:
        return len(self._guards)

    def __iter__(self) -> Iterator[K]:
        return (key for key, _ in self.items())

    def items(self) -> list[tuple[K, G]]:
        """Each key that has a guard now, with its guard."""
        with lock:
            return list(self._guards.items())


def _in_use(guard: object) -> bool:
    if isinstance(guard, tuple | list):
        return any(map(_in_use, guard))
    if isinstance(guard, RetryBudget):
        return guard.statistics().retries > 0
    return isinstance(guard, Guard) and guard._in_use()


def keyed(factory: Callable[[Any], G], *, max_keys: int = 1024) -> Keyed[Any, G]:
    """Keep a guard for each host, tenant or other key: ``guards[key]`` is ``factory(key)``, made once.

    Args:
        factory: A plain function that makes the guard for a key.
        max_keys: How many guards to keep. Past that, the least recently used is forgotten, but never a limit
            that is in use, or a breaker that is open or is counting failures.

    Examples:
        ```python
        breakers = keyed(lambda host: CircuitBreaker(name=host))
        with breakers["example.com"]:
            pass
        ```
    """
    require_function(factory, "factory")
    if isinstance(factory, Guard) or is_async(factory) or not accepts(factory, 1):
        raise TypeError(
            "factory must be a plain function that makes the guard for a key, such as "
            f"`lambda key: CircuitBreaker(name=key)`, not {factory!r}"
        )
    return Keyed(factory, units.count(max_keys, "max_keys"))
