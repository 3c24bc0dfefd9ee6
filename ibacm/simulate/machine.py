"""A made-up computer on simulated subnets: its adapters, and the operating system around them."""

from __future__ import annotations

from collections.abc import Sequence

import trio

from libacm.addresses import Address, AddressType, Gid

from ..base.host import InterfaceAddress, NetworkChange
from ..base.waiting import Signal
from ..config.addresses import AddressLine
from ..fabric.interface import FIRST_MULTICAST_LID, PortState
from ..fabric.simulated.adapter import Adapter, SimulatedFabric, SimulatedPort
from ..fabric.simulated.subnet import Subnet

DEVICE = "ibsim0"
_FIRST_LID = 10
MOST_RAILS = 32
_LIDS_PER_RAIL = 1500  # so that a host's ports on one subnet do not have another host's LIDs
_GUID_BASE = 0x0200_0000_0000_0000
_LINK_LOCAL = bytes.fromhex("fe80000000000000")
_PREFIX_BYTES = {AddressType.IPV4: 3, AddressType.IPV6: 8}


def most_hosts(rails: int) -> int:
    """How many hosts a subnet has LIDs for, if each has `rails` ports on it."""
    return _LIDS_PER_RAIL if rails > 1 else FIRST_MULTICAST_LID - 1 - _FIRST_LID


class SimulatedMachine:
    """Host `number`. It is its own `Host`, and `fabric` is its `Fabric`.

    Its adapter ibsim0 is on `subnet`, and ibsim1 and so on are on each of `more_rails`.
    """

    def __init__(
        self,
        subnet: Subnet,
        number: int,
        pkeys: Sequence[int] = (0xFFFF,),
        more_rails: Sequence[Subnet] = (),
    ) -> None:
        self.subnet = subnet
        self.name = f"host{number}"
        self.fabric = SimulatedFabric()
        self.neighbours: dict[Address, Gid] = {}
        self.interfaces: list[InterfaceAddress] = []
        self.rails: list[SimulatedPort] = []
        self.network_descriptors = ()
        self._network_change = NetworkChange()
        self._network_changed = Signal()
        self._devices_changed = Signal()
        for each in subnet, *more_rails:
            self._add_rail(each, number, pkeys)
        self.port = self.rails[0]

    def _add_rail(self, subnet: Subnet, number: int, pkeys: Sequence[int]) -> None:
        rail = len(self.rails)
        guid = _GUID_BASE + (number << 8) + 2 * rail
        lid = _FIRST_LID + number + _LIDS_PER_RAIL * sum(p.subnet is subnet for p in self.rails)
        port = self.add_port(self.add_adapter(f"ibsim{rail}", guid), guid + 1, lid, pkeys, subnet)
        self.rails.append(port)
        ips = [f"192.0.2.{number}"] * (number < 255 and not rail)
        ips += [f"2001:db8:{rail}::{number}"] * (number < 10_000)
        self.interfaces += [InterfaceAddress(Address.of(ip), port.state.gid, 0xFFFF) for ip in ips]

    @property
    def address_lines(self) -> tuple[AddressLine, ...] | None:
        """Its address file. With several rails it has none, and so the default names."""
        if len(self.rails) > 1:
            return None
        addresses = [Address.name(self.name), *(each.address for each in self.interfaces)]
        return tuple(AddressLine(address, str(address), DEVICE, 1, None) for address in addresses)

    def remove_adapter(self, adapter: Adapter) -> None:
        self.fabric.remove(adapter)
        self.note_device_change()

    def restore_adapter(self, adapter: Adapter) -> None:
        """One that was removed comes back, and is listed last."""
        self.fabric.adapters.append(adapter)
        adapter.is_present = True
        for port in adapter.ports:
            port.subnet.change(port, active=True)
        self.note_device_change()

    def add_adapter(self, name: str, guid: int) -> Adapter:
        adapter = Adapter(name, guid, f"{self.name} {name}")
        self.fabric.adapters.append(adapter)
        self.fabric.slots.append(adapter)
        self.note_device_change()
        return adapter

    def add_port(
        self,
        adapter: Adapter,
        guid: int,
        lid: int,
        pkeys: Sequence[int] = (0xFFFF,),
        subnet: Subnet | None = None,
    ) -> SimulatedPort:
        """4x SDR, with an MTU of 2048."""
        gid = Gid(_LINK_LOCAL + guid.to_bytes(8, "big"))
        state = PortState(
            False, lid, gids=(gid,), pkeys=tuple(pkeys), mtu=4, rate=3, subnet_timeout=18
        )
        port = SimulatedPort(subnet or self.subnet, adapter, len(adapter.ports) + 1, state)
        adapter.ports.append(port)
        port.subnet.change(port, active=True)
        return port

    def note_device_change(self) -> None:
        self._devices_changed.set()

    def note_network_change(self) -> None:
        self._network_change = NetworkChange(True, self._network_change.neighbours)
        self._network_changed.set()

    def set_neighbour(self, ip: Address, gid: Gid | None) -> None:
        """Change an entry of the neighbour table, or remove it, with the kernel's event."""
        self.neighbours.pop(ip, None)
        if gid:
            self.neighbours[ip] = gid
        change = self._network_change
        self._network_change = NetworkChange(change.routing, change.neighbours | {ip})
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

    def known_source(self, ip: bytes) -> Address | None:
        return None

    async def find_neighbour(self, ip: Address, port_gid: Gid, pkey: int) -> Gid | None:
        await trio.lowlevel.checkpoint()
        return self.neighbours.get(ip)

    def follow_neighbours(self) -> None:
        """`neighbours` is the table itself, so it is always current."""

    def known_neighbours(self, port_gid: Gid, pkey: int) -> dict[Address, Gid]:
        return self.neighbours

    def take_network_change(self) -> NetworkChange:
        change, self._network_change = self._network_change, NetworkChange()
        return change

    async def wait_network_change(self) -> NetworkChange:
        while not self._network_change:
            await self._network_changed.wait()
        return self.take_network_change()

    async def wait_device_change(self) -> None:
        await self._devices_changed.wait()
