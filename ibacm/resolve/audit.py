"""Compares cached routes with the SA's, to find the changes that raise no event.

A new QoS policy or a new routing changes paths and tells nobody. So now and then a route that is
in use is asked for again. `acme -v` and the doctor do the same with a query of their own.
"""

from __future__ import annotations

import enum
from collections.abc import Callable

import attrs
import trio

from libacm.addresses import NO_GID, Gid
from libacm.path import PATH_RECORD, PathRecord
from libacm.wire import Status

from ..base.counters import Audits, Count
from ..base.limits import Quota
from ..base.waiting import start
from ..cache.cache import Cache, differences
from ..cache.keys import Key
from ..cache.routes import Route, split_path
from ..cache.state import Origin
from ..endpoint_info import EndpointInfo
from ..sa.client import is_denial
from .requests import Answer, Reply
from .route_queries import RouteQueries

_NOT_FROM_THE_SA = Origin.LOCAL, Origin.GROUP
# While an audit is due, hits take the slow path. A route that cannot be audited puts it off.
_POSTPONEMENT = 1.0
_FIELD_NAMES = {"dlid": "LID", "sl": "SL", "mtu": "MTU code", "rate": "rate code"}


class Finding(enum.Enum):
    UNKNOWN = enum.auto()  # the SA has not said, or the route is not the SA's
    AGREES = enum.auto()
    PEER_CHANGED = enum.auto()  # that one port has another LID, or has left the fabric
    MISMATCH = enum.auto()  # other routes have probably changed too


class Auditor:
    def __init__(
        self,
        info: EndpointInfo,
        cache: Cache,
        queries: RouteQueries,
        counts: Audits,
        on_mismatch: Callable[[], None],
    ) -> None:
        self._info = info
        self._cache = cache
        self._queries = queries
        self.counts = counts
        self._on_mismatch = on_mismatch
        self._last_moved = b""  # the GID of the last audit, if that found it at another LID

    def can_audit(self, route: Route) -> bool:
        return route.origin not in _NOT_FROM_THE_SA

    def note_use(self, route: Route, now: float) -> None:
        """The route has been served from the cache. Audit it in the background if that is due."""
        cache = self._cache
        if now < cache.hit_terms.until:
            return
        if not self.can_audit(route):
            cache.audited = now + _POSTPONEMENT - cache.settings.audit_interval
            return

        async def audit() -> None:
            await self.audit(route)

        cache.audited = now
        start(audit())

    async def audit(self, route: Route) -> Finding:
        """Ask the SA about this route now. It awaits only futures, so run it with `start`."""
        return await self._audit(route, self._cache.is_confirmed(route, trio.current_time()))

    def verify(self, key: Key, path: PathRecord, quota: Quota, reply: Reply) -> None:
        """A client's own query is not answered from the cache, but may show it to be wrong."""
        if quota.take():
            start(self._verify(key, path, quota, reply))
        else:
            self._info.counters.own[Count.ERROR] += 1
            reply(Answer(Status.ENOMEM))

    async def _verify(self, key: Key, path: PathRecord, quota: Quota, reply: Reply) -> None:
        info, cache, asked = self._info, self._cache, self._cache.tick()
        if path.sgid == NO_GID and not path.slid:
            path = attrs.evolve(path, sgid=info.state.gid, slid=info.state.lid)
        path = attrs.evolve(path, pkey=path.pkey or info.pkey)
        can_wait = quota is info.context.remote_lookups
        outcome = await self._queries.ask_without_caching(path, can_wait=can_wait)
        record, now = outcome.record[: PATH_RECORD.size], trio.current_time()
        if outcome.is_answer and (path.dlid or path.dgid != NO_GID):
            wrong = cache.disproved_by(key, path, record, asked)
            surprise = next((each for each in wrong if cache.is_confirmed(each, now)), None)
            for route in wrong:
                cache.contradict(route)
                if is_denial(outcome):
                    cache.denials.put(Key.for_gid(route.gid).destination, cache.tick())
            self._queries.locate(record, asked)
            if surprise:
                # The query named the whole path, so its error does not say what has changed.
                await self._audit(surprise, was_confirmed=True)
        quota.release()
        # As in C, such a failure is the endpoint's error, but not the daemon's.
        info.counters.own[Count.ERROR] += bool(outcome.status)
        reply(Answer(outcome.status, record, queries=1))

    async def _audit(self, route: Route, was_confirmed: bool) -> Finding:
        if not self.can_audit(route):
            return Finding.UNKNOWN
        cache, key, cached = self._cache, route.key, route.path
        epoch, asked = cache.trust.route_epoch, cache.tick()
        query = self._queries.wanted_path(key)
        outcome = await self._queries.ask_without_caching(query, can_wait=True)
        self._queries.take_error(key, outcome)
        record = outcome.record[: PATH_RECORD.size]
        if not (record or is_denial(outcome)):
            return Finding.UNKNOWN
        finding = self._classify(route, record)
        row = cache.find(key, trio.current_time()).route
        if finding is not Finding.AGREES and row and row.template and row.path == cached:
            cache.contradict(row)
        self._queries.locate(record, asked)
        self.counts.audits += 1
        self.counts.changed_peers += finding is Finding.PEER_CHANGED
        self.counts.mismatches += finding is Finding.MISMATCH
        if finding is Finding.MISMATCH:
            self.counts.last_mismatch = self._info.context.wall_time()
            # A route that was in doubt already has failed the sample, and is no news.
            if was_confirmed and epoch == cache.trust.route_epoch:
                self._report(route, record)
                self._on_mismatch()
        return finding

    def _classify(self, route: Route, record: bytes) -> Finding:
        """`record` is empty if the SA has no path."""
        earlier, self._last_moved = self._last_moved, b""
        if not record or split_path(record)[0][8:] != route.gid[8:]:
            return Finding.PEER_CHANGED
        changed = differences(route.path, record)
        if "dlid" in changed:
            # Two ports in a row with new LIDs: the SM has probably handed out all LIDs anew.
            self._last_moved = route.gid
            is_alone = earlier in (b"", route.gid)
            return Finding.PEER_CHANGED if is_alone else Finding.MISMATCH
        return Finding.MISMATCH if changed else Finding.AGREES

    def _report(self, route: Route, record: bytes) -> None:
        ours, theirs = PATH_RECORD.decode(route.path), PATH_RECORD.decode(record)
        changes = ", ".join(
            f"{_FIELD_NAMES[name]} {getattr(theirs, name)} (cached: {getattr(ours, name)})"
            for name in differences(route.path, record)
        )
        self._info.context.report(
            f"{self._info}: the SA's path to {Gid(route.gid)} has {changes}, so the SM's"
            " configuration has probably changed; routes are now checked on their next use"
        )
