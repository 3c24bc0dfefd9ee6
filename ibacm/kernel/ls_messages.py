"""The kernel's local service (LS) requests, and our replies. No I/O."""

from __future__ import annotations

from typing import Union

import attrs
from construct import Bytes, Int8ub, Int32un, Padding

from libacm.addresses import Address, AddressType, Gid
from libacm.layout import Layout
from libacm.path import PATH_RECORD, PathRecord
from libacm.wire import PATH_REPLY_FLAGS

from . import netlink

GROUP = 3
CLIENT = 4
RESOLVE, IP_RESOLVE = CLIENT << 10, CLIENT << 10 | 2
FAILED = 0x100

_MANDATORY = 0x2000
_PATH_RECORD, _SERVICE_ID, _DGID, _SGID, _TCLASS, _PKEY, _QOS_CLASS = 1, 3, 4, 5, 6, 7, 8
_IPV4, _IPV6 = 9, 10
_PATH_SIZES = {_SERVICE_ID: 8, _DGID: 16, _SGID: 16, _TCLASS: 1, _PKEY: 2, _QOS_CLASS: 2}
_IP_SIZES = {_IPV4: 4, _IPV6: 16}
_INDEX_SIZE = 4
_MAX_QOS_CLASS = 0xFFF
_USE_ONE_WAY = 1
_ONE_WAY_FLAGS = 0x0A  # primary and outbound


@attrs.frozen
class _ResolveHeader:
    device: bytes
    port: int
    path_use: int


@attrs.frozen
class _FlaggedPath:
    flags: int
    record: bytes


_RESOLVE_HEADER = Layout(
    _ResolveHeader, "device" / Bytes(64), "port" / Int8ub, "path_use" / Int8ub, Padding(2)
)
_FLAGGED_PATH = Layout(
    _FlaggedPath, "flags" / Int32un, Padding(4), "record" / Bytes(PATH_RECORD.size)
)


@attrs.frozen
class PathQuery:
    device: str
    port: int
    path: PathRecord


@attrs.frozen
class IpQuery:
    interface_index: int
    ip: Address


Query = Union[PathQuery, IpQuery]


def _values(data: bytes, sizes: dict[int, int]) -> dict[int, bytes]:
    values = {}
    for flagged, value in netlink.attributes(data):
        kind = flagged & ~_MANDATORY
        if kind in sizes:
            if len(value) != sizes[kind]:
                raise ValueError(f"attribute {kind} has {len(value)} bytes, not {sizes[kind]}")
            values[kind] = value
        elif flagged & _MANDATORY:
            raise ValueError(f"attribute {kind} is mandatory, and unknown")
    return values


def parse_resolve(body: bytes) -> PathQuery:
    """Raises ValueError unless all that is asked is understood."""
    header = _RESOLVE_HEADER.decode(body)
    values = _values(body[_RESOLVE_HEADER.size :], _PATH_SIZES)
    if not values:
        raise ValueError("it names nothing")
    service_id, traffic_class, pkey, qos_class = (
        netlink.unsigned(values.get(kind, b""))
        for kind in (_SERVICE_ID, _TCLASS, _PKEY, _QOS_CLASS)
    )
    if qos_class > _MAX_QOS_CLASS:
        raise ValueError(f"QoS class {qos_class:#x} has more than 12 bits")
    path = PathRecord(
        service_id=service_id,
        dgid=Gid(values.get(_DGID, bytes(16))),
        sgid=Gid(values.get(_SGID, bytes(16))),
        traffic_class=traffic_class,
        reversible=header.path_use != _USE_ONE_WAY,
        num_paths=1,
        pkey=pkey,
        qos_class=qos_class,
    )
    return PathQuery(netlink.string(header.device), header.port, path)


def parse_ip_resolve(body: bytes) -> IpQuery:
    """Raises ValueError unless all that is asked is understood."""
    values = _values(body[_INDEX_SIZE:], _IP_SIZES)
    if len(values) != 1:
        raise ValueError(f"it names {len(values)} addresses")
    ((kind, data),) = values.items()
    ip = Address(AddressType.IPV4 if kind == _IPV4 else AddressType.IPV6, data)
    return IpQuery(netlink.unsigned(body[:_INDEX_SIZE]), ip)


def parse_request(request: netlink.Message) -> Query:
    """Raises ValueError unless all that is asked is understood."""
    if request.type == RESOLVE:
        return parse_resolve(request.body)
    if request.type == IP_RESOLVE:
        return parse_ip_resolve(request.body)
    raise ValueError(f"type {request.type:#x} is unknown")


def find_dgid(datagram: bytes, dgid: Gid) -> slice | None:
    """Where a request has this DGID, if it is written as the kernel writes it."""
    before, found, _ = datagram.rpartition(netlink.attribute(_DGID | _MANDATORY, dgid.packed))
    end = len(before) + len(found)
    return slice(end - _PATH_SIZES[_DGID], end) if found else None


def failure(request: netlink.Message) -> netlink.Message:
    """Sends the kernel to the SA. A reply that merely lacks a path would fail its query."""
    return netlink.Message(request.type, FAILED, request.sequence)


def path_reply(request: netlink.Message, record: bytes, reversible: bool) -> netlink.Message:
    flags = PATH_REPLY_FLAGS if reversible else _ONE_WAY_FLAGS
    body = netlink.attribute(_PATH_RECORD, _FLAGGED_PATH.encode(_FlaggedPath(flags, record)))
    return netlink.Message(request.type, 0, request.sequence, body)


def gid_reply(request: netlink.Message, gid: Gid) -> netlink.Message:
    return netlink.Message(request.type, 0, request.sequence, netlink.attribute(_DGID, gid.packed))
