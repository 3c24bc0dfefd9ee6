"""Connections to the control socket and the metrics listener.

Anyone may open them, so they are limited in number and in time, and they work in small slices.
"""

from __future__ import annotations

import collections
import errno
import logging
import re
import socket
from collections.abc import Awaitable, Callable, Hashable
from typing import Any, NoReturn

import trio

TIMEOUT = 10.0  # for a whole request, and for each part of the reply to be read
MAX_CONNECTIONS = 16  # for each limiter; the client server keeps descriptors in reserve for these
MAX_PER_PEER = MAX_CONNECTIONS // 2

_OUT_OF_RESOURCES = errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM
_ACCEPT_RETRY = 0.25


class Limiter:
    """Counts open connections, so that no one user or machine can take them all."""

    def __init__(self) -> None:
        self._open: collections.Counter[Hashable] = collections.Counter()

    def try_acquire(self, peer: Hashable) -> bool:
        if self._open[peer] >= MAX_PER_PEER or sum(self._open.values()) >= MAX_CONNECTIONS:
            return False
        self._open[peer] += 1
        return True

    def release(self, peer: Hashable) -> None:
        self._open -= collections.Counter([peer])


class AdminConnection:
    def __init__(self, sock: socket.socket, turn: trio.Lock) -> None:
        self._stream = trio.SocketStream(trio.socket.from_stdlib_socket(sock))
        self._turn = turn

    async def take_turn(self) -> None:
        """Call before each slice of work.

        A lock changes hands once in a round of trio's loop. So however many connections there
        are, a resolve request waits for only one slice.
        """
        async with self._turn:
            pass

    async def receive_until(self, end: re.Pattern[bytes], limit: int) -> bytes:
        """What comes before `end`. Raises ValueError if that is too long, or cut short."""
        data = b""
        with trio.fail_after(TIMEOUT):
            while not (found := end.search(data)):
                more = len(data) < limit and await self._stream.receive_some(limit - len(data))
                if not more:
                    raise ValueError("the request is too long, or cut short")
                data += more
        await self.take_turn()
        return data[: found.start()]

    async def send(self, data: bytes) -> None:
        with trio.fail_after(TIMEOUT):
            await self._stream.send_all(data)


Handler = Callable[[AdminConnection], Awaitable[None]]


async def serve_connections(
    listener: socket.socket,
    classify: Callable[[socket.socket, Any], tuple[Limiter, Hashable, Handler]],
    log: logging.Logger,
) -> NoReturn:
    """`classify` gives a connection's limiter, peer and handler. One over the limit is closed."""
    turn = trio.Lock()

    async def serve(sock: socket.socket, address: object) -> None:
        try:
            with sock:
                limiter, peer, handler = classify(sock, address)
                if limiter.try_acquire(peer):
                    try:
                        await handler(AdminConnection(sock, turn))
                    finally:
                        limiter.release(peer)
        except (trio.BrokenResourceError, trio.TooSlowError):
            pass
        except Exception:
            log.exception("internal error while reporting on the daemon")

    listener.setblocking(False)
    async with trio.open_nursery() as nursery:
        while True:
            await trio.lowlevel.wait_readable(listener)
            try:
                nursery.start_soon(serve, *listener.accept())
            except OSError as error:  # otherwise the connection has gone already
                if error.errno in _OUT_OF_RESOURCES:
                    await trio.sleep(_ACCEPT_RETRY)
    raise AssertionError("unreachable")
