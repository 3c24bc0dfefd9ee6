"""One connection to a daemon: pipelining, and connecting again.

A connection serves one call at a time. It is dropped whenever a call ends with a request
unanswered, so a late reply cannot reach a later call.
"""

from __future__ import annotations

import errno
import itertools
import socket
import sys
from collections import deque
from collections.abc import Callable, Sequence

from . import wire
from .addresses import Address
from .dialling import dial
from .errors import ConnectionLost, ServiceError, ServiceTimeout
from .queries import STATUS_AT
from .reports import counters_request
from .services import ServiceName
from .steps import Deadline, Ready, Steps
from .transactions import Transactions
from .wire import HEADER, ByteOrder, Opcode, Status

WINDOW = 256
# If a list's first reply takes this long, a probe finds out whether the daemon can pipeline.
_PROBE_AFTER = 0.05
_PROBE_TIMEOUT = 2.0

_SIZE = HEADER.size
# The C daemon marks some refusals as replies, but never these outcomes of a lookup.
_LOOKUP_OUTCOMES = (Status.SUCCESS, Status.ENODATA, Status.ETIMEDOUT)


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
        self._tids = itertools.count(1)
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
            in_flight: Transactions[int] = Transactions(requests[0][1], self._tids)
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
            unsent.extendleft(reversed(in_flight.owners))

    def _send_and_receive(
        self,
        sock: socket.socket,
        requests: Sequence[bytes],
        unsent: deque[int],
        in_flight: Transactions[int],
        deliver: Callable[[int, bytes], None],
        deadline: Deadline,
    ) -> Steps[bool]:
        """True when all are answered, False if the daemon hung up."""
        while unsent or in_flight:
            room = (WINDOW if self._pipelines else 1) - len(in_flight)
            for _ in range(min(room, len(unsent))):
                index = unsent.popleft()
                in_flight.add(requests[index], index)
            if not in_flight.send(sock):
                return False

            # Wait to write only if no reply is due. A daemon that is blocked on writing to us
            # reads nothing more, so waiting for it to read would be a deadlock.
            stuck = in_flight.has_unsent and not in_flight.is_reply_due
            may_probe = bool(unsent) and self._pipelines is None
            yield Ready(
                sock, stuck, (deadline.within(_PROBE_AFTER) if may_probe else deadline).left()
            )

            answered = self._answered
            if not in_flight.receive(sock):
                return False
            for found, reply in in_flight.take_replies():
                self._answered += 1
                if not self._pipelines:
                    self._learn_from(requests[found], reply)
                deliver(found, reply)
            if self._answered == answered:
                if not deadline.left():
                    raise no_answer(self.service_name, deadline)
                if may_probe:
                    self._pipelines = yield from self._probe(deadline.within(_PROBE_TIMEOUT))
        if in_flight.has_stray_bytes:
            self.close()  # or these stray bytes would be read as the start of the next reply
        return True

    def _learn_from(self, request: bytes, reply: bytes) -> None:
        if not self._hung_up_on_pipelining and _is_lookup_outcome(request, reply):
            self._pipelines = bool(reply[1] & wire.REPLY)

    def _probe(self, deadline: Deadline) -> Steps[bool]:
        """Whether the daemon can pipeline. Uses another connection, since C hangs up."""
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
    in_flight = Transactions[int](Opcode.PERF_QUERY, probe._tids)
    try:
        opened = yield from probe.open(deadline)
        if (
            yield from probe._send_and_receive(
                opened, requests, deque([0, 1]), in_flight, lambda *_: None, deadline
            )
        ):
            sock, probe._socket = probe._socket, None
    finally:
        probe.close()
    return probe.service_name, sock


def no_answer(service_name: str, deadline: Deadline) -> ServiceTimeout:
    return ServiceTimeout(
        errno.ETIMEDOUT,
        f"no answer from {service_name} in {deadline.timeout:g} s; "
        "allow more time, or see whether the daemon is stuck",
    )
