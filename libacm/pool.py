"""A client's connections. Calls that overlap each get their own, so none waits behind another."""

from __future__ import annotations

import errno
import os
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from .connection import Connection
from .errors import ServiceTimeout, ServiceUnavailable
from .services import ServiceName
from .steps import Deadline, Result, Steps, checked_timeout

# The C daemon serves about 1,000 connections, and a node may run over a hundred ranks.
MAX_CONNECTIONS = 8

Turns = TypeVar("Turns")


class Pool(Generic[Turns]):
    """It needs no lock, which fork() might copy while held: list.pop and append are atomic."""

    def __init__(
        self, service: ServiceName, timeout: float | None, semaphore: Callable[[int], Turns]
    ) -> None:
        self.timeout = checked_timeout(timeout)
        self._service = service
        self._semaphore = semaphore
        self._closed = False
        self._idle: list[Connection] = []
        self._turns = semaphore(MAX_CONNECTIONS)
        self._process = os.getpid()

    def turns(self) -> Turns:
        """The semaphore to hold during `run`. After fork(), the parent's connections go here."""
        if self._process != os.getpid():
            self._close_idle()
            self._turns = self._semaphore(MAX_CONNECTIONS)
            self._process = os.getpid()
        return self._turns

    def run(
        self, operation: Callable[..., Steps[Result]], deadline: Deadline, arguments: Any
    ) -> Steps[Result]:
        if self._closed:
            raise ServiceUnavailable(errno.EBADF, "this client is closed; connect again")
        try:
            connection = self._idle.pop()
        except IndexError:
            connection = Connection(self._service)
        try:
            return (yield from operation(connection, deadline, *arguments))
        finally:
            self._idle.append(connection)
            if self._closed:
                self._close_idle()

    def close(self) -> None:
        """Calls under way finish first, and then close their own connections."""
        self._closed = True
        self._close_idle()

    def _close_idle(self) -> None:
        try:
            while True:
                self._idle.pop().close()
        except IndexError:
            pass

    def busy(self) -> ServiceTimeout:
        return ServiceTimeout(
            errno.ETIMEDOUT,
            f"all {MAX_CONNECTIONS} connections of this client were busy for {self.timeout:g} s; "
            "use resolve_many, or more clients",
        )
