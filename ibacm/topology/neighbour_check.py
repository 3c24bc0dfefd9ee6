"""Keeps an endpoint's IP addresses in agreement with the kernel's neighbour table.

With no daemon, a job connects to the GID that this table has for an address. So an address that
we learnt from the table ends with its entry. One from a peer or from the hosts file ends when the
table gives another port: C's daemons, and hosts with none, do not announce an address that moves.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from libacm.addresses import Address, Gid

from ..cache.cache import Cache
from ..cache.keys import Key
from ..cache.state import Origin
from ..endpoint_info import EndpointInfo


class NeighbourCheck:
    def __init__(self, info: EndpointInfo, cache: Cache) -> None:
        self._info = info
        self._cache = cache
        self._has_started = False

    def start(self) -> None:
        """Call it before serving an IP address. Until then, no neighbour wakes the daemon."""
        if not self._has_started:
            self._has_started = True
            self._info.context.host.follow_neighbours()
            self.check_all()

    def check_all(self) -> None:
        if self._has_started:
            self.check([*self._entries(), *self._learnt_from_the_table()])

    def start_if_restored(self) -> None:
        """The table may have changed since an earlier daemon learnt from it."""
        if self._learnt_from_the_table():
            self.start()

    def check(self, ips: Iterable[Address]) -> None:
        entries = self._entries()
        for ip in ips:
            row, gid = self._cache.addresses.get(ip.key), entries.get(ip)
            if row is None:
                continue
            if row.origin is Origin.NEIGHBOUR:
                is_wrong = gid is None or gid.packed != row.gid
            else:
                # By GUID, since an entry keeps its prefix after the SM has changed it.
                is_elsewhere = gid is not None and gid.packed[8:] != row.gid[8:]
                is_wrong = is_elsewhere and row.origin is not Origin.LOCAL
            if not is_wrong:
                continue
            if row.origin is Origin.PRELOADED:
                # The entry may be the old one, so the next request looks the address up.
                self._cache.addresses.refute(ip.key, row.gid)
                self._cache.tick()
            self._cache.forget_address(ip.key)

    def _entries(self) -> Mapping[Address, Gid]:
        return self._info.context.host.known_neighbours(self._info.state.gid, self._info.pkey)

    def _learnt_from_the_table(self) -> list[Address]:
        addresses = self._cache.addresses
        keys = [*addresses.pinned, *addresses.learnt]
        return [
            Key(key).address
            for key in keys
            if (row := addresses.get(key)) and row.origin is Origin.NEIGHBOUR
        ]
