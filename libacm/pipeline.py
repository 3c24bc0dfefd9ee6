"""One pipelined connection that many tasks resolve on, for `libacm.aio`.

A client has no background task, since it may be made outside any task group. Instead one of the
tasks that wait for a reply reads for all of them, and wakes a successor when it leaves.
"""

from __future__ import annotations

import ipaddress
import itertools
import select
import socket
import time
from collections import OrderedDict

import anyio

from .connection import WINDOW, open_pipelined
from .errors import ProtocolError, ServiceError
from .queries import STATUS_AT, Query, query_for
from .services import ServiceName
from .steps import Deadline
from .transactions import Transactions
from .waiting import run_steps
from .wire import NODELAY, QUERY_SA, Opcode, Status

# Half of what the daemon lets all local clients pipeline together, and all remote ones.
LOCAL_WINDOW = 32_768
REMOTE_WINDOW = 1024
# The C daemon logs an error for each attempt to pipeline, but it may be replaced by ours.
_RETRY_SECONDS = 30


class SharedConnection:
    """Opens a `Pipeline` when one is needed, and again after the daemon has hung up."""

    def __init__(self, service: ServiceName) -> None:
        self.service_name = "the daemon"
        self.refused_at: float | None = None  # when the daemon last would not pipeline
        # The daemon sheds a queue that is too long to serve in time, but never one of this length.
        self.second_tries = anyio.Semaphore(WINDOW)
        self._service = service
        self._pipeline: Pipeline | None = None
        self._opening: anyio.Event | None = None
        self._has_failed = False
        self._is_closed = False

    async def resolve(self, query: Query, deadline: Deadline) -> bytes | None:
        """The reply, or None if the caller must use a connection of its own."""
        for _ in range(2):  # once more after a restart
            pipeline = await self._connect(deadline)
            if pipeline is None:
                break
            if reply := await pipeline.resolve(query):
                return reply
        return None

    def close(self) -> None:
        self._is_closed = True
        if self._pipeline:
            self._pipeline.close_when_idle()

    async def _connect(self, deadline: Deadline) -> Pipeline | None:
        while self._opening:
            await self._opening.wait()
            if self._has_failed:
                return None
        if self._pipeline and self._pipeline.is_open:
            return self._pipeline
        if self._is_closed or (
            self.refused_at and time.monotonic() < self.refused_at + _RETRY_SECONDS
        ):
            return None
        opening = self._opening = anyio.Event()
        self._has_failed = False  # if this task is cancelled, another tries
        try:
            self._pipeline = await self._open(deadline)
            self._has_failed = self._pipeline is None
        finally:
            self._opening = None
            opening.set()
        if self._is_closed and self._pipeline:
            self._pipeline.close_when_idle()
        return self._pipeline

    async def _open(self, deadline: Deadline) -> Pipeline | None:
        try:
            self.service_name, sock = await run_steps(open_pipelined(self._service, deadline))
        except ServiceError:
            return None
        self.refused_at = None if sock else time.monotonic()
        if sock is None:
            return None
        try:
            return Pipeline(sock)
        except OSError:  # out of descriptors, or the daemon has just gone
            sock.close()
            return None


class _Waiter:
    __slots__ = ("reply", "wake")

    def __init__(self) -> None:
        self.reply: bytes | None = None
        self.wake = anyio.Event()


class Pipeline:
    """One socket, on which many tasks wait for their replies."""

    def __init__(self, sock: socket.socket) -> None:
        self.is_open = True
        self._socket = sock
        self._window = anyio.Semaphore(LOCAL_WINDOW if _is_local(sock) else REMOTE_WINDOW)
        # The reader waits on this, so that any task can make it wait for room to write as well.
        self._epoll = select.epoll()
        self._events = select.EPOLLIN
        self._epoll.register(sock, self._events)
        self._transactions = Transactions[_Waiter](Opcode.RESOLVE, itertools.count(1))
        self._waiters: OrderedDict[_Waiter, None] = OrderedDict()  # unanswered, and not cancelled
        self._calls = 0
        self._has_reader = self._is_closing = False

    async def resolve(self, query: Query) -> bytes | None:
        """The reply, or None if the connection was lost."""
        self._calls += 1
        try:
            if query.flags & NODELAY:
                return await self._ask(query.request)
            if not self._window.value and not query.flags & QUERY_SA:
                # A cached path must not wait for the lookups that fill the window.
                cache_only = query_for(query.destination, query.source, query.flags | NODELAY)
                reply = await self._ask(cache_only.request)
                if reply and reply[STATUS_AT] == Status.SUCCESS:
                    return reply
            async with self._window:
                return await self._ask(query.request)
        finally:
            self._calls -= 1
            # With nobody reading, the daemon would have to keep the replies to cancelled calls.
            if not self._calls and (self._is_closing or self._transactions):
                self._close()

    def close_when_idle(self) -> None:
        self._is_closing = True
        if not self._calls:
            self._close()

    async def _ask(self, request: bytes) -> bytes | None:
        if not self.is_open:
            return None
        waiter = _Waiter()
        self._waiters[waiter] = None
        tid = self._transactions.add(request, waiter)
        try:
            self._send()
            while waiter.reply is None and self.is_open:
                if self._has_reader:
                    await waiter.wake.wait()
                    waiter.wake = anyio.Event()
                else:
                    await self._read()
            return waiter.reply
        finally:
            self._waiters.pop(waiter, None)
            self._transactions.withdraw(tid)
            if self._waiters and not self._has_reader:
                next(iter(self._waiters)).wake.set()

    def _send(self) -> None:
        """Send what fits. A hang-up is left for the reader to find."""
        self._transactions.send(self._socket)
        events = select.EPOLLIN | (select.EPOLLOUT if self._transactions.has_unsent else 0)
        if events != self._events:
            self._events = events
            self._epoll.modify(self._socket, events)

    async def _read(self) -> None:
        self._has_reader = True
        try:
            await anyio.wait_readable(self._epoll)
        finally:
            self._has_reader = False
        if not self._transactions.receive(self._socket):
            self._close()
            return
        try:
            for waiter, reply in self._transactions.take_replies():
                self._waiters.pop(waiter, None)
                waiter.reply = reply
                waiter.wake.set()
        except ProtocolError:  # each caller gets the error on its own connection
            self._close()
        else:
            self._send()

    def _close(self) -> None:
        self.is_open = False
        self._epoll.close()
        self._socket.close()
        for waiter in self._waiters:
            waiter.wake.set()


def _is_local(sock: socket.socket) -> bool:
    return sock.family == socket.AF_UNIX or ipaddress.ip_address(sock.getpeername()[0]).is_loopback
