"""Who holds which queue pairs, completion queues and connections, from nldev.

Fields and their values have iproute2's names, in its order: scripts read them.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from socket import AF_INET, AF_INET6, inet_ntop
from typing import Union

import attrs

from . import netlink
from .netlink import unsigned
from .nldev import Attribute, Command, Device
from .socket_owner import process_name

_AF_IB = 27
# Where each kind of socket address keeps its address and its port.
_SOCKET_ADDRESSES: dict[int, tuple[int, slice, slice]] = {
    AF_INET: (AF_INET, slice(4, 8), slice(2, 4)),
    AF_INET6: (AF_INET6, slice(8, 24), slice(2, 4)),
    _AF_IB: (AF_INET6, slice(8, 24), slice(30, 32)),
}
_DRIVER_NUMBERS: dict[int, Callable[[bytes], int]] = {
    Attribute.DRIVER_S32: netlink.signed,
    Attribute.DRIVER_U32: unsigned,
    Attribute.DRIVER_S64: netlink.signed,
    Attribute.DRIVER_U64: unsigned,
}
_PRINT_AS_HEX = 1


@attrs.frozen
class SocketAddress:
    host: str
    port: int

    def __str__(self) -> str:
        return f"{self.host}:{self.port}"


@attrs.frozen
class KernelOwner:
    module: str

    def __str__(self) -> str:
        return self.module


@attrs.frozen
class Hexadecimal:
    """A driver's number that it wants shown in hex. `bits` has no sign."""

    number: int
    bits: int


Value = Union[bool, int, str, SocketAddress, KernelOwner, Hexadecimal]


@attrs.frozen
class Field:
    """`decode` gives None for a value that is better left out."""

    name: str
    attribute: Attribute
    decode: Callable[[bytes], Value | None] = unsigned


@attrs.frozen
class Kind:
    command: Command
    table: Attribute
    entry: Attribute
    has_port: bool
    fields: tuple[Field, ...]


@attrs.frozen
class Resource:
    device: Device
    port: int | None
    fields: Mapping[str, Value]
    driver_fields: tuple[tuple[str, Value], ...] | None = None


def _named(names: Mapping[int, str], otherwise: str = "UNKNOWN") -> Callable[[bytes], str]:
    return lambda value: names.get(unsigned(value), otherwise)


def _counted(names: str) -> dict[int, str]:
    return dict(enumerate(names.split()))


def _switch(value: bytes) -> bool | None:
    return {0: False, 1: True}.get(unsigned(value))


def _socket_address(value: bytes) -> SocketAddress | None:
    try:
        family, host, port = _SOCKET_ADDRESSES[unsigned(value[:2])]
        return SocketAddress(inet_ntop(family, value[host]), int.from_bytes(value[port], "big"))
    except (KeyError, ValueError):
        return None


_QP_TYPE = _named(
    {
        **_counted("SMI GSI RC UC UD RAW_IPV6 RAW_ETHERTYPE UNKNOWN RAW_PACKET XRC_INI XRC_TGT"),
        0xFF: "DRIVER",
    }
)
_QP_STATE = _named(_counted("RESET INIT RTR RTS SQD SQE ERR"))
_MIGRATION_STATE = _named(_counted("MIGRATED REARM ARMED"))
_POLL_CONTEXT = _named(_counted("DIRECT SOFTIRQ WORKQUEUE UNBOUND_WORKQUEUE"))
_CM_STATE = _named(
    _counted(
        "IDLE ADDR_QUERY ADDR_RESOLVED ROUTE_QUERY ROUTE_RESOLVED CONNECT DISCONNECT ADDR_BOUND"
        " LISTEN DEVICE_REMOVAL DESTROYING"
    )
)
# 0x13f is the IB port space, which iproute2 calls IPoIB too.
_PORT_SPACE = _named({0x002: "IPoIB", 0x13F: "IPoIB", 0x106: "TCP", 0x111: "UDP"}, "---")

