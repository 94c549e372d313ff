"""``keyed``: a guard for each host or tenant."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from itertools import islice
from typing import Any, Generic, TypeVar

from .._core import units
from .._core.threads.process_lock import ProcessLock
from .._retry.callables import is_async, require_function
from .common.guard import Guard
from .common.shared import lock
from .common.wrapping import accepts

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

    def __getitem__(self, key: K) -> G:
        """The guard of ``key``, which is made on first use."""
        with lock:
            if key in self._guards:
                self._guards.move_to_end(key)
                return self._guards[key]
        with self._making.get():
            if key in self._guards:  # another thread has just made it
                return self[key]
            guard = self._factory(key)
            with lock:
                self._make_room()
                self._guards[key] = guard
            return guard

    def _make_room(self) -> None:
        """Forget the least recently used guards. One with calls in it stays, or its limit could be passed."""
        excess = len(self._guards) + 1 - self._max_keys
        idle = (key for key, guard in self._guards.items() if not (isinstance(guard, Guard) and guard._in_use()))
        for key in list(islice(idle, max(0, excess))):
            del self._guards[key]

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


def keyed(factory: Callable[[Any], G], *, max_keys: int = 1024) -> Keyed[Any, G]:
    """Keep a guard for each host, tenant or other key: ``guards[key]`` is ``factory(key)``, made once.

    Args:
        factory: A plain function that makes the guard for a key.
        max_keys: How many guards to keep. Past that, the least recently used is forgotten, but never a bulkhead or
            limit that has calls running or waiting.

    Examples:
        >>> breakers = keyed(lambda host: CircuitBreaker(name=host))
        >>> with breakers["example.com"]:
        ...     pass
    """
    require_function(factory, "factory")
    if isinstance(factory, Guard) or is_async(factory) or not accepts(factory, 1):
        raise TypeError(
            "factory must be a plain function that makes the guard for a key, such as "
            f"`lambda key: CircuitBreaker(name=key)`, not {factory!r}"
        )
    return Keyed(factory, units.count(max_keys, "max_keys"))
