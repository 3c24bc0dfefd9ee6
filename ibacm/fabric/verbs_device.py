"""An adapter opened through pyverbs, which can have queue pairs."""

from __future__ import annotations

import contextlib
import sys
from typing import Any

from pyverbs.device import Context
from pyverbs.pyverbs_error import PyverbsError

from libacm.addresses import Gid

from .device import LinuxDevice
from .interface import QueuePair
from .verbs_channel import VerbsChannel
from .verbs_errors import explained
from .verbs_native import Libibverbs, NativeContext, context_address

_MOST_GIDS = 2047  # what fits in one ioctl
_CLOSE_ATTEMPTS = 10_000


class VerbsDevice(LinuxDevice):
    def _open(self, library: Libibverbs) -> None:
        with explained(f"open {self._listed.name}"):
            self._context = Context(name=self._listed.name)
            self._native = NativeContext(library, context_address(self._context))
            limits = self._context.query_device()
        self.guid = int.from_bytes(limits.node_guid.to_bytes(8, sys.byteorder), "big")
        self.port_count = limits.phys_port_cnt
        self._deepest_queue: int = min(limits.max_qp_wr, limits.max_cqe)

    def _query_port(self, port: int) -> Any:
        with explained(f"read {self._name} port {port}"):
            return self._context.query_port(port)

    def _query_gids(self, port: int) -> dict[int, Gid]:
        # One call for the entries in use, however long the table.
        with explained(f"read {self._name} port {port}"):
            entries = self._context.query_gid_table(_MOST_GIDS)
        return {each.gid_index: Gid(each.gid_str()) for each in entries if each.port_num == port}

    def open_channel(self, port: int, pkey_index: int, recv_depth: int) -> QueuePair:
        self._check_usable()
        depth = max(1, min(recv_depth, self._deepest_queue))
        return self._keep(VerbsChannel(self._context, self._native, port, pkey_index, depth))

    def _close_context(self, context: Any) -> None:
        # pyverbs stops at each object that would not close, but forgets it. The context itself
        # must close, or the kernel may wait for us before it removes the device.
        for _ in range(_CLOSE_ATTEMPTS):
            with contextlib.suppress(PyverbsError):
                context.close()
                return
