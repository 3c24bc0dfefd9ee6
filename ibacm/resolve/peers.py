"""The ports that an endpoint's cache entries lead to, by GID and by LID.

A subnet has up to 49,151, and each object for each of them costs 2 to 6 MB. So a peer has neither
a list nor a `Gid` of its own, and a LID has a tuple only if several peers share it.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import attrs

from libacm.addresses import AddressType, Gid

if TYPE_CHECKING:
    from ..endpoint_info import EndpointInfo
    from .destination import Destination

_GID_TYPE = bytes([AddressType.GID])
_LINK_LOCAL = Gid("fe80::").packed[:8]


@attrs.define(eq=False, weakref_slot=False)
class Peer:
    """A port that entries lead to. All their routes agree with `lid`."""

    key: bytes  # its GID's `Address.key`
    lid: int = 0
    heard_at: int = 0  # by the cache's count of news; 0 if we only know it from the SA or a file
    is_live: bool = False  # `lid` came from the fabric, not from a file
    last_entry: Destination | None = None  # the others are chained to it

    @property
    def gid(self) -> Gid:
        return Gid(self.key[1:])

    @property
    def entries(self) -> list[Destination]:
        found, entry = [], self.last_entry
        while entry:
            found.append(entry)
            entry = entry.earlier
        return found[::-1]


class Peers:
    """A peer lasts as long as an entry is linked to it."""

    def __init__(self, place: EndpointInfo) -> None:
        self._place = place
        self._prefix = place.state.gid.packed[:8]
        self._by_key: dict[bytes, Peer] = {}
        self._by_lid: dict[int, Peer | tuple[Peer, ...]] = {}

    def get(self, gid: Gid) -> Peer | None:
        return self._by_key.get(_GID_TYPE + gid.packed)

    def at(self, lid: int) -> tuple[Peer, ...]:
        found = self._by_lid.get(self._base(lid), ())
        return found if isinstance(found, tuple) else (found,)

    def set_lid(self, peer: Peer, lid: int) -> None:
        """0 if it is not known."""
        if peer.key[1:9] not in (self._prefix, _LINK_LOCAL):
            peer.lid = lid  # a router's, which any number of peers share
            return
        if peer.lid:
            self._place_at(peer.lid, tuple(each for each in self.at(peer.lid) if each is not peer))
        peer.lid = lid
        if lid:
            self._place_at(lid, (*self.at(lid), peer))

    def link(self, entry: Destination, gid: Gid) -> None:
        key = _GID_TYPE + gid.packed
        peer = self._by_key.get(key)
        if peer is None:
            peer = Peer(entry.key if entry.key == key else key)
            self._by_key[peer.key] = peer
        entry.peer, entry.earlier = peer, peer.last_entry
        if peer.last_entry:
            peer.last_entry.later = entry
        peer.last_entry = entry

    def unlink(self, entry: Destination) -> None:
        peer = entry.peer
        if peer is None:
            return
        if entry.earlier:
            entry.earlier.later = entry.later
        if entry.later:
            entry.later.earlier = entry.earlier
        else:
            peer.last_entry = entry.earlier
        entry.peer = entry.earlier = entry.later = None
        if peer.last_entry is None:
            self.set_lid(peer, 0)
            del self._by_key[peer.key]

    def _base(self, lid: int) -> int:
        lmc = self._place.state.lmc
        return lid >> lmc if lmc else lid  # even a shift by 0 would make another object

    def _place_at(self, lid: int, peers: tuple[Peer, ...]) -> None:
        if peers:
            self._by_lid[self._base(lid)] = peers[0] if len(peers) == 1 else peers
        else:
            self._by_lid.pop(self._base(lid), None)
