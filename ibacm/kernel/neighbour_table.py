"""A copy of the IPoIB interfaces' neighbour entries, kept current from the kernel's events."""

from __future__ import annotations

import logging
import socket
from collections.abc import Iterable

from libacm.addresses import Address, Gid

from . import ipoib, netlink, rtnetlink
from .ipoib import Interface
from .rtnetlink import Neighbour, NeighbourState, Tables

_BUFFER = 1 << 20  # room for the events when the kernel flushes a table of the default size
# In any other state the kernel sends to the entry's address, confirmed or not.
_WITHOUT_ADDRESS = (NeighbourState.NONE, NeighbourState.INCOMPLETE, NeighbourState.FAILED)


class NeighbourTable:
    """`events` is a routing socket in no group. Until `follow`, nothing makes it readable."""

    def __init__(self, tables: Tables, events: socket.socket, log: logging.Logger) -> None:
        self._tables = tables
        self._events = events
        self._log = log
        self.entries: dict[Interface, dict[Address, Gid]] = {}
        self._changed: set[Address] = set()
        self._is_behind = False

    def follow(self, interfaces: Iterable[Interface]) -> None:
        """Follow these interfaces and no others. A bond on another port is another interface."""
        wanted = set(interfaces)
        if wanted != self.entries.keys():
            self._read_all(wanted)

    def take_changes(self) -> frozenset[Address]:
        """The addresses whose entries have come, gone or changed GID since the last call."""
        batch = netlink.drain(self._events)
        for datagram in batch.datagrams:
            for message in netlink.messages(datagram):
                if entry := rtnetlink.parse_neighbour(message.body):
                    self._take(entry, is_deleted=message.type == rtnetlink.DELETE_NEIGHBOUR)
        if batch.overrun or self._is_behind:
            self._read_all(set(self.entries))
        changed, self._changed = frozenset(self._changed), set()
        return changed

    def _take(self, entry: Neighbour, *, is_deleted: bool) -> None:
        gid = None if is_deleted else _gid_of(entry)
        for interface, gids in self.entries.items():
            if interface.index != entry.index:
                continue
            if gid is None or gids.get(entry.ip) != gid:
                self._changed.add(entry.ip)
            if gid is None:
                gids.pop(entry.ip, None)
            else:
                gids[entry.ip] = gid

    def _read_all(self, interfaces: set[Interface]) -> None:
        """If the table cannot be read, every entry counts as gone until the next try."""
        before = self._flattened()
        self.entries = {interface: {} for interface in interfaces}
        by_index = {interface.index: gids for interface, gids in self.entries.items()}
        try:
            netlink.make_room(self._events, _BUFFER)
            # Ethernet's neighbours change all the time, and must not wake us.
            netlink.pass_only(self._events, rtnetlink.NEIGHBOUR_INDEX_AT, by_index)
            netlink.set_membership(self._events, rtnetlink.NEIGHBOUR_GROUP, True)
            for entry in self._tables.neighbours():
                if entry.index in by_index and (gid := _gid_of(entry)):
                    by_index[entry.index][entry.ip] = gid
            self._is_behind = False
        except (OSError, ValueError) as error:
            self._is_behind = True
            self._log.warning("cannot read the neighbour table: %s", error)
        self._changed.update(ip for _, ip, _ in before ^ self._flattened())

    def _flattened(self) -> set[tuple[Interface, Address, Gid]]:
        return {(each, *entry) for each, gids in self.entries.items() for entry in gids.items()}


def _gid_of(entry: Neighbour) -> Gid | None:
    return None if entry.state in _WITHOUT_ADDRESS else ipoib.gid_in(entry.link_address)
