"""One open adapter: its ports, its events and its channels."""

from __future__ import annotations

import contextlib
import sys
from typing import Any

import trio
from pyverbs.device import Context
from pyverbs.pyverbs_error import PyverbsError

from libacm.addresses import Gid

from .interface import Channel, FabricError, PortState
from .rates import rate_code
from .sysfs import Sysfs
from .umad import MadChannel
from .verbs_channel import VerbsChannel
from .verbs_errors import explained
from .verbs_native import Libibverbs, ListedDevice, NativeContext

# From <infiniband/verbs.h>. They are ABI, whereas pyverbs moves its names between versions.
_PORT_ACTIVE = 4
_LINK_LAYER_INFINIBAND = 1
_GRH_REQUIRED = 1
_DEVICE_FATAL = 8
# PORT_ACTIVE, PORT_ERR, LID_CHANGE, PKEY_CHANGE, SM_CHANGE, CLIENT_REREGISTER, GID_CHANGE
_PORT_EVENTS = frozenset({9, 10, 11, 12, 13, 17, 18})

_MOST_GIDS = 2047  # what fits in one ioctl
_CLOSE_ATTEMPTS = 10_000


class VerbsDevice:
    def __init__(self, library: Libibverbs, sysfs: Sysfs, listed: ListedDevice) -> None:
        self._sysfs = sysfs
        self._listed = listed
        self._channels: list[VerbsChannel | MadChannel] = []
        self._failed = False
        self._context: Any = None
        try:
            with explained(f"open {listed.name}"):
                self._context = Context(name=listed.name)
                self._native = NativeContext(library, self._context)
                limits = self._context.query_device()
        except BaseException:
            self.close()
            raise
        self.guid = int.from_bytes(limits.node_guid.to_bytes(8, sys.byteorder), "big")
        self.port_count: int = limits.phys_port_cnt
        self._deepest_queue: int = min(limits.max_qp_wr, limits.max_cqe)

    @property
    def _name(self) -> str:
        return self._sysfs.device_name(self._listed.uverbs, self._listed.name)

    def _check_usable(self) -> None:
        if self._failed or self._context is None:
            raise FabricError(f"{self._listed.name} has failed or been removed")

    def read_port(self, port: int) -> PortState | None:
        self._check_usable()
        name = self._name
        with explained(f"read {name} port {port}"):
            state = self._context.query_port(port)
            if state.link_layer != _LINK_LAYER_INFINIBAND:
                return None
            gids = self._read_gids(port)
        speed = getattr(state, "active_speed_ex", 0) or state.active_speed  # XDR overflows a byte
        return PortState(
            active=state.state == _PORT_ACTIVE,
            lid=state.lid,
            lmc=state.lmc,
            sm_lid=state.sm_lid,
            sm_sl=state.sm_sl,
            gids=gids,
            pkeys=self._sysfs.pkeys(name, port, state.pkey_tbl_len),
            mtu=int(state.active_mtu),
            rate=rate_code(state.active_width, speed),
            subnet_timeout=state.subnet_timeout,
            grh_required=bool(state.flags & _GRH_REQUIRED),
        )

    def _read_gids(self, port: int) -> tuple[Gid, ...]:
        # One call for the entries in use, however long the table. Unassigned alias GUIDs are zero.
        gids = {
            entry.gid_index: Gid(entry.gid_str())
            for entry in self._context.query_gid_table(_MOST_GIDS)
            if entry.port_num == port and entry.gid_interface_id
        }
        return tuple(gids[index] for index in sorted(gids)) if 0 in gids else ()

    async def wait_event(self) -> frozenset[int]:
        ports: set[int] = set()
        while not ports:
            self._check_usable()
            await trio.lowlevel.wait_readable(self._native.event_fd)
            try:
                while event := self._native.take_event():
                    self._failed |= event.type == _DEVICE_FATAL
                    if event.type in _PORT_EVENTS:
                        ports.add(event.port)
            except OSError:
                self._failed = True
        self._check_usable()
        return frozenset(ports)

    def open_channel(self, port: int, pkey_index: int, recv_depth: int) -> Channel:
        self._check_usable()
        depth = max(1, min(recv_depth, self._deepest_queue))
        return self._keep(VerbsChannel(self._context, self._native, port, pkey_index, depth))

    def open_mad_channel(
        self, port: int, pkey_index: int, timeout: float, *, rmpp: bool = False
    ) -> Channel:
        self._check_usable()
        node = self._sysfs.umad_node(self._name, port)
        return self._keep(MadChannel(node, pkey_index, timeout, rmpp=rmpp))

    def _keep(self, channel: VerbsChannel | MadChannel) -> Channel:
        # Left to the garbage collector, a QP that is attached to a group would never be freed.
        self._channels = [other for other in self._channels if not other.closed] + [channel]
        return channel

    def close(self) -> None:
        for channel in self._channels:
            channel.close()
        context, self._context = self._context, None
        # pyverbs stops at each object that would not close, but forgets it. The context itself
        # must close, or the kernel may wait for us before it removes the device.
        for _ in range(_CLOSE_ATTEMPTS if context is not None else 0):
            with contextlib.suppress(PyverbsError):
                context.close()
                return
