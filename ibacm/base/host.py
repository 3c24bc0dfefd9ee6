"""What the resolver needs from the operating system around it."""

from __future__ import annotations

from typing import Protocol

import attrs

from libacm.addresses import Address, Gid


@attrs.frozen
class InterfaceAddress:
    """An IP address of an IPoIB interface, with the port and partition beneath it."""

    address: Address
    gid: Gid
    pkey: int


class Host(Protocol):
    """No method raises for a fault of the system: it logs, and reports nothing found."""

    def interface_addresses(self) -> list[InterfaceAddress]: ...

    def source_for(self, destination: Address) -> Address | None:
        """The source that the routing table picks for an IP address. Sends nothing."""

    async def find_neighbour(self, ip: Address, port_gid: Gid, pkey: int) -> Gid | None:
        """The GID behind an IP address on this port's and partition's IPoIB interface.

        Prompts the kernel to solicit if need be, and waits until it knows or gives up.
        """

    async def wait_network_change(self) -> None:
        """Return once an IP address, route, rule or link has changed since the last return."""

    async def wait_device_change(self) -> None:
        """Return once an RDMA device has come, gone or been renamed since the last return."""
