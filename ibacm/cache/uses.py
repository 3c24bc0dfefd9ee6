"""The destinations that have been served, and how often each came from the cache."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator

from .keys import PLAIN, Key


class Uses:
    """Each table drops its own oldest entries, so remote clients displace no local use."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        # Local clients' destinations with no parameters, by `Address.key`. The hit loops add to it.
        self.plain: dict[bytes, int] = {}
        self._with_parameters: dict[Key, int] = {}
        self._remote: dict[Key, int] = {}

    def __len__(self) -> int:
        return len(self.plain) + len(self._with_parameters) + len(self._remote)

    def __iter__(self) -> Iterator[Key]:
        """Iterates over a copy of the keys, so the tables may change meanwhile."""
        others = [*self._with_parameters, *self._remote]
        return itertools.chain(map(Key, list(self.plain)), others)

    def __contains__(self, key: Key) -> bool:
        return self._local_hits(key) is not None or key in self._remote

    def of_local_clients(self) -> Iterator[tuple[Key, int]]:
        yield from zip(map(Key, self.plain), self.plain.values())
        yield from self._with_parameters.items()

    def restore(self, counts: Iterable[tuple[Key, int]]) -> None:
        """Take what `of_local_clients` gave."""
        for key, hits in counts:
            if key.parameters == PLAIN:
                self.plain[key.destination] = hits
            else:
                self._with_parameters[key] = hits

    def hits(self, key: Key) -> int:
        return (self._local_hits(key) or 0) + self._remote.get(key, 0)

    def count(self, key: Key, hits: int, *, keep: bool) -> bool:
        """`keep` is for a local client's use. Returns whether the destination is new."""
        is_new, local = key not in self, self._local_hits(key)
        hits += (local or 0) + self._remote.pop(key, 0)
        if local is None and not keep:
            self._remote[key] = hits
        elif key.parameters == PLAIN:
            self.plain[key.destination] = hits
        else:
            self._with_parameters[key] = hits
        if is_new:
            self.trim()
        return is_new

    def pop(self, key: Key) -> None:
        if key.parameters == PLAIN:
            self.plain.pop(key.destination, None)
        self._with_parameters.pop(key, None)
        self._remote.pop(key, None)

    def trim(self) -> None:
        """Many go at once, since a dict is slow to find its oldest key after each removal."""
        for table in self.plain, self._with_parameters, self._remote:
            if (excess := len(table) - self._limit) > 0:
                for key in list(itertools.islice(table, excess + self._limit // 16)):
                    del table[key]  # type: ignore[arg-type]

    def _local_hits(self, key: Key) -> int | None:
        if key.parameters == PLAIN:
            return self.plain.get(key.destination)
        return self._with_parameters.get(key)
