"""A UD queue pair as a `Channel`, which starts itself again after an error."""

from __future__ import annotations

import contextlib
import errno
from collections.abc import Callable
from typing import Any

import trio
from pyverbs.pd import PD
from pyverbs.pyverbs_error import PyverbsRDMAError
from pyverbs.qp import QP, QPAttr, QPCap, QPInitAttr

from libacm.addresses import Gid

from .interface import QKEY, SEND_TIMEOUT, Datagram, FabricError, NotPermitted, Target
from .verbs_errors import error_code, explained, release
from .verbs_native import NativeContext
from .verbs_queues import (
    FLUSHED,
    LARGEST_DATAGRAM,
    SEND_DEPTH,
    SUCCESS,
    Completions,
    ReceiveQueue,
    SendQueue,
)

# From <infiniband/verbs.h>.
_UNRELIABLE_DATAGRAM = 4
_RESET, _READY_TO_SEND, _SEND_QUEUE_ERROR = 0, 3, 5
_STATE_MASK = 1
_LENGTH_ERROR = 1

_SEND_ATTEMPTS = 3
_MOST_FAILED_RESTARTS = 8
_MOST_BATCHES_TAKEN = 4  # ahead of a request, so that a flood from peers cannot hold it up
_MOST_IN_A_ROW = 8  # receives, before other tasks get their turn


