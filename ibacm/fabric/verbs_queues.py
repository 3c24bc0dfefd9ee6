"""The two halves of a UD queue pair: buffers, work requests and their completions."""

from __future__ import annotations

import contextlib
import errno
import os
from collections import deque
from typing import Any

import attrs
import trio
from pyverbs.addr import AH, GID, AHAttr, GlobalRoute
from pyverbs.cq import CQ, CompChannel
from pyverbs.mr import MR
from pyverbs.pyverbs_error import PyverbsRDMAError
from pyverbs.wr import SGE, RecvWR, SendWR

from libacm.addresses import Gid

from .interface import QKEY, Datagram, Target
from .verbs_errors import error_code, release
from .verbs_native import NativeContext

LARGEST_DATAGRAM = 4096
SEND_DEPTH = 8
# Completion statuses and flags, from <infiniband/verbs.h>.
SUCCESS, FLUSHED = 0, 5
_HAS_GRH = 1
_LOCAL_WRITE = 1

_GRH_SIZE = 40
_SOURCE_GID = slice(8, 24)
_SLOT_SIZE = _GRH_SIZE + 256
_BATCH = 16


class Completions:
    """A completion queue that a task can sleep on."""

    def __init__(
        self, owner: contextlib.ExitStack, context: Any, native: NativeContext, depth: int
    ) -> None:
        self._channel = CompChannel(context)
        owner.callback(release, self._channel)
        self.fd = native.completion_fd(self._channel)
        os.set_blocking(self.fd, False)
        self.cq = CQ(context, depth, None, self._channel)
        owner.callback(release, self.cq)
        self._armed = self._has_sleeper = self._is_interrupted = False

    def poll(self) -> list[Any]:
        """Some completions. Once there are none, the next one ends a `wait`."""
        found: list[Any] = self.cq.poll(_BATCH)[1]
        if not found and not self._armed:
            self.cq.req_notify()
            self._armed = True
            found = self.cq.poll(_BATCH)[1]  # arming says nothing of those that came just before
        return found

    def discard(self) -> None:
        while self.poll():
            pass

    async def wait(self) -> None:
        """Sleep until it is worth polling again. For one task at a time."""
        self._has_sleeper, self._is_interrupted = True, False
        try:
            await trio.lowlevel.wait_readable(self.fd)
        except trio.ClosedResourceError:
            return
        finally:
            self._has_sleeper = False
        if not self._is_interrupted:  # after the event came, and perhaps by closing the queue
            self.take_event()

    def take_event(self) -> None:
        """Make `fd` unreadable again. No more events come until `poll` has found nothing."""
        try:
            self._channel.get_cq_event(self.cq)
        except PyverbsRDMAError as error:
            if error_code(error) != errno.EAGAIN:
                raise
        else:
            self.cq.ack_events(1)
            self._armed = False

    def interrupt(self) -> None:
        """A cancel scope would be plainer, but would cost something at every `wait`."""
        if self._has_sleeper and not self._is_interrupted:
            self._is_interrupted = True
            trio.lowlevel.notify_closing(self.fd)


class ReceiveQueue:
    """Each slot holds a GRH and a MAD. What is longer runs on into one area that all share.

    A datagram that does not fit its buffers would stop the queue pair, and a full MTU for each
    slot would pin 4 MB an endpoint. Nothing in our protocols is longer than a MAD, so such a
    datagram keeps its length and its first 256 bytes, and the rest reads as zeros.
    """

    def __init__(
        self, owner: contextlib.ExitStack, pd: Any, completions: Completions, depth: int
    ) -> None:
        self.completions = completions
        self.arrived: deque[Datagram] = deque()
        self._memory = memory = MR(pd, depth * _SLOT_SIZE + LARGEST_DATAGRAM, _LOCAL_WRITE)
        owner.callback(release, memory)
        self._requests: list[Any] = []
        owner.callback(self._free_requests)
        # Before 2026, pyverbs frees an SGE or a work request only if it is closed, exactly once.
        with SGE(memory.buf + depth * _SLOT_SIZE, LARGEST_DATAGRAM, memory.lkey) as overflow:
            for slot in range(depth):
                with SGE(memory.buf + slot * _SLOT_SIZE, _SLOT_SIZE, memory.lkey) as head:
                    self._requests.append(RecvWR(slot, 2, [head, overflow]))

    def _free_requests(self) -> None:
        while self._requests:
            self._requests.pop().close()

    def fill(self, qp: Any) -> None:
        for request in self._requests:
            qp.post_recv(request)

    def collect(self) -> list[Any]:
        """Move some datagrams to `arrived`, and return their completions and any failed ones."""
        found = self.completions.poll()
        self.arrived.extend(self._read(done) for done in found if done.status == SUCCESS)
        return found

    def post_again(self, qp: Any, completions: list[Any]) -> None:
        for done in completions:
            qp.post_recv(self._requests[done.wr_id])

    def _read(self, done: Any) -> Datagram:
        data = self._memory.read(min(done.byte_len, _SLOT_SIZE), done.wr_id * _SLOT_SIZE)
        payload = data[_GRH_SIZE:].ljust(done.byte_len - _GRH_SIZE, b"\0")
        gid = Gid(data[_SOURCE_GID]) if done.wc_flags & _HAS_GRH else None
        return Datagram(payload, done.slid, done.src_qp, gid, done.dlid_path_bits)


