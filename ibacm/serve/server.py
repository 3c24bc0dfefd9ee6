"""The client sockets: one task drains them all, through epoll.

A trio task for each client serves a seventh of the C daemon's cache hits. Here a hit is a read,
a dict lookup and a write, on a bare descriptor; a client gets an object only once it needs one.
"""

from __future__ import annotations

import contextlib
import functools
import os
import select
import socket
import time
from collections.abc import Callable, Sequence
from typing import NoReturn

import trio

from libacm.wire import MAX_REQUEST

from ..resolve.resolver import Resolver
from . import protocol
from .accept import Admission
from .connection import Client, Lane
from .dispatch import Dispatcher
from .reply_cache import ReplyCache

_READ_SIZE = 4096
_EVENTS = 256
# How long we keep trio waiting. Going back through its loop costs as much as ten hits, so after
# a hit we also wait here for the next request, for the rest of this time.
_TURN = 0.002


class Server:
    def __init__(
        self,
        resolver: Resolver,
        memo: ReplyCache,
        node_query: protocol.NodeQuery,
        *,
        linger: bool = True,
    ) -> None:
        self._context = resolver.context
        self._memo = memo
        self._linger = linger
        self._dispatcher = Dispatcher(resolver, memo, self._send, node_query)
        self._most_unsent = self._context.limits.unsent_bytes
        self._clients: dict[int, Client | None] = {}
        # Descriptors that the fast path must leave alone, with what to do for each instead.
        self._special: dict[int, Callable[[int], None]] = {}
        self._closing: list[int] = []
        self._is_draining = False
        self._turn_ends = 0.0
        self._lanes: dict[Lane, select.epoll] = {}
        self._admission: Admission

    @property
    def client_count(self) -> int:
        return len(self._clients)

    async def run(self, listeners: Sequence[socket.socket]) -> NoReturn:
        main = self._lanes[Lane.MAIN] = select.epoll()
        self._admission = Admission(self._context, main, self._clients, self._adopt)
        try:
            for listener in listeners:
                self._special[listener.fileno()] = self._admission.listen(listener)
            while True:
                with trio.move_on_at(self._admission.next_chore):
                    await trio.lowlevel.wait_readable(main.fileno())
                await self._drain()
                for client in self._admission.do_chores():
                    self._close(client.fd)
        finally:
            self._is_draining = False
            for fd in list(self._clients):
                self._close(fd)
            self._finish_closing()
            for lane in self._lanes.values():
                lane.close()

    async def _drain(self) -> None:
        poll, read, write, join = self._lanes[Lane.MAIN].poll, os.read, os.write, b"".join
        find, special, monotonic = self._memo.entries.get, self._special, time.monotonic
        clients, close = self._clients, os.close
        self._turn_ends = turn_ends = monotonic() + _TURN
        patience = 0.0
        clock = trio.lowlevel.current_clock().current_time
        self._is_draining = True
        while events := poll(patience, _EVENTS):
            now = clock()
            patience, has_closed = 0.0, False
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
                if data or clients[fd]:
                    self._take(self._client(fd), data)
                    now = await self._share()
                else:  # a batch has one event for each descriptor, so this one is done with
                    del clients[fd]
                    close(fd)
                    has_closed = True
            if has_closed:
                self._admission.resume()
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

    def _serve_one(self, lane: select.epoll, _: int) -> None:
        """epoll takes those that are ready in turn."""
        for fd, event in lane.poll(0, 1):
            self._special[fd](event)

    def _watch(self, client: Client) -> None:
        """Wait for what the client's state calls for."""
        if client.is_closed:
            return
        if client.has_ended and not (client.waiting or client.unsent):
            self._close(client.fd)
            return
        is_full = len(client.unsent) >= self._most_unsent
        if client.parked and not is_full:
            self._dispatcher.release_parked(client)
        events = 0 if client.has_ended or client.has_backlog or is_full else select.EPOLLIN
        if client.unsent or client.has_backlog:
            events |= select.EPOLLOUT
        if client.lane is not client.due_lane:
            self._change_lane(client, events)
        elif events != client.events:
            self._lanes[client.lane].modify(client.fd, events)
        client.events = events
        if client.is_plain:
            self._special.pop(client.fd, None)
        elif client.fd not in self._special:
            self._special[client.fd] = functools.partial(self._attend, client)

    def _change_lane(self, client: Client, events: int) -> None:
        try:
            self._open_lane(client.due_lane).register(client.fd, events)
        except OSError:  # out of descriptors or of watches, so it stays where it is
            self._lanes[client.lane].modify(client.fd, events)
        else:
            self._lanes[client.lane].unregister(client.fd)
            client.lane = client.due_lane

    def _open_lane(self, name: Lane) -> select.epoll:
        """On first use, because a simulation runs thousands of servers in one process."""
        if name not in self._lanes:
            lane = select.epoll()
            self._lanes[Lane.MAIN].register(lane, select.EPOLLIN)
            self._special[lane.fileno()] = functools.partial(self._serve_one, lane)
            self._lanes[name] = lane
        return self._lanes[name]

    def _attend(self, client: Client, event: int) -> None:
        if event & select.EPOLLOUT:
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
        if len(data) > MAX_REQUEST and client.lane is Lane.MAIN:
            # One read can hold milliseconds of work, and a thousand clients may send it together.
            client.has_backlog = True
            self._watch(client)
        else:
            self._work_through(client)

    def _work_through(self, client: Client) -> None:
        """Handle the whole requests that have arrived, and send their answers in one write."""
        data, start = client.unread, 0
        if client.is_surplus:
            self._admission.promote(client)
        client.is_corked, client.has_backlog = True, False
        try:
            while len(data) - start >= protocol.FRAMING_SIZE:
                length, _ = protocol.framing(data, start)
                if len(data) - start < length:
                    break
                if len(client.unsent) >= self._most_unsent:
                    client.has_backlog = True
                    break
                start += length
                self._dispatcher.handle(client, data[start - length : start])
        except protocol.Unframeable:
            self._context.log.info("closing a client whose request has an impossible length")
            client.has_ended, start = True, len(data)
        client.unread, client.is_corked = data[start:], False
        if start and client.is_remote:
            self._admission.note_activity(client)
        self._flush(client)
        self._watch(client)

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
            client.unread = b""
            client.unsent.clear()
            self._dispatcher.release_parked(client)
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


def _ignore(event: int) -> None:
    pass
