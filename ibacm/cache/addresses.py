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
from .settings import Settings
from .state import AFTER_EVERY_EVENT, NEVER, SUSPECT, VALID, Origin, State, staggered

# The lines of the hosts file that the fabric has shown to be wrong. For each address: the GID in
# its line, and whether a peer has shown that, rather than the neighbour table.
Refuted = dict[bytes, tuple[bytes, bool]]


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
    def __init__(self, limit: int, salt: int, refuted: Refuted) -> None:
        """`salt` makes the lines of a file end at other times on each node.

        `refuted` is kept up to date. It outlives the rows, and this table too.
        """
        self._salt = salt
        self.hosts: Mapping[bytes, bytes] = {}
        self.loaded = 0.0
        self.life = NEVER
        self.refuted = refuted
        self.flushed: set[bytes] = set()  # lines that do not count until the next load
        # Our own addresses, and rows over a line, which the file's size bounds.
        self.pinned: dict[bytes, AddressRow] = {}
        self.learnt: BoundedDict[bytes, AddressRow] = BoundedDict(limit)

    def __iter__(self) -> Iterator[bytes]:
        """Each address that may have a row. The table may change meanwhile."""
        hosts, others = self.hosts, itertools.chain(list(self.pinned), self.learnt)
        return itertools.chain(hosts, (key for key in others if key not in hosts))

    def load(self, hosts: Mapping[bytes, bytes], now: float, settings: Settings) -> None:
        self.hosts, self.loaded, self.life = hosts, now, settings.hosts_life
        self.flushed = set()
        self.pinned = {key: row for key, row in self.pinned.items() if now < row.expires}
        for key, (gid, is_by_peer) in list(self.refuted.items()):
            if hosts.get(key) != gid or (is_by_peer and not settings.asks_peers):
                del self.refuted[key]

    def get(self, key: bytes) -> AddressRow | None:
        row, listed = self.pinned.get(key) or self.learnt.get(key), self.listed(key)
        if row and (row.listed == listed or row.origin is Origin.LOCAL):
            return row
        if listed is None or key in self.refuted:
            return row if row and row.origin is not Origin.PRELOADED else None
        # A new line overrides a learnt address, but the address's last owner may object.
        is_disputed = row and row.gid != listed and (row.qpn or row.origin is not Origin.PRELOADED)
        state = SUSPECT if is_disputed else VALID
        expires = self.loaded + staggered(self.life, zlib.crc32(key, self._salt) / 2**32)
        return AddressRow(
            listed, 0, Origin.PRELOADED, state, AFTER_EVERY_EVENT, self.loaded, expires, listed
        )

    def listed(self, key: bytes) -> bytes | None:
        return None if key in self.flushed else self.hosts.get(key)

    def put(self, key: bytes, row: AddressRow, *, keep: bool = False) -> None:
        if row.listed == row.gid:
            self.refuted.pop(key, None)
        elif row.listed:
            self.refuted[key] = row.listed, row.origin is not Origin.NEIGHBOUR
        if row.listed or row.origin is Origin.LOCAL:
            self.learnt.pop(key)
            self.pinned[key] = row
        else:
            self.learnt.put(key, row, keep=self.pinned.pop(key, None) is not None or keep)

    def remove(self, key: bytes) -> None:
        """Remove the row. A line that it has refuted stays refuted."""
        self.pinned.pop(key, None)
        self.learnt.pop(key)

    def refute(self, key: bytes, listed: bytes) -> None:
        """Remove the row, and set aside its line, which the neighbour table contradicts."""
        self.remove(key)
        self.refuted[key] = listed, False

    def flush(self, key: bytes) -> None:
        """Forget the address. Its line counts again after the next load, even if refuted."""
        self.remove(key)
        self.refuted.pop(key, None)
        if key in self.hosts:
            self.flushed.add(key)
