"""Finding a daemon's control socket, and asking it something."""

from __future__ import annotations

import contextlib
import enum
import ipaddress
import json
import os
import socket
import struct
import time
from collections.abc import Iterator, Sequence
from typing import TypeVar

import attrs

import libacm
from ibacm.admin.protocol import (
    CONTROL_SOCKET,
    SIMULATED_NETWORK,
    THE_DAEMON,
    Code,
    Command,
    Document,
    Request,
    Row,
    simulation_socket,
)
from ibacm.admin.schema import EndpointId, Hello, Status, from_json
from libacm.addresses import Address
from libacm.services import LOCAL_SOCKETS, Service, candidates

T = TypeVar("T")

NEEDS_OURS = "this command needs the Python ibacm"

_PAUSES = 0, 0.05, 0.1, 0.2, 0.4, 0.8, 1.6  # before each try
_LONGEST_LINE = 64 << 20
LOCAL_HOSTS = "localhost", "127.0.0.1", "::1"
_TIMEVAL = struct.Struct("ll")


class Exit(enum.IntEnum):
    """3 and 4 are as for an init script."""

    FAILED = 1
    USAGE = 2
    NO_DAEMON = 3
    NOT_PERMITTED = 4


class Failure(Exception):
    """Ends a command, with one line for the user."""

    def __init__(self, message: object, status: Exit = Exit.FAILED) -> None:
        super().__init__(message)
        self.status = status


class TooOld(Failure):
    """The daemon lacks the command."""


class NoDaemon(Failure):
    def __init__(self, message: object) -> None:
        super().__init__(message, Exit.NO_DAEMON)


class NotRunning(NoDaemon):
    pass


class Stuck(NoDaemon):
    pass


class NotOurs(NoDaemon):
    pass


class NoControlSocket(NoDaemon):
    """A Python ibacm answers on its client socket, but that is all there is, as in a container."""


