"""Subnet administration MADs and the records that they carry."""

from __future__ import annotations

import enum
import itertools
import operator

import attrs
from construct import BitsInteger, Bytes, Int8ub, Int16ub, Int32ub, Int64ub, Padding

from libacm.addresses import NO_GID, Gid
from libacm.layout import Layout, bits
from libacm.path import GID_FIELD, PathRecord, selected

SA_CLASS = 3
SA_CLASS_VERSION = 2
SA_QPN = 1
SA_GUID = bytes.fromhex("0200000000000002")
BUSY = 1

TRAP_GID_CAME = 64
TRAP_GID_WENT = 65


class Method(enum.IntEnum):
    GET = 0x01
    SET = 0x02
    REPORT = 0x06
    GET_TABLE = 0x12
    DELETE = 0x15
    GET_RESPONSE = 0x81
    REPORT_RESPONSE = 0x86
    GET_TABLE_RESPONSE = 0x92


class Attribute(enum.IntEnum):
    CLASS_PORT_INFO = 0x01
    NOTICE = 0x02
    INFORM_INFO = 0x03
    NODE_RECORD = 0x11
    SWITCH_INFO_RECORD = 0x14
    LINK_RECORD = 0x20
    PATH_RECORD = 0x35
    MC_MEMBER_RECORD = 0x38


class SaStatus(enum.IntEnum):
    """The high byte of a reply's status."""

    NO_RESOURCES = 1
    INVALID_REQUEST = 2
    NO_RECORDS = 3
    TOO_MANY_RECORDS = 4
    INVALID_GID = 5
    TOO_FEW_COMPONENTS = 6


@attrs.frozen
class SaMad:
    method: int
    attribute: int
    tid: int = 0
    mask: int = 0
    record: bytes = b""
    status: int = 0
    base_version: int = 1
    mgmt_class: int = SA_CLASS
    class_version: int = SA_CLASS_VERSION
    modifier: int = 0
    rmpp: bytes = b""
    sm_key: int = 0
    attribute_offset: int = 0


@attrs.frozen
class PathDestination:
    """Where a path record leads: enough to match a reply to its query, and quicker to read."""

    guid: int
    dlid: int
    pkey: int


@attrs.frozen
class McMemberRecord:
    mgid: Gid
    port_gid: Gid
    qkey: int = 0
    mlid: int = 0
    mtu_selector: int = 0
    mtu: int = 0
    traffic_class: int = 0
    pkey: int = 0
    rate_selector: int = 0
    rate: int = 0
    packet_lifetime_selector: int = 0
    packet_lifetime: int = 0
    sl: int = 0
    flow_label: int = 0
    hop_limit: int = 0
    scope: int = 0
    join_state: int = 0


@attrs.frozen
class InformInfo:
    """A subscription to one trap, from every port."""

    trap: int
    subscribe: int
    qpn: int = 0
    gid: Gid = NO_GID
    first_lid: int = 0xFFFF
    last_lid: int = 0
    is_generic: int = 1
    type: int = 0xFFFF
    response_time: int = 0x12
    producer: int = 0xFFFFFF


@attrs.frozen
class Notice:
    """With the details of traps 64 and 65."""

    trap: int
    gid: Gid
    is_generic: int = 1
    type: int = 3
    producer: int = 4
    issuer_lid: int = 0


@attrs.frozen
class LinkRecord:
    from_lid: int
    to_lid: int = 0


@attrs.frozen
class SwitchInfoRecord:
    lid: int
    top_lid: int = 0  # LinearFDBTop, the highest LID that the switch forwards


