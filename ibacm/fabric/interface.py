"""What the resolver needs from a back end: devices, port state, events and datagrams."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Protocol

import attrs

from libacm.addresses import NO_GID, Gid

QKEY = 0x80010000
MULTICAST_QPN = 0xFFFFFF
FULL_MEMBER = 0x8000
PARTITION_MASK = 0x7FFF
FIRST_MULTICAST_LID = 0xC000
SEND_TIMEOUT = 1.0


class FabricError(Exception):
    """A back end failed. The message is one line, fit for an administrator."""


class FabricUnavailable(FabricError):
    """The back end cannot work on this machine at all, so waiting is pointless."""


class NotPermitted(FabricError):
    """The kernel refuses our Q_Key, which needs CAP_NET_RAW."""


class LockedMemoryRefused(FabricError):
    """A queue does not fit within the limit on locked memory."""


@attrs.frozen
class PortState:
    """One reading of an InfiniBand port. `mtu` and `rate` are path-record codes."""

    active: bool
    lid: int = 0
    lmc: int = 0
    sm_lid: int = 0
    sm_sl: int = 0
    gids: tuple[Gid, ...] = ()  # those in use, index 0 first
    pkeys: tuple[int, ...] = ()  # the whole table, holes included
    mtu: int = 0
    rate: int = 0
    subnet_timeout: int = 0
    grh_required: bool = False

    @property
    def gid(self) -> Gid:
        return self.gids[0] if self.gids else NO_GID

    def owns_lid(self, lid: int) -> bool:
        return lid >> self.lmc == self.lid >> self.lmc


@attrs.frozen
class Target:
    """Where a datagram goes. With a `gid` it carries a GRH, from GID index 0."""

    lid: int
    qpn: int
    sl: int = 0
    rate: int = 0
    path_bits: int = 0
    gid: Gid | None = None
    hop_limit: int = 0
    traffic_class: int = 0
    flow_label: int = 0


@attrs.frozen
class Datagram:
    """What arrived, and from whom. `gid` is None if it had no GRH."""

    payload: bytes
    lid: int
    qpn: int
    gid: Gid | None = None
    path_bits: int = 0


@attrs.frozen
class DeviceInfo:
    """`key` survives a rename, but not a driver reload."""

    key: Hashable
    name: str
    slot: str = ""  # the address of its PCI function; empty for a virtual or software device
    earlier_slots: tuple[str, ...] = ()  # those of the adapters before it, present or not


class Channel(Protocol):
    """Unreliable datagrams on one port and partition, with Q_Key `QKEY`.

    Any number of tasks may send while one receives, and either may be cancelled at any time.
    After a `FabricError` from `receive` the channel is useless: close it and open another.
    """

    @property
    def qpn(self) -> int: ...

    async def send(self, target: Target, payload: bytes) -> None:
        """Return once the datagram has left. A `FabricError` costs only this datagram.

        An adapter that has not taken it within `SEND_TIMEOUT` seconds is such an error.
        """

    async def receive(self) -> Datagram:
        """The next datagram, of any size. Lets other tasks run even under a flood."""

    def attach(self, mgid: Gid, mlid: int) -> None: ...

    def detach(self, mgid: Gid, mlid: int) -> None: ...

    def close(self) -> None:
        """Free everything, groups included. Never fails. No task may still be using it."""


class QueuePair(Channel, Protocol):
    @property
    def descriptors(self) -> Sequence[int]:
        """Readable once a datagram has come for a task that waits in `receive`."""

    def take_arrived(self) -> list[Datagram]:
        """Some of what `receive` would return next. Never waits, and leaves errors to `receive`."""


class MadAgent(Channel, Protocol):
    """A channel through the kernel's MAD layer."""

    timeout: float  # for the requests from now on


class Device(Protocol):
    @property
    def guid(self) -> int: ...

    @property
    def port_count(self) -> int: ...

    def read_port(self, port: int) -> PortState | None:
        """None if the port is not InfiniBand. Ports count from 1."""

    @property
    def event_descriptors(self) -> Sequence[int]:
        """Readable while an event waits to be taken."""

    def take_events(self) -> frozenset[int]:
        """Take all pending port events, and name the ports they may concern. Never waits.

        Raises `FabricError` once the device has gone.
        """

    async def wait_event(self) -> frozenset[int]:
        """Like `take_events`, but waits until there is one."""

    def open_channel(self, port: int, pkey_index: int, recv_depth: int) -> QueuePair:
        """A UD queue pair. Raises `NotPermitted` without CAP_NET_RAW."""

    def open_mad_channel(
        self, port: int, pkey_index: int, timeout: float, *, rmpp: bool = False
    ) -> MadAgent:
        """SA traffic through the kernel's MAD layer, on QP 1, with no multicast.

        That layer overwrites the upper half of a request's transaction ID, and delivers a
        reply only within `timeout` seconds of its request. It never retries. With `rmpp` it
        delivers a table whole, if the last segment comes within that time.
        """

    def close(self) -> None:
        """Never fails. Its channels are closed first."""


class Fabric(Protocol):
    def devices(self) -> list[DeviceInfo]:
        """Those present now, in libibverbs' order."""

    def open(self, device: DeviceInfo) -> Device: ...
