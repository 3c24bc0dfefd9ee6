"""SubnAdmGetTable: the queries for all paths from a port and for all adapters, and their replies.

A reply is one SA header and then all the records, as the kernel reassembles it from RMPP segments.
The `read_` functions raise ValueError, with a clause about the table, unless all of it is sound.
"""

from __future__ import annotations

import attrs
from construct import Bytes, Int8ub, Int16ub, Int32ub, Int64ub, Padding

from libacm.addresses import Gid
from libacm.layout import Layout
from libacm.path import PATH_RECORD, PathRecord

from .sa import SA_MAD, Attribute, Method, SaMad, describe_status, parse_sa_mad

CHANNEL_ADAPTER = 1

_PATHS_MASK = 0x3808  # SGID, Reversible, NumbPath and P_Key
_NODE_TYPE_MASK = 0x10
_HEADER_SIZE = 56
_SEGMENT_DATA = SA_MAD.size - _HEADER_SIZE
_SA_FIELDS = 20  # the part of the header that RMPP counts as payload, in each segment
_RMPP_DATA, _RMPP_ACTIVE = 1, 1
_OFFSET_UNIT = 8
# Where a path record has them.
_SGID, _DLID, _PKEY = 24, 40, 50
_FIRST_MULTICAST_LID = 0xC000


@attrs.frozen
class NodeRecord:
    """One port of a node. `description` is whatever that node's root wrote, padded with NULs."""

    lid: int = 0
    node_type: int = CHANNEL_ADAPTER
    port_count: int = 0
    node_guid: int = 0
    port_guid: int = 0
    port: int = 0
    description: bytes = b""


NODE_RECORD = Layout(
    NodeRecord,
    "lid" / Int16ub,
    Padding(4),
    "node_type" / Int8ub,
    "port_count" / Int8ub,
    Padding(8),  # system image GUID
    "node_guid" / Int64ub,
    "port_guid" / Int64ub,
    Padding(8),  # partition capacity, device ID, revision
    "port" / Int8ub,
    Padding(3),  # vendor
    "description" / Bytes(64),
    Padding(4),  # to a multiple of 8
)


@attrs.frozen
class _RmppHeader:
    version: int = 1
    type: int = _RMPP_DATA
    flags: int = _RMPP_ACTIVE
    segment: int = 1
    payload_length: int = 0  # of all segments together, or 0 if the sender does not say


_RMPP_HEADER = Layout(
    _RmppHeader,
    "version" / Int8ub,
    "type" / Int8ub,
    "flags" / Int8ub,
    Padding(1),  # status
    "segment" / Int32ub,
    "payload_length" / Int32ub,
)


def path_table_query(sgid: Gid, pkey: int) -> SaMad:
    """By SGID: by SLID, a port with an alias GUID would get every path twice."""
    record = PathRecord(sgid=sgid, reversible=True, num_paths=1, pkey=pkey)
    return SaMad(Method.GET_TABLE, Attribute.PATH_RECORD, mask=_PATHS_MASK, record=bytes(record))


def node_table_query() -> SaMad:
    record = NODE_RECORD.encode(NodeRecord())
    return SaMad(Method.GET_TABLE, Attribute.NODE_RECORD, mask=_NODE_TYPE_MASK, record=record)


def table_reply(query: SaMad, records: list[bytes], status: int = 0) -> bytes:
    """The SA's side."""
    data = b"".join(records)
    header = attrs.evolve(
        query,
        method=Method.GET_TABLE_RESPONSE,
        status=status,
        rmpp=_RMPP_HEADER.encode(_RmppHeader(payload_length=_payload_length(len(data)))),
        attribute_offset=len(records[0]) // _OFFSET_UNIT if records else 0,
    )
    return SA_MAD.encode(header)[:_HEADER_SIZE] + data


def read_paths(reply: bytes, sgid: Gid, pkey: int) -> bytes:
    """The 64-byte records, joined."""
    size = PATH_RECORD.size
    records = _records(reply, Attribute.PATH_RECORD, size)

    # By columns of bytes: a loop over 48,000 rows would hold up the daemon.
    def holds_only(offset: int, *values: int) -> bool:
        return not records[offset::size].strip(bytes(values))

    if not all(holds_only(offset, byte) for offset, byte in enumerate(sgid.packed, _SGID)):
        raise ValueError("has a path from another port")
    high, low = pkey.to_bytes(2, "big")
    if not (holds_only(_PKEY, high, high ^ 0x80) and holds_only(_PKEY + 1, low)):
        raise ValueError("has a path in another partition")
    dlids = memoryview(records).cast("H")[_DLID // 2 :: size // 2]
    if 0 in dlids or max(records[_DLID::size]) >= _FIRST_MULTICAST_LID >> 8:
        raise ValueError("has a path whose DLID is not a unicast LID")
    return records


def read_nodes(reply: bytes) -> list[NodeRecord]:
    records = _records(reply, Attribute.NODE_RECORD, NODE_RECORD.size)
    nodes = [NODE_RECORD.decode(records, at) for at in range(0, len(records), NODE_RECORD.size)]
    if not all(node.node_type == CHANNEL_ADAPTER and node.port_guid for node in nodes):
        raise ValueError("has a record that is not an adapter's port")
    return nodes


def _records(reply: bytes, attribute: Attribute, size: int) -> bytes:
    if len(reply) < _HEADER_SIZE:
        raise ValueError("is cut short in its header")
    try:
        header = parse_sa_mad(reply[:_HEADER_SIZE].ljust(SA_MAD.size, b"\0"))
    except ValueError as error:
        raise ValueError(f"is {error}") from None
    if header.status:
        raise ValueError(f"was refused with {describe_status(header.status)}")
    if (header.method, header.attribute) != (Method.GET_TABLE_RESPONSE, attribute):
        raise ValueError("is the reply to another query")
    rmpp, length = _RMPP_HEADER.decode(header.rmpp), len(reply) - _HEADER_SIZE
    if not length:
        raise ValueError(
            "is empty, so the SA probably does not know this port yet,"
            " or the partition has no full member"
        )
    if not rmpp.flags & _RMPP_ACTIVE:
        raise ValueError("came without RMPP, and so is cut to one packet")
    if header.attribute_offset * _OFFSET_UNIT != size:
        raise ValueError(f"has records of {header.attribute_offset * _OFFSET_UNIT} bytes")
    if length % size or _payload_length(length) < rmpp.payload_length:
        raise ValueError(f"is cut short after {length} bytes")
    return reply[_HEADER_SIZE:]


def _payload_length(data_length: int) -> int:
    segments = max(1, -(-data_length // _SEGMENT_DATA))
    return data_length + segments * _SA_FIELDS
