"""The client sockets: one task drains one epoll set.

A trio task for each client serves a seventh of the C daemon's cache hits. Here a hit is a read,
a dict lookup and a write, on a bare descriptor; a client gets an object only once it needs one.
"""

from __future__ import annotations

import contextlib
import os
import select
import socket
import time
from collections.abc import Callable, Sequence
from typing import NoReturn

import trio

from libacm.wire import HEADER, Status

from ..limits import Quota
from ..resolve.requests import Answer
from ..resolve.resolver import Resolver
from . import protocol
from .admission import Admission
from .client import Client
from .memo import Memo

_READ_SIZE = 4096
_EVENTS = 256
# How long we keep trio waiting. Going back through its loop costs as much as ten hits, so after
# a hit we also wait here for the next request, for the rest of this time.
_TURN = 0.002


class Server:
    def __init__(self, resolver: Resolver, memo: Memo, *, linger: bool = True) -> None:
        self._resolver = resolver
        self._context = resolver.context
        self._memo = memo
        self._linger = linger
        limits = self._context.limits
        self._local_requests = Quota(limits.requests)
        self._remote_requests = Quota(limits.remote_requests)
        self._clients: dict[int, Client | None] = {}
        # Descriptors that the fast path must leave alone, with what to do for each instead.
        self._special: dict[int, Callable[[int], None]] = {}
        self._closing: list[int] = []
        self._is_draining = False
        self._turn_ends = 0.0
        self._epoll: select.epoll
        self._admission: Admission

    @property
    def client_count(self) -> int:
        return len(self._clients)

    async def run(self, listeners: Sequence[socket.socket]) -> NoReturn:
        with select.epoll() as self._epoll:
            self._admission = Admission(self._context, self._epoll, self._clients, self._adopt)
            try:
                for listener in listeners:
                    self._special[listener.fileno()] = self._admission.listen(listener)
                while True:
                    with trio.move_on_at(self._admission.next_chore):
                        await trio.lowlevel.wait_readable(self._epoll.fileno())
                    await self._drain()
                    for client in self._admission.do_chores():
                        self._close(client.fd)
            finally:
                self._is_draining = False
                for fd in list(self._clients):
                    self._close(fd)

    async def _drain(self) -> None:
        poll, read, write, join = self._epoll.poll, os.read, os.write, b"".join
        find, special, monotonic = self._memo.entries.get, self._special, time.monotonic
        self._turn_ends = turn_ends = monotonic() + _TURN
        patience = 0.0
        clock = trio.lowlevel.current_clock().current_time
        self._is_draining = True
        while events := poll(patience, _EVENTS):
            now = clock()
            patience = 0.0
            for fd, event in events:
                if fd in special:
                    special[fd](event)
                    now = await self._share()
                    continue
                try:
                    data = read(fd, _READ_SIZE)
                except BlockingIOError:
                    continue
                except OSError:
                    data = b""
                found = find(data[16:])
                if found:
                    entry, (request_start, reply_start, before, after) = found
                    if now < entry.good_until and data[:8] == request_start:
                        entry.hits += 1
                        entry.tally.repeats += 1
                        reply = join((reply_start, data[8:16], before, entry.path, after))
                        try:
                            sent = write(fd, reply)
                        except OSError:
                            sent = 0
                        if sent != len(reply):
                            self._send(self._client(fd), reply[sent:])
                        if self._linger:
                            patience = 0.001
                        continue
                if data or self._clients[fd]:
                    self._take(self._client(fd), data)
                    now = await self._share()
                else:
                    self._close(fd)
            self._finish_closing()
            if monotonic() > turn_ends:
                break
        self._is_draining = False

    async def _share(self) -> float:
        """A batch of slow requests may be long, so trio gets its turns within it too."""
        if time.monotonic() > self._turn_ends:
            await trio.lowlevel.checkpoint()
            self._turn_ends = time.monotonic() + _TURN
        return trio.current_time()

    # Clients that need more than the fast path.

    def _client(self, fd: int) -> Client:
        client = self._clients[fd]
        if client is None:
            client = self._clients[fd] = Client(fd)
        return client

    def _adopt(self, client: Client) -> None:
        self._clients[client.fd] = client
        self._watch(client)

    def _watch(self, client: Client) -> None:
        """Wait for what the client's state calls for."""
        if client.is_closed:
            return
        if client.has_ended and not (client.waiting or client.unsent):
            self._close(client.fd)
            return
        may_read = not client.has_ended and len(client.unsent) < self._context.limits.unsent_bytes
        events = (select.EPOLLIN if may_read else 0) | (select.EPOLLOUT if client.unsent else 0)
        if events != client.events:
            client.events = events
            self._epoll.modify(client.fd, events)
        if client.is_plain:
            self._special.pop(client.fd, None)
        elif client.fd not in self._special:
            self._special[client.fd] = lambda event: self._attend(client, event)

    def _attend(self, client: Client, event: int) -> None:
        if event & select.EPOLLOUT:
            self._flush(client)
            self._work_through(client)
        if client.is_closed:
            return
        if event & select.EPOLLIN and client.events & select.EPOLLIN:
            try:
                data = os.read(client.fd, _READ_SIZE)
            except BlockingIOError:
                return
            except OSError:
                self._close(client.fd)
                return
            self._take(client, data)
        elif event & (select.EPOLLHUP | select.EPOLLERR):
            self._close(client.fd)

    def _take(self, client: Client, data: bytes) -> None:
        client.unread += data
        client.has_ended = not data
        self._work_through(client)

    def _work_through(self, client: Client) -> None:
        """Handle the whole requests that have arrived, and send their answers in one write."""
        data, start = client.unread, 0
        most_unsent = self._context.limits.unsent_bytes
        client.is_corked = True
        try:
            while len(data) - start >= 8 and not client.is_closed:
                if len(client.unsent) >= most_unsent:
                    self._flush(client)
                    if len(client.unsent) >= most_unsent:
                        break
                length, _ = protocol.framing(data, start)
                if len(data) - start < length:
                    break
                start += length
                self._handle(client, data[start - length : start])
        except protocol.Unframeable:
            self._context.log.info("closing a client whose request has an impossible length")
            client.has_ended, start = True, len(data)
        except Exception:
            self._context.log.exception("internal error while serving a client; closing it")
            self._close(client.fd)
        client.unread, client.is_corked = data[start:], False
        if start and client.is_remote:
            self._admission.note_activity(client)
        self._flush(client)
        self._watch(client)

    def _handle(self, client: Client, request: bytes) -> None:
        if not protocol.is_resolve(request):
            client.unsent += protocol.query_reply(request, self._resolver)
        elif client.is_surplus and not self._admission.promote(client):
            self._refuse(client, request, Status.ENOMEM)
        elif not self._repeat(client, request):
            self._resolve(client, request)

    def _repeat(self, client: Client, request: bytes) -> bool:
        found = self._memo.entries.get(request[HEADER.size :])
        if not found:
            return False
        entry, (request_start, reply_start, before, after) = found
        if trio.current_time() >= entry.good_until or request[:8] != request_start:
            return False
        entry.hits += 1
        entry.tally.repeats += 1
        client.unsent += b"".join((reply_start, request[8:16], before, entry.path, after))
        return True

    def _resolve(self, client: Client, request: bytes) -> None:
        try:
            parsed = protocol.parse_resolve(request, client.is_remote)
        except protocol.Refused as refusal:
            self._refuse(client, request, refusal.status)
            return
        quota = self._remote_requests if client.is_remote else self._local_requests
        if client.waiting >= self._context.limits.requests_per_client or not quota.take():
            self._refuse(client, request, Status.ENOMEM)
            return
        client.waiting += 1
        self._resolver.resolve(parsed, _Pending(self, client, request, self._memo.generation))

    def _refuse(self, client: Client, request: bytes, status: Status) -> None:
        # As in C, a failed SA query is no error of the daemon's.
        self._resolver.count_refusal(Status.SUCCESS if protocol.is_sa_query(request) else status)
        client.unsent += protocol.resolve_reply(request, Answer(status))

    def answer(self, client: Client, request: bytes, generation: int, answer: Answer) -> None:
        client.waiting -= 1
        (self._remote_requests if client.is_remote else self._local_requests).release()
        reply = protocol.resolve_reply(request, answer)
        if answer.cached and generation == self._memo.generation and not client.is_remote:
            self._memo.remember(request, reply, answer.cached)
        self._send(client, reply)

    def _send(self, client: Client, reply: bytes) -> None:
        if client.is_closed:
            return
        was_blocked = bool(client.unsent)
        client.unsent += reply
        if not client.is_corked:
            if not was_blocked:
                self._flush(client)
            self._watch(client)

    def _flush(self, client: Client) -> None:
        if client.unsent and not client.is_closed:
            try:
                del client.unsent[: os.write(client.fd, client.unsent)]
            except BlockingIOError:
                pass
            except OSError:
                self._close(client.fd)

    def _close(self, fd: int) -> None:
        client = self._clients.pop(fd)
        if client:
            client.is_closed = True
            client.unsent.clear()
            self._admission.note_closed(client)
        # The batch may hold another event for it, which must not reach the number's next owner.
        self._special[fd] = _ignore
        self._closing.append(fd)
        if not self._is_draining:
            self._finish_closing()

    def _finish_closing(self) -> None:
        if self._closing:
            for fd in self._closing:
                del self._special[fd]
                with contextlib.suppress(OSError):
                    os.close(fd)
            self._closing.clear()
            self._admission.resume()


class _Pending:
    """A request that waits for its answer. There may be 100,000, so it is not a closure."""

    __slots__ = ("_client", "_generation", "_request", "_server")

    def __init__(self, server: Server, client: Client, request: bytes, generation: int) -> None:
        self._server = server
        self._client = client
        self._request = request
        self._generation = generation

    def __call__(self, answer: Answer) -> None:
        self._server.answer(self._client, self._request, self._generation, answer)


def _ignore(event: int) -> None:
    pass
