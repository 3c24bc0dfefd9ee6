"""The kernel's tables of IP addresses, routes and neighbours."""

from __future__ import annotations

import enum
import errno
from socket import AF_INET, AF_INET6, AF_UNSPEC

import attrs
from construct import Int8ub, Int16un, Int32un, Padding

from libacm.addresses import Address, AddressType
from libacm.layout import Layout

from . import netlink

NEIGHBOUR_GROUP = 3
DELETE_NEIGHBOUR = 29
NEIGHBOUR_INDEX_AT = 4  # where a neighbour message has its interface's index
# Links; IPv4 addresses, routes and rules; the same for IPv6; next hops.
CHANGE_GROUPS = (1, 5, 7, 8, 9, 11, 19, 32)

_GET_ADDRESS, _GET_ROUTE, _NEW_NEIGHBOUR, _GET_NEIGHBOUR = 22, 26, 28, 30
_IFA_ADDRESS, _IFA_LOCAL = 1, 2
_IFA_OPTIMISTIC, _IFA_DUPLICATE, _IFA_TENTATIVE = 0x04, 0x08, 0x40
_RTA_DST, _RTA_OIF, _RTA_GATEWAY, _RTA_VIA = 1, 4, 5, 18
_RTN_UNICAST = 1
_FIB_MATCH = 0x2000
_NDA_DST, _NDA_LLADDR = 1, 2
_NTF_USE = 0x01

_IP_TYPES = {(AF_INET, 4): AddressType.IPV4, (AF_INET6, 16): AddressType.IPV6}


class NeighbourState(enum.IntEnum):
    NONE = 0x00
    INCOMPLETE = 0x01
    REACHABLE = 0x02
    STALE = 0x04
    DELAY = 0x08
    PROBE = 0x10
    FAILED = 0x20
    NOARP = 0x40
    PERMANENT = 0x80


@attrs.frozen
class _AddressHeader:
    family: int = 0
    flags: int = 0
    index: int = 0


@attrs.frozen
class _RouteHeader:
    family: int
    prefix_length: int
    type: int
    flags: int


@attrs.frozen
class _NeighbourHeader:
    family: int
    index: int
    state: int = 0
    flags: int = 0


_ADDRESS = Layout(
    _AddressHeader, "family" / Int8ub, Padding(1), "flags" / Int8ub, Padding(1), "index" / Int32un
)
_ROUTE = Layout(
    _RouteHeader,
    "family" / Int8ub,
    "prefix_length" / Int8ub,
    Padding(5),
    "type" / Int8ub,
    "flags" / Int32un,
)
_NEIGHBOUR = Layout(
    _NeighbourHeader,
    "family" / Int8ub,
    Padding(3),
    "index" / Int32un,
    "state" / Int16un,
    "flags" / Int8ub,
    Padding(1),
)


@attrs.frozen
class Neighbour:
    index: int
    ip: Address
    state: int
    flags: int
    link_address: bytes


def family_of(ip: Address) -> int:
    return AF_INET if ip.type is AddressType.IPV4 else AF_INET6


def parse_ip(family: int, data: bytes) -> Address | None:
    kind = _IP_TYPES.get((family, len(data)))  # type: ignore[arg-type]
    return None if kind is None else Address(kind, data)


def parse_address(body: bytes) -> tuple[int, Address] | None:
    """An interface's index and address. None unless it is an IP address known to be ours."""
    header = _ADDRESS.decode(body)
    if header.flags & _IFA_DUPLICATE:
        return None
    if header.flags & _IFA_TENTATIVE and not header.flags & _IFA_OPTIMISTIC:
        return None
    values = dict(netlink.attributes(body[_ADDRESS.size :]))
    # Where there are both, IFA_ADDRESS may be the peer's.
    ip = parse_ip(header.family, values.get(_IFA_LOCAL) or values.get(_IFA_ADDRESS, b""))
    return None if ip is None else (header.index, ip)


