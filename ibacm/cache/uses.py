"""The destinations that have been served, and how often each came from the cache."""

from __future__ import annotations

import attrs

from .bounded import BoundedDict
from .keys import Key


@attrs.define(eq=False, weakref_slot=False)
class Use:
    hits: int = 0


class Uses(BoundedDict[Key, Use]):
    def count(self, key: Key, hits: int, *, keep: bool) -> bool:
        """`keep` is for a local client's use. Returns whether the destination is new."""
        earlier = self.get(key)
        use = earlier or Use()
        use.hits += hits
        self.put(key, use, keep=keep)
        return earlier is None

    def hits(self, key: Key) -> int:
        use = self.get(key)
        return use.hits if use else 0
