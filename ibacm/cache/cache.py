"""One endpoint's tables, and what each kind of news means for them."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import attrs

from libacm.addresses import NO_GID
from libacm.path import PATH_RECORD, PathRecord

from ..base.limits import Limits
from ..fabric.interface import PortState
from .addresses import Addresses, AddressRow, Refuted
from .bounded import BoundedDict
from .failures import Failure, Failures
from .keys import FROM_GROUP, PLAIN, Key, PathParameters
from .policy import Caller, Decision, Facts, Failed, Trust, decide
from .routes import Route, Routes, split_path
from .settings import Settings
from .state import ABSENT, AFTER_EVERY_EVENT, CONTRADICTED, NEVER, PAST, SUSPECT, VALID, Origin
from .trust import Sources
from .uses import Uses

_MOST_DENIALS = 4096  # they matter only to an older query, table or route file


class Rows(NamedTuple):
    """The rows behind a request, whatever their state. A LID or a GID has no address row."""

    address: AddressRow | None
    route: Route | None


@attrs.define
class Load:
    """The last load of the route file or of a table."""

    rows: int
    time: float
    sequence: int
    is_trusted: bool = True  # False if the file was out of date, or one of its rows was wrong
    version: str = ""  # of a file
    life: float = NEVER  # of its rows, in seconds


class HitTerms(NamedTuple):
    """`decide`, for the hit loop.

    Before `until`, a row that is VALID and unexpired is served to any caller if its sequence number
    is at least the one for its table. All else is for the lookups.
    """

    least_address: int
    least_route: int
    until: float  # when an audit is due


class Cache:
    def __init__(
        self, port: PortState, settings: Settings, limits: Limits, salt: int, refuted: Refuted
    ) -> None:
        """`salt` and `refuted` are for `Addresses`."""
        self.settings = settings
        self._port, self._limits, self._salt, self._refuted = port, limits, salt, refuted
        self.sequence = 0
        self.audited = 0.0  # the time of the endpoint's start, last table or last audit
        self.clear()

    def clear(self) -> None:
        """Free the tables now: a closed endpoint may wait long for the garbage collector."""
        limit = self._limits.entries
        self.addresses = Addresses(limit, self._salt, self._refuted)
        self.routes = Routes(self._port.gid.packed[:8], self._port.lmc, limit)
        self.trust = Sources()
        self.uses = Uses(limit)
        self.failures = Failures()
        self.denials: BoundedDict[bytes, int] = BoundedDict(_MOST_DENIALS)  # sequence numbers
        self.loopback: Route | None = None
        self.route_file: Load | None = None
        self.table: Load | None = None
        self.follow_up = NEVER  # when to fetch a table again that has grown

    def tick(self) -> int:
        """The next sequence number. Take one before a query, and after a change to an entry."""
        self.sequence += 1
        return self.sequence

    # What may be served.

    def decide_row(
        self,
        row: AddressRow | Route | None,
        now: float,
        caller: Caller = Caller.CLIENT,
        failed: Failed = Failed.NO,
    ) -> Decision:
        """Gather the facts about one row for `decide`."""
        if row is None or now >= row.expires:
            state, origin, trust = ABSENT, None, Trust.DOUBTED
        elif isinstance(row, Route):
            state, origin = row.state, row.origin
            trust = self.trust.of_route(origin, row.sequence)
        else:
            state, origin, trust = row.state, row.origin, self.trust.of_address(row.sequence)
        return decide(Facts(state, origin, trust, failed, caller, self.settings.serve_stale))

    def decide_path(
        self, rows: Rows, now: float, caller: Caller, failed: Failed = Failed.NO
    ) -> Decision:
        address, route = rows
        decision = self.decide_row(route, now, caller, failed)
        return max(decision, self.decide_row(address, now, caller, failed)) if address else decision

    def decide_load(self, load: Load, origin: Origin, now: float) -> Decision:
        """For a client, and for the rows of a file or a table in general."""
        state = ABSENT if now >= load.time + load.life else VALID if load.is_trusted else SUSPECT
        trust = self.trust.of_route(origin, load.sequence)
        return decide(
            Facts(state, origin, trust, Failed.NO, Caller.CLIENT, self.settings.serve_stale)
        )

    def is_confirmed(self, row: AddressRow | Route | None, now: float) -> bool:
        return self.decide_row(row, now) is Decision.SERVE

    def is_unconfirmed(self, row: AddressRow | Route | None, now: float) -> bool:
        """True if the row is probably right, but needs a check."""
        return is_plausible(row, now) and not self.is_confirmed(row, now)

    @property
    def hit_terms(self) -> HitTerms:
        until = self.audited + self.settings.audit_interval
        return HitTerms(self.trust.address_epoch, self.trust.route_epoch, until)

    # Reading.

    def find(self, key: Key, now: float) -> Rows:
        if key.is_port:
            return Rows(None, self._route_for_port(key, now))
        address = self.addresses.get(key.destination)
        if address is None:
            return Rows(None, None)
        is_ours = address.origin is Origin.LOCAL
        return Rows(address, self.loopback if is_ours else self.route_to(address.gid, now))

    def route_to(self, gid: bytes, now: float) -> Route | None:
        """The route for a name, an IP address or a response. It may be the group's route."""
        route = self.routes.by_gid(gid)
        if not self.settings.has_group_routes:
            return route
        candidates = [self.routes.by_gid(gid, FROM_GROUP), route]
        if route and route.origin is not Origin.SA:
            candidates.reverse()
        return min(
            candidates, key=lambda each: (self.decide_row(each, now), not is_plausible(each, now))
        )

    def _route_for_port(self, key: Key, now: float) -> Route | None:
        parameters = key.parameters
        if parameters == PLAIN:
            return self.routes.by_lid(key.lid) if key.lid else self.routes.by_gid(key.gid)
        wanted = parameters._replace(dgid=NO_GID)
        route = self._exact_route(key, wanted)
        is_missing = route is None or now >= route.expires
        if is_missing and parameters.sgid == NO_GID and not parameters.slid:
            # The route file knows no classes, so its routes serve them all.
            plain = self._exact_route(key, PLAIN)
            if plain and plain.origin is Origin.PRELOADED and self.is_confirmed(plain, now):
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

    def note_use(self, key: Key, rows: Rows, hits: int, *, is_local: bool) -> None:
        """Count the entry's hits. What local clients use is evicted only by what they use."""
        if is_local and rows.route:
            self.routes.keep(rows.route)
            self.addresses.learnt.keep(key.destination)
        self.sequence += self.uses.count(key, hits, keep=is_local)  # if new, `keys` has changed

    def failure(self, key: Key, now: float) -> Failure | None:
        """A remembered failure ends early on a port event, and on news of its destination."""
        failure = self.failures.get(key)
        if failure is None or now >= failure.expires or failure.sequence < self.trust.route_epoch:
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
        for key in dict.fromkeys(itertools.chain(self.uses, list(self.failures))):
            if not self.is_listed(key):
                yield key

    def is_listed(self, key: Key) -> bool:
        """Whether `keys` has it even if nobody has asked for it."""
        if not key.is_port:
            return self.addresses.get(key.destination) is not None
        route = self._route_for_port(key, PAST) if key.parameters == PLAIN else None
        return route is not None and route.origin in (Origin.PRELOADED, Origin.TABLE)

    # Addresses.

    def learn_address(self, key: bytes, gid: bytes, qpn: int, origin: Origin, now: float) -> None:
        old, listed = self.addresses.get(key), self.addresses.listed(key)
        if old and old.origin is Origin.LOCAL:
            return
        times = self.tick(), now, now + self.settings.address_life
        row = AddressRow(gid, qpn, origin, VALID, *times, listed)
        if listed and self.routes.canonical(listed) == self.routes.canonical(gid):
            row.gid, row.origin, row.sequence = listed, Origin.PRELOADED, AFTER_EVERY_EVENT
        if old and old.gid == row.gid:
            row.learnt, row.qpn = old.learnt, qpn or old.qpn
        self.addresses.put(key, row)
        self.failures.pop(Key(key), None)

    def set_own_addresses(self, keys: list[bytes], path: bytes, now: float) -> None:
        """Add these addresses of ours, and set the loopback path for all of them."""
        gid, lid, template = split_path(path)
        times = AFTER_EVERY_EVENT, 0, now, NEVER
        self.loopback = Route(gid, lid, template, Origin.LOCAL, VALID, *times)
        for key in keys:
            row = AddressRow(gid, 0, Origin.LOCAL, VALID, AFTER_EVERY_EVENT, now, NEVER)
            self.addresses.put(key, row)
        self.tick()

    def forget_address(self, key: bytes) -> None:
        """Drop a learnt address, unless the hosts file gives it the same GID."""
        row = self.addresses.get(key)
        if row and row.origin is not Origin.PRELOADED:
            self.addresses.remove(key)
            self.tick()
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
            is_back = any(each.sequence > self.trust.route_epoch for each in here)
            for other in routes.at_lid(lid):
                if other.gid != gid:
                    (self.doubt if is_back else self.contradict)(other)

    def learn_route(self, key: Key, record: bytes, asked: int, now: float) -> bool:
        """Take the SA's answer for a LID or a GID. False if later news has overtaken it."""
        gid, lid, template = split_path(record)
        gid = self.routes.canonical(key.gid or gid)
        if self.is_overtaken(gid, lid, asked, by_lid=bool(key.lid)):
            return False
        parameters = key.parameters._replace(dgid=NO_GID)
        old = self.routes.by_gid(gid, parameters)
        self.locate(gid, lid)
        # A port event ends the queries that are under way, but doubt in the routes does not.
        is_current = asked > self.trust.routes_doubted
        ends = now + self.settings.life_of_route(Origin.SA)
        times = self.sequence if is_current else asked, self.sequence, now, ends
        route = Route(gid, lid, template, Origin.SA, VALID, *times, parameters)
        if key.gid or lid == self.routes.base(lid):
            self.put(route, replacing=old)
            if old and is_current and self.trust.can_sample(old.origin, old.sequence):
                self.trust.note_agreement(gid)  # a difference would have failed the sample
        if key.lid and not self.is_confirmed(self._exact_route(key, parameters), now):
            self.put(attrs.evolve(route, is_for_lid=True))
        return True

    def learn_group_route(self, record: bytes, now: float) -> None:
        gid, lid, template = split_path(record)
        old, sequence = self.routes.by_gid(gid, FROM_GROUP), self.tick()
        times = sequence, sequence, now, now + self.settings.life_of_route(Origin.GROUP)
        route = Route(gid, lid, template, Origin.GROUP, VALID, *times, FROM_GROUP)
        self.put(route, replacing=old)

    def deny(self, key: Key, *, was_wrong: bool = True) -> None:
        """The SA has no path for this LID or GID. With parameters, that says nothing of others."""
        if key.parameters == PLAIN:
            self.denials.put(key.destination, self.tick())
        for route in self._asked_for(key):
            self.remove(route, was_wrong=was_wrong)

    def refuse(self, key: Key, now: float) -> None:
        """The SA has answered with another error, so what it was to confirm is no longer served."""
        for route in self._asked_for(key):
            if self.is_unconfirmed(route, now):
                self.contradict(route)

    def _asked_for(self, key: Key) -> list[Route]:
        if key.parameters == PLAIN:
            return self._routes_at(key)
        route = self._exact_route(key, key.parameters._replace(dgid=NO_GID))
        return [route] if route else []

    def _routes_at(self, key: Key) -> list[Route]:
        return self.routes.to_port(key.gid) if key.gid else self.routes.at_lid(key.lid)

    def disproved_by(self, key: Key, query: PathRecord, record: bytes, asked: int) -> list[Route]:
        """The routes that a client's own query describes, and that the SA has not confirmed.

        `record` is the SA's answer, and is empty if that was an error.
        """
        wanted = key.parameters._replace(dgid=NO_GID)
        return [
            route
            for route in self._routes_at(key)
            # As in `deny`, a port that has no plain path has no other.
            if route.parameters == wanted
            or (not record and (wanted == PLAIN or route.origin is Origin.GROUP))
            if route.template and route.sequence < asked and _fits(route, query)
            if not record or differences(route.path, record)
        ]

    def was_denied(self, gid: bytes, lid: int, asked: int) -> bool:
        """Whether the SA has had no path to this port or this LID since `asked`."""
        if not self.denials:
            return False
        keys = Key.for_gid(self.routes.canonical(gid)), Key.for_lid(lid)
        return any((self.denials.get(key.destination) or 0) > asked for key in keys)

    def is_overtaken(self, gid: bytes, lid: int, asked: int, *, by_lid: bool = True) -> bool:
        """Whether news since `asked` disagrees that this port is at this LID."""
        routes = self.routes
        if self.was_denied(gid, lid, asked):
            return True
        row = routes.by_gid(gid)
        if row and row.heard > asked and routes.base(row.lid) != routes.base(lid):
            return True
        rivals = routes.ports_at(lid) if by_lid else ()
        return any(each.heard > asked and each.gid[8:] != gid[8:] for each in rivals)

    def put(self, route: Route, *, replacing: Route | None = None) -> None:
        self.routes.put(route)
        is_news = replacing and replacing.template and route.origin is not Origin.PRELOADED
        if replacing and is_news and differences(replacing.path, route.path):
            self._note_wrong(replacing)
            # A table renews only plain routes, but a new QoS policy may have changed them all.
            for other in self.routes.to_port(route.gid):
                if other.sequence < route.sequence and other.origin is not Origin.GROUP:
                    self.doubt(other)

    def doubt(self, route: Route) -> None:
        if route.state is VALID:
            route.state = SUSPECT
            self.routes.put(route)
            self.tick()
            self.trust.note_wrong_route()

    def contradict(self, route: Route) -> None:
        route.state, route.sequence = CONTRADICTED, self.tick()
        self.routes.put(route)
        self._note_wrong(route)

    def remove(self, route: Route, *, was_wrong: bool = True) -> None:
        self.routes.remove(route)
        self.tick()
        if was_wrong:
            self._note_wrong(route)

    def _note_wrong(self, route: Route) -> None:
        """All evidence against a route ends here, wherever it comes from."""
        if route.template:
            self.trust.note_wrong_route()
        if route.origin is Origin.PRELOADED and self.route_file:
            self.route_file.is_trusted = False

    # The rest.

    def fail(self, key: Key, status: int, kind: Failed, gid: bytes, now: float) -> None:
        if seconds := self.settings.failure_life:
            failure = Failure(status, kind, self.tick(), now + seconds, gid)
            self.failures.add(key, failure, now, self._limits.lookups)

    def flush(self, key: Key, now: float) -> None:
        """Drop a destination and its route, since either may be the wrong one."""
        address, route = self.find(key, now)
        self.addresses.flush(key.destination)
        self.failures.pop(key, None)
        self.uses.pop(key)
        for each in self.routes.to_port(address.gid) if address else filter(None, [route]):
            if each.template and (not address or each.parameters in (PLAIN, FROM_GROUP)):
                self.routes.remove(each)
                if self.routes.to_port(each.gid) and not self.routes.by_gid(each.gid):
                    # The port's other routes are found by LID through its plain row.
                    self.put(_location(each.gid, self.routes.base(each.lid)))
        self.tick()


