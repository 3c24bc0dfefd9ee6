"""Messages on the client socket, shared by the clients and the daemon. No I/O."""

from __future__ import annotations

import enum
import struct
import sys
from typing import Literal, NamedTuple

import attrs
from construct import Bytes, Int8ub, Int16ub, Int16un, Int32un, Int64ub, Padding

from .addresses import ADDRESS_SIZE, Address
from .layout import Layout

ByteOrder = Literal["little", "big"]

VERSION = 1
DEFAULT_PORT = 6125
MAX_REQUEST = 592
MAX_REPLY = 0xFFFF

OPCODE_MASK = 0x0F
REPLY = 0x80

PATH_TYPE = 0x10
SOURCE = 1
DESTINATION = 2
RECHECK = 1 << 29  # ours alone, and ignored by C: ask the peers again, whatever is cached
NODELAY = 1 << 30
QUERY_SA = 1 << 31
PATH_REPLY_FLAGS = 0x2B  # GMP, primary, inbound reversible and outbound


class Opcode(enum.IntEnum):
    RESOLVE = 1
    PERF_QUERY = 2
    EP_QUERY = 3
    NODE_QUERY = 14  # ours alone; C hangs up on it


class Status(enum.IntEnum):
    """A reply may carry any other byte too: the SA's own status is passed on as it is."""

    SUCCESS = 0
    ENOMEM = 1
    EINVAL = 2
    ENODATA = 3
    ENOTCONN = 5
    ETIMEDOUT = 6
    ESRCADDR = 7
    ESRCTYPE = 8
    EDESTADDR = 9
    EDESTTYPE = 10


@attrs.frozen
class Header:
    """`length` stays as bytes because its order depends on the opcode and the sender's age."""

    version: int
    opcode: int
    status: int
    data: bytes
    length: bytes
    tid: bytes


@attrs.frozen
class Entry:
    flags: int
    type: int
    data: bytes

    @classmethod
    def of(cls, flags: int, address: Address) -> Entry:
        return cls(flags, address.type, address.data)


@attrs.frozen
class EndpointHeader:
    """An endpoint query's reply, up to its addresses."""

    guid: int
    port: int
    port_count: int
    pkey: int
    address_count: int
    provider: bytes
    reserved: bytes = b""  # C leaves junk here


class Counters(NamedTuple):
    """The seven counters of a daemon or an endpoint, in wire order."""

    error: int
    resolve: int
    no_data: int
    addr_query: int
    addr_cache: int
    route_query: int
    route_cache: int


HEADER = Layout(
    Header,
    "version" / Int8ub,
    "opcode" / Int8ub,
    "status" / Int8ub,
    "data" / Bytes(3),
    "length" / Bytes(2),
    "tid" / Bytes(8),
)
ENTRY = Layout(Entry, "flags" / Int32un, "type" / Int16un, Padding(2), "data" / Bytes(ADDRESS_SIZE))
ENDPOINT_HEADER = Layout(
    EndpointHeader,
    "guid" / Int64ub,
    "port" / Int8ub,
    "port_count" / Int8ub,
    "reserved" / Bytes(2),
    "pkey" / Int16ub,
    "address_count" / Int16ub,
    "provider" / Bytes(64),
)
COUNTERS = {"big": struct.Struct(">7Q"), "little": struct.Struct("<7Q")}


def usual_order(opcode: int) -> ByteOrder:
    """The order of `length` in today's protocol."""
    return sys.byteorder if opcode & OPCODE_MASK == Opcode.RESOLVE else "big"


def message(
    opcode: int,
    body: bytes = b"",
    *,
    tid: bytes,
    status: int = Status.SUCCESS,
    data: bytes = b"",
    order: ByteOrder | None = None,
) -> bytes:
    length = (HEADER.size + len(body)).to_bytes(2, order or usual_order(opcode))
    return HEADER.encode(Header(VERSION, opcode, status, data, length, tid)) + body


def entries(whole_message: bytes) -> list[Entry]:
    """The entries after the header. A partial one at the end is ignored, as C ignores it."""
    offsets = range(HEADER.size, len(whole_message) - ENTRY.size + 1, ENTRY.size)
    return [ENTRY.decode(whole_message, offset) for offset in offsets]
