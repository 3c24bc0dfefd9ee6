"""One open adapter: its ports, its events and its umad channels, none of which need pyverbs."""

from __future__ import annotations

import abc
from typing import Any, Protocol, TypeVar

import trio

from libacm.addresses import Gid

from .interface import Channel, FabricError, PortState, QueuePair
from .rates import NDR, XDR, rate_code
from .sysfs import Sysfs
from .umad import MadChannel
from .verbs_native import Libibverbs, ListedDevice, NativeContext

# From <infiniband/verbs.h>. They are ABI, whereas pyverbs moves its names between versions.
_PORT_ACTIVE = 4
_LINK_LAYER_INFINIBAND = 1
_GRH_REQUIRED = 1
_DEVICE_FATAL = 8
# PORT_ACTIVE, PORT_ERR, LID_CHANGE, PKEY_CHANGE, SM_CHANGE, CLIENT_REREGISTER, GID_CHANGE
_PORT_EVENTS = frozenset({9, 10, 11, 12, 13, 17, 18})


class _OwnedChannel(Channel, Protocol):
    @property
    def closed(self) -> bool: ...


_Owned = TypeVar("_Owned", bound=_OwnedChannel)


class LinuxDevice(abc.ABC):
    """A subclass opens the context, through pyverbs or through ctypes."""

    guid: int
    port_count: int
    _native: NativeContext

    def __init__(self, library: Libibverbs, sysfs: Sysfs, listed: ListedDevice) -> None:
        self._sysfs = sysfs
        self._listed = listed
        self._channels: list[_OwnedChannel] = []
        self._failed = False
        self._context: Any = None
        try:
            self._open(library)
        except BaseException:
            self.close()
            raise

    @abc.abstractmethod
    def _open(self, library: Libibverbs) -> None:
        """Set `_context`, `_native`, `guid` and `port_count`."""

    @abc.abstractmethod
    def _query_port(self, port: int) -> Any:
        """An object with the fields of `struct ibv_port_attr`."""

    @abc.abstractmethod
    def _query_gids(self, port: int) -> dict[int, Gid]:
        """By index. Entries that are not in use may be left out."""

    @abc.abstractmethod
    def open_channel(self, port: int, pkey_index: int, recv_depth: int) -> QueuePair: ...

    @abc.abstractmethod
    def _close_context(self, context: Any) -> None: ...

    @property
    def _name(self) -> str:
        return self._sysfs.device_name(self._listed.uverbs, self._listed.name)

    def _check_usable(self) -> None:
        if self._failed or self._context is None:
            raise FabricError(f"{self._listed.name} has failed or been removed")

    def read_port(self, port: int) -> PortState | None:
        self._check_usable()
        state = self._query_port(port)
        if state.link_layer != _LINK_LAYER_INFINIBAND:
            return None
        speed = getattr(state, "active_speed_ex", 0) or state.active_speed  # only a new pyverbs
        if speed == NDR and self._sysfs.is_xdr(self._name, port):
            speed = XDR
        return PortState(
            active=state.state == _PORT_ACTIVE,
            lid=state.lid,
            lmc=state.lmc,
            sm_lid=state.sm_lid,
            sm_sl=state.sm_sl,
            gids=self._read_gids(port),
            pkeys=self._sysfs.pkeys(self._name, port, state.pkey_tbl_len),
            mtu=int(state.active_mtu),
            rate=rate_code(state.active_width, speed),
            subnet_timeout=state.subnet_timeout,
            grh_required=bool(state.flags & _GRH_REQUIRED),
        )

    def _read_gids(self, port: int) -> tuple[Gid, ...]:
        # An alias GUID that is not assigned is zero.
        gids = {index: gid for index, gid in self._query_gids(port).items() if any(gid.packed[8:])}
        return tuple(gids[index] for index in sorted(gids)) if 0 in gids else ()

    @property
    def event_descriptors(self) -> tuple[int]:
        return (self._native.event_fd,)

    def take_events(self) -> frozenset[int]:
        self._check_usable()
        ports: set[int] = set()
        try:
            while event := self._native.take_event():
                self._failed |= event.type == _DEVICE_FATAL
                if event.type in _PORT_EVENTS:
                    ports.add(event.port)
        except OSError:
            self._failed = True
        self._check_usable()
        return frozenset(ports)

    async def wait_event(self) -> frozenset[int]:
        while True:
            self._check_usable()
            await trio.lowlevel.wait_readable(self._native.event_fd)
            if ports := self.take_events():
                return ports

    def open_mad_channel(
        self, port: int, pkey_index: int, timeout: float, *, rmpp: bool = False
    ) -> MadChannel:
        self._check_usable()
        node = self._sysfs.umad_node(self._name, port)
        return self._keep(MadChannel(node, pkey_index, timeout, rmpp=rmpp))

    def _keep(self, channel: _Owned) -> _Owned:
        # Left to the garbage collector, a QP that is attached to a group would never be freed.
        self._channels = [other for other in self._channels if not other.closed] + [channel]
        return channel

    def close(self) -> None:
        for channel in self._channels:
            channel.close()
        context, self._context = self._context, None
        if context is not None:
            self._close_context(context)