_OWNER = (
    Field("pid", Attribute.PID),
    Field("comm", Attribute.PID, lambda value: process_name(unsigned(value))),
    Field("comm", Attribute.KERNEL_NAME, lambda value: KernelOwner(netlink.string(value))),
)
_QP_FIELDS = (
    Field("lqpn", Attribute.LQPN),
    Field("rqpn", Attribute.RQPN),
    Field("type", Attribute.TYPE, _QP_TYPE),
    Field("subtype", Attribute.SUBTYPE, netlink.string),
    Field("state", Attribute.STATE, _QP_STATE),
    Field("rq-psn", Attribute.RQ_PSN),
    Field("sq-psn", Attribute.SQ_PSN),
    Field("path-mig-state", Attribute.PATH_MIG_STATE, _MIGRATION_STATE),
    Field("pdn", Attribute.PDN),
    *_OWNER,
)
_CQ_FIELDS = (
    Field("cqn", Attribute.CQN),
    Field("cqe", Attribute.CQE),
    Field("users", Attribute.USERS),
    Field("poll-ctx", Attribute.POLL_CONTEXT, _POLL_CONTEXT),
    Field("adaptive-moderation", Attribute.ADAPTIVE_MODERATION, _switch),
    Field("ctxn", Attribute.CTXN),
    *_OWNER,
)
_CM_ID_FIELDS = (
    Field("cm-idn", Attribute.CM_IDN),
    Field("lqpn", Attribute.LQPN),
    Field("qp-type", Attribute.TYPE, _QP_TYPE),
    Field("state", Attribute.STATE, _CM_STATE),
    Field("ps", Attribute.PORT_SPACE, _PORT_SPACE),
    *_OWNER,
    Field("src-addr", Attribute.SOURCE, _socket_address),
    Field("dst-addr", Attribute.DESTINATION, _socket_address),
)
KINDS = {
    "qp": Kind(Command.QPS, Attribute.QPS, Attribute.QP, True, _QP_FIELDS),
    "cq": Kind(Command.CQS, Attribute.CQS, Attribute.CQ, False, _CQ_FIELDS),
    "cm_id": Kind(Command.CM_IDS, Attribute.CM_IDS, Attribute.CM_ID, True, _CM_ID_FIELDS),
}


def _entries(body: bytes, table: Attribute, entry: Attribute) -> Iterator[dict[int, bytes]]:
    # The last of a repeated attribute wins: that is how a driver overrides its QPs' type.
    for kind, value in netlink.attributes(dict(netlink.attributes(body)).get(table, b"")):
        if kind == entry:
            yield dict(netlink.attributes(value))


def _driver_fields(table: bytes) -> Iterator[tuple[str, Value]]:
    """The table runs: a name, perhaps how to print it, a value; and so on."""
    name, style = None, 0
    for kind, raw in netlink.attributes(table):
        if name is None:
            if kind == Attribute.DRIVER_STRING:
                name, style = f"drv_{netlink.string(raw)}", 0
        elif kind == Attribute.DRIVER_PRINT_TYPE:
            style = unsigned(raw)
        elif kind != Attribute.PADDING:
            if kind == Attribute.DRIVER_STRING:
                yield name, netlink.string(raw)
            elif kind in _DRIVER_NUMBERS:
                number = _DRIVER_NUMBERS[kind](raw)
                yield name, Hexadecimal(number, unsigned(raw)) if style == _PRINT_AS_HEX else number
            name = None


def parse_counts(body: bytes) -> dict[str, int]:
    """Raises ValueError if the message is malformed."""
    return {
        netlink.string(entry[Attribute.SUMMARY_NAME]): unsigned(entry[Attribute.SUMMARY_COUNT])
        for entry in _entries(body, Attribute.SUMMARY, Attribute.SUMMARY_ENTRY)
        if entry.keys() >= {Attribute.SUMMARY_NAME, Attribute.SUMMARY_COUNT}
    }


def parse_resources(body: bytes, kind: Kind, device: Device, details: bool) -> Iterator[Resource]:
    """Raises ValueError if the message is malformed."""
    for entry in _entries(body, kind.table, kind.entry):
        fields = {
            field.name: value
            for field in kind.fields
            if field.attribute in entry
            and (value := field.decode(entry[field.attribute])) is not None
        }
        port = unsigned(entry[Attribute.PORT]) if Attribute.PORT in entry else None
        table = entry.get(Attribute.DRIVER) if details else None
        yield Resource(device, port, fields, None if table is None else (*_driver_fields(table),))


def _request(device: Device, details: bool) -> bytes:
    request = netlink.u32(Attribute.DEVICE_INDEX, device.index)
    return request + netlink.attribute(Attribute.DRIVER_DETAILS, b"\1") if details else request


def count_resources(kernel: netlink.Requester, device: Device, details: bool) -> Resource:
    """One row for the device, with a field for each kind. `details` counts the driver's own."""
    body = b"".join(kernel.ask(Command.SUMMARY, _request(device, details)))
    return Resource(device, None, parse_counts(body))


def list_resources(
    kernel: netlink.Requester, kind: Kind, device: Device, details: bool
) -> list[Resource]:
    """Those with no port first, then port by port."""
    bodies = kernel.dump(kind.command, _request(device, details))
    found = [each for body in bodies for each in parse_resources(body, kind, device, details)]
    return sorted(found, key=lambda resource: resource.port or 0)
