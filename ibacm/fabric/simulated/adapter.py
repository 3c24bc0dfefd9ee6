"""Simulated adapters, ports and queue pairs, behind the interface of the real ones."""

from __future__ import annotations

import collections
import itertools
import math
from typing import TYPE_CHECKING, TypeVar

import attrs
import trio

from libacm.addresses import Gid
from libacm.path import MTU_BYTES

from ...mad.sa import SA_QPN
from ..interface import (
    FULL_MEMBER,
    PARTITION_MASK,
    Datagram,
    DeviceInfo,
    FabricError,
    NotPermitted,
    PortState,
    Target,
)

if TYPE_CHECKING:
    from .subnet import Subnet

_Channel = TypeVar("_Channel", bound="SimulatedChannel")

_METHOD, _TID = 3, slice(8, 16)
_RESPONSE = 0x80


def may_talk(pkey: int, other: int) -> bool:
    """One partition, and at least one full member of it."""
    same = pkey & PARTITION_MASK and not (pkey ^ other) & PARTITION_MASK
    return bool(same and (pkey | other) & FULL_MEMBER)


@attrs.define(eq=False)
class SimulatedPort:
    subnet: Subnet
    adapter: Adapter
    number: int
    state: PortState
    is_infiniband: bool = True
    channels: dict[int, SimulatedChannel] = attrs.Factory(dict)  # by a number from `Adapter.qpns`

    def channels_on(self, qpn: int) -> list[SimulatedChannel]:
        """QP 1 has one for each of its users."""
        return [channel for channel in self.channels.values() if channel.qpn == qpn]

    def raise_event(self) -> None:
        for device in self.adapter.open_devices:
            device.note_event(self.number)


@attrs.define(eq=False)
class Adapter:
    name: str
    guid: int
    description: str = ""
    ports: list[SimulatedPort] = attrs.Factory(list)
    open_devices: list[SimulatedDevice] = attrs.Factory(list)
    is_present: bool = True
    qpns: itertools.count[int] = attrs.Factory(lambda: itertools.count(72))


@attrs.define(eq=False)
class SimulatedFabric:
    """One machine's adapters."""

    adapters: list[Adapter] = attrs.Factory(list)
    has_cap_net_raw: bool = True
    slots: list[Adapter] = attrs.Factory(list)  # those on the PCI bus, even with no driver

    def devices(self) -> list[DeviceInfo]:
        slots = tuple(f"slot {number}" for number in range(len(self.slots)))
        places = {each: (slots[index], slots[:index]) for index, each in enumerate(self.slots)}
        return [DeviceInfo(each, each.name, *places.get(each, ("", ()))) for each in self.adapters]

    def open(self, device: DeviceInfo) -> SimulatedDevice:
        for adapter in self.adapters:
            if adapter is device.key:
                return SimulatedDevice(self, adapter)
        raise FabricError(f"{device.name} is gone")

    def remove(self, adapter: Adapter) -> None:
        """Like Soft-RoCE, it raises no event on the device itself."""
        self.adapters.remove(adapter)
        adapter.is_present = False
        for port in adapter.ports:
            port.subnet.change(port, active=False)


class SimulatedDevice:
    event_descriptors = ()

    def __init__(self, fabric: SimulatedFabric, adapter: Adapter) -> None:
        self._fabric = fabric
        self._adapter = adapter
        self._pending: set[int] = set()
        self._waiter = trio.lowlevel.ParkingLot()
        self._has_failed = False
        self._channels: list[SimulatedChannel] = []
        self.guid = adapter.guid
        self.port_count = len(adapter.ports)
        adapter.open_devices.append(self)

    def note_event(self, port: int) -> None:
        if self._adapter.is_present:
            self._pending.add(port)
            self._waiter.unpark_all()

    def fail(self) -> None:
        """As after a fatal error of the adapter."""
        self._has_failed = True
        self._waiter.unpark_all()

    def read_port(self, port: int) -> PortState | None:
        found = self._adapter.ports[port - 1]
        return found.state if found.is_infiniband else None

    async def wait_event(self) -> frozenset[int]:
        await trio.lowlevel.checkpoint()
        while not (self._pending or self._has_failed):
            await self._waiter.park()
        return self.take_events()

    def take_events(self) -> frozenset[int]:
        if self._has_failed:
            raise FabricError("the device has failed")
        ports, self._pending = frozenset(self._pending), set()
        return ports

    def open_channel(self, port: int, pkey_index: int, recv_depth: int) -> SimulatedChannel:
        if not self._fabric.has_cap_net_raw:
            raise NotPermitted("the Q_Key needs CAP_NET_RAW")
        return self._keep(SimulatedChannel(self._adapter.ports[port - 1], pkey_index, recv_depth))

    def open_mad_channel(
        self, port: int, pkey_index: int, timeout: float, *, rmpp: bool = False
    ) -> SimulatedAgent:
        return self._keep(SimulatedAgent(self._adapter.ports[port - 1], pkey_index, timeout, rmpp))

    def close(self) -> None:
        for channel in self._channels:
            channel.close()
        if self in self._adapter.open_devices:
            self._adapter.open_devices.remove(self)

    def _keep(self, channel: _Channel) -> _Channel:
        self._channels = [each for each in self._channels if each.is_open] + [channel]
        return channel


