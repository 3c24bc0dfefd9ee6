"""One connection to a daemon: framing, transaction IDs, pipelining and connecting again.

A connection serves one call at a time. It is dropped whenever a call ends with a request
unanswered, so a late reply cannot reach a later call.
"""

from __future__ import annotations

import errno
import socket
import sys
from collections import deque
from collections.abc import Callable, Iterator, Sequence

from . import wire
from .addresses import Address
from .dialling import dial
from .errors import ConnectionLost, ServiceError, ServiceTimeout, nonsense
from .queries import STATUS_AT, TID_AT
from .reports import counters_order, counters_request
from .services import ServiceName
from .steps import Deadline, Ready, Steps
from .wire import HEADER, ByteOrder, Opcode, Status

WINDOW = 256
# If a list's first reply takes this long, a probe finds out whether the daemon can pipeline.
_PROBE_AFTER = 0.05
_PROBE_TIMEOUT = 2.0

_SIZE = HEADER.size
_LONG_REPLIES = (Opcode.EP_QUERY, Opcode.NODE_QUERY)
# The C daemon marks some refusals as replies, but never these outcomes of a lookup.
_LOOKUP_OUTCOMES = (Status.SUCCESS, Status.ENODATA, Status.ETIMEDOUT)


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


def _is_lookup_outcome(request: bytes, reply: bytes) -> bool:
    if request[1] != Opcode.RESOLVE or reply[STATUS_AT] not in _LOOKUP_OUTCOMES:
        return False
    return not int.from_bytes(request[_SIZE : _SIZE + 4], sys.byteorder) & wire.QUERY_SA


