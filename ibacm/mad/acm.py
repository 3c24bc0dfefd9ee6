"""The address protocol that daemons speak to each other."""

from __future__ import annotations

from collections.abc import Sequence

import attrs
from construct import Bytes, Int8ub, Int16ub, Int64ub, Padding

from libacm.addresses import ADDRESS_SIZE, Address, Gid
from libacm.layout import Layout

ACM_CLASS = 0x2C
REQUEST = 0x01
RESPONSE = 0x81
CONTROL_RESOLVE = 1
MAX_GROUPS = 6
_GID_SIZE = 16


@attrs.frozen
class AcmMad:
    method: int
    tid: int
    group_count: int
    groups: bytes
    destination_type: int = 0
    destination_length: int = 0
    destination: bytes = b""
    source_type: int = 0
    source_length: int = 0
    source: bytes = b""
    base_version: int = 1
    mgmt_class: int = ACM_CLASS
    class_version: int = 1
    status: int = 0
    control: int = CONTROL_RESOLVE


ACM_MAD = Layout(
    AcmMad,
    "base_version" / Int8ub,
    "mgmt_class" / Int8ub,
    "class_version" / Int8ub,
    "method" / Int8ub,
    "status" / Int16ub,
    "control" / Int16ub,
    "tid" / Int64ub,
    "destination_type" / Int8ub,
    "destination_length" / Int8ub,
    "source_type" / Int8ub,
    "source_length" / Int8ub,
    "group_count" / Int8ub,
    Padding(3),
    "destination" / Bytes(ADDRESS_SIZE),
    "source" / Bytes(ADDRESS_SIZE),
    "groups" / Bytes(MAX_GROUPS * _GID_SIZE),
    Padding(8),
)


@attrs.frozen
class PeerRequest:
    """Who has `destination`? `groups` run from least to most preferred."""

    tid: int
    groups: Sequence[Gid]
    destination: Address
    source: Address

    def encode(self, source_tag: bytes = b"") -> bytes:
        """`source_tag` goes at the end of the source field, if the address leaves room."""
        source = self.source.data
        if len(source) + len(source_tag) < ADDRESS_SIZE:
            source = source.ljust(ADDRESS_SIZE - len(source_tag), b"\0") + source_tag
        mad = AcmMad(
            REQUEST,
            self.tid,
            len(self.groups),
            b"".join(map(bytes, self.groups)),
            self.destination.type,
            ADDRESS_SIZE,
            self.destination.data,
            self.source.type,
            ADDRESS_SIZE,
            source,
        )
        return ACM_MAD.encode(mad)


@attrs.frozen
class PeerResponse:
    """I have it. Who "I" am is in the datagram's headers."""

    tid: int
    groups: Sequence[Gid]

    def encode(self) -> bytes:
        groups = b"".join(map(bytes, self.groups))
        return ACM_MAD.encode(AcmMad(RESPONSE, self.tid, len(self.groups), groups))


def parse_peer_message(payload: bytes) -> PeerRequest | PeerResponse:
    """Raises ValueError, with the reason, for anything else."""
    if len(payload) != ACM_MAD.size:
        raise ValueError(f"{len(payload)} bytes long")
    mad = ACM_MAD.decode(payload)
    if (mad.base_version, mad.mgmt_class, mad.class_version) != (1, ACM_CLASS, 1):
        raise ValueError("of an unknown class or version")
    if mad.method not in (REQUEST, RESPONSE) or mad.control != CONTROL_RESOLVE or mad.status:
        raise ValueError("of an unknown method, control or status")
    if not 1 <= mad.group_count <= MAX_GROUPS:
        raise ValueError(f"with {mad.group_count} groups")
    starts = range(0, mad.group_count * _GID_SIZE, _GID_SIZE)
    groups = tuple(Gid(mad.groups[start : start + _GID_SIZE]) for start in starts)
    if mad.method == RESPONSE:
        return PeerResponse(mad.tid, groups)
    try:
        destination = Address.from_wire(mad.destination_type, mad.destination)
        source = Address.from_wire(mad.source_type, mad.source)
    except ValueError:
        raise ValueError("with an unknown address type") from None
    if not source.data:
        raise ValueError("with an empty source name")
    return PeerRequest(mad.tid, groups, destination, source)


def group_gid(pkey: int, rate: int, mtu: int) -> Gid:
    """The group in which a partition's daemons of at least this rate and MTU meet."""
    full_pkey = (pkey | 0x8000).to_bytes(2, "big")
    return Gid(b"\xff\x15\x40\x01" + full_pkey + bytes([0, rate, mtu]) + bytes(7))
