"""The data that a hit loop reads. `_hit_loop.c` reads these tuples by the position of each field.

A request's *shape* is its bytes without the transaction ID and the destination. All requests of one
shape go to the same endpoint and get the same kind of reply, so only the first is parsed.
"""

from __future__ import annotations

from array import array
from collections.abc import Container, Mapping
from typing import Callable, NamedTuple, Union

from ..cache.addresses import AddressRow
from ..cache.cache import Cache

# Of the client protocol's transaction ID, and of netlink's sequence number and port ID.
TID_START, TID_END = 8, 16

# A reply, cut where its transaction ID, the GUID of its DGID and its DLID go.
ReplyParts = tuple[bytes, bytes, bytes, bytes]


def without_padding(request: bytes) -> bytes:
    """A request of the kernel's, with zeros in the two bytes of its header that are never set."""
    return request[:82] + b"\0\0" + request[84:] if len(request) >= 84 else request


class Shape(NamedTuple):
    key_start: bytes  # with the destination's bytes after it, an `Address.key`
    is_packed: bool  # a packed row can answer it; otherwise only `look_up` can
    cache: Cache
    endpoint_hits: array[int]  # `Counters.hits`
    slot: int | None  # the caller's in `Usage.hits`, if the request tells who that is
    replies: Mapping[bytes, ReplyParts | None]  # by the path's template; None if it does not suit
    # Answers and counts a hit from any kind of row, given the key, the transaction ID and the time.
    look_up: Callable[[bytes, bytes, float], bytes | None]


# For an IP address with no source, the shape depends on the destination's route in the kernel.
ChooseShape = Callable[[bytes], Union[Shape, None]]


class Layout(NamedTuple):
    """The shapes of one length that have their destination in one place."""

    start: int
    end: int
    shapes: dict[bytes, Shape | ChooseShape]
    # Cuts a request before and after its transaction ID and its destination, in one call.
    split: Callable[[bytes], tuple[bytes, ...]]


Layouts = dict[int, list[Layout]]  # by the length of the request


class Tables(NamedTuple):
    """An endpoint's tables and its `HitTerms`. Good until anything but a hit loop runs."""

    until: float
    hits: dict[bytes, int]  # of each entry, by `Address.key`

    rows: bytearray
    least_route: int
    clock_offset: float
    templates: list[bytes]
    guids: array[int]
    lids: array[int]
    lid_mask: int  # gives a LID's base LID
    has_other_routes: Mapping[bytes | int, object]  # base LIDs whose packed rows do not tell all
    prefixes: tuple[bytes, bytes]  # of the GIDs that name a port in this subnet

    hosts: Mapping[bytes, bytes]
    hosts_until: float  # no line of the hosts file expires sooner
    pinned: Mapping[bytes, AddressRow]
    learnt: Mapping[bytes, AddressRow]
    least_address: int
    exceptions: tuple[Container[bytes], ...]  # the addresses for which the above do not tell all
