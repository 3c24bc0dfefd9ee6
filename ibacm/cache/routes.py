"""The route table: where each port is, and the path to it. It stores rows and decides nothing.

A subnet has up to 49,151 ports, but few distinct SLs, MTUs and rates. So a port's plain route is
a packed row at its LID, with the number of a shared template, and 48,000 take 3 MB. The others
are objects: routes with parameters, to a LID that is shared or not a base LID, and through routers.
"""

from __future__ import annotations

import bisect
import struct
import sys
from array import array
from collections.abc import Iterator

import attrs

from ..fabric.interface import FIRST_MULTICAST_LID
from .bounded import BoundedDict
from .keys import PLAIN, Key, PathParameters
from .state import Origin, State

LINK_LOCAL = bytes.fromhex("fe80000000000000")
DGID_FIELD, DLID_FIELD = slice(8, 24), slice(40, 42)  # of a path record

# The GUID, the template's number, the origin and the state; then the last four fields of `Route`.
# Snapshots hold these rows, and the origins by their place in `ORIGINS`.
ROW = struct.Struct("<8sHBBqqdd")
ORIGINS = Origin.OVERHEARD, Origin.PRELOADED, Origin.SA, Origin.TABLE
_STATES = tuple(State)
_NO_GUID = bytes(8)
_MOST_TEMPLATES = 4096


@attrs.define(eq=False, weakref_slot=False)
class Route:
    """With no template it says only that the port is at this LID. Changes count once `put`."""

    gid: bytes
    lid: int
    template: bytes
    origin: Origin
    state: State
    sequence: int
    heard: int  # the sequence number of the last news that the port is at this LID
    learnt: float
    expires: float
    parameters: PathParameters = PLAIN
    is_for_lid: bool = False  # the answer for this LID, where that is not simply the port's route

    @property
    def key(self) -> Key:
        if self.is_for_lid:
            return Key.for_lid(self.lid, self.parameters)
        return Key.for_gid(self.gid, self.parameters)

    @property
    def path(self) -> bytes:
        return join_path(self.template, self.gid[8:], self.lid)


def split_path(record: bytes) -> tuple[bytes, int, bytes]:
    """A path record's DGID, its DLID, and its template: all but that LID and the GID's GUID."""
    template = record[:16] + record[24:40] + record[42:64]
    return record[DGID_FIELD], int.from_bytes(record[DLID_FIELD], "big"), template


def join_path(template: bytes, guid: bytes, lid: int) -> bytes:
    return b"".join((template[:16], guid, template[16:32], lid.to_bytes(2, "big"), template[32:]))


