"""Each RDMA device event in turn, for a program that has nothing else to wait for."""

from __future__ import annotations

import select
import socket
from collections.abc import Callable, Iterator

from . import netlink, nldev, uevents
from .nldev import Event, EventType

_BUFFER = 1 << 20
_EVENT_TYPES = {"add": EventType.REGISTER, "remove": EventType.UNREGISTER, "move": EventType.RENAME}


def _datagrams(sock: socket.socket, warn: Callable[[str], None]) -> Iterator[bytes]:
    netlink.make_room(sock, _BUFFER)
    readable = select.poll()
    readable.register(sock, select.POLLIN)
    while True:
        readable.poll()
        batch = netlink.pending(sock)
        if batch.overrun:
            warn("events came faster than they were read, and some were lost")
        yield from batch.datagrams


def _indexes(kernel: netlink.Requester) -> dict[str, int]:
    return {device.name: device.index for device in nldev.list_devices(kernel)}


def _from_nldev(warn: Callable[[str], None]) -> Iterator[Event]:
    with netlink.open_socket(netlink.RDMA, nldev.NOTIFY_GROUP) as sock:
        for datagram in _datagrams(sock, warn):
            yield from filter(None, map(nldev.parse_event, netlink.messages(datagram)))


def _from_uevents(kernel: netlink.Requester, warn: Callable[[str], None]) -> Iterator[Event]:
    """A uevent has no index, and that of a device that has gone can only be remembered."""
    with netlink.open_socket(netlink.UEVENT, uevents.KERNEL_GROUP) as sock:
        indexes = _indexes(kernel)
        warn("this kernel has no RDMA monitor: reporting devices from uevents, without netdevs")
        for uevent in filter(None, map(uevents.parse_uevent, _datagrams(sock, warn))):
            if uevent.subsystem != uevents.DEVICE:
                continue
            index = indexes.pop(uevent.old_name or uevent.name, None)
            if uevent.action == "add":
                index = _indexes(kernel).get(uevent.name)
            if uevent.action != "remove" and index is not None:
                indexes[uevent.name] = index
            yield Event(_EVENT_TYPES[uevent.action], index, uevent.name)


def device_events(warn: Callable[[str], None]) -> Iterator[Event]:
    """Never ends. Raises `NldevError`."""
    with nldev.connect() as kernel:
        yield from _from_nldev(warn) if nldev.has_monitor(kernel) else _from_uevents(kernel, warn)
