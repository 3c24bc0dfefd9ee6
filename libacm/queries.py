"""Requests for paths and what their replies mean. No I/O."""

from __future__ import annotations

import errno
import functools
import operator
from collections.abc import Iterable
from ipaddress import IPv4Address, IPv6Address
from typing import Any, NamedTuple, Union

from . import wire
from .addresses import ADDRESS_SIZE, NO_GID, Address, AddressType, Gid
from .errors import AcmError, bad_argument, nonsense, refusal
from .path import PATH_RECORD, PathRecord
from .wire import ENTRY, HEADER, Entry, Opcode, Status

AnyAddress = Union[str, int, IPv4Address, IPv6Address]

NO_TID = bytes(8)
# Resolving is the hot path, so it slices messages itself; tests hold these to the layouts.
STATUS_AT = 2
TID_AT = HEADER.size - len(NO_TID)
_ENTRY_TYPE = slice(HEADER.size + 4, HEADER.size + 6)
_PATH_AT = HEADER.size + ENTRY.size - ADDRESS_SIZE
_PATH_END = HEADER.size + ENTRY.size
_PATH_TYPE = wire.message(0, ENTRY.encode(Entry(0, wire.PATH_TYPE, b"")), tid=NO_TID)[_ENTRY_TYPE]


class Query(NamedTuple):
    destination: Address | PathRecord
    source: Address | None
    flags: int
    request: bytes

    @property
    def lacks_source(self) -> bool:
        """Whether it is a name with no source, which the C daemon refuses."""
        return (
            self.source is None
            and isinstance(self.destination, Address)
            and self.destination.type is AddressType.NAME
        )


class Answer(NamedTuple):
    path: PathRecord
    chosen_source: Address | None  # if the query left the choice open


Outcome = Union[Answer, AcmError]


def to_address(value: Any) -> Address:
    try:
        if isinstance(value, str):
            if "%" in value and _has_zone(value):
                raise ValueError(
                    f"the daemon takes no zone, as in {value!r}; give a source instead"
                )
            return Address.of(value)
        if isinstance(value, Address):
            return value
        if isinstance(value, (IPv4Address, IPv6Address)):
            return to_address(str(value).partition("/")[0])  # an interface has a prefix length
        if not isinstance(value, bool):
            return Address.of(operator.index(value))
    except ValueError as error:
        raise bad_argument(error) from None
    except TypeError:
        pass
    raise bad_argument(f"an address is a name, an IP address, a Lid or a Gid, not {value!r}")


def _has_zone(text: str) -> bool:
    return text[0] != "%" and Address.of(text.partition("%")[0]).type is AddressType.IPV6


def to_source(value: object) -> Address | None:
    return None if value is None else to_address(value)


def nodelay_flag(nodelay: bool) -> int:
    return wire.NODELAY if nodelay else 0


@functools.lru_cache(maxsize=64)
def _request_head(source: Address | None, flags: int, entry_type: int) -> bytes:
    """All of a request but the destination's bytes, which end it."""
    entries = [] if source is None else [Entry.of(wire.SOURCE, source)]
    entries.append(Entry(flags, entry_type, b""))
    body = b"".join(map(ENTRY.encode, entries))
    return wire.message(Opcode.RESOLVE, body, tid=NO_TID)[:-ADDRESS_SIZE]


def address_query(destination: Address, source: Address | None, flags: int) -> Query:
    if destination.is_port_address and (source is None or source.is_port_address):
        # The C daemon takes LIDs and GIDs only inside a path record.
        ends = {**_path_field("d", destination), **_path_field("s", source)}
        return path_query(PathRecord(reversible=True, num_paths=1, **ends), flags)
    head = _request_head(source, flags | wire.DESTINATION, destination.type)
    return Query(destination, source, flags, head + destination.data.ljust(ADDRESS_SIZE, b"\0"))


def _path_field(end: str, address: Address | None) -> dict[str, Any]:
    if address is None:
        return {}
    if address.type is AddressType.GID:
        return {f"{end}gid": Gid(address.data)}
    return {f"{end}lid": int.from_bytes(address.data, "big")}


def path_query(path: PathRecord, flags: int) -> Query:
    if not isinstance(path, PathRecord):
        raise bad_argument(f"a PathRecord is needed, not {path!r}")
    try:
        return Query(path, None, flags, _request_head(None, flags, wire.PATH_TYPE) + bytes(path))
    except ValueError as error:
        raise bad_argument(error) from None


def query_for(destination: object, source: Address | None, flags: int) -> Query:
    """The query for anything that `resolve` takes as a destination."""
    if not isinstance(destination, PathRecord):
        return address_query(to_address(destination), source, flags)
    if source is not None:
        raise bad_argument("a PathRecord carries its own source; set its sgid or slid")
    return path_query(destination, flags)


def queries_for(destinations: object, source: object, flags: int) -> list[Query | AcmError]:
    """A bad destination gets an error in its place in the list."""
    if isinstance(destinations, (str, bytes)) or not isinstance(destinations, Iterable):
        raise bad_argument(f"a list of destinations is needed, not {destinations!r}")
    source_address = to_source(source)
    queries: list[Query | AcmError] = []
    for destination in destinations:
        try:
            queries.append(query_for(destination, source_address, flags))
        except AcmError as error:
            queries.append(error)
    return queries


def read_outcome(query: Query, reply: bytes) -> Outcome:
    if status := reply[STATUS_AT]:
        return _refusal(query, status)
    if len(reply) < _PATH_END or reply[_ENTRY_TYPE] != _PATH_TYPE:
        return nonsense("success without a path")
    return Answer(PATH_RECORD.decode(reply, _PATH_AT), _chosen_source(reply[_PATH_END:]))


@functools.lru_cache(maxsize=64)
def _chosen_source(after_path: bytes) -> Address | None:
    try:
        entry = ENTRY.decode(after_path)
        return Address.from_wire(entry.type, entry.data) if entry.flags & wire.SOURCE else None
    except ValueError:
        return None


def _refusal(query: Query, status: int) -> AcmError:
    target = query.destination
    if not isinstance(target, PathRecord):
        task = f"resolve {target}" + (f" from {query.source}" if query.source else "")
    elif target.dlid:
        task = f"resolve LID {target.dlid}"
    else:
        task = "resolve destination 0" if target.dgid == NO_GID else f"resolve GID {target.dgid}"
    if status == Status.ENODATA and query.flags & wire.NODELAY:
        return refusal(status, task, "it is not cached yet; ask again soon, or without nodelay")
    error = refusal(status, task)
    for address in target, query.source:
        if isinstance(address, Address) and _may_be_a_gid(address, query, status):
            error.strerror = (
                f"{error.strerror}. The text {address} was taken for an IPv6 address; "
                f"if it is a GID, pass libacm.Gid('{address}')"
            )
            error.args = error.errno, error.strerror
            break
    return error


def _may_be_a_gid(address: Address, query: Query, status: int) -> bool:
    """The usual subnet prefixes are fe80:: and fec0::. Any other shows as having no IP route."""
    if address.type is not AddressType.IPV6:
        return False
    has_no_route = query.source is None and status in (Status.ESRCADDR, errno.ENETUNREACH)
    return address.data[0] == 0xFE or has_no_route
