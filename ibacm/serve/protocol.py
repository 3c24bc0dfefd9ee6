"""The daemon's side of the client protocol: framing, and the answer to each kind of request."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence

from libacm import wire
from libacm.addresses import ADDRESS_SIZE, Address, AddressType
from libacm.path import PATH_RECORD
from libacm.wire import ENTRY, HEADER, ByteOrder, Entry, Header, Opcode, Status

from ..cache.routes import DGID_FIELD, DLID_FIELD
from ..resolve.requests import AddressRequest, Answer, PathRequest, Request
from ..topology.endpoint import Endpoint
from ..topology.resolver import Resolver

PROVIDER = b"ibacmp"
FRAMING_SIZE = 8  # the header up to the end of its length
_PATH_ENTRY_START = ENTRY.encode(Entry(wire.PATH_REPLY_FLAGS, wire.PATH_TYPE, b""))[:-ADDRESS_SIZE]
_ENTRY_END = HEADER.size + ENTRY.size
_MOST_ADDRESSES = (wire.MAX_REPLY - HEADER.size - wire.ENDPOINT_HEADER.size) // ADDRESS_SIZE
_ADDRESS_TYPES = frozenset(AddressType)

NodeQuery = Callable[[bytes], tuple[Status, bytes]]  # from a request to its reply's status and body


class Unframeable(Exception):
    """The length field cannot be right, so we cannot tell where the next request starts."""


class Refused(Exception):
    def __init__(self, status: Status) -> None:
        self.status = status


def framing(data: bytes | bytearray, start: int = 0) -> tuple[int, ByteOrder]:
    """The length of the request at `start`, and the order that it was in."""
    opcode, field = data[start + 1], data[start + 6 : start + 8]
    # The 2011 protocol has host order throughout, and nothing is known of other opcodes.
    for order in wire.usual_order(opcode), sys.byteorder:
        length = int.from_bytes(field, order)
        if HEADER.size <= length <= wire.MAX_REQUEST:
            return length, order
    raise Unframeable


def length_or_zero(data: bytes) -> int:
    try:
        return framing(data)[0]
    except Unframeable:
        return 0


def is_resolve(request: bytes) -> bool:
    return request[0] == wire.VERSION and request[1] & wire.OPCODE_MASK == Opcode.RESOLVE


def is_sa_query(request: bytes) -> bool:
    if len(request) < _ENTRY_END:
        return False
    first = ENTRY.decode(request, HEADER.size)
    return first.type == wire.PATH_TYPE and bool(first.flags & wire.QUERY_SA)


def parse_resolve(request: bytes, remote: bool) -> Request:
    """Raises `Refused`."""
    entries = wire.entries(request)
    if not entries and len(request) > HEADER.size:
        partial = ENTRY.decode(request.ljust(_ENTRY_END, b"\0"), HEADER.size)
        if partial.type == wire.PATH_TYPE:
            raise Refused(Status.EINVAL)
    if entries and entries[0].type == wire.PATH_TYPE:
        flags = entries[0].flags
        if flags & wire.QUERY_SA and len(request) != _ENTRY_END:
            raise Refused(Status.EINVAL)
        path = PATH_RECORD.decode(entries[0].data)
        nodelay, query_sa = bool(flags & wire.NODELAY), bool(flags & wire.QUERY_SA)
        return PathRequest(path, nodelay, query_sa, remote)
    source = destination = None
    nodelay = recheck = False
    for entry in entries:
        if entry.flags & wire.SOURCE:
            source = _only(source, entry, Status.ESRCADDR, Status.ESRCTYPE)
        if entry.flags & wire.DESTINATION:
            destination = _only(destination, entry, Status.EDESTADDR, Status.EDESTTYPE)
            nodelay, recheck = bool(entry.flags & wire.NODELAY), bool(entry.flags & wire.RECHECK)
    if destination is None:
        raise Refused(Status.EDESTTYPE)
    return AddressRequest(destination, source, nodelay, remote, recheck)


def _only(earlier: Address | None, entry: Entry, twice: Status, bad_type: Status) -> Address:
    if earlier:
        raise Refused(twice)
    if entry.type not in _ADDRESS_TYPES:
        raise Refused(bad_type)
    return Address.from_wire(entry.type, entry.data)


def find_destination(request: bytes) -> slice | None:
    """Where a request that parses has its destination. None if that is its source as well."""
    entries = wire.entries(request)
    if entries[0].type == wire.PATH_TYPE:
        has_lid = any(entries[0].data[DLID_FIELD])
        return _shifted(DLID_FIELD if has_lid else DGID_FIELD, _ENTRY_END - ADDRESS_SIZE)
    index, entry = next(each for each in enumerate(entries) if each[1].flags & wire.DESTINATION)
    if entry.flags & wire.SOURCE:
        return None
    field = Address.from_wire(entry.type, entry.data).data
    size = ADDRESS_SIZE if entry.type == AddressType.NAME else len(field)
    return _shifted(slice(0, size), _ENTRY_END - ADDRESS_SIZE + index * ENTRY.size)


def _shifted(field: slice, offset: int) -> slice:
    return slice(field.start + offset, field.stop + offset)


def resolve_reply(request: bytes, answer: Answer) -> bytes:
    body = b""
    if is_sa_query(request):
        body = request[HEADER.size :]
        if answer.path:
            body = body[:-ADDRESS_SIZE] + answer.path
    elif not answer.status:
        body = _PATH_ENTRY_START + answer.path
        if answer.chosen_source:
            body += ENTRY.encode(Entry.of(wire.SOURCE, answer.chosen_source))
    return wire.message(request[1] | wire.REPLY, body, tid=request[8:16], status=answer.status)


def reply_to(request: bytes, status: Status, data: bytes = b"", body: bytes = b"") -> bytes:
    """A reply with its length in the order of the request's."""
    header, (_, order) = HEADER.decode(request), framing(request)
    opcode = header.opcode | wire.REPLY
    return wire.message(opcode, body, tid=header.tid, status=status, data=data, order=order)


