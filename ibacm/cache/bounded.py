"""A dict that drops its oldest items, in two classes so that one cannot crowd out the other."""

from __future__ import annotations

import collections
from collections.abc import Iterator
from typing import Generic, TypeVar

K = TypeVar("K")
V = TypeVar("V")


class BoundedDict(Generic[K, V]):
    """Items that local clients use are *kept*. Those from peers and remote clients are *spare*."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self.kept: collections.OrderedDict[K, V] = collections.OrderedDict()
        self.spare: collections.OrderedDict[K, V] = collections.OrderedDict()

    def __len__(self) -> int:
        return len(self.kept) + len(self.spare)

    def __iter__(self) -> Iterator[K]:
        """Iterates over a copy of the keys, so the dict may change meanwhile."""
        return iter([*self.kept, *self.spare])

    def get(self, key: K) -> V | None:
        return self.kept.get(key) or self.spare.get(key)

    def pop(self, key: K) -> V | None:
        return self.kept.pop(key, None) or self.spare.pop(key, None)

    def put(self, key: K, value: V, *, keep: bool = False) -> V | None:
        """An item that is kept stays so. Returns the value that had to make room, if any."""
        if keep:
            self.spare.pop(key, None)
        items = self.kept if keep or key in self.kept else self.spare
        items[key] = value
        return items.popitem(last=False)[1] if len(items) > self._limit else None

    def keep(self, key: K) -> V | None:
        """As `put`, for an item that may be spare."""
        value = self.spare.get(key)
        return None if value is None else self.put(key, value, keep=True)
