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

import trio

from libacm.wire import MAX_REQUEST

from ..topology.resolver import Resolver
from . import protocol
from .accept import Admission
from .connection import Client, Lane, as_socket
from .dispatch import Dispatcher
from .handover import Handover
from .journal import READ_SIZE, READER, Inbox

_EVENTS = 256
# How long we keep trio waiting. Going back through its loop costs as much as ten hits, so after
# a hit we also wait here for the next request, for the rest of this time.
_TURN = 0.002


class Server:
    def __init__(
        self,
        resolver: Resolver,
        node_query: protocol.NodeQuery,
        *,
        linger: bool = True,
    ) -> None:
        self._context = resolver.context
        self._linger = 0.001 if linger else 0.0
        self._dispatcher = Dispatcher(resolver, self._send, node_query)
        self._most_unsent = self._context.limits.unsent_bytes
        self._clients: dict[int, Client | None] = {}
        # Every descriptor in the main lane is in one of these two: with its inode in the journal if
        # the fast path may read it, and otherwise with what to do instead.
        self._plain: dict[int, int] = {}
        self._special: dict[int, Callable[[int], None]] = {}
        self._closing: list[int] = []
        self._is_draining = False
        self._turn_ends = 0.0
        self._lanes: dict[Lane, select.epoll] = {}
        self.admission = Admission(self._context, self._clients, self._plain, self._adopt)
        self._handover: Handover | None = None
        self._inbox: Inbox
        self._scope = trio.CancelScope()

    @property
    def client_count(self) -> int:
        return len(self._clients)

    async def run(
        self,
        listeners: Sequence[socket.socket],
        handover: Handover | None = None,
        task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED,
    ) -> None:
        """Serve until cancelled or `hand_over`. With a `handover`, the clients are left open."""
        await trio.lowlevel.checkpoint_if_cancelled()  # too late for `hand_over`, so take no client
        main = self._lanes[Lane.MAIN] = select.epoll()
        self._handover = handover
        self._inbox = handover.journal.inbox if handover else Inbox()
        try:
            for listener in listeners:
                self.admission.listen(main, listener)
                self._special[listener.fileno()] = functools.partial(self._accept, listener)
            with self._scope:
                async with trio.open_nursery() as nursery:
                    if handover:
                        self._take_over(handover)
                        nursery.start_soon(self._keep_handover_current, handover)
                    task_status.started()
                    await self._serve(main)
        finally:
            self._is_draining = False
            for client in self._all_clients():
                if handover:
                    client.is_closed = True
                else:
                    self._close(client)
            self._finish_closing()
            for lane in self._lanes.values():
                lane.close()

    def hand_over(self) -> None:
        """Stop at once. Whatever is unanswered now is left to the next process."""
        self._scope.cancel()
        if self._handover:
            clients = self._all_clients()
            self._handover.release(clients)
            for client in clients:
                client.is_closed = True

    def _take_over(self, handover: Handover) -> None:
        while handover.descriptors:
            client = self.admission.inherit(handover.descriptors.pop())
            saved = handover.restore(client)
            client.unread.extend(b"".join([*saved.waiting.elements(), saved.unread]))
            client.unsent.extend(saved.unsent)
            client.has_backlog = bool(client.unread)
            os.set_blocking(client.fd, False)
            self._lanes[Lane.MAIN].register(client.fd, client.events)
            self._adopt(client)
        handover.journal.rewrite()

    async def _keep_handover_current(self, handover: Handover) -> None:
        while True:
            for client in handover.housekeep(self._all_clients):
                self._watch(client)  # the fast path needs its inode
            await handover.wait_until_due()

    async def _serve(self, main: select.epoll) -> None:
        while True:
            with trio.move_on_at(self.admission.next_housekeeping):
                await trio.lowlevel.wait_readable(main.fileno())
            await trio.lowlevel.checkpoint_if_cancelled()
            await self._drain()
            for client in self.admission.housekeep():
                self._close(client)

    async def _drain(self) -> None:
        poll, readv, words, buffers = (
            self._lanes[Lane.MAIN].poll,
            os.readv,
            self._inbox.words,
            self._inbox.buffers,
        )
        plain, clients, monotonic = self._plain, self._clients, time.monotonic
        self._turn_ends = turn_ends = monotonic() + _TURN
        timeout = 0.0
        self._is_draining = True
        while events := poll(timeout, _EVENTS):
            timeout, has_closed = 0.0, False
            for fd, event in events:
                if fd not in plain:
                    self._special[fd](event)
                    await self._yield_if_due()
                    continue
                words[READER] = plain[fd]
                try:
                    count = readv(fd, buffers)
                except BlockingIOError:
                    continue
                except OSError:
                    count = 0
                if count or clients[fd]:
                    self._take(self._client(fd), count)
                    await self._yield_if_due()
                else:  # a batch has one event for each descriptor, so this one is done with
                    del clients[fd], plain[fd]
                    os.close(fd)
                    has_closed = True
            if has_closed:
                self.admission.resume()
            if self._closing:
                self._finish_closing()
            if monotonic() > turn_ends:
                break
        self._is_draining = False

    async def _yield_if_due(self) -> None:
        """A batch of slow requests may be long, so trio gets its turns within it too."""
        if time.monotonic() > self._turn_ends:
            await trio.lowlevel.checkpoint()
            self._turn_ends = time.monotonic() + _TURN

    # Clients that need more than the fast path.

    def _client(self, fd: int) -> Client:
        client = self._clients[fd]
        if client is None:
            client = self._clients[fd] = Client(fd)
        return client

    def _all_clients(self) -> list[Client]:
        return [self._client(fd) for fd in self._clients]

    def _adopt(self, client: Client) -> None:
        self._clients[client.fd] = client
        self._watch(client)

    def _accept(self, listener: socket.socket, _: int) -> None:
        self.admission.accept(listener)
        if self._handover:
            self._handover.note_accepted()

    def _serve_one(self, lane: select.epoll, _: int) -> None:
        """epoll takes those that are ready in turn."""
        for fd, event in lane.poll(0, 1):
            self._special[fd](event)

    def _watch(self, client: Client) -> None:
        """Wait for what the client's state calls for."""
        if client.is_closed:
            return
        if client.has_ended and not (client.waiting or client.unsent):
            self._close(client)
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
            self._plain[client.fd] = client.inode
            self._special.pop(client.fd, None)
        elif client.fd not in self._special:
            self._plain.pop(client.fd, None)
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
            self._inbox.words[READER] = client.inode
            try:
                count = os.readv(client.fd, self._inbox.buffers)
            except BlockingIOError:
                return
            except OSError:
                self._close(client)
                return
            self._take(client, count)
        elif event & (select.EPOLLHUP | select.EPOLLERR):
            self._close(client)

    def _take(self, client: Client, count: int) -> None:
        client.unread.extend(self._inbox.take(count))
        client.has_ended = not count
        if count > MAX_REQUEST and client.lane is Lane.MAIN:
            # One read can hold milliseconds of work, and a thousand clients may send it together.
            client.has_backlog = True
            self._record(client)
            self._watch(client)
        else:
            self._work_through(client)
        self._inbox.clear()

    def _work_through(self, client: Client) -> None:
        """Handle the whole requests that have arrived, and send their answers in one write."""
        data, start = client.unread, 0
        if client.is_surplus:
            self.admission.promote(client)
        client.is_corked, client.has_backlog = True, False
        try:
            while len(data) - start >= protocol.FRAMING_SIZE:
                length, _ = protocol.framing(data, start)
                if len(data) - start < length:
                    break
                # Only a restart leaves more than one read's worth: the requests that were waiting.
                if len(client.unsent) >= self._most_unsent or start > READ_SIZE:
                    client.has_backlog = True
                    break
                start += length
                self._dispatcher.handle(client, bytes(data[start - length : start]))
        except protocol.Unframeable:
            if not client.has_ended:
                self._context.log.info("closing a client whose request has an impossible length")
            client.has_ended = True
        data.drop(start)
        client.is_corked = False
        if start and client.is_remote:
            self.admission.note_activity(client)
        self._flush(client)
        self._watch(client)

    def _send(self, client: Client, reply: bytes) -> None:
        if client.is_closed:
            return
        was_blocked = bool(client.unsent)
        client.unsent.extend(reply)
        if not client.is_corked:
            if was_blocked:
                self._record(client)
            else:
                self._flush(client)
            self._watch(client)

    def _flush(self, client: Client) -> None:
        self._record(client, about_to_send=True)
        if client.unsent and not client.is_closed:
            try:
                client.unsent.drop(os.write(client.fd, client.unsent))
            except BlockingIOError:
                pass
            except OSError:
                self._close(client)
            if client.unsent:
                self._record(client)

    def _record(self, client: Client, *, about_to_send: bool = False) -> None:
        if self._handover:
            self._handover.record(client, about_to_send=about_to_send)

    def _close(self, client: Client) -> None:
        fd = client.fd
        del self._clients[fd]
        client.is_closed = True
        client.unread.clear()
        client.unsent.clear()
        self._dispatcher.release_parked(client)
        self.admission.note_closed(client)
        if self._handover and client.inode:
            self._handover.note_closed(client)
            # systemd may hold it too, and then `close` neither hangs up nor ends epoll's watch.
            self._lanes[client.lane].unregister(fd)
            with as_socket(fd) as sock, contextlib.suppress(OSError):
                sock.shutdown(socket.SHUT_RDWR)
        # The batch may hold another event for it, which must not reach the number's next owner.
        self._plain.pop(fd, None)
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
            self.admission.resume()


def _ignore(event: int) -> None:
    pass
