"""A daemon's reports on itself: counters and endpoints. No I/O."""

from __future__ import annotations

import re
from collections.abc import Sequence

import attrs

from . import wire
from .addresses import ADDRESS_SIZE, Address
from .errors import bad_argument, nonsense
from .queries import NO_TID
from .wire import ENDPOINT_HEADER, ENTRY, HEADER, ByteOrder, Counters, Entry, Opcode

COUNTER_TITLES = (
    "Error Count",
    "Resolve Count",
    "No Data",
    "Addr Query Count",
    "Addr Cache Count",
    "Route Query Count",
    "Route Cache Count",
)
MAX_NUMBER = 0xFF  # endpoints and ports are asked for in one byte
_PARTITION = 0x7FFF


@attrs.frozen
class Endpoint:
    """A port and a partition, with the addresses that the daemon answers to there."""

    number: int
    guid: int
    port: int
    pkey: int
    provider: str
    addresses: tuple[str, ...]


def _one_byte(number: int, what: str) -> int:
    if not isinstance(number, int) or not 0 <= number <= MAX_NUMBER:
        raise bad_argument(f"{what} number is from 0 to {MAX_NUMBER}, not {number!r}")
    return number


def counters_request(endpoint: int | Address, order: ByteOrder = "big") -> bytes:
    if isinstance(endpoint, Address):
        body, number = ENTRY.encode(Entry.of(wire.SOURCE, endpoint)), 0
    else:
        body, number = b"", _one_byte(endpoint, "an endpoint's")
    return wire.message(Opcode.PERF_QUERY, body, tid=NO_TID, data=bytes([0, number]), order=order)


def counters_order(length_field: bytes) -> ByteOrder:
    """The daemon of 2011 replies in host order, so its length is too large if read big-endian."""
    return "big" if int.from_bytes(length_field, "big") <= wire.MAX_REQUEST else "little"


def read_counters(reply: bytes) -> Counters:
    """Counters beyond the seven, which a later daemon might add, are ignored."""
    header = HEADER.decode(reply)
    codec = wire.COUNTERS[counters_order(header.length)]
    if header.data[0] < len(COUNTER_TITLES) or len(reply) < HEADER.size + codec.size:
        raise nonsense("fewer than seven counters")
    return Counters(*codec.unpack_from(reply, HEADER.size))


def endpoint_request(number: int, port: int) -> bytes:
    data = bytes([_one_byte(number, "an endpoint's"), _one_byte(port, "a port's")])
    return wire.message(Opcode.EP_QUERY, tid=NO_TID, data=data)


def read_endpoint(reply: bytes, number: int) -> Endpoint:
    start = HEADER.size + ENDPOINT_HEADER.size
    if len(reply) < start:
        raise nonsense("an endpoint is cut short")
    header = ENDPOINT_HEADER.decode(reply, HEADER.size)
    offsets = range(start, start + header.address_count * ADDRESS_SIZE, ADDRESS_SIZE)
    if len(reply) < offsets.stop:
        raise nonsense("an endpoint lacks some of its addresses")
    addresses = tuple(_text(reply[offset : offset + ADDRESS_SIZE]) for offset in offsets)
    return Endpoint(
        number=number,
        guid=header.guid,
        port=header.port,
        pkey=header.pkey,
        provider=_text(header.provider),
        addresses=tuple(filter(None, addresses)),
    )


def _text(field: bytes) -> str:
    return field.partition(b"\0")[0].decode("utf-8", "surrogateescape")


def listed_address(text: str) -> Address:
    """One of `Endpoint.addresses`. The C daemon lists an interface's address as 192.0.2.1/24."""
    without_prefix_length = Address.of(re.sub(r"(?<=.)/[0-9]+$", "", text))
    return without_prefix_length if without_prefix_length.is_ip else Address.of(text)


def default_source(endpoints: Sequence[Endpoint]) -> Address | None:
    """An address in the default partition if there is one there, and a name before an IP."""
    # A port's endpoints come in reverse order of P_Key index, so its last is nearest the default.
    last_of_port = {(each.guid, each.port): each for each in endpoints if each.addresses}
    if not last_of_port:
        return None
    chosen = max(last_of_port.values(), key=lambda each: each.pkey & _PARTITION == _PARTITION)
    return min(map(listed_address, chosen.addresses), key=lambda address: address.is_ip)
