"""A made-up computer on a simulated subnet: its adapters, and the operating system around them."""

from __future__ import annotations

from collections.abc import Sequence

import trio

from libacm.addresses import Address, AddressType, Gid

from ..base.host import InterfaceAddress
from ..base.waiting import Signal
from ..config.addresses import AddressLine
from ..fabric.interface import FIRST_MULTICAST_LID, PortState
from ..fabric.simulated.adapter import Adapter, SimulatedFabric, SimulatedPort
from ..fabric.simulated.subnet import Subnet

DEVICE = "ibsim0"
_FIRST_LID = 10
MOST_HOSTS = FIRST_MULTICAST_LID - 1 - _FIRST_LID
_GUID_BASE = 0x0200_0000_0000_0000
_LINK_LOCAL = bytes.fromhex("fe80000000000000")
_PREFIX_BYTES = {AddressType.IPV4: 3, AddressType.IPV6: 8}


class SimulatedMachine:
    """Host `number`, with one active port. It is its own `Host`, and `fabric` is its `Fabric`."""

    def __init__(self, subnet: Subnet, number: int, pkeys: Sequence[int] = (0xFFFF,)) -> None:
        self.subnet = subnet
        self.name = f"host{number}"
        self.fabric = SimulatedFabric()
        self.neighbours: dict[Address, Gid] = {}
        self._network_changed = Signal()
        self._devices_changed = Signal()
        guid = _GUID_BASE + (number << 8)
        self.port = self.add_port(
            self.add_adapter(DEVICE, guid), guid + 1, _FIRST_LID + number, pkeys
        )
        ips = [f"192.0.2.{number}"] * (number < 255) + [f"2001:db8::{number}"] * (number < 10_000)
        self.interfaces = [
            InterfaceAddress(Address.of(ip), self.port.state.gid, 0xFFFF) for ip in ips
        ]

    @property
    def address_lines(self) -> tuple[AddressLine, ...]:
        addresses = [Address.name(self.name), *(each.address for each in self.interfaces)]
        return tuple(AddressLine(address, str(address), DEVICE, 1, None) for address in addresses)

    def add_adapter(self, name: str, guid: int) -> Adapter:
        adapter = Adapter(name, guid, f"{self.name} {name}")
        self.fabric.adapters.append(adapter)
        self.note_device_change()
        return adapter

    def add_port(
        self, adapter: Adapter, guid: int, lid: int, pkeys: Sequence[int] = (0xFFFF,)
    ) -> SimulatedPort:
        """4x SDR, with an MTU of 2048."""
        gid = Gid(_LINK_LOCAL + guid.to_bytes(8, "big"))
        state = PortState(
            False, lid, gids=(gid,), pkeys=tuple(pkeys), mtu=4, rate=3, subnet_timeout=18
        )
        port = SimulatedPort(self.subnet, adapter, len(adapter.ports) + 1, state)
        adapter.ports.append(port)
        self.subnet.change(port, active=True)
        return port

    def note_device_change(self) -> None:
        self._devices_changed.set()

    def note_network_change(self) -> None:
        self._network_changed.set()

    def interface_addresses(self) -> list[InterfaceAddress]:
        return self.interfaces.copy()

    def source_for(self, destination: Address) -> Address | None:
        size = _PREFIX_BYTES[destination.type]
        for interface in self.interfaces:
            own = interface.address
            if own.type is destination.type and own.data[:size] == destination.data[:size]:
                return own
        return None

    async def find_neighbour(self, ip: Address, port_gid: Gid, pkey: int) -> Gid | None:
        await trio.lowlevel.checkpoint()
        return self.neighbours.get(ip)

    async def wait_network_change(self) -> None:
        await self._network_changed.wait()

    async def wait_device_change(self) -> None:
        await self._devices_changed.wait()
