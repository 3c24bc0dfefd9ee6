"""How many unshared connections an async client may use at once.

The C daemon takes one request at a time on each connection, so a hit passes slow lookups only on
another one. But it has 1,023 slots for all the clients of a node, and a request holds its slot
until it is answered, even if the client hangs up. So a client adds connections only while all of
its own are stalled, within limits for itself and for the node, and counts abandoned requests.
"""

from __future__ import annotations

import contextlib
import os
import socket

import anyio

from .dialling import is_ready

MAX_EXTRA_CONNECTIONS = 56
_PERMIT = "\0libacm-extra-connection-"
_POLL_SECONDS = 0.001
_STALL_SECONDS = 0.01


class ConnectionLimiter:
    def __init__(self, connections: int) -> None:
        self._usual = connections
        self._in_use = 0
        self._permits: list[socket.socket] = []  # one for each extra connection
        self._abandoned: list[socket.socket] = []
        self._queue = anyio.Lock()

    @property
    def limit(self) -> int:
        return self._usual + len(self._permits)

    async def acquire(self) -> None:
        # The first task in the queue polls. A short cancel scope in its place could swallow
        # asyncio's own cancellation, if both came at the same moment.
        async with self._queue:
            stalls_at = anyio.current_time() + _STALL_SECONDS
            while self._free() < 1:
                is_stalled = anyio.current_time() >= stalls_at
                if not (is_stalled and self._take_permit()):
                    await anyio.sleep(_STALL_SECONDS if is_stalled else _POLL_SECONDS)
            self._in_use += 1

    def release(self) -> None:
        self._in_use -= 1
        while self._permits and self._free() > 1:  # one stays free for the next hit
            self._permits.pop().close()

    def keep_until_answered(self, sock: socket.socket) -> None:
        """Count a connection whose call has ended before its reply came."""
        self._abandoned.append(sock)

    def close(self) -> None:
        for sockets in self._abandoned, self._permits:
            while sockets:
                sockets.pop().close()

    def _free(self) -> int:
        for sock in [each for each in self._abandoned if is_ready(each, writable=False, seconds=0)]:
            self._abandoned.remove(sock)
            sock.close()
        return self.limit - self._in_use - len(self._abandoned)

    def _take_permit(self) -> bool:
        """Try one of the node's 256 permits. They are abstract socket names, so exit frees them."""
        if len(self._permits) >= MAX_EXTRA_CONNECTIONS:
            return False
        with contextlib.suppress(OSError), contextlib.ExitStack() as on_failure:
            permit = on_failure.enter_context(socket.socket(socket.AF_UNIX))
            permit.bind(_PERMIT + os.urandom(1).hex())
            self._permits.append(permit)
            on_failure.pop_all()
            return True
        return False
