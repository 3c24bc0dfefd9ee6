"""Finds a peer's GID in the kernel's neighbour table.

Only an entry that the peer has just confirmed, or that an administrator wrote, is believed. A
stale one may name a replaced adapter, and the answer is cached for a day: so the kernel is made
to probe it, and to ask the whole link if the probe fails.
"""

from __future__ import annotations

import contextlib
import socket
from collections.abc import Iterator

import trio

from libacm.addresses import Address, AddressType, Gid

from . import ipoib, netlink
from .rtnetlink import (
    NEIGHBOUR_GROUP,
    Neighbour,
    NeighbourState,
    Tables,
    family_of,
    parse_neighbour,
)

# By default the kernel is done within 3 s for a new entry, and 11 s at worst for a stale one.
GIVE_UP = 12.0
# The table is the whole host's, and holds 1,024 entries by default.
MAX_SOLICITING = 256

_TRUSTED = (NeighbourState.REACHABLE, NeighbourState.PERMANENT, NeighbourState.NOARP)
_UNCONFIRMED = (NeighbourState.STALE, NeighbourState.DELAY)
_UNKNOWN = (NeighbourState.NONE, NeighbourState.FAILED)
_DISCARD_PORT = 9
_IP_UNICAST_IF, _IPV6_UNICAST_IF = 50, 76


class Neighbours:
    """`events` is a routing socket in no group: it is in one only while a lookup waits."""

    def __init__(self, tables: Tables, events: socket.socket) -> None:
        self._tables = tables
        self._events = events
        self._soliciting = trio.Semaphore(MAX_SOLICITING)
        self._reading = trio.Lock()
        self._listeners = 0
        self._sleepers: dict[tuple[int, Address], set[trio.CancelScope]] = {}

    async def find(self, index: int, ip: Address) -> Gid | None:
        """Raises OSError if the kernel refuses."""
        entry = self._tables.neighbour(index, ip)
        if entry is not None and entry.state in _TRUSTED:
            return ipoib.gid_in(entry.link_address)
        with trio.move_on_after(GIVE_UP):
            async with self._soliciting:
                with self._listening():
                    return await self._solicit(index, ip)
        return None

    async def _solicit(self, index: int, ip: Address) -> Gid | None:
        asked_the_link = False
        while True:
            entry = self._tables.neighbour(index, ip)
            if entry is None or entry.state in _UNKNOWN:
                if asked_the_link:
                    return None
                asked_the_link = True
                self._prompt(index, ip, None)
            elif entry.state in _TRUSTED:
                return ipoib.gid_in(entry.link_address)
            elif entry.state in _UNCONFIRMED:
                self._prompt(index, ip, entry)
            await self._wait_for_news((index, ip))

    def _prompt(self, index: int, ip: Address, entry: Neighbour | None) -> None:
        try:
            if entry is None:
                self._tables.solicit(index, ip)
            else:
                self._tables.probe(entry)
        except PermissionError:
            _send_empty_datagram(index, ip)

    @contextlib.contextmanager
    def _listening(self) -> Iterator[None]:
        if not self._listeners:
            netlink.set_membership(self._events, NEIGHBOUR_GROUP, True)
        self._listeners += 1
        try:
            yield
        finally:
            self._listeners -= 1
            if not self._listeners:
                netlink.set_membership(self._events, NEIGHBOUR_GROUP, False)

    async def _wait_for_news(self, key: tuple[int, Address]) -> None:
        """One sleeper at a time reads the socket for all, and wakes each by its cancel scope."""
        sleepers = self._sleepers.setdefault(key, set())
        with trio.CancelScope() as sleep:
            sleepers.add(sleep)
            try:
                async with self._reading:
                    while True:
                        await trio.lowlevel.wait_readable(self._events)
                        self._wake(netlink.pending(self._events))
            finally:
                sleepers.remove(sleep)
                if not sleepers:
                    del self._sleepers[key]

    def _wake(self, batch: netlink.Batch) -> None:
        changed = {
            (entry.index, entry.ip)
            for datagram in batch.datagrams
            for message in netlink.messages(datagram)
            if (entry := parse_neighbour(message.body))
        }
        for key in self._sleepers if batch.overrun else changed:
            for sleep in self._sleepers.get(key, ()):
                sleep.cancel()


def _send_empty_datagram(index: int, ip: Address) -> None:
    """Without CAP_NET_ADMIN, only a packet to send makes the kernel solicit."""
    with socket.socket(family_of(ip), socket.SOCK_DGRAM | socket.SOCK_NONBLOCK) as sock:
        if ip.type is AddressType.IPV4:
            sock.setsockopt(socket.IPPROTO_IP, _IP_UNICAST_IF, index.to_bytes(4, "big"))
        else:
            sock.setsockopt(socket.IPPROTO_IPV6, _IPV6_UNICAST_IF, index.to_bytes(4, "big"))
        sock.sendto(b"", (str(ip), _DISCARD_PORT))
