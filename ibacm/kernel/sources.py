"""The source address that the routing table picks for a destination.

A cache hit by IP address waits for this, and asking the kernel costs as much as the rest of the
hit. But IPv4 destinations that the same routes and rules cover all get the same source, so once
there are many requests, the kernel is asked only once for each such range. In IPv6 the source
also depends on how many bits it shares with the destination, so there it is asked every time.
"""

from __future__ import annotations

import bisect
import functools
import socket
from collections.abc import Iterator

from libacm.addresses import Address, AddressType

from . import netlink, rtnetlink

_NEW_ROUTE, _GET_ROUTE, _GET_RULE = 24, 26, 34
_RTA_DST, _RTA_PREFSRC, _RTA_MULTIPATH, _RTA_NH_ID = 1, 7, 9, 30  # a rule has the first too
_BUFFER = 65536
# Reading the routes costs about as much as this many questions. A larger table is not read.
QUESTIONS_BEFORE_READING, _MOST_ROUTES = 100, 2000
# The kernel treats 0.0.0.0, multicast and broadcast apart from its tables.
_FIXED_BOUNDS = 1, 1 << 24, 224 << 24, 240 << 24, 2**32 - 1
_LINK_LOCAL = Address.of("fe80::").key[:3]


class Sources:
    def __init__(self, sock: socket.socket) -> None:
        """`sock` is a routing netlink socket, for this alone."""
        self._socket = sock
        self.forget()

    def forget(self) -> None:
        """An address, a route, a rule or a link has changed."""
        self._questions = 0
        self._bounds: list[bytes] = []  # where each range starts; empty while they are unknown
        self._multipath: list[range] = []  # where the source may depend on a hash
        self._known: dict[int, Address] = {}  # by the range's number

    def known_source(self, ip: bytes) -> Address | None:
        return self._known.get(bisect.bisect(self._bounds, ip)) if len(ip) == 4 else None

    def source_for(self, destination: Address) -> Address | None:
        data = destination.data
        is_in_range = self._bounds and destination.type is AddressType.IPV4
        if is_in_range and (source := self.known_source(data)):
            return source
        # Every interface has the link-local prefix, and the kernel would pick any of them.
        if not destination.is_ip or destination.key.startswith(_LINK_LOCAL):
            return None
        try:
            source = self._ask(destination)
            self._questions += 1
            if self._questions == QUESTIONS_BEFORE_READING:
                self._read_ranges()
        except (OSError, ValueError):
            return source
        # In a range of local addresses, each is its own source.
        if is_in_range and source and source != destination:
            value = int.from_bytes(data, "big")
            if not any(value in each for each in self._multipath):
                self._known[bisect.bisect(self._bounds, data)] = source
        return source

    def _ask(self, ip: Address) -> Address | None:
        """The kernel replies within the call that sends the request."""
        start = _request_start(rtnetlink.family_of(ip), len(ip.data))
        self._socket.send(start + ip.data)
        # Without their destination most replies are equal, so few need parsing.
        return _source_in(self._socket.recv(_BUFFER).replace(start[-4:] + ip.data, b"", 1))

    def _read_ranges(self) -> None:
        bounds, multipath = set(_FIXED_BOUNDS), []
        for count, body in enumerate(_routes_and_rules()):
            if count > _MOST_ROUTES:
                return
            header, values = rtnetlink.parse_route(body)
            first = int.from_bytes(values.get(_RTA_DST, b""), "big")
            size = 1 << 32 - header.prefix_length
            first -= first % size  # a rule may have more bits
            bounds |= {first, (first + size) % 2**32}
            if values.keys() & {_RTA_MULTIPATH, _RTA_NH_ID}:
                multipath.append(range(first, first + size))
        self._bounds = [bound.to_bytes(4, "big") for bound in sorted(bounds)]
        self._multipath = multipath


def _routes_and_rules() -> Iterator[bytes]:
    """Those of IPv4, in every table. The socket is its own, so the caller may stop early."""
    with netlink.open_socket(netlink.ROUTE) as sock:
        for kind in _GET_ROUTE, _GET_RULE:
            header = rtnetlink.route_header(socket.AF_INET)
            netlink.send(sock, netlink.Message(kind, netlink.REQUEST | netlink.DUMP, 0, header))
            is_done = False
            while not is_done:
                for message in netlink.messages(sock.recv(_BUFFER)):
                    if message.type == netlink.ERROR:
                        raise ValueError("the kernel refuses the dump")
                    if not (is_done := message.type == netlink.DONE):
                        yield message.body


@functools.cache
def _request_start(family: int, size: int) -> bytes:
    """A request for one route, up to the destination."""
    body = rtnetlink.route_header(family, 8 * size) + netlink.attribute(_RTA_DST, bytes(size))
    return bytes(netlink.Message(_GET_ROUTE, netlink.REQUEST, 0, body))[:-size]


@functools.lru_cache(maxsize=16)
def _source_in(reply: bytes) -> Address | None:
    """Each kind of missing or forbidding route gets an error in place of a route."""
    if netlink.unsigned(reply[4:6]) != _NEW_ROUTE:
        return None
    header, values = rtnetlink.parse_route(reply[16:])  # after netlink's header
    return rtnetlink.parse_ip(header.family, values.get(_RTA_PREFSRC, b""))
