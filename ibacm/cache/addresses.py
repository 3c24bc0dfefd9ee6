"""The address table: the GID of each name and IP address.

The hosts file is read in place, so it costs no row and nothing can evict it. Rows are for what the
fabric has told us, and a row remembers the line that it replaced.
"""

from __future__ import annotations

import itertools
import zlib
from collections.abc import Iterator, Mapping

import attrs

from .bounded import BoundedDict
from .state import ABSENT, AFTER_EVERY_EVENT, NEVER, Event, Origin, State, after, staggered


@attrs.define(eq=False, weakref_slot=False)
class AddressRow:
    gid: bytes
    qpn: int  # 0 unless its owner has been heard
    origin: Origin
    state: State
    sequence: int
    learnt: float
    expires: float
    listed: bytes | None = None  # the hosts file's GID when the row was made


class Addresses:
    def __init__(self, limit: int, salt: int) -> None:
        """`salt` makes the lines of a file end at other times on each node."""
        self._salt = salt
        self.hosts: Mapping[bytes, bytes] = {}
        self.loaded = 0.0
        self.life = NEVER
        self.flushed: set[bytes] = set()  # lines that do not count until the next load
        # Our own addresses, and rows over a line: evicting one of those would revive the line.
        self.pinned: dict[bytes, AddressRow] = {}
        self.learnt: BoundedDict[bytes, AddressRow] = BoundedDict(limit)

    def __iter__(self) -> Iterator[bytes]:
        """Each address that may have a row. The table may change meanwhile."""
        hosts, others = self.hosts, itertools.chain(list(self.pinned), self.learnt)
        return itertools.chain(hosts, (key for key in others if key not in hosts))

    def load(self, hosts: Mapping[bytes, bytes], now: float, lifetime: float) -> None:
        self.hosts, self.loaded, self.life = hosts, now, lifetime
        self.flushed = set()
        self.pinned = {key: row for key, row in self.pinned.items() if now < row.expires}

    def get(self, key: bytes) -> AddressRow | None:
        row, listed = self.pinned.get(key) or self.learnt.get(key), self.listed(key)
        if row and (row.listed == listed or row.origin is Origin.LOCAL):
            return row
        if listed is None:
            return row if row and row.origin is not Origin.PRELOADED else None
        # A new hosts-file entry overrides a learnt address, but its last owner may object.
        is_disputed = row and row.gid != listed and (row.qpn or row.origin is not Origin.PRELOADED)
        state = after(ABSENT, Event.HINT if is_disputed else Event.ANSWER)
        expires = self.loaded + staggered(self.life, zlib.crc32(key, self._salt) / 2**32)
        return AddressRow(
            listed, 0, Origin.PRELOADED, state, AFTER_EVERY_EVENT, self.loaded, expires, listed
        )

    def listed(self, key: bytes) -> bytes | None:
        return None if key in self.flushed else self.hosts.get(key)

    def put(self, key: bytes, row: AddressRow, *, keep: bool = False) -> bool:
        """Store the row. Returns whether that evicted one that local clients use."""
        if row.listed or row.origin is Origin.LOCAL:
            self.learnt.pop(key)
            self.pinned[key] = row
            return False
        keep |= self.pinned.pop(key, None) is not None
        return self.learnt.put(key, row, keep=keep) is not None and keep

    def remove(self, key: bytes, *, with_line: bool) -> None:
        self.pinned.pop(key, None)
        self.learnt.pop(key)
        if with_line and key in self.hosts:
            self.flushed.add(key)
