"""Waits for the kernel to announce a change, on any number of netlink sockets."""

from __future__ import annotations

import select
import socket
from collections.abc import Callable

import trio

from . import netlink


class Changes:
    """Announcements queue in the sockets, so none is missed between two waits."""

    def __init__(self) -> None:
        self._poll = select.epoll()
        self._sources: list[tuple[socket.socket, Callable[[bytes], object]]] = []

    def add(self, sock: socket.socket, matters: Callable[[bytes], object] = bool) -> None:
        """Take over a socket. `matters` picks the datagrams that are worth a return."""
        self._sources.append((sock, matters))
        self._poll.register(sock, select.EPOLLIN)

    def close(self) -> None:
        self._poll.close()
        for sock, _ in self._sources:
            sock.close()

    async def wait(self) -> None:
        """An overrun is a change too: nobody knows what was lost."""
        changed = False
        while not changed:
            await trio.lowlevel.wait_readable(self._poll)
            for sock, matters in self._sources:
                batch = netlink.pending(sock)
                changed |= batch.overrun or any(map(matters, batch.datagrams))