class SimulatedChannel:
    descriptors = ()

    def __init__(self, port: SimulatedPort, pkey_index: int, depth: int) -> None:
        if pkey_index >= len(port.state.pkeys):
            raise FabricError(f"there is no P_Key index {pkey_index}")
        self.port = port
        self.qpn = self._number = next(port.adapter.qpns)
        port.channels[self._number] = self
        self.groups: set[tuple[Gid | None, int]] = set()
        self._pkey_index = pkey_index
        self._depth = depth
        self._inbox: collections.deque[Datagram | FabricError] = collections.deque()
        self._waiter = trio.lowlevel.ParkingLot()

    @property
    def pkey(self) -> int:
        pkeys = self.port.state.pkeys
        return pkeys[self._pkey_index] if self._pkey_index < len(pkeys) else 0

    @property
    def is_open(self) -> bool:
        return self._number in self.port.channels

    def deliver(self, arrival: Datagram | FabricError) -> None:
        if len(self._inbox) < self._depth:
            self._inbox.append(arrival)
            self._waiter.unpark_all()

    async def send(self, target: Target, payload: bytes) -> None:
        await trio.lowlevel.checkpoint_if_cancelled()
        if not self.is_open:
            raise FabricError("the queue pair is closed")
        state = self.port.state
        if len(payload) > MTU_BYTES[state.mtu]:
            raise FabricError("the datagram is larger than the port's MTU")
        if state.active and (target.gid or not state.grh_required):
            gid = state.gid if target.gid else None
            datagram = Datagram(payload, state.lid | target.path_bits, self.qpn, gid)
            self.port.subnet.transmit(self.port, self.pkey, target, datagram)
        await trio.lowlevel.cancel_shielded_checkpoint()

    async def receive(self) -> Datagram:
        if self._inbox:
            await trio.lowlevel.checkpoint()
        while not self._inbox:
            await self._waiter.park()
        arrival = self._inbox.popleft()
        if isinstance(arrival, FabricError):
            raise arrival
        return arrival

    def take_arrived(self) -> list[Datagram]:
        arrived = []
        while self._inbox and isinstance(first := self._inbox[0], Datagram):
            arrived.append(first)
            self._inbox.popleft()
        return arrived

    def attach(self, mgid: Gid, mlid: int) -> None:
        self.groups.add((mgid, mlid))

    def detach(self, mgid: Gid, mlid: int) -> None:
        self.groups.discard((mgid, mlid))

    def close(self) -> None:
        self.port.channels.pop(self._number, None)


class SimulatedAgent(SimulatedChannel):
    """A user of the kernel's MAD layer, which gets a reply only while its request is pending."""

    def __init__(self, port: SimulatedPort, pkey_index: int, timeout: float, rmpp: bool) -> None:
        super().__init__(port, pkey_index, depth=1 << 16)
        self.qpn = SA_QPN
        self.timeout = timeout
        self._rmpp = rmpp
        self._deadlines: dict[bytes, float] = {}  # by transaction ID

    async def send(self, target: Target, payload: bytes) -> None:
        if not payload[_METHOD] & _RESPONSE:
            payload = payload[:8] + self._number.to_bytes(4, "big") + payload[12:]
            self._deadlines[payload[_TID]] = trio.current_time() + self.timeout
        await super().send(target, payload)

    def deliver(self, arrival: Datagram | FabricError) -> None:
        if isinstance(arrival, FabricError) or self._accepts(arrival.payload):
            super().deliver(arrival)

    def _accepts(self, mad: bytes) -> bool:
        if len(mad) < _TID.stop or not mad[_METHOD] & _RESPONSE:
            return not self._rmpp
        return trio.current_time() <= self._deadlines.pop(mad[_TID], -math.inf)
