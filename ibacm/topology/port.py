"""One InfiniBand port: its SA client, and the endpoints that its state and addresses call for."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import NoReturn

import trio

from libacm.addresses import Address, Gid

from ..base.context import Context
from ..base.waiting import Signal
from ..cache.keys import Key
from ..endpoint_info import EndpointInfo
from ..fabric.interface import FULL_MEMBER, PARTITION_MASK, Device, PortState
from ..mad.sa import Attribute, Method, SaMad
from ..resolve.prefetch import Prefetcher
from ..resolve.table_source import SaTableSource
from ..sa.channel import SaChannel
from ..sa.client import SaClient
from ..sa.fallback import fall_back_to_umad
from ..sa.notices import Notices
from ..sa.subnet_id import SubnetId
from .endpoint import Endpoint, endpoint_key
from .preloader import Preloader

# The addresses of each partition, by the low 15 bits of its P_Key.
Addresses = Mapping[int, Mapping[Address, str]]
OnOpen = Callable[["Port", Endpoint], None]  # is given each new endpoint, before its preloads


class Port:
    def __init__(
        self,
        context: Context,
        device: Device,
        device_name: str,
        number: int,
        on_open: OnOpen,
        on_subnet: Callable[[], None],
    ) -> None:
        self._on_open = on_open
        self._context = context
        self._device = device
        self.device_name = device_name
        self.number = number
        self.ordinal = 0  # among all the node's ports, as in its default name
        self.state = PortState(active=False)
        self.sa_channel = SaChannel(context, device, number, self.__str__)
        self.sa = SaClient(context, self.sa_channel)
        self.subnet = SubnetId(self.sa, context.random, on_subnet)
        self._notices = Notices(
            context,
            self.sa_channel,
            self.sa,
            self.__str__,
            self._came_or_went,
            self._missed_notices,
        )
        self._endpoints: dict[int, Endpoint] = {}
        self._unstarted: list[Endpoint] = []
        self._endpoint_added = Signal()
        self._first_lid = 0
        self._event_at = -math.inf
        self.events = 0
        self.preloader = Preloader(context)
        self.prefetcher = Prefetcher(context, SaTableSource(), lambda: self.endpoints)

    def __str__(self) -> str:
        return f"{self.device_name} port {self.number}"

    @property
    def name(self) -> tuple[str, int]:
        return self.device_name, self.number

    @property
    def endpoints(self) -> list[Endpoint]:
        """In C's order: by P_Key index, in reverse."""
        order = [pkey & PARTITION_MASK for pkey in self.state.pkeys]
        partitions = sorted(self._endpoints, key=order.index, reverse=True)
        return [self._endpoints[partition] for partition in partitions]

    def take_event(self, state: PortState) -> None:
        """Take the port's state after an event of any kind. `arrange` must follow."""
        self._event_at = trio.current_time()
        self.events += 1
        self.take_state(state)

    def take_state(self, state: PortState) -> None:
        old, self.state = self.state, state
        if self._first_lid:
            self._doubt_route_file()
        elif state.active:
            guid, first_lids = state.gid.packed[8:], self._context.first_lids
            if guid in first_lids:
                self._doubt_route_file()
            self._first_lid = first_lids.setdefault(guid, state.lid)
        if state != old:
            what = f"LID {state.lid}, SM at LID {state.sm_lid}" if state.active else "not active"
            self._context.log.info("%s: %s", self, what)
        # Every cached path holds our LID and GID.
        if (state.active, state.lid, state.lmc, state.gid) != (True, old.lid, old.lmc, old.gid):
            self._close_endpoints()
        self.sa_channel.follow(state)
        self.sa.restart()
        self.subnet.follow(state)
        self._notices.renew()
        for partition, endpoint in list(self._endpoints.items()):
            if self._membership(partition) != (endpoint.info.pkey, endpoint.info.pkey_index):
                self._close(partition)
                continue
            endpoint.info.state, endpoint.info.event_at = state, self._event_at
            endpoint.port_event()

    def arrange(self, addresses: Addresses) -> bool:
        """Have an endpoint for each partition that has addresses. Whether anything changed."""
        wanted = {
            partition: found
            for partition, found in addresses.items()
            if found and self.state.active and self.is_member(partition)
        }
        gone = [partition for partition in self._endpoints if partition not in wanted]
        for partition in gone:
            self._close(partition)
        changed = bool(gone)
        for partition, found in wanted.items():
            endpoint = self._endpoints.get(partition) or self._open(partition)
            endpoint.info.device_name = self.device_name
            changed |= endpoint.set_addresses(found)
        self.prefetcher.review()
        return changed

    def is_member(self, pkey: int) -> bool:
        return self._membership(pkey & PARTITION_MASK) is not None

    def close(self) -> None:
        """Answer all who wait. Cancelling `run` frees the queue pairs."""
        self._close_endpoints()
        self.preloader.abandon()
        self.prefetcher.review()

    async def run(self) -> NoReturn:
        # A port that nobody uses gets no queue pairs.
        await self._endpoint_added.wait()
        async with trio.open_nursery() as nursery:
            notices = self._notices
            nursery.start_soon(
                self.sa_channel.run, notices.renew, self._hear_sa, notices.unsubscribe
            )
            nursery.start_soon(self.sa.run)
            nursery.start_soon(self.subnet.run)
            nursery.start_soon(fall_back_to_umad, self.sa_channel, self.sa)
            nursery.start_soon(self.preloader.run)
            nursery.start_soon(self.prefetcher.run)
            if self._context.options.sa_notices:
                nursery.start_soon(notices.run)
            while True:
                while self._unstarted:
                    nursery.start_soon(self._unstarted.pop().run)
                await self._endpoint_added.wait()
        raise AssertionError("unreachable")

    def _membership(self, partition: int) -> tuple[int, int] | None:
        """The P_Key and its index. A table may hold both memberships; the full one reaches more."""
        pkeys = self.state.pkeys
        for pkey in partition | FULL_MEMBER, partition:
            if partition and pkey in pkeys:
                return pkey, pkeys.index(pkey)
        return None

    def _open(self, partition: int) -> Endpoint:
        membership, state = self._membership(partition), self.state
        assert membership
        counters = self._context.totals.part(endpoint_key(state, self.number, partition))
        info = EndpointInfo(
            self._context,
            self._device,
            self.device_name,
            self.number,
            *membership,
            state,
            self.sa,
            counters,
            self._event_at,
        )
        endpoint = Endpoint(
            info, state.lid != self._first_lid, self._share_location, self._take_doubt
        )
        self._endpoints[partition] = endpoint
        self._context.log.info("%s: endpoint is up", info)
        self._unstarted.append(endpoint)
        self._endpoint_added.set()
        self._on_open(self, endpoint)
        endpoint.load_hosts()
        self.preloader.load(endpoint)
        return endpoint

    def _close_endpoints(self) -> None:
        for partition in list(self._endpoints):
            self._close(partition)

    def _close(self, partition: int) -> None:
        endpoint = self._endpoints.pop(partition)
        self._context.log.info("%s: endpoint is down", endpoint.info)
        endpoint.close()

    # News of other ports holds in every partition.

    def _share_location(self, by: Endpoint, gid: bytes, lid: int) -> None:
        for endpoint in self._endpoints.values():
            if endpoint is not by:
                endpoint.cache.locate(gid, lid)

    def _came_or_went(self, gid: Gid, came: bool) -> None:
        for endpoint in self._endpoints.values():
            if gid != self.state.gid:
                endpoint.cache.deny(Key.for_gid(gid.packed), was_wrong=not came)
            if came:  # we cannot tell which names or which LID it has
                endpoint.cache.failures.clear()

    def _missed_notices(self) -> None:
        for endpoint in self._endpoints.values():
            endpoint.doubt_all()
        self._take_doubt()

    def _take_doubt(self) -> None:
        self._doubt_route_file()
        self.prefetcher.review()

    def _doubt_route_file(self) -> None:
        self.preloader.trust.doubt(self._context.wall_time())

    async def _hear_sa(self, mad: SaMad) -> None:
        if (mad.method, mad.attribute) == (Method.REPORT, Attribute.NOTICE):
            await self._notices.take_report(mad)
        elif mad.method != Method.GET_RESPONSE or not self.sa.take_reply(mad):
            self._context.drop("unsolicited", self.state.sm_lid)
