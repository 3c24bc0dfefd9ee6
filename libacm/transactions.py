"""Requests and replies on one socket, matched by transaction ID. Nothing here waits."""

from __future__ import annotations

import itertools
import socket
from collections.abc import Iterator
from typing import Generic, TypeVar

from . import wire
from .errors import nonsense
from .queries import TID_AT
from .reports import counters_order
from .wire import HEADER, Opcode

_SIZE = HEADER.size
_LONG_REPLIES = (Opcode.EP_QUERY, Opcode.NODE_QUERY)

Owner = TypeVar("Owner")


class Transactions(Generic[Owner]):
    """Requests of one opcode. Each has an owner, which is handed back with its reply."""

    def __init__(self, opcode: int, tids: Iterator[int]) -> None:
        """`tids` must not give 0, by which the daemon knows librdmacm."""
        self._opcode = opcode
        self._tids = tids
        self._unanswered: dict[bytes, tuple[Owner, int]] = {}  # with the length of the request
        self._unsent: dict[bytes, bytes] = {}
        self._outgoing, self._incoming = bytearray(), bytearray()

    def __len__(self) -> int:
        """How many are unanswered, sent or not."""
        return len(self._unanswered)

    @property
    def owners(self) -> list[Owner]:
        return [owner for owner, _ in self._unanswered.values()]

    @property
    def has_unsent(self) -> bool:
        return bool(self._outgoing or self._unsent)

    @property
    def is_reply_due(self) -> bool:
        """Whether the oldest unanswered request has been sent in full."""
        later = itertools.islice(self._unanswered.values(), 1, None)
        unsent = len(self._outgoing) + sum(map(len, self._unsent.values()))
        return unsent <= sum(length for _, length in later)

    @property
    def has_stray_bytes(self) -> bool:
        return bool(self._incoming)

    def add(self, request: bytes, owner: Owner) -> bytes:
        """Queue the request, and return its transaction ID."""
        tid = next(self._tids).to_bytes(8, "big")
        self._unanswered[tid] = owner, len(request)
        self._unsent[tid] = request[:TID_AT] + tid + request[_SIZE:]
        return tid

    def withdraw(self, tid: bytes) -> None:
        """Drop the request, unless it is too late and it will be answered."""
        if self._unsent.pop(tid, None):
            del self._unanswered[tid]

    def send(self, sock: socket.socket) -> bool:
        """Send as much as fits. False if the daemon hung up."""
        if not self._outgoing:
            self._outgoing += b"".join(self._unsent.values())
            self._unsent.clear()
        try:
            if self._outgoing:
                del self._outgoing[: sock.send(self._outgoing, socket.MSG_NOSIGNAL)]
        except OSError as error:
            return isinstance(error, BlockingIOError)
        return True

    def receive(self, sock: socket.socket) -> bool:
        """Read what has arrived, for `take_replies`. False if the daemon hung up."""
        try:
            data = sock.recv(wire.MAX_REPLY)
        except OSError as error:
            return isinstance(error, BlockingIOError)
        self._incoming += data
        return bool(data)

    def take_replies(self) -> Iterator[tuple[Owner, bytes]]:
        """Each whole reply that has been received. Raises `ProtocolError`."""
        for reply in split_replies(self._incoming, self._opcode):
            tid = reply[TID_AT:_SIZE]
            if tid not in self._unanswered or tid in self._unsent:
                raise nonsense("it answers no request")
            yield self._unanswered.pop(tid)[0], reply


def split_replies(buffer: bytearray, opcode: int) -> Iterator[bytes]:
    """Take each whole reply off the front of `buffer`."""
    order = wire.usual_order(opcode)
    while len(buffer) >= _SIZE:
        if buffer[0] != wire.VERSION or buffer[1] & wire.OPCODE_MASK != opcode:
            raise nonsense(f"it begins {bytes(buffer[:8])!r}")
        length_field = buffer[TID_AT - 2 : TID_AT]
        if opcode == Opcode.PERF_QUERY:
            order = counters_order(bytes(length_field))
        length = int.from_bytes(length_field, order)
        if length < _SIZE or (length > wire.MAX_REQUEST and opcode not in _LONG_REPLIES):
            raise nonsense(f"its length is {length}")
        if len(buffer) < length:
            return
        reply = bytes(buffer[:length])
        del buffer[:length]
        yield reply