class Routes:
    """The hit loops read the packed rows and the indexes directly; see `serve.shapes.Tables`."""

    def __init__(self, prefix: bytes, lmc: int, limit: int) -> None:
        self.prefix = prefix
        self._lmc = lmc
        self.rows = bytearray()
        self.clock_offset = 0.0  # added to the times in `rows`, which may be another process's
        self.templates = {b"": 0}
        self.template_list = [b""]
        self.guids = array("Q")  # sorted
        self.lids = array("H")  # of those GUIDs
        self.others: BoundedDict[Key, Route] = BoundedDict(limit)
        self.others_of: dict[bytes | int, dict[Key, Route]] = {}  # see `_indexes`

    def __len__(self) -> int:
        return len(self.guids) + len(self.others)

    def __iter__(self) -> Iterator[Route]:
        """The table may change meanwhile."""
        for lid in self.lids[:]:
            if route := self._row(lid):
                yield route
        yield from filter(None, map(self.others.get, self.others))

    def canonical(self, gid: bytes) -> bytes:
        """A link-local GID names the port with that GUID in our subnet."""
        return self.prefix + gid[8:] if gid[:8] == LINK_LOCAL else gid

    def base(self, lid: int) -> int:
        return lid >> self._lmc << self._lmc

    def by_gid(self, gid: bytes, parameters: PathParameters = PLAIN) -> Route | None:
        gid = self.canonical(gid)
        if parameters == PLAIN and (lid := self._lid_of(gid)):
            return self._row(lid)
        return self.others.get(Key.for_gid(gid, parameters)) if gid in self.others_of else None

    def by_lid(self, lid: int, parameters: PathParameters = PLAIN) -> Route | None:
        """Where virtual functions share the LID, only the SA knows which of them is meant."""
        if self.base(lid) not in self.others_of:
            return self._row(lid) if parameters == PLAIN else None
        if route := self.others.get(Key.for_lid(lid, parameters)):
            return route
        ports = [each for each in self.ports_at(lid) if each.lid == lid]
        route = self.by_gid(ports[0].gid, parameters) if len(ports) == 1 else None
        return route if route and route.lid == lid else None

    def ports_at(self, lid: int) -> list[Route]:
        """As `at_lid`, but only each port's plain row: it may have thousands of others."""
        base = self.base(lid)
        return [*filter(None, map(self._row, {lid, base})), *self._others(~base)]

    def to_port(self, gid: bytes) -> list[Route]:
        gid = self.canonical(gid)
        row = self._row(self._lid_of(gid))
        return [row, *self._others(gid)] if row else self._others(gid)

    def at_lid(self, lid: int) -> list[Route]:
        """The routes to the port that has this LID, but none to the subnets behind a router."""
        base = self.base(lid)
        return [*filter(None, map(self._row, {lid, base})), *self._others(base)]

    def put(self, route: Route, *, keep: bool = False) -> bool:
        """Store the route under its key. Returns whether that evicted another."""
        if self._is_plain(route) and self._guid_at(route.lid) == route.gid[8:]:
            if self._pack(route):
                return False
        else:
            keep |= bool(self.others) and route.key in self.others.used
        self.remove(route)
        if self._is_plain(route) and self._guid_at(route.lid) == _NO_GUID and self._pack(route):
            guid = int.from_bytes(route.gid[8:], "big")
            place = bisect.bisect(self.guids, guid)
            self.guids.insert(place, guid)
            self.lids.insert(place, route.lid)
            return False
        for index in self._indexes(route):
            self.others_of.setdefault(index, {})[route.key] = route
        return self._unindex(self.others.put(route.key, route, keep=keep))

    def keep(self, route: Route) -> bool:
        """Mark the route as used by a local client. Returns whether that evicted another."""
        return bool(self.others.unused) and self._unindex(self.others.keep(route.key))

    def remove(self, route: Route) -> None:
        """Remove the route with this one's key, whichever LID it has."""
        if route.parameters == PLAIN and not route.is_for_lid and (lid := self._lid_of(route.gid)):
            place = bisect.bisect_left(self.guids, int.from_bytes(route.gid[8:], "big"))
            del self.guids[place], self.lids[place]
            self.rows[lid * ROW.size : (lid + 1) * ROW.size] = bytes(ROW.size)
        elif self.others:
            self._unindex(self.others.pop(route.key))

    def fill(self, rows: bytearray, templates: list[bytes]) -> None:
        """Take packed rows whole, into an empty table. No GUID may have two."""
        self.rows, self.template_list, self.clock_offset = rows, templates, 0.0
        self.templates = {template: number for number, template in enumerate(templates)}
        guids = array("Q", b"".join(rows[at : at + 8] for at in range(0, len(rows), ROW.size)))
        if sys.byteorder == "little":
            guids.byteswap()
        lids = sorted(filter(guids.__getitem__, range(len(guids))), key=guids.__getitem__)
        self.guids, self.lids = array("Q", map(guids.__getitem__, lids)), array("H", lids)

    # The packed rows.

    def _is_plain(self, route: Route) -> bool:
        is_ours = route.gid[:8] == self.prefix and route.gid[8:] != _NO_GUID
        is_base = 0 < route.lid < FIRST_MULTICAST_LID and route.lid == self.base(route.lid)
        return is_ours and is_base and route.parameters == PLAIN and not route.is_for_lid

    def _lid_of(self, gid: bytes) -> int:
        guid = int.from_bytes(gid[8:], "big")
        place = bisect.bisect_left(self.guids, guid)
        is_there = place < len(self.guids) and self.guids[place] == guid
        return self.lids[place] if is_there and gid[:8] == self.prefix else 0

    def _guid_at(self, lid: int) -> bytes:
        return bytes(self.rows[lid * ROW.size : lid * ROW.size + 8]) or _NO_GUID

    def _row(self, lid: int) -> Route | None:
        if lid * ROW.size >= len(self.rows):
            return None
        guid, template, origin, state, sequence, heard, learnt, expires = ROW.unpack_from(
            self.rows, lid * ROW.size
        )
        if guid == _NO_GUID:
            return None
        return Route(
            self.prefix + guid,
            lid,
            self.template_list[template],
            ORIGINS[origin],
            _STATES[state],
            sequence,
            heard,
            learnt + self.clock_offset,
            expires + self.clock_offset,
        )

    def _pack(self, route: Route) -> bool:
        """False if there are too many templates, as when each path has its own flow label."""
        if route.template not in self.templates:
            if len(self.templates) >= _MOST_TEMPLATES:
                return False
            self.templates[route.template] = len(self.template_list)
            self.template_list.append(route.template)
        self.rows += bytes(max(0, (route.lid + 1) * ROW.size - len(self.rows)))
        ROW.pack_into(
            self.rows,
            route.lid * ROW.size,
            route.gid[8:],
            self.templates[route.template],
            ORIGINS.index(route.origin),
            route.state,
            route.sequence,
            route.heard,
            route.learnt - self.clock_offset,
            route.expires - self.clock_offset,
        )
        return True

    # The others.

    def _others(self, index: bytes | int) -> list[Route]:
        return list(self.others_of[index].values()) if index in self.others_of else []

    def _indexes(self, route: Route) -> tuple[bytes | int, ...]:
        """Its GID; its base LID unless that is a router's; and for a plain row, the complement."""
        if route.gid[:8] != self.prefix and not route.is_for_lid:
            return (route.gid,)
        base, is_plain = self.base(route.lid), route.parameters == PLAIN and not route.is_for_lid
        return (route.gid, base, ~base) if is_plain else (route.gid, base)

    def _unindex(self, route: Route | None) -> bool:
        if route is None:
            return False
        for index in self._indexes(route):
            del self.others_of[index][route.key]
            if not self.others_of[index]:
                del self.others_of[index]
        return True
