"""Finds out who is at the other end of a client's connection, for `acme usage` and the log."""

from __future__ import annotations

import math
import socket
import time
from typing import NoReturn

import trio

from ..base.usage import ACME, UNNAMED, Identity, Kind, Usage
from ..kernel.socket_owner import (
    CREDENTIALS,
    is_loopback,
    process_name,
    process_with_socket,
    read_credentials,
    tcp_peer,
)
from .connection import as_socket

_ACME_NAMES = "acme", "ib_acme"  # the C tool has the second name too
_UNKNOWN_PROGRAM = Identity(Kind.PROGRAM, UNNAMED)
# A process is known by its PID for this long. After that, another may have the number.
_REMEMBER_SECONDS = 1.0
# Finding the process behind a TCP connection means searching /proc, while other clients wait.
# So one search, a burst of them, and their share of the time are all limited.
_LONGEST_SEARCH, _SEARCH_BURST, _SEARCH_SHARE = 0.02, 0.1, 0.02
# The seconds left for searches, and as of when. A simulation's daemons share them.
_allowance = trio.lowlevel.RunVar("allowance", default=(_SEARCH_BURST, -math.inf))


class Callers:
    def __init__(self, usage: Usage) -> None:
        self._usage = usage
        self._has_remembered = trio.Event()

    def identify(self, fd: int) -> int:
        """The caller's slot. Call it before the first reply, after which the program may exit."""
        try:
            with as_socket(fd) as sock:
                if sock.family == socket.AF_UNIX:
                    return self._of_process(read_credentials(sock))
                return self._usage.slot_of(self._over_tcp(sock))
        except OSError:  # the peer has gone
            return self._usage.slot_of(_UNKNOWN_PROGRAM)

    async def forget_processes(self) -> NoReturn:
        """An idle daemon has no timer here."""
        while True:
            await self._has_remembered.wait()
            await trio.sleep(_REMEMBER_SECONDS)
            self._has_remembered = trio.Event()
            self._usage.slots.clear()

    def _of_process(self, credentials: bytes) -> int:
        slots = self._usage.slots
        if credentials not in slots:
            pid, uid, _ = CREDENTIALS.unpack(credentials)
            slots[credentials] = self._usage.slot_of(_program(pid, uid))
            self._has_remembered.set()
        return slots[credentials]

    def _over_tcp(self, sock: socket.socket) -> Identity:
        host = sock.getpeername()[0]
        if not is_loopback(host):
            return Identity(Kind.REMOTE, host.removeprefix("::ffff:"))
        now, (seconds, as_of) = time.monotonic(), _allowance.get()
        seconds = min(_SEARCH_BURST, seconds + (now - as_of) * _SEARCH_SHARE)
        if seconds <= 0:
            return _UNKNOWN_PROGRAM
        began = time.thread_time()
        peer = tcp_peer(sock)
        pid = peer and process_with_socket(peer, _LONGEST_SEARCH)
        _allowance.set((seconds - (time.thread_time() - began), now))
        return _program(pid, peer.uid) if peer else _UNKNOWN_PROGRAM


def _program(pid: int | None, uid: int) -> Identity:
    name = process_name(pid) if pid else None
    return ACME if name in _ACME_NAMES else Identity(Kind.PROGRAM, name or UNNAMED, uid)
