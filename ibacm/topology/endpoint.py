"""A port and a partition that have addresses: its queue pair, and what it hears there."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import NoReturn

import attrs
import trio

from libacm.addresses import NO_GID, Address, Gid
from libacm.path import PATH_RECORD, PathRecord
from libacm.wire import Status

from ..endpoint_info import EndpointInfo
from ..fabric.interface import FIRST_MULTICAST_LID, Channel, Datagram, FabricError, NotPermitted
from ..limits import Quota
from ..mad.acm import PeerRequest, parse_peer_message
from ..peers.client import PeerAddress
from ..peers.groups import Groups
from ..peers.responder import PendingResponse
from ..resolve.counters import Count
from ..resolve.destination import PLAIN, Origin, PathParameters
from ..resolve.lookups import Lookups
from ..resolve.requests import Answer, PathRequest, Reply
from ..retry import Signal, back_off
from ..sa.client import Outcome, Query

_ANNOUNCE_JITTER = 1.0
_ANNOUNCE_PACE = 0.05


class Endpoint:
    def __init__(
        self,
        place: EndpointInfo,
        lid_has_changed: bool,
        on_heard: Callable[[Endpoint, Gid, int], None],
        on_route: Callable[[Gid, int], None],
    ) -> None:
        self.place = place
        self._context = place.context
        self._on_heard = on_heard
        self.groups = Groups(place, self._joined)
        self.lookups = Lookups(place, self.groups, lid_has_changed, on_route)
        self.cache = self.lookups.cache
        self.addresses = place.addresses
        self._direct_queries: dict[Query, tuple[Reply, Quota]] = {}
        self._unannounced: list[Address] = []
        self._announce = Signal()
        self._scope = trio.CancelScope()

    @property
    def is_closed(self) -> bool:
        return self._scope.cancel_called

    def set_addresses(self, wanted: Mapping[Address, str]) -> bool:
        """Whether anything changed. Those that stay keep their order."""
        gone = [address for address in self.addresses if address not in wanted]
        new = [address for address in wanted if address not in self.addresses]
        for address in gone:
            del self.addresses[address]
        self.addresses.update(wanted)
        for address in gone + new:
            entry = self.cache.get(address.key)
            if entry:
                self.lookups.flush(entry)
        if self._context.options.loopback_prot == "local":
            for address in new:
                self._add_loopback(address)
        if self._context.options.announce:
            self._unannounced += new
            self._announce.set()
        return bool(gone or new)

    def rebuild_loopback(self) -> None:
        if self._context.options.loopback_prot == "local":
            for address in self.addresses:
                self._add_loopback(address)

    def suspect_all(self) -> None:
        self.lookups.suspect_all()
        self.groups.rejoin()

    def close(self) -> None:
        """Answer all who wait. `run` then frees the queue pair."""
        self._scope.cancel()
        self.groups.tried.set()
        self.lookups.close(Status.ENOTCONN)
        for query in list(self._direct_queries):
            self.place.sa.cancel(query)
            self._direct_query_done(query, Outcome(Status.ENOTCONN))

    # Clients.

    def resolve(
        self, address: Address, source: Address, nodelay: bool, remote: bool, reply: Reply
    ) -> None:
        self._resolve(address, PLAIN, source, nodelay, remote, reply)

    def resolve_path(self, request: PathRequest, reply: Reply) -> None:
        path = request.path
        address = Address.of(path.dlid or path.dgid)
        variant = self._variant(path)
        plain = self.cache.get(address.key) if variant is not PLAIN else None
        if plain and plain.peer and trio.current_time() < plain.good_until:
            # What the plain entry's path already satisfies needs no entry of its own.
            satisfied = PathParameters(
                dgid=variant.dgid if variant.dgid == plain.peer.gid else NO_GID
            )
            if plain.route_origin is Origin.PRELOADED:
                satisfied = attrs.evolve(variant, sgid=NO_GID, slid=0, dgid=satisfied.dgid)
            if satisfied == variant:
                # Not for the memo: once the SA has confirmed that path, it is for one class only.
                self._resolve(address, PLAIN, None, True, request.remote, _without_entry(reply))
                return
        self._resolve(address, variant, None, request.nodelay, request.remote, reply)

    def query_sa(self, request: PathRequest, reply: Reply) -> None:
        """Ask the SA, and leave the cache out of it."""
        quota, path, state = self._quota(request.remote), request.path, self.place.state
        if not quota.take():
            self.place.tally.own[Count.ERROR] += 1
            reply(Answer(Status.ENOMEM))
            return
        if path.sgid == NO_GID and not path.slid:
            path = attrs.evolve(path, sgid=state.gid, slid=state.lid)
        self.place.tally.count(Count.ROUTE_QUERY)
        query: Query = self.place.sa.query_path(
            attrs.evolve(path, pkey=path.pkey or self.place.pkey),
            lambda outcome: self._direct_query_done(query, outcome),
            can_wait=request.remote,
        )
        self._direct_queries[query] = reply, quota

    def _direct_query_done(self, query: Query, outcome: Outcome) -> None:
        reply, quota = self._direct_queries.pop(query)
        quota.release()
        # As in C, such a failure is the endpoint's error, but not the daemon's.
        self.place.tally.own[Count.ERROR] += bool(outcome.status)
        reply(Answer(outcome.status, outcome.record[: PATH_RECORD.size]))

    def _quota(self, remote: bool) -> Quota:
        return self._context.remote_lookups if remote else self._context.local_lookups

    def _variant(self, path: PathRecord) -> PathParameters:
        state = self.place.state
        variant = PathParameters(
            NO_GID if path.sgid == state.gid else path.sgid,
            0 if path.slid == state.lid else path.slid,
            path.dgid if path.dlid else NO_GID,
            path.traffic_class,
            path.qos_class,
            path.service_id if self._context.options.route_key == "service_id" else 0,
        )
        return PLAIN if variant == PLAIN else variant

    def _resolve(
        self,
        address: Address,
        variant: PathParameters,
        source: Address | None,
        nodelay: bool,
        remote: bool,
        reply: Reply,
    ) -> None:
        self.place.tally.own[Count.RESOLVE] += 1
        entry = self.cache.obtain(address.key, variant, spare=remote)
        if entry is None:
            self.lookups.refuse(reply, Status.ENOMEM)
        else:
            self.lookups.resolve(entry, address, source, self._quota(remote), nodelay, reply)

    # Our own addresses.

    def forget_learnt(self, address: Address) -> None:
        entry = self.cache.get(address.key)
        if entry and entry.address_origin is not Origin.PRELOADED:
            self.lookups.flush(entry)

    def _add_loopback(self, address: Address) -> None:
        entry, state = self.cache.obtain(address.key), self.place.state
        if entry:
            path = self.place.path_to(state.gid, state.lid, mtu=state.mtu, rate=state.rate)
            self.cache.set_address(entry, state.gid, Origin.LOCAL)
            self.cache.set_route(entry, path, state.gid, state.lid, Origin.LOCAL)
            self.lookups.changed(entry)

    async def _announce_addresses(self) -> NoReturn:
        while True:
            await self._announce.wait()
            if self._unannounced:
                await trio.sleep(self._context.random.uniform(0, _ANNOUNCE_JITTER))
            while self._unannounced and self.groups.base:
                address = self._unannounced.pop(0)
                if address in self.addresses:
                    await self.lookups.asker.announce(address)
                    await trio.sleep(_ANNOUNCE_PACE)

    # The queue pair.

    async def run(self) -> None:
        with self._scope:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self.lookups.asker.run)
                nursery.start_soon(self.lookups.graces.run)
                nursery.start_soon(self._keep_channel_open)

    async def _keep_channel_open(self) -> None:
        place = self.place
        pauses = back_off(self._context.random, 0.1, 30)
        while True:
            opened_at = trio.current_time()
            try:
                depth = self._context.options.recv_depth
                problem = await self._serve(
                    place.device.open_channel(place.port, place.pkey_index, depth)
                )
            except NotPermitted:
                self.lookups.asker.forbidden = True
                self._lose_channel(
                    "without CAP_NET_RAW the kernel refuses our Q_Key, so peers can neither ask"
                    " nor be asked; LIDs, GIDs and preloaded addresses still resolve"
                )
                return
            except FabricError as error:
                problem = error
            self._lose_channel(f"no queue pair: {problem}")
            if trio.current_time() - opened_at > 30:
                pauses = back_off(self._context.random, 0.1, 30)
            await trio.sleep(next(pauses))

    def _lose_channel(self, problem: str) -> None:
        if problem != self.groups.problem:
            self._context.report(f"{self.place}: {problem}")
        self.groups.problem = problem
        self.groups.tried.set()

    async def _serve(self, channel: Channel) -> FabricError:
        """Until the channel breaks."""
        try:
            async with trio.open_nursery() as nursery:
                self.place.outlet.channel = channel
                nursery.start_soon(self.groups.run, channel)
                nursery.start_soon(self.lookups.responder.run)
                nursery.start_soon(self._announce_addresses)
                try:
                    while True:
                        self._hear(await channel.receive(), channel.qpn)
                except FabricError as error:
                    problem = error
                    nursery.cancel_scope.cancel()
            return problem
        finally:
            await self.place.outlet.close()

    def _joined(self, records_changed: bool) -> None:
        if records_changed and self._context.options.route_prot == "acm":
            self.lookups.suspect_all()
        self.lookups.asker.ask_again()
        self._announce.set()

    def _hear(self, datagram: Datagram, own_qpn: int) -> None:
        drop, state = self._context.drop, self.place.state
        is_echo = (datagram.gid, datagram.qpn) == (state.gid, own_qpn)
        if is_echo and datagram.lid == state.lid and self._context.options.loopback_prot == "local":
            return  # each of our requests comes back to us, and we know our own addresses
        try:
            message = parse_peer_message(datagram.payload)
            gid = _sender_gid(datagram)
        except ValueError as error:
            return drop("malformed", datagram.lid, error)
        group = self.groups.best_shared(message.groups)
        if group is None:
            return drop("no shared group", datagram.lid)
        if gid == state.gid and not state.owns_lid(datagram.lid):
            return drop("unsolicited", datagram.lid, "with our own GID")
        sighting = PeerAddress(gid, datagram.lid, datagram.qpn, group)
        is_asked = self.lookups.asker.is_asking(message.tid)
        if isinstance(message, PeerRequest):
            if not is_echo or (message.source in self.addresses and is_asked):
                self._heard_from(sighting)
                self._hear_request(
                    message, sighting, PendingResponse(message.tid, datagram.qpn, group.mgid)
                )
        elif is_asked:
            self._heard_from(sighting)
            self.lookups.asker.take_response(message.tid, sighting)
        else:
            drop("unsolicited", datagram.lid)

    def _heard_from(self, sighting: PeerAddress) -> None:
        if self.cache.heard_from(sighting.gid, sighting.lid):
            self._on_heard(self, sighting.gid, sighting.lid)

    def _hear_request(
        self, request: PeerRequest, sighting: PeerAddress, owed: PendingResponse
    ) -> None:
        is_for_us = request.destination in self.addresses
        source = request.source
        claims_ours = source in self.addresses and sighting.gid != self.place.state.gid
        if source.is_port_address or claims_ours:
            # Nothing to learn; but it can still be answered, at the GID in its header.
            if not is_for_us:
                return
            source = Address.of(sighting.gid)
        entry = self.cache.obtain(source.key, spare=True)
        if entry is None and is_for_us:
            entry = self.cache.obtain(source.key)
        if entry and not source.is_port_address:
            self.lookups.learn(entry, sighting, Origin.OVERHEARD)
        if is_for_us and not (entry and self.lookups.answer_peer(entry, source, owed)):
            self._context.drop("overload", sighting.lid)
            if entry:
                self.cache.remove_if_empty(entry)


def _sender_gid(datagram: Datagram) -> Gid:
    gid = datagram.gid
    if gid is None or gid == NO_GID or gid.packed[0] == 0xFF:
        raise ValueError("without the sender's GID")
    if not 0 < datagram.lid < FIRST_MULTICAST_LID:
        raise ValueError("without the sender's LID")
    return gid


def _without_entry(reply: Reply) -> Reply:
    return lambda answer: reply(attrs.evolve(answer, cached=None))