@attrs.define
class Send:
    """A datagram that the adapter has been given. It has a `status` once that is done with it."""

    status: int | None = None


@attrs.frozen
class _Request:
    """What a slot last sent. pyverbs takes longer to build one than the adapter to send it."""

    target: Target
    length: int
    address_handle: Any
    work_request: Any


class SendQueue:
    """A slot belongs to its work request, not to the task that posted it, which may be gone."""

    def __init__(
        self, owner: contextlib.ExitStack, pd: Any, completions: Completions, port: int
    ) -> None:
        self.completions = completions
        self._pd = pd
        self._port = port
        self._memory = MR(pd, SEND_DEPTH * LARGEST_DATAGRAM, _LOCAL_WRITE)
        owner.callback(release, self._memory)
        self._free = list(range(SEND_DEPTH))
        self._posted: dict[int, Send] = {}
        self._requests: dict[int, _Request] = {}
        for slot in self._free:
            owner.callback(self._drop_request, slot)
        owner.callback(self.flush)

    @property
    def is_idle(self) -> bool:
        return not self._posted

    def has_room(self) -> bool:
        return bool(self._free)

    def post(self, qp: Any, target: Target, payload: bytes) -> Send:
        slot, memory = self._free[-1], self._memory
        memory.write(payload, len(payload), slot * LARGEST_DATAGRAM)
        request = self._requests.get(slot)
        if request is None or request.target != target or request.length != len(payload):
            self._drop_request(slot)
            request = self._requests[slot] = self._build_request(slot, target, len(payload))
        qp.post_send(request.work_request)
        self._posted[self._free.pop()] = send = Send()
        return send

    def _build_request(self, slot: int, target: Target, length: int) -> _Request:
        handle, memory = AH(self._pd, attr=self._address(target)), self._memory
        with SGE(memory.buf + slot * LARGEST_DATAGRAM, length, memory.lkey) as piece:
            request = SendWR(slot, num_sge=1, sg=[piece])
        request.set_wr_ud(handle, target.qpn, QKEY)
        return _Request(target, length, handle, request)

    def _drop_request(self, slot: int) -> None:
        if request := self._requests.pop(slot, None):
            request.work_request.close()
            release(request.address_handle)

    def _address(self, target: Target) -> Any:
        route = None
        if target.gid is not None:
            route = GlobalRoute(
                GID(target.gid.packed.hex(":", 2)),
                flow_label=target.flow_label,
                hop_limit=target.hop_limit,
                traffic_class=target.traffic_class,
            )
        return AHAttr(
            dlid=target.lid,
            sl=target.sl,
            src_path_bits=target.path_bits,
            static_rate=target.rate,
            is_global=route is not None,
            port_num=self._port,
            gr=route,
        )

    def collect(self) -> bool:
        """Free the slots of all completed sends. False if one of them failed."""
        all_well = True
        while found := self.completions.poll():
            for done in found:
                self._finish(done.wr_id, done.status)
                all_well &= done.status == SUCCESS
        return all_well

    def flush(self) -> None:
        """Give up on the sends of a queue pair that has been reset or destroyed."""
        for slot in list(self._posted):
            self._finish(slot, FLUSHED)
        self.completions.interrupt()

    def _finish(self, slot: int, status: int) -> None:
        send = self._posted.pop(slot)
        send.status = status
        if status != SUCCESS:
            self._drop_request(slot)
        self._free.append(slot)