_ESSENTIAL = "dlid", "sl", "mtu", "rate"
_UNSET = PathRecord()


def is_plausible(row: AddressRow | Route | None, now: float) -> bool:
    """True unless the row is missing, expired or contradicted."""
    return row is not None and now < row.expires and row.state in (VALID, SUSPECT)


def differences(ours: bytes, theirs: bytes) -> list[str]:
    """Which of the DLID, SL, MTU and rate differ in two records. A route file gives no more."""
    if ours == theirs:
        return []
    one, other = PATH_RECORD.decode(ours), PATH_RECORD.decode(theirs)
    return [name for name in _ESSENTIAL if getattr(one, name) != getattr(other, name)]


def _location(gid: bytes, lid: int) -> Route:
    return Route(gid, lid, b"", Origin.OVERHEARD, ABSENT, 0, 0, 0, NEVER)


def _fits(route: Route, query: PathRecord) -> bool:
    """Whether the route has every field that the query asks for."""
    path = PATH_RECORD.decode(route.path)
    asked = attrs.asdict(query, filter=lambda field, value: value != getattr(_UNSET, field.name))
    if "pkey" in asked and not (query.pkey ^ path.pkey) & 0x7FFF:
        del asked["pkey"]
    return all(getattr(path, name) == value for name, value in asked.items())
