"""What requests have been told: the paths that the server may repeat, and recent failures."""

from __future__ import annotations

import collections
from typing import NamedTuple

import attrs

from ..base.counters import Counters
from .bounded import BoundedDict
from .keys import Key
from .state import PAST


@attrs.define(eq=False, weakref_slot=False)
class CachedPath:
    """The answer to one request until `good_until`, which only ever moves to the past."""

    path: bytes
    good_until: float
    counters: Counters
    hits: int = 0


class Paths:
    """A valid row rarely changes. When one does all paths are revoked, so none needs an index."""

    def __init__(self, limit: int, counters: Counters) -> None:
        self.counters = counters
        self.asked: BoundedDict[Key, CachedPath] = BoundedDict(limit)
        self._unrevoked: dict[Key, CachedPath] = {}

    def issue(self, key: Key, path: bytes, good_until: float, *, keep: bool) -> CachedPath:
        """The server may repeat it only if `keep`, as the rows of other paths may be evicted."""
        earlier = self.asked.get(key)
        good_until = good_until if keep else PAST
        if earlier and earlier.path == path and earlier.good_until >= good_until:
            return earlier
        cached = CachedPath(path, good_until, self.counters)
        if earlier:
            cached.hits, earlier.good_until = earlier.hits, PAST
        if self.asked.put(key, cached, keep=keep) and keep:
            self.revoke()
        if keep:
            self._unrevoked[key] = cached
        return cached

    def revoke(self) -> None:
        for cached in self._unrevoked.values():
            cached.good_until = PAST
        self._unrevoked.clear()


class Failure(NamedTuple):
    status: int
    sequence: int
    expires: float
    gid: bytes  # of the port that had no route, if it was asked for by name


class Failures(collections.OrderedDict[Key, Failure]):
    """Oldest first. Adding one drops those that have expired, so an idle daemon needs no timer."""

    def add(self, key: Key, failure: Failure, now: float, limit: int) -> None:
        self.pop(key, None)
        while self and (len(self) >= limit or next(iter(self.values())).expires <= now):
            self.popitem(last=False)
        self[key] = failure