class VerbsChannel:
    def __init__(
        self, context: Any, native: NativeContext, port: int, pkey_index: int, recv_depth: int
    ) -> None:
        self.closed = False
        self._native = native
        self._port = port
        self._pkey_index = pkey_index
        self._groups: set[tuple[Gid, int]] = set()
        self._awaiting_sends = trio.Lock()
        self._failed_restarts = self._taken_in_a_row = 0
        self._failure: str | None = None
        with contextlib.ExitStack() as owner:
            with explained("create a queue pair", pins_memory=True):
                self._create(owner, context, recv_depth)
            with explained("start a queue pair"):
                self._start()
            self._owner = owner.pop_all()

    def _create(self, owner: contextlib.ExitStack, context: Any, depth: int) -> None:
        pd = PD(context)
        owner.callback(release, pd)
        sent = Completions(owner, context, self._native, SEND_DEPTH)
        received = Completions(owner, context, self._native, depth)
        self._sends = SendQueue(owner, pd, sent, self._port)
        self._receives = ReceiveQueue(owner, pd, received, depth)
        sizes = QPCap(max_send_wr=SEND_DEPTH, max_recv_wr=depth, max_recv_sge=2)
        self._qp = QP(pd, QPInitAttr(_UNRELIABLE_DATAGRAM, scq=sent.cq, rcq=received.cq, cap=sizes))
        owner.callback(release, self._qp)
        self._address = self._native.queue_pair_address(self._qp)
        self.qpn: int = self._qp.qp_num

    def _start(self) -> None:
        settings = QPAttr(port_num=self._port)
        settings.pkey_index = self._pkey_index
        settings.qkey = QKEY
        try:
            self._qp.to_init(settings)
        except PyverbsRDMAError as error:
            if error_code(error) == errno.EPERM:
                raise NotPermitted(f"the Q_Key {QKEY:#x} needs CAP_NET_RAW") from None
            raise
        self._receives.fill(self._qp)
        self._qp.to_rts(settings)

    async def send(self, target: Target, payload: bytes) -> None:
        await trio.lowlevel.checkpoint_if_cancelled()
        status = _LENGTH_ERROR
        if len(payload) <= LARGEST_DATAGRAM:
            with explained("send"):
                for _ in range(_SEND_ATTEMPTS):
                    # A flushed datagram did nothing wrong: it stood behind one that failed.
                    if (status := await self._send_once(target, payload)) != FLUSHED:
                        break
        if status == _LENGTH_ERROR:
            raise FabricError(f"cannot send {len(payload)} bytes: more than the port's MTU")
        if status != SUCCESS:
            raise FabricError(f"cannot send: the adapter reports completion status {status}")
        self._failed_restarts = 0

    async def _send_once(self, target: Target, payload: bytes) -> int:
        self._check_usable()
        if not self._sends.is_idle:
            await self._collect_sends_until(self._sends.has_room)
        send = self._sends.post(self._qp, target, payload)
        await self._collect_sends_until(lambda: send.status is not None)
        assert send.status is not None
        return send.status

    async def _collect_sends_until(self, condition: Callable[[], bool]) -> None:
        def holds() -> bool:
            self._check_usable()
            if not self._sends.collect():
                self._recover()
            return condition()

        if holds():
            return
        with trio.move_on_after(SEND_TIMEOUT):
            async with self._awaiting_sends:
                while not holds():
                    await self._sends.completions.wait()
            return
        raise FabricError("cannot send: the adapter does not complete it")

    async def receive(self) -> Datagram:
        await trio.lowlevel.checkpoint_if_cancelled()
        arrived = self._receives.arrived
        while not arrived:
            if self._taken_in_a_row >= _MOST_IN_A_ROW:
                await trio.lowlevel.checkpoint()
                self._taken_in_a_row = 0
            self._check_usable()
            with explained("receive"):
                taken = self._collect_receives()
                self._taken_in_a_row = self._taken_in_a_row + taken if taken else 0
                if not taken:
                    await self._receives.completions.wait()
        return arrived.popleft()

    @property
    def descriptors(self) -> tuple[int]:
        return (self._receives.completions.fd,)

    def take_arrived(self) -> list[Datagram]:
        arrived, completions = self._receives.arrived, self._receives.completions
        try:
            with explained("receive"):
                completions.take_event()
                self._check_usable()
                for _ in range(_MOST_BATCHES_TAKEN):
                    if not self._collect_receives():
                        break
                else:
                    completions.interrupt()  # `receive` goes on with the rest
        except FabricError as error:
            self._failure = str(error)
            completions.interrupt()
        return [arrived.popleft() for _ in range(len(arrived))]

    def _collect_receives(self) -> int:
        found = self._receives.collect()
        if not found:
            return 0
        if any(done.status == SUCCESS for done in found):
            self._failed_restarts = 0
        restarted = any(done.status != SUCCESS for done in found) and self._recover()
        if not restarted:
            self._receives.post_again(self._qp, found)
        return len(found)

    def _recover(self) -> bool:
        """Get going after a failed completion. True if that took a restart of both queues."""
        try:
            with explained("restart a queue pair"):
                state = self._qp.query(_STATE_MASK)[0].qp_state
                if state == _SEND_QUEUE_ERROR:
                    self._qp.modify(QPAttr(qp_state=_READY_TO_SEND), _STATE_MASK)
                elif state != _READY_TO_SEND:
                    self._restart()
                    return True
                return False
        except FabricError as error:
            self._failure = str(error)
            self._sends.completions.interrupt()
            self._receives.completions.interrupt()
            raise

    def _restart(self) -> None:
        """A reset keeps the QP's number and its groups, so peers need not notice."""
        self._failed_restarts += 1
        if self._failed_restarts > _MOST_FAILED_RESTARTS:
            raise FabricError("a queue pair fails again after every restart")
        self._sends.collect()
        while self._receives.collect():
            pass
        self._qp.modify(QPAttr(qp_state=_RESET), _STATE_MASK)
        self._sends.completions.discard()
        self._receives.completions.discard()
        self._sends.flush()
        self._start()
        self._receives.completions.interrupt()

    def _check_usable(self) -> None:
        if self._failure is not None:
            raise FabricError(self._failure)

    def attach(self, mgid: Gid, mlid: int) -> None:
        self._check_usable()
        if (mgid, mlid) not in self._groups:
            with explained(f"attach to the group {mgid}"):
                self._native.set_attached(self._address, mgid.packed, mlid, True)
            self._groups.add((mgid, mlid))

    def detach(self, mgid: Gid, mlid: int) -> None:
        if (mgid, mlid) in self._groups:
            self._groups.remove((mgid, mlid))
            with explained(f"detach from the group {mgid}"):
                self._native.set_attached(self._address, mgid.packed, mlid, False)

    def close(self) -> None:
        self.closed = True
        self._failure = "the channel is closed"
        for group in list(self._groups):
            with contextlib.suppress(FabricError):
                self.detach(*group)
        self._owner.close()
