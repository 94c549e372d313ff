"""What is remembered by a name that strangers may choose, such as a host's, and so must have a bound."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Hashable
from typing import Generic, TypeVar
from weakref import WeakValueDictionary

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")

MOST = 1024


class Recent(Generic[K, V]):
    """Keeps the ``MOST`` values that were used last, and any other for as long as somebody holds it."""

    def __init__(self) -> None:
        self._kept: OrderedDict[K, V] = OrderedDict()
        self._dropped: WeakValueDictionary[K, V] = WeakValueDictionary()

    def get(self, key: K) -> V | None:
        value = self._kept.get(key)
        if value is not None:
            self._kept.move_to_end(key)
        elif (value := self._dropped.pop(key, None)) is not None:
            self.put(key, value)
        return value

    def forget(self, key: K) -> None:
        self._kept.pop(key, None)
        self._dropped.pop(key, None)

    def put(self, key: K, value: V) -> V:
        self._kept[key] = value
        self._kept.move_to_end(key)
        if len(self._kept) > MOST:
            oldest, dropped = self._kept.popitem(last=False)
            self._dropped[oldest] = dropped
        return value
