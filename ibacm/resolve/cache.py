"""An endpoint's destinations, and what news about one port means for the rest of them."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Callable, Iterator
from typing import Union

import trio

from libacm.addresses import Address, Gid
from libacm.path import PATH_RECORD

from ..endpoint_info import EndpointInfo
from .destination import PAST, PLAIN, Destination, Failure, Origin, PathParameters
from .lifetimes import Lifetimes
from .peers import Peer, Peers

_Key = Union[bytes, tuple[bytes, PathParameters]]


def _key(address_key: bytes, variant: PathParameters) -> _Key:
    return address_key if variant is PLAIN else (address_key, variant)


class Cache:
    def __init__(self, place: EndpointInfo, on_route_lost: Callable[[Destination], None]) -> None:
        self._place = place
        self._on_route_lost = on_route_lost
        self._entries: dict[_Key, Destination] = {}
        # Those that no local client has use for, which are the first to go when we are full.
        self._spare: collections.OrderedDict[Destination, None] = collections.OrderedDict()
        self._failed: collections.deque[tuple[float, Destination]] = collections.deque(
            maxlen=place.context.limits.entries
        )
        self._peers = Peers(place)
        self._times = Lifetimes(place.context.random)
        self._failures_void_before = 0
        self.has_outdated_a_file = False  # a preloaded route has turned out wrong
        self.news = 0  # counts what we hear, to tell which of two things happened first

    def __len__(self) -> int:
        return len(self._entries)

    def __iter__(self) -> Iterator[Destination]:
        """Over a snapshot, so the cache may change meanwhile."""
        return iter(list(self._entries.values()))

    def __contains__(self, entry: Destination) -> bool:
        return self._entries.get(_key(entry.key, entry.variant)) is entry

    # Entries.

    def get(self, key: bytes, variant: PathParameters = PLAIN) -> Destination | None:
        return self._entries.get(_key(key, variant))

    def obtain(
        self, key: bytes, variant: PathParameters = PLAIN, *, spare: bool = False
    ) -> Destination | None:
        """Find or add an entry; None if there is no room. A spare one displaces only its like."""
        entry = self._entries.get(_key(key, variant))
        if entry:
            if not spare:
                self._spare.pop(entry, None)
            return entry
        self.sweep()
        if len(self._entries) >= self._place.context.limits.entries and not self._evict(spare):
            return None
        entry = self._entries[_key(key, variant)] = Destination(key, variant, self._place.tally)
        if spare:
            self._spare[entry] = None
        return entry

    def remove(self, entry: Destination) -> None:
        self.forget(entry)
        del self._entries[_key(entry.key, entry.variant)]
        self._spare.pop(entry, None)

    def clear(self) -> None:
        """Undo the links too: left to the garbage collector, a full cache could linger for ever."""
        for entry in self._entries.values():
            entry.peer = entry.earlier = entry.later = None
            _clear_route(entry)
        self._entries.clear()
        self._spare.clear()
        self._failed.clear()
        self._peers = Peers(self._place)

    def remove_if_empty(self, entry: Destination) -> None:
        if not (entry.peer or entry.path or entry.lookup or entry.failure) and entry in self:
            self.remove(entry)

    def sweep(self) -> None:
        """Let go of failures that have run out."""
        now = trio.current_time()
        while self._failed and self._failed[0][0] <= now:
            _, entry = self._failed.popleft()
            if entry.failure and entry.failure.until <= now:
                entry.failure = None
            self.remove_if_empty(entry)

    def _evict(self, only_spare: bool) -> bool:
        for _ in range(min(len(self._spare), 64)):
            entry = next(iter(self._spare))
            if entry.lookup is None:
                self.remove(entry)
                return True
            self._spare.move_to_end(entry)
        if only_spare:
            return False
        # The oldest, and many at once, because finding them means walking the cache.
        idle = (each for each in self._entries.values() if not (each.lookup or each.is_local))
        victims = list(itertools.islice(idle, 1 + len(self._entries) // 256))
        for entry in victims:
            self.remove(entry)
        return bool(victims)

    # What one entry knows.

    def set_address(self, entry: Destination, gid: Gid, origin: Origin) -> None:
        if entry.peer and entry.peer.gid != gid:
            self.forget(entry)
        if entry.peer is None:
            self._peers.link(entry, gid)
            entry.learnt_at = self._times.now(origin)
        if entry.address_origin is not Origin.PRELOADED:
            entry.address_origin = origin
        entry.address_expires = self._times.end(self._place.context.options.addr_timeout, origin)
        entry.address_is_suspect = False
        entry.failure = None
        entry.refresh()

    def set_route(
        self, entry: Destination, path: bytes, gid: Gid, lid: int, origin: Origin
    ) -> None:
        options = self._place.context.options
        entry.route_expires = self._times.end(options.route_timeout, origin)
        if entry.is_port_address:
            entry.route_expires = min(
                entry.route_expires, self._times.end(options.addr_timeout, origin)
            )
            if entry.peer and entry.peer.gid != gid:
                self._peers.unlink(entry)
            if entry.peer is None:
                self._peers.link(entry, gid)
        peer = entry.peer
        assert peer
        if origin is Origin.SA:
            self._doubt_others_at(lid, peer)
        self._move(peer, lid, but=entry)
        peer.is_live |= origin is not Origin.PRELOADED
        entry.path, entry.route_origin, entry.route_is_suspect = path, origin, False
        entry.learnt_at = self._times.now(origin)
        entry.failure = None
        entry.refresh()

    def drop_route(self, entry: Destination) -> None:
        self.has_outdated_a_file |= entry.route_origin is Origin.PRELOADED
        # A group's route is made from the address's sighting, so that is in doubt too.
        is_sighted = entry.address_origin is not Origin.PRELOADED
        if entry.is_port_address or (entry.route_origin is Origin.GROUP and is_sighted):
            self.forget(entry)
        else:
            _clear_route(entry)

    def forget(self, entry: Destination) -> None:
        """Back to the state that it started in."""
        self._peers.unlink(entry)
        entry.address_origin, entry.address_is_suspect, entry.qpn = None, False, 0
        _clear_route(entry)

    def expire(self, entry: Destination, now: float) -> None:
        if entry.peer and not entry.is_port_address and now >= entry.address_expires:
            self.forget(entry)
        elif entry.path and now >= entry.route_expires:
            if entry.is_port_address:
                self._peers.unlink(entry)
            _clear_route(entry)

    # Failures.

    def remember_failure(self, entry: Destination, status: int, news: int, gid: Gid | None) -> None:
        seconds = self._place.context.options.negative_timeout
        if seconds:
            entry.failure = Failure(status, trio.current_time() + seconds, news, gid)
            self._failed.append((entry.failure.until, entry))
            if entry.peer is None:
                self._spare[entry] = None

    def remembered_failure(self, entry: Destination, now: float) -> int:
        """Its status, or 0."""
        failure = entry.failure
        if failure is None or now >= failure.until or failure.news < self._failures_void_before:
            return 0
        if entry.lid:
            peers = self._peers.at(entry.lid)
        else:
            peer = self._peers.get(failure.gid) if failure.gid else None
            peers = (peer,) if peer else ()
        return 0 if any(peer.heard_at > failure.news for peer in peers) else failure.status

    def void_failures(self) -> None:
        self.news += 1
        self._failures_void_before = self.news

    # News.

    def suspect_all(self) -> None:
        self.void_failures()
        for entry in self._entries.values():
            if not entry.is_local:
                entry.route_is_suspect = bool(entry.path)
                entry.address_is_suspect |= entry.address_origin not in (None, Origin.PRELOADED)
                entry.is_overdue = False
                entry.good_until = PAST

    def heard_from(self, gid: Gid, lid: int) -> bool:
        """A port has spoken from `lid`. True if that is news, which outdates other routes."""
        self.news += 1
        peer = self._peers.get(gid)
        is_news = peer is None or not self.same_port(peer.lid, lid)
        # Virtual functions share a LID, which is why only a newcomer casts doubt on the others.
        if is_news:
            self.drop_routes_at(lid)
            for address in Address.of(gid), Address.of(lid):
                if entry := self.get(address.key):
                    entry.failure = None
        if peer:
            peer.heard_at, peer.is_live = self.news, True
            self._move(peer, lid)
        return is_news

    def seen_by_sa(self, gid: Gid, lid: int) -> None:
        """The SA has told another endpoint where a port is."""
        peer = self._peers.get(gid)
        self._doubt_others_at(lid, peer)
        if peer:
            self._move(peer, lid)

    def port_came_or_went(self, gid: Gid) -> None:
        self.news += 1
        if peer := self._peers.get(gid):
            peer.heard_at = self.news
            self._move(peer, 0)

    def drop_routes_to(self, gid: Gid) -> None:
        if peer := self._peers.get(gid):
            self._drop_routes(peer)

    def drop_routes_at(self, lid: int) -> None:
        for peer in self._peers.at(lid):
            self._drop_routes(peer)

    def heard_elsewhere(self, gid: Gid, lid: int, since: int) -> bool:
        peer = self._peers.get(gid)
        return peer is not None and peer.heard_at > since and not self.same_port(peer.lid, lid)

    def contradicts(self, gid: Gid, lid: int) -> bool:
        """Whether the fabric has told us otherwise than a file does."""
        peer = self._peers.get(gid)
        if peer and peer.is_live:
            return not self.same_port(peer.lid, lid)
        return any(other.is_live for other in self._peers.at(lid))

    def doubt_routes_unlike(self, path: bytes, gid: Gid, lid: int) -> None:
        """A route file may know of a change that raised no event on our port."""
        peer = self._peers.get(gid)
        if any(other.is_live for other in self._peers.at(lid)):
            self._doubt_others_at(lid, peer)
        for entry in peer.entries if peer else ():
            if entry.route_origin in (Origin.SA, Origin.GROUP):
                dlid = PATH_RECORD.decode(entry.path).dlid
                is_same_query = (entry.route_origin, entry.variant, dlid) == (Origin.SA, PLAIN, lid)
                if not self.same_port(dlid, lid) or (is_same_query and not agree(entry.path, path)):
                    entry.route_is_suspect, entry.good_until = True, PAST

    def same_port(self, lid: int, other: int) -> bool:
        lmc = self._place.state.lmc
        return lid >> lmc == other >> lmc

    def _doubt_others_at(self, lid: int, newcomer: Peer | None) -> None:
        """They have left that LID, unless they are virtual functions that share it."""
        if newcomer is None or not self.same_port(newcomer.lid, lid):
            for peer in self._peers.at(lid):
                for entry in peer.entries:
                    if entry.path and not entry.is_local:
                        entry.route_is_suspect, entry.good_until = True, PAST

    def _move(self, peer: Peer, lid: int, but: Destination | None = None) -> None:
        if not self.same_port(peer.lid, lid):
            self._peers.set_lid(peer, lid)
            self._drop_routes(peer, but)

    def _drop_routes(self, peer: Peer, but: Destination | None = None) -> None:
        for entry in peer.entries:
            if entry.path and entry is not but and not entry.is_local:
                self.drop_route(entry)
                self._on_route_lost(entry)
                self.remove_if_empty(entry)


def agree(path: bytes, other: bytes) -> bool:
    """In all that a route file tells."""
    a, b = PATH_RECORD.decode(path), PATH_RECORD.decode(other)
    return (a.dlid, a.sl, a.mtu, a.rate) == (b.dlid, b.sl, b.mtu, b.rate)


def _clear_route(entry: Destination) -> None:
    entry.path, entry.route_origin = b"", None
    entry.route_is_suspect = entry.is_overdue = False
    entry.good_until = PAST
