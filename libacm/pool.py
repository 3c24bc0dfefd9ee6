"""A client's connections. Each serves one call at a time."""

from __future__ import annotations

import contextlib
import errno
import os
import socket
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from .connection import Connection
from .errors import ServiceTimeout, ServiceUnavailable
from .services import ServiceName
from .steps import Deadline, Result, Steps, checked_timeout

# The C daemon serves about 1,000 connections, and a node may run over a hundred ranks.
MAX_CONNECTIONS = 8

Limiter = TypeVar("Limiter")


class Pool(Generic[Limiter]):
    """Has no lock, since fork() might copy one that is held. list.pop and append are atomic."""

    def __init__(
        self, service: ServiceName, timeout: float | None, make_limiter: Callable[[int], Limiter]
    ) -> None:
        self.timeout = checked_timeout(timeout)
        self._service = service
        self._make_limiter = make_limiter
        self.is_closed = False
        self._idle: list[Connection] = []
        self._limiter = make_limiter(MAX_CONNECTIONS)
        self._process = os.getpid()

    def limiter(self) -> Limiter:
        """What to acquire for `run`. In a forked child, this drops the parent's connections."""
        if self._process != os.getpid():
            self.close_idle()
            self._limiter = self._make_limiter(MAX_CONNECTIONS)
            self._process = os.getpid()
        return self._limiter

    def run(
        self,
        operation: Callable[..., Steps[Result]],
        deadline: Deadline,
        arguments: Any,
        abandon: Callable[[socket.socket], None] | None = None,
    ) -> Steps[Result]:
        if self.is_closed:
            raise ServiceUnavailable(errno.EBADF, "this client is closed; connect again")
        try:
            connection = self._idle.pop()
        except IndexError:
            connection = Connection(self._service, abandon)
        try:
            return (yield from operation(connection, deadline, *arguments))
        finally:
            self._idle.append(connection)
            if self.is_closed:
                self.close_idle()

    def close(self) -> None:
        """Calls under way finish first, and then close their own connections."""
        self.is_closed = True
        self.close_idle()

    def close_idle(self, keep: int = 0) -> None:
        with contextlib.suppress(IndexError):  # another thread took the last one
            while len(self._idle) > keep:
                self._idle.pop(0).close()

    def busy(self) -> ServiceTimeout:
        return ServiceTimeout(
            errno.ETIMEDOUT,
            f"all the connections of this client were busy for {self.timeout:g} s; "
            "use resolve_many, or more clients",
        )
