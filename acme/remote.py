"""Asking one daemon about itself over its client socket, be it ours, 0.1.0 or the C one."""

from __future__ import annotations

import errno
import json
import socket
import struct
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import attrs
import trio

from ibacm.admin.node_schema import CacheContents, NodeStatus, Question
from ibacm.admin.schema import EndpointStatus, from_json
from libacm import AcmError, ConnectionLost, Counters, Endpoint, PathRecord, operations, wire
from libacm.addresses import ADDRESS_SIZE, NO_GID, Address, Gid, printable
from libacm.connection import Connection
from libacm.errors import nonsense, refusal
from libacm.queries import NO_TID, STATUS_AT, Query
from libacm.steps import Deadline, Steps
from libacm.waiting import run_steps

T = TypeVar("T")

C_VERSION = "C"
MAX_DESTINATIONS = 7  # of a cache query: a request holds eight entries, and one is the source

_FIRST_VERSION = "0.1.0"
_LONGEST_TEXT = 300
_NO_COUNTERS = Counters(*[0] * len(Counters._fields))
_NO_STATUS = NodeStatus(version="", counters=_NO_COUNTERS, endpoints=[])


@attrs.frozen
class Node:
    """All text in `status` is printable, and its GIDs and addresses are valid."""

    host: str | None  # None is the local daemon
    status: NodeStatus = _NO_STATUS
    error: AcmError | None = None
    # By port name, whether the SA answered a question through it. Only `acme doctor` asks one.
    sa_answers: Mapping[str, bool] = attrs.Factory(dict)
    subnets: Mapping[str, str] = attrs.field()  # by port name, where that is known

    @subnets.default
    def _reported_subnets(self) -> Mapping[str, str]:
        return {port.port_name: port.subnet for port in self.status.ports if port.subnet}

    @property
    def is_legacy(self) -> bool:
        """Whether it knows no node query. Then only its counters and addresses are reported."""
        return self.status.uptime_seconds is None


class _ResettingConnection(Connection):
    """Ends with a reset.

    The C daemon hangs up on a node query. After an orderly close its port would be in TIME_WAIT
    for a minute, in which it could not be restarted, as it binds without SO_REUSEADDR.
    """

    def open(self, deadline: Deadline) -> Steps[socket.socket]:
        sock = yield from super().open(deadline)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", True, 0))
        return sock


class RemoteDaemon:
    """One connection, for one task. The methods raise `AcmError`."""

    def __init__(self, host: str | None) -> None:
        self._connection = _ResettingConnection(host)

    def __enter__(self) -> RemoteDaemon:
        return self

    def __exit__(self, *exception: object) -> None:
        self._connection.close()

    async def status(self, timeout: float) -> NodeStatus:
        return await self._run(_status, timeout)

    async def resolve(self, query: Query, timeout: float) -> PathRecord:
        return await self._run(operations.resolve, timeout, query)

    async def resolve_all(
        self, queries: Sequence[Query], timeout: float, progress: Callable[[], object] | None = None
    ) -> list[PathRecord | AcmError]:
        """Many at a time. Every answer starts the time-out anew."""
        outcomes = await self._run(operations.resolve_all, timeout, queries, progress)
        return operations.paths_of(outcomes)

    async def cached(
        self, source: Address | None, destinations: Sequence[Address], timeout: float
    ) -> CacheContents:
        """Starts no lookup."""
        entries = [wire.Entry.of(wire.SOURCE, source)] if source else []
        entries += [wire.Entry.of(wire.DESTINATION, each) for each in destinations]
        request = _request(Question.CACHE, b"".join(map(wire.ENTRY.encode, entries)))
        reply = await run_steps(self._connection.ask(request, Deadline(timeout, trio.current_time)))
        contents = _read(CacheContents, reply)
        if len(contents.addresses) != len(destinations):
            raise nonsense("it has too many or too few addresses")
        return contents

    async def _run(self, operation: Callable[..., Steps[T]], timeout: float, *arguments: Any) -> T:
        deadline = Deadline(timeout, trio.current_time)
        return await run_steps(operation(self._connection, deadline, *arguments))


async def read_node(host: str | None, timeout: float) -> Node:
    try:
        with RemoteDaemon(host) as daemon:
            return Node(host, await daemon.status(timeout))
    except AcmError as error:
        return Node(host, error=error)


def is_refused(error: AcmError | None) -> bool:
    """Whether the host is up, but nothing listens on its TCP port."""
    service = getattr(error, "service", None) or "/"
    return error is not None and error.errno == errno.ECONNREFUSED and "/" not in service


def _status(connection: Connection, deadline: Deadline) -> Steps[NodeStatus]:
    try:
        reply = yield from connection.ask(_request(Question.STATUS), deadline)
    except ConnectionLost:
        version = C_VERSION
    else:
        if reply[STATUS_AT] != wire.Status.EINVAL:
            return _read(NodeStatus, reply)
        version = _FIRST_VERSION
    counters = yield from operations.perf(connection, deadline, 0)
    try:
        endpoints = yield from operations.endpoints(connection, deadline)
    except ConnectionLost:  # a daemon of 2011 has no endpoint query
        endpoints = []
    return NodeStatus(
        version=version, counters=counters, endpoints=[_legacy_endpoint(each) for each in endpoints]
    )


def _legacy_endpoint(endpoint: Endpoint) -> EndpointStatus:
    addresses = [str(Address.of(text)) for text in endpoint.addresses if text.isprintable()]
    return EndpointStatus(
        device=f"{endpoint.guid:#018x}",
        port=endpoint.port,
        pkey=endpoint.pkey,
        addresses=addresses,
        gid=NO_GID,
        lid=0,
        lmc=0,
        sm_lid=0,
        group=None,
        group_problem=None,
        joining=False,
        qkey_refused=False,
        entries={},
        counters=_NO_COUNTERS,
    )


def _request(question: Question, body: bytes = b"") -> bytes:
    return wire.message(wire.Opcode.NODE_QUERY, body, tid=NO_TID, data=bytes([question]))


def _read(cls: type[T], reply: bytes) -> T:
    if status := reply[STATUS_AT]:
        raise refusal(status, "examine the daemon")
    try:
        return from_json(cls, _clean(json.loads(reply[wire.HEADER.size :])))
    except (ValueError, RecursionError) as error:
        raise nonsense(printable(str(error))[:_LONGEST_TEXT]) from None


def _clean(value: object, key: str = "") -> object:
    """Raises ValueError for a GID or a P_Key that is none."""
    if isinstance(value, dict):
        return {printable(name): _clean(each, name) for name, each in value.items()}
    if isinstance(value, list):
        members = [_clean(each) for each in value]
        return [each for each in members if key != "addresses" or _may_be_address(each)]
    if isinstance(value, str):
        return str(Gid(value)) if key == "gid" else printable(value)[:_LONGEST_TEXT]
    if key in ("pkey", "lmc") and isinstance(value, int) and not 0 <= value <= 0xFFFF:
        raise ValueError(f"{key} is out of range")
    return value


def _may_be_address(value: object) -> bool:
    """A name with escaped bytes can be too long to ask for."""
    return not isinstance(value, str) or 0 < len(value.encode()) <= ADDRESS_SIZE
