"""Simulated adapters, ports and queue pairs, behind the interface of the real ones."""

from __future__ import annotations

import collections
import itertools
from typing import TYPE_CHECKING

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

_KERNEL_TID = b"\x00\x00\x00\x06"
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
    channels: dict[int, SimulatedChannel] = attrs.Factory(dict)

    def raise_event(self) -> None:
        for device in self.adapter.open_devices:
            device.note_event(self.number)


@attrs.define(eq=False)
class Adapter:
    name: str
    guid: int
    ports: list[SimulatedPort] = attrs.Factory(list)
    open_devices: list[SimulatedDevice] = attrs.Factory(list)
    is_present: bool = True
    qpns: itertools.count[int] = attrs.Factory(lambda: itertools.count(72))


@attrs.define(eq=False)
class SimulatedFabric:
    """One machine's adapters."""

    adapters: list[Adapter] = attrs.Factory(list)
    has_cap_net_raw: bool = True

    def devices(self) -> list[DeviceInfo]:
        return [DeviceInfo(adapter, adapter.name) for adapter in self.adapters]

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
        if self._has_failed:
            raise FabricError("the device has failed")
        ports, self._pending = frozenset(self._pending), set()
        return ports

    def open_channel(self, port: int, pkey_index: int, recv_depth: int) -> SimulatedChannel:
        if not self._fabric.has_cap_net_raw:
            raise NotPermitted("the Q_Key needs CAP_NET_RAW")
        return self._open(port, pkey_index, next(self._adapter.qpns), recv_depth)

    def open_mad_channel(self, port: int, pkey_index: int, timeout: float) -> SimulatedChannel:
        return self._open(port, pkey_index, SA_QPN, 1 << 16)

    def close(self) -> None:
        for channel in self._channels:
            channel.close()
        if self in self._adapter.open_devices:
            self._adapter.open_devices.remove(self)

    def _open(self, port: int, pkey_index: int, qpn: int, depth: int) -> SimulatedChannel:
        found = self._adapter.ports[port - 1]
        if pkey_index >= len(found.state.pkeys):
            raise FabricError(f"there is no P_Key index {pkey_index}")
        channel = found.channels[qpn] = SimulatedChannel(found, pkey_index, qpn, depth)
        self._channels = [each for each in self._channels if each.is_open] + [channel]
        return channel


class SimulatedChannel:
    def __init__(self, port: SimulatedPort, pkey_index: int, qpn: int, depth: int) -> None:
        self.port = port
        self.qpn = qpn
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
        return self.port.channels.get(self.qpn) is self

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
        if self.qpn == SA_QPN and not payload[3] & _RESPONSE:
            payload = payload[:8] + _KERNEL_TID + payload[12:]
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

    def attach(self, mgid: Gid, mlid: int) -> None:
        self.groups.add((mgid, mlid))

    def detach(self, mgid: Gid, mlid: int) -> None:
        self.groups.discard((mgid, mlid))

    def close(self) -> None:
        if self.is_open:
            del self.port.channels[self.qpn]
