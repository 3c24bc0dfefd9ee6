"""What the resolver needs from the operating system around it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Protocol

import attrs

from libacm.addresses import Address, Gid


@attrs.frozen
class InterfaceAddress:
    """An IP address of an IPoIB interface, with the port and partition beneath it."""

    address: Address
    gid: Gid
    pkey: int


@attrs.frozen
class NetworkChange:
    routing: bool = False  # an IP address, route, rule or link has changed
    neighbours: frozenset[Address] = frozenset()  # whose entries have come, gone or changed GID

    def __bool__(self) -> bool:
        return self.routing or bool(self.neighbours)


class Host(Protocol):
    """No method raises for a fault of the system: it logs, and reports nothing found."""

    def interface_addresses(self) -> list[InterfaceAddress]: ...

    def source_for(self, destination: Address) -> Address | None:
        """The source that the routing table picks for an IP address. Sends nothing."""

    def known_source(self, ip: bytes) -> Address | None:
        """The same, for a cache hit that cannot wait. None if the kernel must be asked."""

    async def find_neighbour(self, ip: Address, port_gid: Gid, pkey: int) -> Gid | None:
        """The GID behind an IP address on this port's and partition's IPoIB interface.

        Prompts the kernel to solicit if need be, and waits until it knows or gives up.
        """

    def follow_neighbours(self) -> None:
        """From now on, keep `known_neighbours` current, and report changes to them."""

    def known_neighbours(self, port_gid: Gid, pkey: int) -> Mapping[Address, Gid]:
        """The entries that the kernel would use on this port and partition, confirmed or not."""

    @property
    def network_descriptors(self) -> Sequence[int]:
        """One of them is readable while a change waits to be taken."""

    def take_network_change(self) -> NetworkChange:
        """What has changed since the last change was taken. Never waits."""

    async def wait_network_change(self) -> NetworkChange:
        """Wait for a change, and take it."""

    async def wait_device_change(self) -> None:
        """Return once an RDMA device has come, gone or been renamed since the last return."""