@attrs.frozen
class Control:
    """The control socket of the daemon whose clients use `service` (None for the local one)."""

    service: str | None
    address: str
    timeout: float
    host: str = THE_DAEMON

    @classmethod
    def find(cls, service: str | None, timeout: float) -> Control:
        """Raises `Failure`."""
        service = service or os.environ.get("IBACM_SERVICE") or None
        local = cls(service, _beside(LOCAL_SOCKETS[0]), timeout)
        if service is None:
            return local
        try:
            (named,) = candidates(service)
        except libacm.AcmError as error:
            raise Failure(error.strerror, Exit.USAGE) from None
        if named.port is None:
            if os.path.basename(named.address) == CONTROL_SOCKET:
                service = _beside(named.address, os.path.basename(LOCAL_SOCKETS[0]))
            return cls(service, _beside(named.address), timeout)
        with contextlib.suppress(ValueError):
            if ipaddress.IPv4Address(named.address) in SIMULATED_NETWORK:
                return cls(service, simulation_socket(named.port), timeout, named.address)
        if named.address in LOCAL_HOSTS:
            return local._reached_as(named)
        raise NoDaemon(
            f"{NEEDS_OURS} and its control socket, which is never on TCP;"
            f" run it on {named.address} itself, without -S or $IBACM_SERVICE"
        )

    def _reached_as(self, named: Service) -> Control:
        if named.name in LOCAL_HOSTS:
            return attrs.evolve(self, service=LOCAL_SOCKETS[0])
        # The port may be a tunnel to another node, which must not get this one's cache flushed.
        listeners = self.hello().listeners
        if any(listener.endswith(f":{named.port}") for listener in listeners):
            return self
        raise NoDaemon(f"this node's ibacm does not listen on TCP port {named.port}; drop -S")

    @property
    def is_simulated(self) -> bool:
        return self.host != THE_DAEMON

    def hello(self) -> Hello:
        return read_reply(Hello, self.ask(Command.HELLO))

    def status(self) -> Status:
        return read_reply(Status, self.ask(Command.STATUS))

    def ask(self, command: Command, addresses: Sequence[Address] = ()) -> Document:
        """Raises `Failure`."""
        *_, result = self._replies(command, addresses)
        return result

    def listing(self, addresses: Sequence[Address] = ()) -> Iterator[tuple[EndpointId, Row]]:
        """The cache's rows as they arrive, in no order within an endpoint. Raises `Failure`."""
        for part in self._replies(Command.LIST, addresses):
            if "entries" in part:
                endpoint = read_reply(EndpointId, part["endpoint"])
                for row in part["entries"]:
                    yield endpoint, Row._make(row[: len(Row._fields)])

    def _replies(self, command: Command, addresses: Sequence[Address]) -> Iterator[Document]:
        """Whatever comes before the result, and then the result."""
        request = Request(command, tuple(addresses), self.host).encode()
        for pause in _PAUSES:  # a daemon hangs up on connections that are over its limit
            time.sleep(pause)
            has_begun = False
            with self._connect() as sock:
                try:
                    for reply in _exchange(sock, request):
                        if "result" in reply or "error" in reply:
                            yield _result_of(reply)
                            return
                        has_begun = True
                        yield reply
                except (socket.timeout, TimeoutError):
                    raise self._stuck() from None
                except ValueError:
                    raise NotOurs(
                        f"{NEEDS_OURS}, but something else is at {self.address}"
                    ) from None
            if has_begun:
                raise Failure("the daemon hung up part-way through its answer; try again")
        raise NoDaemon(
            "the daemon hung up without an answer, as it does when there are too many control"
            " connections; try again, or see its log"
        )

    def _connect(self) -> socket.socket:
        with contextlib.suppress(FileNotFoundError, ConnectionRefusedError):
            return self._dial()
        # Under systemd, this is also what starts a daemon that has not been needed yet.
        try:
            with libacm.connect(self.service, self.timeout) as client:
                client.perf()
        except libacm.ServiceTimeout:
            raise self._stuck() from None
        except libacm.AcmError as error:
            raise NotRunning(self._absence(error)) from None
        with contextlib.suppress(FileNotFoundError, ConnectionRefusedError):
            return self._dial()
        raise self._without_control_socket()

    def _without_control_socket(self) -> NoDaemon:
        import trio

        from .remote import C_VERSION, read_node

        node = trio.run(read_node, self.service, self.timeout)
        if node.error or node.status.version == C_VERSION:
            return NotOurs(
                f"{NEEDS_OURS}; the daemon that answers has no control socket, so it is probably"
                " rdma-core's C one, with which `acme -d`, `-e` and `-P` work"
            )
        return NoControlSocket(
            f"ibacm {node.status.version} answers, but this command needs its control socket, which"
            f" is not at {self.address}; if this is a container, run it on the node itself"
        )

    def _dial(self) -> socket.socket:
        with contextlib.ExitStack() as on_failure:
            sock = on_failure.enter_context(socket.socket(socket.AF_UNIX))
            # Only a blocking connect() waits for room in a full backlog.
            limit = _TIMEVAL.pack(*divmod(max(1, int(self.timeout * 1e6)), 10**6))
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, limit)
            try:
                sock.connect(self.address)
            except BlockingIOError:
                raise self._stuck() from None
            except (FileNotFoundError, ConnectionRefusedError):
                raise
            except OSError as error:
                cause = error.strerror or error
                raise NoDaemon(f"cannot connect to {self.address}: {cause}") from None
            sock.settimeout(self.timeout)
            on_failure.pop_all()
            return sock

    def _absence(self, error: libacm.AcmError) -> str:
        if self.is_simulated:
            return f"no simulation answers at {self.service}; start one with `ibacm --simulate 4`"
        return str(error.strerror)

    def _stuck(self) -> Stuck:
        return Stuck(
            f"the daemon has not answered in {self.timeout:g} s; see whether it is stopped or"
            " stuck, or allow more time with --timeout"
        )


def read_reply(cls: type[T], document: object) -> T:
    """Raises `Failure`."""
    try:
        return from_json(cls, document)
    except ValueError as error:
        raise Failure(f"cannot read the daemon's reply: {error}") from None


def _beside(path: str, name: str = CONTROL_SOCKET) -> str:
    return os.path.join(os.path.dirname(path), name)


def _exchange(sock: socket.socket, request: bytes) -> Iterator[Document]:
    """The lines of the reply, until the daemon hangs up. Raises ValueError if one is malformed."""
    with contextlib.suppress(ConnectionError), sock.makefile("rb") as lines:
        sock.sendall(request, socket.MSG_NOSIGNAL)
        while (line := lines.readline(_LONGEST_LINE)).endswith(b"\n"):
            reply = json.loads(line)
            if not isinstance(reply, dict):
                raise ValueError(line)
            yield reply


def _result_of(reply: Document) -> Document:
    if "result" in reply:
        result: Document = reply["result"]
        return result
    message = reply.get("message", reply["error"])
    if reply["error"] == Code.NO_SUCH_HOST.value:
        raise NotRunning(message)
    if reply["error"] == Code.NOT_PERMITTED.value:
        raise Failure(message, Exit.NOT_PERMITTED)
    if reply["error"] == Code.BAD_REQUEST.value:
        raise TooOld(f"{message}; it is probably older than this acme, so run `acme restart`")
    raise Failure(message)
