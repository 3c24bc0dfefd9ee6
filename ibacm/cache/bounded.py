"""A dict that drops its oldest items, in two classes so that one cannot crowd out the other."""

from __future__ import annotations

import collections
from collections.abc import Iterator
from typing import Generic, TypeVar

K = TypeVar("K")
V = TypeVar("V")


class BoundedDict(Generic[K, V]):
    """`used` has the items that local clients use, and `unused` the others. Each has the limit."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self.used: collections.OrderedDict[K, V] = collections.OrderedDict()
        self.unused: collections.OrderedDict[K, V] = collections.OrderedDict()

    def __len__(self) -> int:
        return len(self.used) + len(self.unused)

    def __iter__(self) -> Iterator[K]:
        """Iterates over a copy of the keys, so the dict may change meanwhile."""
        return iter([*self.used, *self.unused])

    def get(self, key: K) -> V | None:
        return self.used.get(key) or self.unused.get(key)

    def pop(self, key: K) -> V | None:
        return self.used.pop(key, None) or self.unused.pop(key, None)

    def put(self, key: K, value: V, *, keep: bool = False) -> V | None:
        """`keep` is for a local client's use, which lasts. Returns the value evicted, if any."""
        if keep:
            self.unused.pop(key, None)
        items = self.used if keep or key in self.used else self.unused
        items[key] = value
        return items.popitem(last=False)[1] if len(items) > self._limit else None

    def keep(self, key: K) -> V | None:
        """As `put` with `keep`, for an item that is there already."""
        value = self.unused.get(key)
        return None if value is None else self.put(key, value, keep=True)
