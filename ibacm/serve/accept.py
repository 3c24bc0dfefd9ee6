"""Accepting clients, within the limits on descriptors and on other machines' share of them."""

from __future__ import annotations

import collections
import math
import os
import resource
import select
import socket
from collections.abc import Callable
from typing import Any

import trio

from ..context import Context
from .connection import Client

_BATCH = 128
_RETRY = 0.25


class Admission:
    """Out of descriptors, a local client waits in the listen queue until one is free.

    Accepting it only to close it would be worse: librdmacm's next request would raise SIGPIPE.
    """

    def __init__(
        self,
        context: Context,
        epoll: select.epoll,
        clients: dict[int, Client | None],
        adopt: Callable[[Client], None],
    ) -> None:
        self._context = context
        self._epoll = epoll
        self._clients = clients
        self._adopt = adopt
        self._listeners: list[socket.socket] = []
        self._resume_at = math.inf
        self._remote: collections.OrderedDict[Client, float] = collections.OrderedDict()
        self._surplus = 0
        self._make_room = False
        self._read_descriptor_limit()

    def listen(self, listener: socket.socket) -> Callable[[int], None]:
        """Returns what to call when the listener is ready."""
        listener.setblocking(False)
        is_tcp = listener.family != socket.AF_UNIX
        if is_tcp:
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # inherited
        self._listeners.append(listener)
        self._epoll.register(listener, select.EPOLLIN)
        return lambda event: self._accept(listener, is_tcp)

    def promote(self, client: Client) -> None:
        """Serve a surplus client if there is room by now."""
        if self._local_count() < self._context.limits.clients:
            client.is_surplus = False
            self._surplus -= 1

    def note_activity(self, client: Client) -> None:
        if client in self._remote:
            self._remote[client] = trio.current_time()
            self._remote.move_to_end(client)

    def note_closed(self, client: Client) -> None:
        self._remote.pop(client, None)
        self._surplus -= client.is_surplus

    def resume(self) -> None:
        """A descriptor is free."""
        if self._resume_at != math.inf:
            self._resume_at = math.inf
            for listener in self._listeners:
                self._epoll.modify(listener, select.EPOLLIN)

    @property
    def next_chore(self) -> float:
        idle_since = next(iter(self._remote.values()), math.inf)
        return min(self._resume_at, idle_since + self._context.limits.remote_idle_seconds)

    def do_chores(self) -> list[Client]:
        """Returns the remote clients to close: idle ones, and any that stand in a local's way."""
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
        soft, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        # The rest is for queue pairs, netlink, files and the control socket.
        self._most_descriptors = soft - min(128, soft // 4)
        self._most_remote = min(self._context.limits.remote_clients, soft // 4)

    def _local_count(self) -> int:
        return len(self._clients) - len(self._remote) - self._surplus

    def _accept(self, listener: socket.socket, is_tcp: bool) -> None:
        # `accept` would build a socket object, which costs more than all the rest of a request.
        accept: Callable[[], tuple[int, Any]] = listener._accept  # type: ignore[attr-defined]
        clients, most_local = self._clients, self._context.limits.clients
        # A listener has one turn in each round of the busy clients, so it grows with the round.
        for accepted in range(_BATCH + len(clients) // 8):
            if len(clients) >= self._most_descriptors:
                if not accepted:  # only then do we know that somebody is waiting
                    self._pause("out of descriptors")
                return
            try:
                fd, peer = accept()
            except BlockingIOError:
                return
            except ConnectionError:
                continue  # the fault of one connection, which is gone
            except OSError as error:
                if not accepted:
                    self._pause(str(error))
                return
            try:
                os.set_blocking(fd, False)
                self._epoll.register(fd, select.EPOLLIN)
            except OSError as error:
                os.close(fd)
                self._pause(str(error))
                return
            if is_tcp and not _is_loopback(peer[0]):
                client = Client(fd, is_remote=True)
                self._remote[client] = trio.current_time()
                self._adopt(client)
            elif len(clients) >= most_local and self._local_count() >= most_local:
                self._surplus += 1
                self._adopt(Client(fd, is_surplus=True))
            else:
                clients[fd] = None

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


def _is_loopback(host: str) -> bool:
    return host.startswith(("127.", "::ffff:127.")) or host == "::1"
