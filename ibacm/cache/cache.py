"""One endpoint's tables, and what each kind of news means for them."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import attrs

from libacm.addresses import NO_GID
from libacm.path import PATH_RECORD, PathRecord

from ..endpoint_info import EndpointInfo
from .addresses import Addresses, AddressRow
from .answers import CachedPath, Failure, Failures, Paths
from .bounded import BoundedDict
from .keys import FROM_GROUP, PLAIN, Key, PathParameters
from .routes import Route, Routes, split_path
from .sample import Sample
from .state import (
    ABSENT,
    AFTER_EVERY_EVENT,
    CONTRADICTED,
    NEVER,
    PAST,
    VALID,
    Event,
    Origin,
    Row,
    State,
    after,
    combined,
    lifetime,
    state_at,
)

_MOST_DENIALS = 4096  # they matter only to an older query, table or route file


class Found(NamedTuple):
    """The rows behind a request, whatever their state, and the state of the path as a whole."""

    address: AddressRow | None
    route: Route | None
    state: State


@attrs.define
class Load:
    """The last load of a file or a table."""

    rows: int
    time: float
    sequence: int
    is_trusted: bool = True
    version: str = ""  # of a file
    life: float = NEVER  # of its rows, in seconds


class Source(NamedTuple):
    kind: str  # "hosts file", "route file" or "table"
    rows: int
    trusted: bool
    age: float
    life: float


class Cache:
    def __init__(self, info: EndpointInfo) -> None:
        self._info = info
        self._context = info.context
        self.sequence = 0
        self.epoch = 0
        self._start_empty()

    def _start_empty(self) -> None:
        info, limit = self._info, self._context.limits.entries
        self.addresses = Addresses(limit, self._context.random.getrandbits(32))
        self.routes = Routes(info.state.gid.packed[:8], info.state.lmc, limit)
        self.paths = Paths(limit, info.counters)
        self.failures = Failures()
        self.denials: BoundedDict[bytes, int] = BoundedDict(_MOST_DENIALS)  # sequence numbers
        self.loopback: Route | None = None
        self.sample = Sample()
        self.route_file: Load | None = None
        self.table: Load | None = None

    def tick(self) -> int:
        """The next sequence number. Take one before a query, to compare it with later news."""
        self.sequence += 1
        return self.sequence

    # Reading.

    def state_of(self, row: Row | None, now: float) -> State:
        return state_at(row, now, self.epoch)

    def find(self, key: Key, now: float) -> Found:
        if key.is_port:
            route = self._route_for_port(key, now)
            return Found(None, route, self.state_of(route, now))
        address = self.addresses.get(key.destination)
        if address is None:
            return Found(None, None, ABSENT)
        route = self.loopback if address.origin is Origin.LOCAL else self.route_to(address.gid, now)
        state = combined(self.state_of(address, now), self.state_of(route, now))
        return Found(address, route, state)

    def route_to(self, gid: bytes, now: float) -> Route | None:
        """The route for a name, an IP address or a response. It may be the group's route."""
        route = self.routes.by_gid(gid)
        if self._context.options.route_prot != "acm":
            return route
        candidates = [self.routes.by_gid(gid, FROM_GROUP), route]
        if route and route.origin is not Origin.SA:
            candidates.reverse()
        return min(candidates, key=lambda each: self.state_of(each, now) or State.FAILED)

    def _route_for_port(self, key: Key, now: float) -> Route | None:
        parameters = key.parameters
        if parameters == PLAIN:
            return self.routes.by_lid(key.lid) if key.lid else self.routes.by_gid(key.gid)
        wanted = parameters._replace(dgid=NO_GID)
        route = self._exact_route(key, wanted)
        if (
            self.state_of(route, now) is ABSENT
            and parameters.sgid == NO_GID
            and not parameters.slid
        ):
            # The route file knows no classes, so its routes serve them all.
            plain = self._exact_route(key, PLAIN)
            if plain and plain.origin is Origin.PRELOADED and self.state_of(plain, now) is VALID:
                return plain
        return route

    def _exact_route(self, key: Key, parameters: PathParameters) -> Route | None:
        if key.gid:
            return self.routes.by_gid(key.gid, parameters)
        if key.parameters.dgid == NO_GID:
            return self.routes.by_lid(key.lid, parameters)
        gid = self.routes.canonical(key.parameters.dgid.packed)
        both = self.routes.by_gid(gid, parameters), self.routes.by_lid(key.lid, parameters)
        fitting = [each for each in both if each and (each.gid, each.lid) == (gid, key.lid)]
        return max(fitting, key=lambda each: each.sequence, default=None)

    def issue(self, key: Key, found: Found, *, keep: bool) -> CachedPath:
        """The path for a client, local if `keep`. `found` must have one."""
        address, route, state = found
        assert route
        if keep and (
            self.routes.keep(route) | bool(address and self.addresses.learnt.keep(key.destination))
        ):
            self.paths.revoke()
        expires = min(route.expires, address.expires if address else NEVER)
        self.sequence += self.paths.asked.get(key) is None  # `keys` has changed
        return self.paths.issue(key, route.path, expires if state is VALID else PAST, keep=keep)

    def failure(self, key: Key, now: float) -> Failure | None:
        """A remembered failure ends early on a port event, and on news of its destination."""
        failure = self.failures.get(key)
        if failure is None or now >= failure.expires or failure.sequence < self.epoch:
            return None
        gid = failure.gid or key.gid
        rows = [self.routes.by_gid(gid)] if gid else self.routes.ports_at(key.lid)
        return None if any(row and row.heard > failure.sequence for row in rows) else failure

    def keys(self) -> Iterator[Key]:
        """Each destination that has been loaded, heard of or asked for. Some may have gone."""
        yield from map(Key, self.addresses)
        for route in self.routes:
            if route.origin in (Origin.PRELOADED, Origin.TABLE):
                yield route.key
                if (there := self.routes.by_lid(route.lid)) and there.gid == route.gid:
                    yield Key.for_lid(route.lid)
        for key in dict.fromkeys(itertools.chain(self.paths.asked, list(self.failures))):
            if not self.is_listed(key):
                yield key

    def is_listed(self, key: Key) -> bool:
        """Whether `keys` has it even if nobody has asked for it."""
        if not key.is_port:
            return self.addresses.get(key.destination) is not None
        route = self._route_for_port(key, PAST) if key.parameters == PLAIN else None
        return route is not None and route.origin in (Origin.PRELOADED, Origin.TABLE)

    def sources(self, now: float) -> list[Source]:
        addresses = self.addresses
        lines, age = len(addresses.hosts) - len(addresses.flushed), now - addresses.loaded
        found = [Source("hosts file", lines, True, age, addresses.life)] * bool(lines)
        for kind, load in ("route file", self.route_file), ("table", self.table):
            if load:
                trusted = load.is_trusted and load.sequence > self.epoch
                found.append(Source(kind, load.rows, trusted, now - load.time, load.life))
        return found

    # Addresses.

    def learn_address(self, key: bytes, gid: bytes, qpn: int, origin: Origin, now: float) -> None:
        old, listed = self.addresses.get(key), self.addresses.listed(key)
        if old and old.origin is Origin.LOCAL:
            return
        sequence, expires = self.tick(), now + lifetime(self._context.options.addr_timeout)
        state = after(self.state_of(old, now), Event.ANSWER)
        row = AddressRow(gid, qpn, origin, state, sequence, now, expires, listed)
        if listed and self.routes.canonical(listed) == self.routes.canonical(gid):
            row.gid, row.origin, row.sequence = listed, Origin.PRELOADED, AFTER_EVERY_EVENT
        if old and old.gid == row.gid:
            row.learnt, row.qpn = old.learnt, qpn or old.qpn
        if self.addresses.put(key, row) or (old and old.gid != row.gid):
            self.paths.revoke()
        self.failures.pop(Key(key), None)

    def set_own_addresses(self, keys: list[bytes], path: bytes, now: float) -> None:
        """Add these addresses of ours, and set the loopback path for all of them."""
        gid, lid, template = split_path(path)
        times = AFTER_EVERY_EVENT, 0, now, NEVER
        self.loopback = Route(gid, lid, template, Origin.LOCAL, VALID, *times)
        for key in keys:
            row = AddressRow(gid, 0, Origin.LOCAL, VALID, AFTER_EVERY_EVENT, now, NEVER)
            self.addresses.put(key, row)
        self.changed()

    def forget_address(self, key: bytes) -> None:
        """Drop a learnt address, unless the hosts file gives it the same GID."""
        row = self.addresses.get(key)
        if row and row.origin is not Origin.PRELOADED:
            self.addresses.remove(key, with_line=row.origin is not Origin.LOCAL)
            self.changed()
        self.failures.pop(Key(key), None)

    # Routes.

    def locate(self, gid: bytes, lid: int) -> None:
        """Record that a datagram or the SA has shown this port to be at this LID."""
        routes, sequence = self.routes, self.tick()
        row = routes.by_gid(gid)
        if not row or row.state is CONTRADICTED or routes.base(row.lid) != routes.base(lid):
            gid = routes.canonical(gid)
            self._take_arrival(gid, lid)
            row = _location(gid, routes.base(lid))
        row.heard = sequence
        self.put(row)

    def _take_arrival(self, gid: bytes, lid: int) -> None:
        """The port's routes to other LIDs go, and other ports have probably left this one."""
        routes, here = self.routes, []
        for route in routes.to_port(gid):
            if routes.base(route.lid) == routes.base(lid):
                here.append(route)
            else:
                self.remove(route)
        if gid[:8] == routes.prefix and all(each.state is CONTRADICTED for each in here):
            # Virtual functions share a LID, which shows when a displaced port is there again.
            is_back = any(each.sequence > self.epoch for each in here)
            for other in routes.at_lid(lid):
                if other.gid != gid:
                    self.apply(other, Event.DOUBT if is_back else Event.CONTRADICTION)

    def learn_route(self, key: Key, record: bytes, asked: int, now: float, life: float) -> bool:
        """Take the SA's answer for a LID or a GID. False if later news has overtaken it."""
        gid, lid, template = split_path(record)
        gid = self.routes.canonical(key.gid or gid)
        if self.is_overtaken(gid, lid, asked, by_lid=bool(key.lid)):
            return False
        parameters = key.parameters._replace(dgid=NO_GID)
        old = self.routes.by_gid(gid, parameters)
        if old and old.origin is Origin.TABLE:
            self.sample.record(gid, not self.differs(old, record))
        self.locate(gid, lid)
        state, sequence = after(self.state_of(old, now), Event.ANSWER), self.sequence
        times = sequence, sequence, now, now + life
        route = Route(gid, lid, template, Origin.SA, state, *times, parameters)
        if key.gid or lid == self.routes.base(lid):
            self.put(route, replacing=old)
        if key.lid and self.state_of(self._exact_route(key, parameters), now) is not VALID:
            self.put(attrs.evolve(route, is_for_lid=True))
        return True

    def learn_group_route(self, record: bytes, now: float) -> None:
        gid, lid, template = split_path(record)
        old, sequence = self.routes.by_gid(gid, FROM_GROUP), self.tick()
        state = after(self.state_of(old, now), Event.ANSWER)
        times = sequence, sequence, now, now + lifetime(self._context.options.route_timeout)
        route = Route(gid, lid, template, Origin.GROUP, state, *times, FROM_GROUP)
        self.put(route, replacing=old)

    def deny(self, key: Key, *, is_check: bool = True) -> None:
        """The SA has no path for this LID or GID. With parameters, that says nothing of others."""
        if key.parameters == PLAIN:
            routes = self.routes.to_port(key.gid) if key.gid else self.routes.at_lid(key.lid)
            self.denials.put(key.destination, self.tick())
        else:
            route = self._exact_route(key, key.parameters._replace(dgid=NO_GID))
            routes = [route] if route and key.parameters.dgid == NO_GID else []
        for route in routes:
            if route.origin is Origin.TABLE and is_check:
                self.sample.record(route.gid, False)
            self.remove(route)

    def verify(self, key: Key, query: PathRecord, record: bytes | None, asked: int) -> None:
        """Compare the routes that a client's own query describes with the SA's answer or denial."""
        wanted = key.parameters._replace(dgid=NO_GID)
        for route in self.routes.to_port(key.gid) if key.gid else self.routes.at_lid(key.lid):
            # As in `deny`, a port that has no plain path has no other.
            is_denied = not record and (wanted == PLAIN or route.origin is Origin.GROUP)
            is_meant = is_denied or route.parameters == wanted
            if is_meant and route.template and route.sequence < asked and _fits(route, query):
                is_wrong = record is None or self.differs(route, record)
                if is_wrong and route.origin is Origin.TABLE:
                    self.sample.record(route.gid, False)
                if is_wrong:
                    self.apply(route, Event.CONTRADICTION)
                if record is None:
                    self.denials.put(Key.for_gid(route.gid).destination, self.tick())

    def is_overtaken(self, gid: bytes, lid: int, asked: int, *, by_lid: bool) -> bool:
        """Whether news since `asked` disagrees that this port is at this LID."""
        routes = self.routes
        if self.denials:
            keys = Key.for_gid(routes.canonical(gid)), Key.for_lid(lid)
            if any((self.denials.get(key.destination) or 0) > asked for key in keys):
                return True
        row = routes.by_gid(gid)
        if row and row.heard > asked and routes.base(row.lid) != routes.base(lid):
            return True
        rivals = routes.ports_at(lid) if by_lid else ()
        return any(each.heard > asked and each.gid[8:] != gid[8:] for each in rivals)

    def differs(self, route: Route, record: bytes) -> bool:
        """Whether the LID, SL, MTU or rate differs. A route file gives no other field."""
        if route.path == record:
            return False
        ours, theirs = PATH_RECORD.decode(route.path), PATH_RECORD.decode(record)
        return any(getattr(ours, each) != getattr(theirs, each) for each in _ESSENTIAL)

    def put(self, route: Route, *, replacing: Route | None = None) -> None:
        if self.routes.put(route):
            self.paths.revoke()
        if replacing and replacing.template and replacing.path != route.path:
            self.paths.revoke()
            if route.origin is not Origin.PRELOADED and self.differs(replacing, route.path):
                self._note_wrong(replacing)

    def apply(self, route: Route, event: Event) -> None:
        route.state = after(route.state, event)
        if event is Event.CONTRADICTION:
            route.sequence = self.tick()
            self._note_wrong(route)
        self.put(route)
        if route.template:
            self.changed()

    def remove(self, route: Route, *, was_wrong: bool = True) -> None:
        self.routes.remove(route)
        if route.template:
            self.changed()
        if was_wrong:
            self._note_wrong(route)

    def _note_wrong(self, route: Route) -> None:
        if route.origin is Origin.PRELOADED and self.route_file:
            self.route_file.is_trusted = False

    # The rest.

    def fail(self, key: Key, status: int, gid: bytes, now: float) -> None:
        if seconds := self._context.options.negative_timeout:
            failure = Failure(status, self.tick(), now + seconds, gid)
            self.failures.add(key, failure, now, self._context.limits.lookups)

    def port_event(self) -> None:
        self.epoch = self.tick()
        self.sample = Sample(has_failed=self.sample.has_failed)
        self.paths.revoke()

    def flush(self, key: Key, now: float) -> None:
        """Drop a destination and its route, since either may be the wrong one."""
        address, route, _ = self.find(key, now)
        self.addresses.remove(key.destination, with_line=True)
        self.failures.pop(key, None)
        self.paths.asked.pop(key)
        for each in self.routes.to_port(address.gid) if address else filter(None, [route]):
            if each.template and (not address or each.parameters in (PLAIN, FROM_GROUP)):
                self.routes.remove(each)
                if self.routes.to_port(each.gid) and not self.routes.by_gid(each.gid):
                    # The port's other routes are found by LID through its plain row.
                    self.put(_location(each.gid, self.routes.base(each.lid)))
        self.changed()

    def clear(self) -> None:
        """Free the tables now: a closed endpoint may wait long for the garbage collector."""
        self.changed()
        self._start_empty()

    def changed(self) -> None:
        """Revoke the issued paths, after a change to a row that may have been served."""
        self.tick()
        self.paths.revoke()


_ESSENTIAL = "dlid", "sl", "mtu", "rate"
_UNSET = PathRecord()


def _location(gid: bytes, lid: int) -> Route:
    return Route(gid, lid, b"", Origin.OVERHEARD, ABSENT, 0, 0, 0, NEVER)


def _fits(route: Route, query: PathRecord) -> bool:
    """Whether the route has every field that the query asks for."""
    path = PATH_RECORD.decode(route.path)
    asked = attrs.asdict(query, filter=lambda field, value: value != getattr(_UNSET, field.name))
    if "pkey" in asked and not (query.pkey ^ path.pkey) & 0x7FFF:
        del asked["pkey"]
    return all(getattr(path, name) == value for name, value in asked.items())
