"""An adapter opened without pyverbs. It has no queue pairs, so it sends only through umad.

Only a verbs context gets port events, so this calls libibverbs, which is the same for any Python.
"""

from __future__ import annotations

import ctypes
import errno
import os
from ctypes import c_int, c_uint8, c_uint16, c_uint32, c_uint64, c_void_p
from typing import Any

from libacm.addresses import Gid

from .device import LinuxDevice
from .interface import FabricError, QueuePair
from .verbs_native import Libibverbs, NativeContext


class _DeviceAttributes(ctypes.Structure):
    """`struct ibv_device_attr`."""

    _fields_ = (
        ("fw_ver", c_uint8 * 64),
        ("node_guid", c_uint8 * 8),
        ("sizes", c_uint64 * 3),
        ("limits", c_uint32 * 32),
        ("max_pkeys", c_uint16),
        ("local_ca_ack_delay", c_uint8),
        ("phys_port_cnt", c_uint8),
    )


class _PortAttributes(ctypes.Structure):
    """`struct ibv_port_attr`, as far as the exported `ibv_query_port` fills it."""

    _fields_ = (
        *((name, c_int) for name in ("state", "max_mtu", "active_mtu", "gid_tbl_len")),
        ("capabilities_and_counters", c_uint32 * 4),
        *((name, c_uint16) for name in ("pkey_tbl_len", "lid", "sm_lid")),
        *((name, c_uint8) for name in ("lmc", "max_vl_num", "sm_sl", "subnet_timeout")),
        *((name, c_uint8) for name in ("init_type_reply", "active_width", "active_speed")),
        *((name, c_uint8) for name in ("phys_state", "link_layer", "flags")),
        ("spare", c_uint8 * 16),
    )


class UmadDevice(LinuxDevice):
    def _open(self, library: Libibverbs) -> None:
        self._c = library.c
        address = library.open_device(self._listed)
        self._context = c_void_p(address)
        self._native = NativeContext(library, address)
        found = _DeviceAttributes()
        self._call(f"open {self._name}", self._c.ibv_query_device, ctypes.byref(found))
        self.guid = int.from_bytes(bytes(found.node_guid), "big")
        self.port_count = found.phys_port_cnt

    def _query_port(self, port: int) -> Any:
        found, action = _PortAttributes(), f"read {self._name} port {port}"
        self._call(action, self._c.ibv_query_port, port, ctypes.byref(found))
        return found

    def _query_gids(self, port: int) -> dict[int, Gid]:
        gids, entry = {}, ctypes.create_string_buffer(16)
        action = f"read {self._name} port {port}"
        for index in range(self._query_port(port).gid_tbl_len):
            self._call(action, self._c.ibv_query_gid, port, index, entry)
            gids[index] = Gid(entry.raw)
        return gids

    def _call(self, action: str, function: Any, *arguments: Any) -> None:
        """A verb fails with the error's number, or with -1 and errno."""
        ctypes.set_errno(errno.EIO)
        if result := function(self._context, *arguments):
            code = result if result > 0 else ctypes.get_errno()
            raise FabricError(f"cannot {action}: {os.strerror(code)}")

    def open_channel(self, port: int, pkey_index: int, recv_depth: int) -> QueuePair:
        raise FabricError("a daemon that started with `addr_prot none` has no queue pairs")

    def _close_context(self, context: Any) -> None:
        self._c.ibv_close_device(context)
