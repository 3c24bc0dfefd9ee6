"""The client sockets: one task drains them all, through epoll.

A trio task for each client serves a seventh of the C daemon's cache hits. Here the hit loop answers
hits on bare descriptors, the kernel's too, and hands back everything else.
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
from . import idle, protocol
from .accept import Admission
from .accounting import Accounting
from .connection import Client, EpollSet, as_socket
from .dispatch import Dispatcher
from .handover import Handover
from .hit_loop import TAKE_EVENTS, Loop
from .hits import Hits
from .journal import READ_SIZE, READER, Inbox

# How long we keep trio waiting while requests are ready. A round of its loop costs ten hits.
_TURN = 0.002

# Is given a request that was no hit, or no bytes if some were lost, or None to read the socket.
TakeFromKernel = Callable[["bytes | None"], None]


class Server:
    def __init__(
        self,
        resolver: Resolver,
        node_query: protocol.NodeQuery,
        *,
        linger: bool = True,
    ) -> None:
        """With `linger`, the hit loop waits for the next request itself: see `idle`."""
        self._context = resolver.context
        self._linger = linger
        self.hits = Hits(resolver)
        self.accounting = Accounting(resolver)
        self._dispatcher = Dispatcher(resolver, self.hits, self.accounting, self._send, node_query)
        self._most_unsent = self._context.limits.unsent_bytes
        self._clients: dict[int, Client | None] = {}
        # Every descriptor in the main set is in one of these two: with its inode in the journal and
        # its caller's slot if the hit loop may read it, and otherwise with what to do instead.
        self._plain: dict[int, tuple[int, int]] = {}
        self._special: dict[int, Callable[[int], None]] = {}
        self._closing: list[int] = []
        self._is_draining = False
        self._turn_ends = 0.0
        self._epolls: dict[EpollSet, select.epoll] = {}
        self.admission = Admission(
            self._context, self._clients, self._plain, self._adopt, self.hits.module.accept
        )
        self._client = self.admission.client
        self._events_fd = -1
        self._kernel: socket.socket | None = None
        self._take_from_kernel: TakeFromKernel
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
        main = self._epolls[EpollSet.MAIN] = select.epoll()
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
                    nursery.start_soon(self.admission.callers.forget_processes)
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
            for epoll in self._epolls.values():
                epoll.close()

    async def serve_kernel(self, sock: socket.socket, take: TakeFromKernel) -> None:
        """Have the running server read the kernel's socket too, until cancelled."""
        main = self._epolls[EpollSet.MAIN]
        if not main.closed:  # as it is after `hand_over`
            main.register(sock, select.EPOLLIN)
        self._kernel, self._take_from_kernel = sock, take
        await trio.sleep_forever()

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
            self._epolls[EpollSet.MAIN].register(client.fd, client.events)
            self._adopt(client)
        handover.journal.rewrite()

    async def _keep_handover_current(self, handover: Handover) -> None:
        while True:
            for client in handover.housekeep(self._all_clients):
                self._watch(client)  # the hit loop needs its inode
            await handover.wait_until_due()

    async def _serve(self, main: select.epoll) -> None:
        hits = self.hits
        connections = main, self._inbox, self._plain, self._clients, self._send_rest
        loop = hits.module.Loop(hits.finder, hits.client_layouts, hits.kernel_layouts, *connections)
        trio_fd = idle.find_trio_descriptor() if self._linger else -1
        may_linger = False
        while True:
            is_alone = may_linger and await idle.wait_until_alone()
            if not is_alone:
                with trio.move_on_at(self.admission.next_housekeeping):
                    await trio.lowlevel.wait_readable(main.fileno())
            await trio.lowlevel.checkpoint_if_cancelled()
            has_hit = await self._drain(loop, trio_fd if is_alone else -1)
            may_linger = has_hit and trio_fd >= 0
            for client in self.admission.housekeep():
                self._close(client)

    async def _drain(self, loop: Loop, trio_fd: int) -> bool:
        """Serve for one turn or, unless `trio_fd` is -1, until trio has work.

        Each batch of ready descriptors is finished, for fairness. Returns whether it ended in hits.
        """
        self._is_draining = True
        self._begin_turn()
        while True:
            connected = len(self._clients)
            self.hits.forget_tables()
            now = time.monotonic()
            offset = trio.current_time() - now
            if trio_fd >= 0 and (seconds := self._seconds_free()) > 0:
                ends = now + seconds
            else:
                # Descriptors are closed only between two batches, so those that wait end the turn.
                trio_fd, ends = -1, 0.0 if self._closing else self._turn_ends
            work = loop.run(offset, ends, trio_fd, self._events_fd, self._kernel)
            if trio_fd >= 0:
                self._turn_ends = time.monotonic() + _TURN
            if len(self._clients) < connected:
                self.admission.resume()
            if work is None:
                break
            fd, events, data = work
            if fd != TAKE_EVENTS and not self.admission.is_listener(fd):
                trio_fd = -1  # other work may be long, so it counts against the turn
            if fd == TAKE_EVENTS:
                self._context.events.take()
            elif self._kernel and fd == self._kernel.fileno():
                self._take_from_kernel(data)
            elif data is None:
                self._special[fd](events)
            else:
                self._take(self._client(fd), len(data))
            # A batch of slow requests may be long, so trio gets its turns within it too.
            if time.monotonic() > self._turn_ends:
                await trio.lowlevel.checkpoint()
                trio_fd = -1
                self._begin_turn()
        has_hit = self.hits.forget_tables()
        self._is_draining = False
        self._finish_closing()
        return has_hit

    def _seconds_free(self) -> float:
        if self._closing or self.admission.is_paused:
            return 0.0
        return min(idle.seconds_free(), self.admission.next_housekeeping - trio.current_time())

    def _begin_turn(self) -> None:
        events = self._context.events
        if self._events_fd < 0 and events.descriptor is not None:
            self._events_fd = events.descriptor
            self._epolls[EpollSet.MAIN].register(self._events_fd, select.EPOLLIN)
            self._special[self._events_fd] = _ignore  # the loop has had them taken by then
        events.take()  # simulated events have no descriptor
        self._turn_ends = time.monotonic() + _TURN

    def _send_rest(self, fd: int, data: bytes) -> None:
        if fd in self._clients:
            self._send(self._client(fd), data)
        else:
            self._context.log.warning("cannot reply to the kernel, which will ask the SA")

    # Clients that need more than the hit loop.

    def _all_clients(self) -> list[Client]:
        return [self._client(fd) for fd in self._clients]

    def _adopt(self, client: Client) -> None:
        self._clients[client.fd] = client
        self._watch(client)

    def _accept(self, listener: socket.socket, _: int) -> None:
        self.admission.accept(listener)
        if self._handover:
            self._handover.note_accepted()

    def _serve_one(self, epoll: select.epoll, _: int) -> None:
        """epoll takes those that are ready in turn."""
        for fd, event in epoll.poll(0, 1):
            self._special[fd](event)

    def _watch(self, client: Client) -> None:
        """Wait for what the client's state calls for."""
        if client.is_closed:
            return
        if client.has_ended and not (client.waiting or client.unsent):
            self._close(client)
            return
        is_full = len(client.unsent) >= self._most_unsent
        if client.excess_answers and not is_full:
            self._dispatcher.release_excess(client)
        events = 0 if client.has_ended or client.has_backlog or is_full else select.EPOLLIN
        if client.unsent or client.has_backlog:
            events |= select.EPOLLOUT
        if client.epoll_set is not client.wanted_set:
            self._change_set(client, events)
        elif events != client.events:
            self._epolls[client.epoll_set].modify(client.fd, events)
        client.events = events
        if client.is_plain:
            self._plain[client.fd] = client.inode, client.slot
            self._special.pop(client.fd, None)
        elif client.fd not in self._special:
            self._plain.pop(client.fd, None)
            self._special[client.fd] = functools.partial(self._attend, client)

    def _change_set(self, client: Client, events: int) -> None:
        try:
            self._open_set(client.wanted_set).register(client.fd, events)
        except OSError:  # out of descriptors or of watches, so it stays where it is
            self._epolls[client.epoll_set].modify(client.fd, events)
        else:
            self._epolls[client.epoll_set].unregister(client.fd)
            client.epoll_set = client.wanted_set

    def _open_set(self, name: EpollSet) -> select.epoll:
        """On first use, because a simulation runs thousands of servers in one process."""
        if name not in self._epolls:
            epoll = select.epoll()
            self._epolls[EpollSet.MAIN].register(epoll, select.EPOLLIN)
            self._special[epoll.fileno()] = functools.partial(self._serve_one, epoll)
            self._epolls[name] = epoll
        return self._epolls[name]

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
        if count > MAX_REQUEST and client.epoll_set is EpollSet.MAIN:
            # One read can hold milliseconds of work, and a thousand clients may send it together.
            client.has_backlog = True
            self._record(client)
            self._watch(client)
        else:
            self._work_through(client)
        self._inbox.clear()

    def _work_through(self, client: Client) -> None:
        """Handle the whole requests that have arrived, and send their answers in one write."""
        self._context.events.take()
        self.hits.forget_tables()
        if client.is_closed:
            return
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
        self._dispatcher.release_excess(client)
        self.admission.note_closed(client)
        if self._handover and client.inode:
            self._handover.note_closed(client)
            # systemd may hold it too, and then `close` neither hangs up nor ends epoll's watch.
            self._epolls[client.epoll_set].unregister(fd)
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