SA_MAD = Layout(
    SaMad,
    "base_version" / Int8ub,
    "mgmt_class" / Int8ub,
    "class_version" / Int8ub,
    "method" / Int8ub,
    "status" / Int16ub,
    Padding(2),
    "tid" / Int64ub,
    "attribute" / Int16ub,
    Padding(2),
    "modifier" / Int32ub,
    "rmpp" / Bytes(12),
    "sm_key" / Int64ub,
    "attribute_offset" / Int16ub,
    Padding(2),
    "mask" / Int64ub,
    "record" / Bytes(200),
)
PATH_DESTINATION = Layout(
    PathDestination,
    Padding(16),
    "guid" / Int64ub,
    Padding(16),
    "dlid" / Int16ub,
    Padding(8),
    "pkey" / Int16ub,
)
MC_MEMBER_RECORD = Layout(
    McMemberRecord,
    "mgid" / GID_FIELD,
    "port_gid" / GID_FIELD,
    "qkey" / Int32ub,
    "mlid" / Int16ub,
    selected("mtu"),
    "traffic_class" / Int8ub,
    "pkey" / Int16ub,
    selected("rate"),
    selected("packet_lifetime"),
    bits("sl" / BitsInteger(4), "flow_label" / BitsInteger(20), "hop_limit" / BitsInteger(8)),
    bits("scope" / BitsInteger(4), "join_state" / BitsInteger(4)),
    Padding(3),
)
INFORM_INFO = Layout(
    InformInfo,
    "gid" / GID_FIELD,
    "first_lid" / Int16ub,
    "last_lid" / Int16ub,
    Padding(2),
    "is_generic" / Int8ub,
    "subscribe" / Int8ub,
    "type" / Int16ub,
    "trap" / Int16ub,
    bits("qpn" / BitsInteger(24), Padding(3), "response_time" / BitsInteger(5)),
    bits(Padding(8), "producer" / BitsInteger(24)),
)
NOTICE = Layout(
    Notice,
    bits("is_generic" / BitsInteger(1), "type" / BitsInteger(7), "producer" / BitsInteger(24)),
    "trap" / Int16ub,
    "issuer_lid" / Int16ub,
    Padding(8),
    "gid" / GID_FIELD,
)
LINK_RECORD = Layout(LinkRecord, "from_lid" / Int16ub, Padding(2), "to_lid" / Int16ub)
SWITCH_INFO_RECORD = Layout(SwitchInfoRecord, "lid" / Int16ub, Padding(8), "top_lid" / Int16ub)

FIRST_FIELD_MASK = 1
# Everything but the MLID, the packet lifetime and the hop limit, which the SA chooses.
JOIN_MASK = 0x1B3F7

# A mask has a bit for each field, in the record's order. The service ID has two, and a reserved
# field follows `raw_traffic`.
_PATH_MASK_BITS = {
    name: 0b11 if index == 0 else 1 << index + (1 if index <= 5 else 2)
    for index, name in enumerate(attrs.fields_dict(PathRecord))
    if name not in ("raw_traffic", "num_paths", "preference")
}
_path_fields = operator.attrgetter(*_PATH_MASK_BITS)
_UNSET = _path_fields(PathRecord())


def path_mask(path: PathRecord) -> int:
    """The component mask that asks for every field that is set."""
    is_set = map(operator.ne, _path_fields(path), _UNSET)
    return sum(itertools.compress(_PATH_MASK_BITS.values(), is_set))


def describe_status(status: int) -> str:
    """A failed reply's status, for a message."""
    if status & BUSY:
        return '"busy"'
    try:
        return f'"{SaStatus(status >> 8).name.lower().replace("_", " ")}"'
    except ValueError:
        return f"status {status:#06x}"


def parse_sa_mad(payload: bytes) -> SaMad:
    """Raises ValueError for anything but one whole SA MAD."""
    if len(payload) != SA_MAD.size:
        raise ValueError(f"{len(payload)} bytes long")
    mad = SA_MAD.decode(payload)
    if (mad.base_version, mad.mgmt_class, mad.class_version) != (1, SA_CLASS, SA_CLASS_VERSION):
        raise ValueError("of an unknown class or version")
    return mad
