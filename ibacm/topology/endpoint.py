"""A port and a partition that have addresses: its cache, its queue pair, and their wiring."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping

import attrs
import trio

from libacm.addresses import NO_GID, Address, Gid
from libacm.path import PathRecord
from libacm.wire import Status

from ..base.counters import Audits, Count
from ..base.limits import Quota
from ..base.retry import keep_open
from ..cache.cache import Cache, is_plausible
from ..cache.keys import FROM_GROUP, PLAIN, Key, PathParameters
from ..cache.preload import apply_settings, load_table
from ..cache.settings import Settings
from ..cache.state import Origin
from ..endpoint_info import EndpointInfo
from ..fabric.interface import (
    PARTITION_MASK,
    Datagram,
    FabricError,
    LockedMemoryRefused,
    NotPermitted,
    PortState,
)
from ..peers.announcer import Announcer
from ..peers.client import AddressClient
from ..peers.groups import Groups, group_route
from ..peers.listener import Listener, PeerAddress
from ..peers.responder import Responder
from ..resolve.audit import Auditor
from ..resolve.declined import Declined
from ..resolve.lookup import Lookups, Waiter
from ..resolve.requests import AddressRequest, Answer, PathRequest, Reply, Request
from ..resolve.route_queries import RouteQueries
from .neighbour_check import NeighbourCheck


def endpoint_key(port: PortState, number: int, pkey: int) -> str:
    """The key of what outlives an endpoint, such as its counters. Snapshots store it."""
    return f"{port.gid.packed[8:].hex()} {number} {pkey & PARTITION_MASK}"


class Endpoint:
    def __init__(
        self,
        info: EndpointInfo,
        lid_has_changed: bool,
        on_located: Callable[[Endpoint, bytes, int], None],
        on_doubt: Callable[[], None],
    ) -> None:
        """`on_located` is told each GID and LID that we learn, which hold in every partition.

        `on_doubt` is called when the routes have been put in doubt without a port event.
        """
        self.info = info
        self._context = context = info.context
        self._on_located = on_located
        self._on_doubt = on_doubt
        self.addresses = info.addresses
        self.groups = Groups(info, self._joined)
        self.peers = AddressClient(info, self.groups, lid_has_changed, self._take_neighbour)
        key = endpoint_key(info.state, info.port, info.pkey)
        refuted, salt = context.refuted_lines.setdefault(key, {}), context.random.getrandbits(32)
        self.cache = cache = Cache(info.state, self._settings(), context.limits, salt, refuted)
        cache.audited = trio.current_time()
        self.neighbours = NeighbourCheck(info, cache)
        routes = RouteQueries(info, cache, lambda gid, lid: on_located(self, gid, lid))
        audits = context.statistics.audits.setdefault(key, Audits())
        self.auditor = Auditor(info, cache, routes, audits, self.doubt_routes)
        self.lookups = Lookups(info, cache, self.peers, routes, self.auditor)
        self._announcer = Announcer(info, self.groups, self.peers)
        self._responder = Responder(info, routes.path_to_peer)
        self._listener = Listener(
            info,
            self.groups,
            self.peers,
            self._responder,
            self._announcer,
            self._take_peer,
            self._has_entry,
        )
        self._listens_through = self
        self._loading = trio.Lock()
        self._scope = trio.CancelScope()
        self.qkey_refused = False
        self.locked_memory_refused = False
        # For the status: the cache's sequence number when it was counted, until when, and what.
        self.entry_counts: tuple[int, float, dict[str, int]] | None = None

    @property
    def is_closed(self) -> bool:
        return self._scope.cancel_called

    @property
    def conflicts(self) -> dict[Address, Gid]:
        return self._announcer.conflicts

    def set_addresses(self, wanted: Mapping[Address, str]) -> bool:
        """Whether anything changed. Those that stay keep their order."""
        gone = [address for address in self.addresses if address not in wanted]
        new = [address for address in wanted if address not in self.addresses]
        for address in gone:
            del self.addresses[address]
        self.addresses.update(wanted)
        for address in gone + new:
            self.cache.forget_address(address.key)
        if new:
            self._add_loopback(new)
            self._announcer.announce(new)
            self.lookups.end_needless()
        return bool(gone or new)

    def port_event(self) -> None:
        self.doubt_all()
        self._add_loopback([])
        self.groups.rejoin()

    def doubt_all(self) -> None:
        self.cache.trust.note_event(self.cache.tick())
        self.lookups.start_over()

    def doubt_routes(self, *, check_each: bool = False) -> None:
        """As a port event, but the addresses stay trusted."""
        self.cache.trust.doubt_routes(self.cache.tick(), check_each=check_each)
        self.lookups.start_over()
        self._on_doubt()

    def load_hosts(self) -> None:
        cache = self.cache
        cache.addresses.load(self._context.config.hosts, trio.current_time(), cache.settings)
        cache.failures.clear()
        cache.tick()
        self.neighbours.check_all()
        self.lookups.end_needless()

    async def reconfigure(self) -> None:
        """Take today's options and hosts file."""
        before, self.cache.settings = self.cache.settings, self._settings()
        self.load_hosts()
        if self.cache.settings != before:
            await self.load(apply_settings(self.cache, self._context.random.random))

    def _settings(self) -> Settings:
        return Settings.of(self._context.options, asks_peers=not self.peers.why_disabled)

    async def wait_settled(self) -> None:
        """Until it is known whether a restored cache is valid."""
        await self.groups.tried.wait()

    def close(self) -> None:
        """Answer all who wait. `run` then frees the queue pair."""
        self._scope.cancel()
        self.groups.on_change = lambda: None
        self._leave_listener()
        self.groups.tried.set()
        self.lookups.close()
        self.cache.clear()

    # Endpoints on one subnet, of which one handles the multicasts for all.

    @property
    def can_listen_for_others(self) -> bool:
        """With `route_prot acm` each endpoint makes routes from what it hears itself."""
        is_joined = self.groups.base is not None and not self.groups.problem
        return is_joined and not (self.info.sa.is_silent or self.cache.settings.has_group_routes)

    def listen_through(self, endpoint: Endpoint, *, receives: bool) -> None:
        """`endpoint` handles the peers' requests, and may be this one."""
        self._leave_listener()
        self._listens_through = endpoint
        if endpoint is not self:
            endpoint._listener.others.append(self._listener)
        self.groups.listen(receives)

    def _leave_listener(self) -> None:
        if self._listens_through is not self:
            self._listens_through._listener.others.remove(self._listener)
            self._listens_through = self

    def _has_entry(self, key: bytes) -> bool:
        cache = self.cache
        return bool(
            cache.addresses.get(key)
            or key in self.peers.queries
            or (cache.failures and Key(key) in cache.failures)
        )

    def _copy_overheard(self, address: Address) -> None:
        """Take an address from the endpoint that has heard it for us."""
        theirs, key, now = self._listens_through.cache, address.key, trio.current_time()
        if theirs is not self.cache and self.cache.addresses.get(key) is None:
            row = theirs.addresses.get(key)
            if (
                row
                and row.origin in (Origin.OVERHEARD, Origin.PEER)
                and theirs.is_confirmed(row, now)
            ):
                self.cache.addresses.put(key, attrs.evolve(row, sequence=self.cache.tick()))
                self.neighbours.check([address])  # that endpoint follows other interfaces

    # Clients.

    def has_found(self, key: Key) -> bool:
        """True if the cache places the destination on this subnet. The hosts file names none."""
        now = trio.current_time()
        address, route = self.cache.find(key, now)
        is_learnt = address is not None and address.origin is not Origin.PRELOADED
        return is_plausible(route, now) or (is_learnt and is_plausible(address, now))

    def key_for(self, path: PathRecord) -> Key:
        return Key(Address.of(path.dlid or path.dgid).key, self._parameters(path))

    def resolve(self, request: AddressRequest, source: Address, reply: Reply) -> None:
        self.info.counters.own[Count.RESOLVE] += 1
        address, quota = request.destination, self._quota(request.remote)
        if address.is_ip:
            self.neighbours.start()
        self._copy_overheard(address)
        if request.recheck:
            self.lookups.recheck(address, source, quota, reply)
        else:
            self._look_up(request, address, Key(address.key), source, reply)

    def resolve_path(self, request: PathRequest, reply: Reply) -> None:
        path, quota = request.path, self._quota(request.remote)
        address, key = Address.of(path.dlid or path.dgid), self.key_for(path)
        if request.query_sa:
            self.auditor.verify(key, path, quota, reply)
        else:
            self.info.counters.own[Count.RESOLVE] += 1
            self._look_up(request, address, key, None, reply)

    def _look_up(
        self, request: Request, address: Address, key: Key, source: Address | None, reply: Reply
    ) -> None:
        lookups, caller = self.lookups, request.caller
        if request.decline:
            self.info.counters.count_reply(Status.ENODATA)
            declined = Declined(self.cache, lookups, self.auditor, address, key, source, caller)
            reply(Answer(Status.ENODATA, declined=declined))
        else:
            quota, waiter = self._quota(request.remote), Waiter(caller, reply, request.is_search)
            lookups.resolve(address, key, source, request.nodelay, quota, waiter)

    def _quota(self, remote: bool) -> Quota:
        return self._context.remote_lookups if remote else self._context.local_lookups

    def _parameters(self, path: PathRecord) -> PathParameters:
        state = self.info.state
        parameters = PathParameters(
            NO_GID if path.sgid == state.gid else path.sgid,
            0 if path.slid == state.lid else path.slid,
            path.dgid if path.dlid else NO_GID,
            path.traffic_class,
            path.qos_class,
            path.service_id if self._context.options.route_key == "service_id" else 0,
        )
        return PLAIN if parameters == PLAIN else parameters

    # What the cache learns.

    async def take_table(self, records: bytes, began: int) -> None:
        """Take the SA's path records. `began` is `cache.tick()` from before the query."""
        await self.load(load_table(self.cache, records, began, trio.current_time()))

    async def load(self, slices: Iterator[None]) -> None:
        async with self._loading:
            for _ in () if self.is_closed else slices:
                await trio.lowlevel.checkpoint()
                if self.is_closed:
                    return
        self.lookups.end_needless()

    def _take_peer(self, peer: PeerAddress, address: Address | None, origin: Origin) -> None:
        cache, gid, now = self.cache, peer.gid.packed, trio.current_time()
        cache.locate(gid, peer.lid)
        self._on_located(self, gid, peer.lid)
        if self._context.options.route_prot == "acm":
            path = group_route(self.info, peer.group, peer.gid, peer.lid)
            cache.learn_group_route(bytes(path), now)
        if address:
            cache.learn_address(address.key, gid, peer.qpn, origin, now)
            self.peers.found(address.key)

    def _take_neighbour(self, address: Address, gid: Gid) -> None:
        now = trio.current_time()
        self.cache.learn_address(address.key, gid.packed, 0, Origin.NEIGHBOUR, now)
        self.peers.found(address.key)

    def _add_loopback(self, addresses: list[Address]) -> None:
        if self._context.options.loopback_prot == "local":
            state = self.info.state
            path = self.info.path_to(state.gid, state.lid, mtu=state.mtu, rate=state.rate)
            keys = [address.key for address in addresses]
            self.cache.set_own_addresses(keys, path, trio.current_time())

    def _joined(self, records_changed: bool) -> None:
        for route in list(self.cache.routes.others) if records_changed else ():
            if route.parameters == FROM_GROUP and (found := self.cache.routes.others.get(route)):
                self.cache.doubt(found)
        self.peers.ask_again()
        self._announcer.wake.set()

    # The queue pair.

    async def run(self) -> None:
        with self._scope:
            self.neighbours.start_if_restored()
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self.peers.run)
                nursery.start_soon(self.lookups.run)
                if self.peers.why_disabled:
                    self.groups.problem = ""
                    self.groups.tried.set()
                    return
                await keep_open(self._serve_peers, self._lose_channel, self._context.random)

    async def _serve_peers(self) -> None:
        info, error = self.info, None
        try:
            depth = self._context.options.recv_depth
            info.sender.channel = channel = info.device.open_channel(
                info.port, info.pkey_index, depth
            )
        except NotPermitted:
            self.qkey_refused, self.peers.why_disabled = True, "the daemon lacks CAP_NET_RAW"
            self._note_problem(
                "without CAP_NET_RAW the kernel refuses our Q_Key, so peers can neither ask"
                " nor be asked; LIDs, GIDs and preloaded addresses still resolve"
            )
            await self.reconfigure()
            await trio.sleep_forever()
        self.locked_memory_refused = False

        def take_arrived() -> None:
            for datagram in () if self.is_closed else channel.take_arrived():
                self._take_datagram(datagram)

        try:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self.groups.run, channel)
                nursery.start_soon(self._responder.run)
                nursery.start_soon(self._announcer.run)
                try:
                    with self._context.events.watch(channel.descriptors, take_arrived):
                        while True:
                            self._take_datagram(await channel.receive())
                except FabricError as broken:  # raised here, it would be wrapped in a group
                    error = broken
                    nursery.cancel_scope.cancel()
        finally:
            await info.sender.close()
        if error:
            raise error

    def _take_datagram(self, datagram: Datagram) -> None:
        self._listener.take(datagram, self._listens_through._listener)

    def _lose_channel(self, error: FabricError) -> None:
        self.locked_memory_refused = isinstance(error, LockedMemoryRefused)
        self._note_problem(f"no queue pair: {error}")

    def _note_problem(self, problem: str) -> None:
        if problem != self.groups.problem:
            self._context.report(f"{self.info}: {problem}")
        self.groups.problem = problem
        self.groups.tried.set()
