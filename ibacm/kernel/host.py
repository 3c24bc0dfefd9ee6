"""The `Host` of a real Linux system."""

from __future__ import annotations

import collections
import contextlib
import logging
import select
from collections.abc import AsyncIterator, Mapping

import trio

from ibacm.base.host import Host, InterfaceAddress, NetworkChange
from libacm.addresses import Address, Gid

from . import ipoib, netlink, rtnetlink, uevents
from .changes import Changes
from .neighbour_table import NeighbourTable
from .neighbours import Neighbours
from .nldev import NOTIFY_GROUP
from .sources import Sources


class _LinuxHost:
    def __init__(self, log: logging.Logger, cleanup: contextlib.ExitStack) -> None:
        self._log = log
        self._routing = cleanup.enter_context(
            netlink.open_socket(netlink.ROUTE, *rtnetlink.CHANGE_GROUPS)
        )
        self._devices = cleanup.enter_context(contextlib.closing(Changes()))
        self._follow_devices()
        requests = cleanup.enter_context(netlink.open_socket(netlink.ROUTE))
        self._tables = rtnetlink.Tables(netlink.Requester(requests))
        self._sources = Sources(cleanup.enter_context(netlink.open_socket(netlink.ROUTE)))
        events = cleanup.enter_context(netlink.open_socket(netlink.ROUTE))
        self._neighbours = Neighbours(self._tables, events)
        table_events = cleanup.enter_context(netlink.open_socket(netlink.ROUTE))
        self._neighbour_table = NeighbourTable(self._tables, table_events, log)
        self._follows_neighbours = False
        self.network_descriptors = self._routing.fileno(), table_events.fileno()
        self._network = cleanup.enter_context(select.epoll())
        for descriptor in self.network_descriptors:
            self._network.register(descriptor, select.EPOLLIN)
        self._known: list[tuple[ipoib.Interface, Address]] = []
        self._known_is_current = False

    def _follow_devices(self) -> None:
        try:
            self._devices.add(netlink.open_socket(netlink.RDMA, NOTIFY_GROUP))
        except OSError as error:
            self._log.debug("no RDMA netlink (%s): following devices by uevents", error.strerror)
        try:
            sock = netlink.open_socket(netlink.UEVENT, uevents.KERNEL_GROUP)
            self._devices.add(sock, uevents.parse_uevent)
        except OSError as error:
            self._log.warning("no uevents (%s): a device's removal may be missed", error.strerror)

    def interface_addresses(self) -> list[InterfaceAddress]:
        self._read_interfaces()
        return [
            InterfaceAddress(ip, interface.gid, interface.pkey)
            for interface, ip in self._known
            if interface.is_named_by(ip)
        ]

    def _read_interfaces(self) -> None:
        """After a fault, such as a lack of descriptors, the last reading stands."""
        try:
            addresses = self._tables.addresses()
            interfaces = {index: ipoib.read_interface(index) for index in dict(addresses)}
        except (OSError, ValueError) as error:
            self._log.warning("cannot read the IPoIB addresses: %s", error)
            return
        self._known = [(found, ip) for index, ip in addresses if (found := interfaces[index])]
        self._known_is_current = True

    def _interfaces(self) -> set[ipoib.Interface]:
        if not self._known_is_current:
            self._read_interfaces()
        return {interface for interface, _ in self._known}

    def source_for(self, destination: Address) -> Address | None:
        return self._sources.source_for(destination)

    def known_source(self, ip: bytes) -> Address | None:
        return self._sources.known_source(ip)

    async def find_neighbour(self, ip: Address, port_gid: Gid, pkey: int) -> Gid | None:
        indexes = {each.index for each in self._interfaces() if each.is_on(port_gid, pkey)}
        try:
            for index in sorted(indexes):
                if ip.is_ip and self._tables.is_on_link(index, ip):
                    return await self._neighbours.find(index, ip)
        except (OSError, ValueError) as error:
            self._log.info("cannot look for %s in the neighbour table: %s", ip, error)
        return None

    def follow_neighbours(self) -> None:
        self._follows_neighbours = True
        self._neighbour_table.follow(self._interfaces())

    def known_neighbours(self, port_gid: Gid, pkey: int) -> Mapping[Address, Gid]:
        entries = self._neighbour_table.entries
        ours = [interface for interface in entries if interface.is_on(port_gid, pkey)]
        # In the order in which `find_neighbour` tries them.
        ours.sort(key=lambda interface: interface.index)
        return collections.ChainMap(*(entries[interface] for interface in ours))

    def take_network_change(self) -> NetworkChange:
        batch = netlink.pending(self._routing)
        routing = batch.overrun or bool(batch.datagrams)
        if routing:
            self._sources.forget()
            self._known_is_current = False
            if self._follows_neighbours:
                self.follow_neighbours()
        return NetworkChange(routing, self._neighbour_table.take_changes())

    async def wait_network_change(self) -> NetworkChange:
        while True:
            await trio.lowlevel.wait_readable(self._network)
            if change := self.take_network_change():
                return change

    async def wait_device_change(self) -> None:
        await self._devices.wait()


@contextlib.asynccontextmanager
async def open_linux_host(log: logging.Logger) -> AsyncIterator[Host]:
    """Changes count from here on. Raises OSError only where routing netlink is forbidden."""
    with contextlib.ExitStack() as cleanup:
        yield _LinuxHost(log, cleanup)