def parse_neighbour(body: bytes) -> Neighbour | None:
    """None for the entries of other tables, such as a bridge's."""
    header = _NEIGHBOUR.decode(body)
    values = dict(netlink.attributes(body[_NEIGHBOUR.size :]))
    ip = parse_ip(header.family, values.get(_NDA_DST, b""))
    if ip is None:
        return None
    return Neighbour(header.index, ip, header.state, header.flags, values.get(_NDA_LLADDR, b""))


def _neighbour_request(index: int, ip: Address, state: int = 0, flags: int = 0) -> bytes:
    header = _NeighbourHeader(family_of(ip), index, state, flags)
    return _NEIGHBOUR.encode(header) + netlink.attribute(_NDA_DST, ip.data)


def route_header(family: int, prefix_length: int = 0, flags: int = 0) -> bytes:
    return _ROUTE.encode(_RouteHeader(family, prefix_length, 0, flags))


def parse_route(body: bytes) -> tuple[_RouteHeader, dict[int, bytes]]:
    """A route's header and attributes, or a rule's, whose header starts alike."""
    return _ROUTE.decode(body), dict(netlink.attributes(body[_ROUTE.size :]))


class Tables:
    """Every method may raise OSError."""

    def __init__(self, kernel: netlink.Requester) -> None:
        self._kernel = kernel

    def addresses(self) -> list[tuple[int, Address]]:
        bodies = self._kernel.dump(_GET_ADDRESS, _ADDRESS.encode(_AddressHeader()))
        return list(filter(None, map(parse_address, bodies)))

    def is_on_link(self, index: int, ip: Address) -> bool:
        """Whether a route leads out of that interface straight to another host."""
        # Without FIB_MATCH, IPv4 takes anything for on-link once an interface is named.
        kind, values = self._route(ip, _FIB_MATCH, netlink.u32(_RTA_OIF, index))
        return (
            kind == _RTN_UNICAST
            and netlink.unsigned(values.get(_RTA_OIF, b"")) == index
            and not values.keys() & {_RTA_GATEWAY, _RTA_VIA}
        )

    def _route(
        self, ip: Address, flags: int = 0, more: bytes = b""
    ) -> tuple[int | None, dict[int, bytes]]:
        header = route_header(family_of(ip), 8 * len(ip.data), flags)
        request = header + netlink.attribute(_RTA_DST, ip.data) + more
        try:
            (body,) = self._kernel.ask(_GET_ROUTE, request)
        except OSError:  # each kind of missing or forbidding route has an error of its own
            return None, {}
        route, values = parse_route(body)
        return route.type, values

    def neighbour(self, index: int, ip: Address) -> Neighbour | None:
        try:
            bodies = self._kernel.ask(_GET_NEIGHBOUR, _neighbour_request(index, ip))
        except FileNotFoundError:
            return None
        except OSError as error:
            if error.errno != errno.EOPNOTSUPP:
                raise
            entries = self.neighbours(family_of(ip))  # before Linux 5.0 there is only the dump
        else:
            entries = list(filter(None, map(parse_neighbour, bodies)))
        return next((each for each in entries if (each.index, each.ip) == (index, ip)), None)

    def neighbours(self, family: int = AF_UNSPEC) -> list[Neighbour]:
        bodies = self._kernel.dump(_GET_NEIGHBOUR, _NEIGHBOUR.encode(_NeighbourHeader(family, 0)))
        return list(filter(None, map(parse_neighbour, bodies)))

    def solicit(self, index: int, ip: Address) -> None:
        """Have the kernel ask the whole link, as if it had a packet to send."""
        request = _neighbour_request(index, ip, flags=_NTF_USE)
        self._kernel.ask(_NEW_NEIGHBOUR, request, netlink.CREATE)

    def probe(self, entry: Neighbour) -> None:
        """Have the kernel confirm an entry now. Left to itself it waits five seconds first."""
        request = _neighbour_request(entry.index, entry.ip, NeighbourState.PROBE, entry.flags)
        self._kernel.ask(_NEW_NEIGHBOUR, request)