class Connection:
    """Connects when it is first needed, and again after the daemon has gone away."""

    def __init__(
        self, service: ServiceName, abandon: Callable[[socket.socket], None] | None = None
    ) -> None:
        """`abandon` takes over the socket of a call that was cancelled or has timed out."""
        self._service = service
        self._abandon = abandon
        self._socket: socket.socket | None = None
        self._tid = 0
        self._answered = 0
        self.service_name = ""
        # What has been learnt about the daemon at the other end:
        self._pipelines: bool | None = None
        self._hung_up_on_pipelining = False
        self.borrowed_source: Address | None = None
        self.counter_order: ByteOrder = "big"

    def open(self, deadline: Deadline) -> Steps[socket.socket]:
        if self._socket is None:
            service, self._socket = yield from dial(self._service, deadline)
            self.service_name = service.name
        return self._socket

    def close(self) -> None:
        """Without shutdown(), which would cut off a process that shares the socket by fork()."""
        sock, self._socket = self._socket, None
        self._pipelines = self.borrowed_source = None
        if sock is not None:
            sock.close()

    def ask(self, request: bytes, deadline: Deadline) -> Steps[bytes]:
        replies: dict[int, bytes] = {}
        yield from self.exchange([request], deque([0]), replies.__setitem__, deadline)
        return replies[0]

    def exchange(
        self,
        requests: Sequence[bytes],
        unsent: deque[int],
        deliver: Callable[[int, bytes], None],
        deadline: Deadline,
    ) -> Steps[None]:
        """Send requests of one opcode, and `deliver(index, reply)` as each is answered.

        `unsent` holds the indexes of those to send. `deliver` may withdraw some from it.
        """
        while unsent:
            was_open, answered = self._socket is not None, self._answered
            in_flight: dict[bytes, int] = {}
            try:
                sock = yield from self.open(deadline)
                if (
                    yield from self._send_and_receive(
                        sock, requests, unsent, in_flight, deliver, deadline
                    )
                ):
                    return
            except BaseException as error:
                is_abandoned = in_flight and isinstance(error, (GeneratorExit, ServiceTimeout))
                if is_abandoned and self._abandon:
                    self._socket = None
                    self._abandon(sock)
                self.close()
                raise
            self.close()
            # Requests are safe to repeat, but not worth repeating if a new socket got no reply.
            if not was_open and self._answered == answered:
                raise ConnectionLost(
                    errno.ECONNRESET,
                    f"{self.service_name} hung up without an answer; check that it is an ibacm, "
                    "and see its log",
                )
            # The daemon of 2011 hangs up on pipelining. On an old socket, assume a restart.
            if len(in_flight) > 1 and not was_open:
                self._hung_up_on_pipelining = True
            unsent.extendleft(reversed(in_flight.values()))

    def _send_and_receive(
        self,
        sock: socket.socket,
        requests: Sequence[bytes],
        unsent: deque[int],
        in_flight: dict[bytes, int],
        deliver: Callable[[int, bytes], None],
        deadline: Deadline,
    ) -> Steps[bool]:
        """True when all are answered, False if the daemon hung up."""
        opcode = requests[0][1]
        outgoing, incoming = bytearray(), bytearray()
        while unsent or in_flight:
            room = (WINDOW if self._pipelines else 1) - len(in_flight)
            for _ in range(min(room, len(unsent))):
                index = unsent.popleft()
                self._tid += 1
                tid = self._tid.to_bytes(8, "big")
                in_flight[tid] = index
                outgoing += requests[index][:TID_AT] + tid + requests[index][_SIZE:]
            if outgoing and not send(sock, outgoing):
                return False

            # Wait to write only if no reply is due. A daemon that is blocked on writing to us
            # reads nothing more, so waiting for it to read would be a deadlock.
            stuck = bool(outgoing) and len(outgoing) > sum(
                len(requests[index]) for index in list(in_flight.values())[1:]
            )
            may_probe = bool(unsent) and self._pipelines is None
            yield Ready(
                sock, stuck, (deadline.within(_PROBE_AFTER) if may_probe else deadline).left()
            )

            answered = self._answered
            if not receive(sock, incoming):
                return False
            for reply in split_replies(incoming, opcode):
                found = in_flight.pop(reply[TID_AT:_SIZE], None)
                if found is None:
                    raise nonsense("it answers no request")
                self._answered += 1
                if not self._pipelines:
                    self._learn_from(requests[found], reply)
                deliver(found, reply)
            if self._answered == answered:
                if not deadline.left():
                    raise no_answer(self.service_name, deadline)
                if may_probe:
                    self._pipelines = yield from self._probe(deadline.within(_PROBE_TIMEOUT))
        if incoming:
            self.close()  # or these stray bytes would be read as the start of the next reply
        return True

    def _learn_from(self, request: bytes, reply: bytes) -> None:
        if not self._hung_up_on_pipelining and _is_lookup_outcome(request, reply):
            self._pipelines = bool(reply[1] & wire.REPLY)

    def _probe(self, deadline: Deadline) -> Steps[bool]:
        """Whether the daemon can pipeline. Uses a spare connection, since C hangs up."""
        try:
            _, sock = yield from open_pipelined(self._service, deadline)
        except ServiceError:
            return False
        if sock is not None:
            sock.close()
        return sock is not None


def open_pipelined(
    service: ServiceName, deadline: Deadline
) -> Steps[tuple[str, socket.socket | None]]:
    """The service's name, and a socket if it answers two pipelined counter queries."""
    probe = Connection(service)
    probe._pipelines = True
    requests, sock = [counters_request(0)] * 2, None
    try:
        opened = yield from probe.open(deadline)
        if (
            yield from probe._send_and_receive(
                opened, requests, deque([0, 1]), {}, lambda *_: None, deadline
            )
        ):
            sock, probe._socket = probe._socket, None
    finally:
        probe.close()
    return probe.service_name, sock


def send(sock: socket.socket, buffer: bytearray) -> bool:
    """Send as much as fits. False if the daemon hung up."""
    try:
        del buffer[: sock.send(buffer, socket.MSG_NOSIGNAL)]
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return True


def receive(sock: socket.socket, buffer: bytearray) -> bool:
    """Add what has arrived. False if the daemon hung up."""
    try:
        data = sock.recv(wire.MAX_REPLY)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    buffer += data
    return bool(data)


def no_answer(service_name: str, deadline: Deadline) -> ServiceTimeout:
    return ServiceTimeout(
        errno.ETIMEDOUT,
        f"no answer from {service_name} in {deadline.timeout:g} s; "
        "allow more time, or see whether the daemon is stuck",
    )
