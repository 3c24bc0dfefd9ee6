"""Accepting clients, within the limits on descriptors and on each user's share of them."""

from __future__ import annotations

import collections
import contextlib
import math
import os
import resource
import select
import socket
from collections.abc import Callable
from typing import Any

import trio

from ..base.context import Context
from ..kernel.socket_owner import is_loopback
from .callers import Callers
from .connection import Client, as_socket
from .shares import UNKNOWN, Shares, user_of

_BATCH = 128
_RETRY = 0.25
_FROM_ANOTHER_MACHINE = b"remote"  # in place of credentials, which TCP does not have


class Admission:
    """Out of descriptors, a local client waits in the listen queue until one is free.

    Closing it would be worse: librdmacm's next request would raise SIGPIPE. That is left for a user
    past their share, whose connections would otherwise block the queue for everyone.
    """

    def __init__(
        self,
        context: Context,
        clients: dict[int, Client | None],
        plain: dict[int, tuple[int, int]],
        adopt: Callable[[Client], None],
        accept_unix: Callable[[socket.socket], tuple[int, bytes]],
    ) -> None:
        self.callers = Callers(context.usage)
        self._accept_unix = accept_unix
        self._context = context
        self._clients = clients
        self._plain = plain
        self._adopt = adopt
        self._epoll: select.epoll
        self._listeners: list[socket.socket] = []
        self._tcp: set[socket.socket] = set()
        self._resume_at = math.inf
        self._remote: collections.OrderedDict[Client, float] = collections.OrderedDict()
        self._make_room = False
        # Looking up a user costs more than a cache hit, so local clients are counted in the shares
        # only while there are enough of them for a share to matter.
        self._counted: set[Client] = set()
        self._connected = Shares(0)
        self._served = Shares(context.limits.clients)
        self.turned_away = 0
        self._read_descriptor_limit()

    def listen(self, epoll: select.epoll, listener: socket.socket) -> None:
        listener.setblocking(False)
        if listener.family != socket.AF_UNIX:
            self._tcp.add(listener)
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # inherited
        self._epoll = epoll
        self._listeners.append(listener)
        epoll.register(listener, select.EPOLLIN)

    def inherit(self, fd: int) -> Client:
        """A connection that an earlier process accepted. It is never turned away."""
        client = Client(fd, slot=self.callers.identify(fd))
        with as_socket(fd) as sock, contextlib.suppress(OSError):  # the peer may have gone
            client.is_remote = sock.family != socket.AF_UNIX and _is_remote(sock.getpeername())
        if client.is_remote:
            self._remote[client] = trio.current_time()
        elif len(self._clients) >= self._uncontested:
            self._count_all()
            self._count(client)
        return client

    def client(self, fd: int) -> Client:
        """A connection gets an object only once it needs more than the hit loop."""
        client = self._clients[fd]
        if client is None:
            client = self._clients[fd] = Client(fd, slot=self._plain[fd][1])
        return client

    @property
    def most_clients(self) -> int:
        return min(self._connected.capacity, self._served.capacity)

    def users_at_limit(self) -> dict[int | None, int]:
        """The connections of each user who can have no more served. None is an unknown user."""
        return {
            None if user == UNKNOWN else user: count
            for user, count in self._connected.held.most_common()
            if not (self._connected.has_room(user) and self._served.has_room(user))
        }

    def promote(self, client: Client) -> None:
        """Serve a surplus client if there is room by now."""
        if self._served.has_room(user_of(client)):
            client.is_surplus = False
            self._served.add(user_of(client))

    def note_activity(self, client: Client) -> None:
        if client in self._remote:
            self._remote[client] = trio.current_time()
            self._remote.move_to_end(client)

    def note_closed(self, client: Client) -> None:
        self._remote.pop(client, None)
        if client in self._counted:
            self._counted.remove(client)
            self._connected.remove(user_of(client))
            if not client.is_surplus:
                self._served.remove(user_of(client))

    def is_listener(self, fd: int) -> bool:
        return any(fd == listener.fileno() for listener in self._listeners)

    @property
    def is_paused(self) -> bool:
        return self._resume_at != math.inf

    def resume(self) -> None:
        """A descriptor is free."""
        if self.is_paused:
            self._resume_at = math.inf
            for listener in self._listeners:
                self._epoll.modify(listener, select.EPOLLIN)

    @property
    def next_housekeeping(self) -> float:
        idle_since = next(iter(self._remote.values()), math.inf)
        return min(self._resume_at, idle_since + self._context.limits.remote_idle_seconds)

    def housekeep(self) -> list[Client]:
        """Returns the remote clients to close: idle ones, and any whose descriptor is needed."""
        now = trio.current_time()
        if now >= self._resume_at:
            self._read_descriptor_limit()
            self.resume()
        unwanted = []
        while self._remote:
            client, idle_since = next(iter(self._remote.items()))
            is_idle = now >= idle_since + self._context.limits.remote_idle_seconds
            if self._make_room or len(self._remote) > self._most_remote:
                self._make_room = False
            elif not is_idle:
                break
            elif client.waiting:
                self.note_activity(client)
                continue
            del self._remote[client]
            unwanted.append(client)
        self._make_room = False
        return unwanted

    def _read_descriptor_limit(self) -> None:
        self.open_files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        # 128 are for queue pairs, netlink, files, the control socket and a restart.
        self._connected.capacity = max(self.open_files - 128, self.open_files // 4)
        self._most_remote = min(self._context.limits.remote_clients, self.open_files // 4)
        self._uncontested = min(self._connected.uncontested, self._served.uncontested)

    def accept(self, listener: socket.socket) -> None:
        accept = self._accept_tcp if listener in self._tcp else self._accept_unix
        slots = self._context.usage.slots
        clients, most = self._clients, self._connected.capacity
        # A listener has one turn in each round of the busy clients, so it grows with the round.
        for accepted in range(_BATCH + len(clients) // 8):
            if len(clients) >= most:
                if not accepted:  # only then do we know that somebody is waiting
                    self._pause("out of descriptors")
                return
            try:
                fd, credentials = accept(listener)
            except BlockingIOError:
                return
            except ConnectionError:
                continue  # the fault of one connection, which is gone
            except OSError as error:
                if not accepted:
                    self._pause(str(error))
                return
            try:
                self._epoll.register(fd, select.EPOLLIN)
            except OSError as error:
                os.close(fd)
                self._pause(str(error))
                return
            slot = slots.get(credentials)
            if slot is None:
                slot = self.callers.identify(fd)
            if credentials is _FROM_ANOTHER_MACHINE:
                client = Client(fd, is_remote=True, slot=slot)
                self._remote[client] = trio.current_time()
                self._adopt(client)
            elif len(clients) < self._uncontested:
                clients[fd] = None
                self._plain[fd] = 0, slot
            else:
                self._admit_within_share(Client(fd, slot=slot))

    @staticmethod
    def _accept_tcp(listener: socket.socket) -> tuple[int, bytes]:
        fd, peer = listener._accept()  # type: ignore[attr-defined]
        os.set_blocking(fd, False)
        return fd, _FROM_ANOTHER_MACHINE if _is_remote(peer) else b""

    def _admit_within_share(self, client: Client) -> None:
        self._count_all()
        user = user_of(client)
        if not self._connected.has_room(user):
            self._read_descriptor_limit()  # prlimit may have raised it
        if self._connected.has_room(user):
            self._count(client)
            self._adopt(client)
            return
        os.close(client.fd)
        self.turned_away += 1
        self._context.log.warning(
            "turned away a client of %s, whose %d connections are a full share of %d open files",
            "an unknown user" if user == UNKNOWN else f"user {user}",
            self._connected.held[user],
            self.open_files,
        )

    def _count_all(self) -> None:
        for fd in reversed(self._clients):  # those not counted yet are among the newest
            if len(self._counted) + len(self._remote) >= len(self._clients):
                break
            client = self.client(fd)
            if not (client.is_remote or client in self._counted):
                self._count(client, is_new=False)

    def _count(self, client: Client, is_new: bool = True) -> None:
        user = user_of(client)
        self._counted.add(client)
        self._connected.add(user)
        client.is_surplus = is_new and not self._served.has_room(user)
        if not client.is_surplus:
            self._served.add(user)

    def _pause(self, reason: str) -> None:
        if self._remote:
            self._make_room = True
        else:
            self._context.log.warning(
                "cannot accept more than %d clients: %s; raise the limit on open files",
                len(self._clients),
                reason,
            )
        self._resume_at = trio.current_time() + _RETRY
        for listener in self._listeners:
            self._epoll.modify(listener, 0)


def _is_remote(peer: tuple[Any, ...]) -> bool:
    return not is_loopback(peer[0])
