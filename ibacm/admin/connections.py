"""Short connections that are not for resolving: those of the control socket, and of scrapers.

Anyone may open them, so they are bounded in number and in time, and they work in small slices.
"""

from __future__ import annotations

import errno
import logging
import re
import socket
from collections.abc import Awaitable, Callable, Hashable
from typing import Any, NoReturn

import attrs
import trio

PATIENCE = 10.0  # for a whole request, and for each part of the reply to be taken

_BATCH = 8
_OUT_OF_ROOM = errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM
_RETRY = 0.25


@attrs.define
class _Party:
    """The connections of one user or one machine, oldest first."""

    visitors: list[AdminConnection] = attrs.Factory(list)
    turn: trio.Lock = attrs.Factory(trio.Lock)


class AdminConnection:
    def __init__(self, sock: socket.socket, party: _Party, turn: trio.Lock) -> None:
        self.scope = trio.CancelScope()
        self._stream = trio.SocketStream(trio.socket.from_stdlib_socket(sock))
        self._turns = party.turn, turn

    async def take_turn(self) -> None:
        """Call before each slice of work.

        A lock changes hands once in a round of trio's loop. So however many visitors there are,
        clients wait for one slice; and however many one party sends, others wait for one of them.
        """
        async with self._turns[0], self._turns[1]:
            pass

    async def receive_until(self, end: re.Pattern[bytes], limit: int) -> bytes:
        """What comes before `end`. Raises ValueError if that is too long, or cut short."""
        data = b""
        with trio.fail_after(PATIENCE):
            while not (found := end.search(data)):
                more = len(data) < limit and await self._stream.receive_some(limit - len(data))
                if not more:
                    raise ValueError("the request is too long, or cut short")
                data += more
        await self.take_turn()
        return data[: found.start()]

    async def send(self, data: bytes) -> None:
        with trio.fail_after(PATIENCE):
            await self._stream.send_all(data)


class Room:
    """A number of seats. When all are taken, the party with the most gives up its oldest.

    Nobody is turned away, so those who connect and then sit still keep nobody else out.
    """

    def __init__(
        self, seats: int, serve: Callable[[AdminConnection], Awaitable[None]], log: logging.Logger
    ) -> None:
        self._seats = seats
        self._serve = serve
        self._log = log
        self._parties: dict[Hashable, _Party] = {}
        self._turn = trio.Lock()

    def admit(self, nursery: trio.Nursery, sock: socket.socket, who: Hashable) -> None:
        party = self._parties.setdefault(who, _Party())
        visitor = AdminConnection(sock, party, self._turn)
        party.visitors.append(visitor)
        counts = {each: len(party.visitors) for each, party in self._parties.items()}
        if sum(counts.values()) > self._seats:
            greediest = max(counts, key=counts.__getitem__)
            self._dismiss(greediest, self._parties[greediest].visitors[0])
        nursery.start_soon(self._attend, sock, who, visitor)

    def _dismiss(self, who: Hashable, visitor: AdminConnection) -> None:
        if not visitor.scope.cancel_called:
            visitor.scope.cancel()
            self._parties[who].visitors.remove(visitor)
            if not self._parties[who].visitors:
                del self._parties[who]

    async def _attend(self, sock: socket.socket, who: Hashable, visitor: AdminConnection) -> None:
        try:
            with sock, visitor.scope:
                await self._serve(visitor)
        except (trio.BrokenResourceError, trio.TooSlowError):
            pass
        except Exception:
            self._log.exception("internal error while reporting on the daemon")
        finally:
            self._dismiss(who, visitor)


async def accept_forever(
    listener: socket.socket, admit: Callable[[trio.Nursery, socket.socket, Any], None]
) -> NoReturn:
    listener.setblocking(False)
    async with trio.open_nursery() as nursery:
        while True:
            await trio.lowlevel.wait_readable(listener)
            try:
                for _ in range(_BATCH):
                    admit(nursery, *listener.accept())
            except OSError as error:  # nobody else waits, or one connection has gone already
                if error.errno in _OUT_OF_ROOM:
                    await trio.sleep(_RETRY)
            await trio.lowlevel.checkpoint()  # the dismissed close their descriptors
    raise AssertionError("unreachable")