def query_reply(request: bytes, resolver: Resolver, node_query: NodeQuery) -> bytes:
    """The reply to anything but a resolve."""
    header = HEADER.decode(request)
    opcode = header.opcode & wire.OPCODE_MASK
    if header.version == wire.VERSION and opcode == Opcode.PERF_QUERY:
        _, order = framing(request)
        return reply_to(request, *_counters(header, wire.entries(request), order, resolver))
    if header.version == wire.VERSION and opcode == Opcode.EP_QUERY:
        number, port = header.data[:2]
        endpoints = [each for each in resolver.endpoints if port in (0, each.info.port)]
        if not 1 <= number <= len(endpoints):
            return reply_to(request, Status.EINVAL, bytes([number]))
        body = _describe(endpoints[number - 1])
        return reply_to(request, Status.SUCCESS, bytes([number]), body)
    if header.version == wire.VERSION and opcode == Opcode.NODE_QUERY:
        status, body = node_query(request)
        return reply_to(request, status, body=body)
    return reply_to(request, Status.EINVAL)


def _counters(
    header: Header, entries: Sequence[Entry], order: ByteOrder, resolver: Resolver
) -> tuple[Status, bytes, bytes]:
    number = header.data[1]
    counters = resolver.context.totals
    if entries[0].flags & wire.SOURCE if entries else number:
        endpoint = None
        if number:
            endpoint = next(iter(resolver.endpoints[number - 1 :]), None)
        elif entries[0].type == wire.PATH_TYPE:
            endpoint = resolver.endpoint_for(PathRequest(PATH_RECORD.decode(entries[0].data)))
        elif entries[0].type in _ADDRESS_TYPES:
            endpoint = resolver.owner_of(Address.from_wire(entries[0].type, entries[0].data))
        if endpoint is None:
            return Status.ESRCADDR, header.data[:2], b""
        counters = endpoint.info.counters
    values = counters.read()
    return Status.SUCCESS, bytes([len(values), number]), wire.COUNTERS[order].pack(*values)


def _describe(endpoint: Endpoint) -> bytes:
    info = endpoint.info
    texts = list(endpoint.addresses.values())[:_MOST_ADDRESSES]
    header = wire.EndpointHeader(
        info.device.guid, info.port, info.device.port_count, info.pkey, len(texts), PROVIDER
    )
    fields = (text.encode("utf-8", "surrogateescape")[:ADDRESS_SIZE] for text in texts)
    return wire.ENDPOINT_HEADER.encode(header) + b"".join(
        field.ljust(ADDRESS_SIZE, b"\0") for field in fields
    )
