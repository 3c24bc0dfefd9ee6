"""An endpoint's path queries. All who need one route share one query, which fills the cache."""

from __future__ import annotations

from collections.abc import Callable

import trio

from libacm.addresses import NO_GID, Gid
from libacm.path import PathRecord
from libacm.wire import Status

from ..base.retry import Outcome
from ..base.waiting import start
from ..cache.cache import Cache
from ..cache.keys import Key
from ..cache.policy import Decision
from ..cache.routes import split_path
from ..endpoint_info import EndpointInfo
from ..sa.client import SaQuery, is_denial


class RouteQueries:
    def __init__(
        self, info: EndpointInfo, cache: Cache, on_answer: Callable[[bytes, int], None]
    ) -> None:
        """`on_answer` is told of each GID and LID that the SA has named."""
        self._info = info
        self._cache = cache
        self._on_answer = on_answer
        self._shared: dict[Key, SaQuery] = {}
        self._unshared: set[SaQuery] = set()

    def ask(self, key: Key, *, by_name: bool, can_wait: bool) -> tuple[SaQuery, bool]:
        """Ask for the route to a LID or a GID. Returns the query, and whether it is a new one.

        The cache has the answer before any caller resumes.
        """
        info = self._info
        if key.gid:
            key = Key.for_gid(self._cache.routes.canonical(key.gid), key.parameters)
        if query := self._shared.get(key):
            if not can_wait:
                info.sa.promote(query)
            return query, False
        wanted = self.wanted_path(key, by_name=by_name)
        query = self._shared[key] = info.sa.query_path(wanted, info.counters, can_wait=can_wait)
        start(self._store(key, query))
        return query, True

    async def ask_without_caching(self, path: PathRecord, *, can_wait: bool) -> Outcome:
        query = self._info.sa.query_path(path, self._info.counters, can_wait=can_wait)
        self._unshared.add(query)
        outcome = await query
        self._unshared.remove(query)
        return outcome

    async def path_to_peer(self, gid: Gid) -> bytes:
        """The path for a response. It is empty if there is none, and the peer will ask again."""
        cache = self._cache
        for may_ask in True, False:
            now = trio.current_time()
            route = cache.route_to(gid.packed, now)
            # The peer's request has just shown its LID, which is check enough for one datagram.
            if route and cache.decide_row(route, now) <= Decision.CHECK_THEN_STALE:
                return route.path
            if may_ask:
                await self.ask(Key.for_gid(gid.packed), by_name=True, can_wait=False)[0]
        return b""

    def take_error(self, key: Key, outcome: Outcome) -> None:
        if is_denial(outcome):
            self._cache.deny(key)
        elif outcome.is_answer and outcome.status:
            self._cache.refuse(key, trio.current_time())

    def locate(self, record: bytes, asked: int) -> None:
        """Take only the port's LID from an answer of the SA. `record` is empty after an error."""
        gid, lid, _ = split_path(record)
        if record and not self._cache.is_overtaken(gid, lid, asked):
            self._cache.locate(gid, lid)
            self._on_answer(gid, lid)

    def end_needless(self, keys: list[Key] | None = None) -> None:
        """End those of these queries, or of all, whose route has come in some other way."""
        cache, now = self._cache, trio.current_time()
        for key in list(self._shared) if keys is None else keys:
            query = self._shared.get(key)
            if query and cache.is_confirmed(cache.find(key, now).route, now):
                self._info.sa.finish(query, Outcome(Status.SUCCESS))

    def close(self, outcome: Outcome) -> None:
        for query in [*self._shared.values(), *self._unshared]:
            self._info.sa.finish(query, outcome)

    def wanted_path(self, key: Key, *, by_name: bool = False) -> PathRecord:
        """It always names our port and partition, or OpenSM picks its own."""
        port, parameters = self._info.state, key.parameters
        return PathRecord(
            service_id=parameters.service_id,
            dgid=Gid(key.gid) if key.gid else parameters.dgid,
            sgid=port.gid if parameters.sgid == NO_GID else parameters.sgid,
            dlid=key.lid,
            slid=0 if by_name else parameters.slid or port.lid,  # as C asks
            traffic_class=parameters.traffic_class,
            pkey=self._info.pkey,
            qos_class=parameters.qos_class,
        )

    async def _store(self, key: Key, query: SaQuery) -> None:
        cache, asked = self._cache, self._cache.tick()
        outcome = await query
        del self._shared[key]
        self.take_error(key, outcome)
        if outcome.record and cache.learn_route(key, outcome.record, asked, trio.current_time()):
            gid, lid, _ = split_path(outcome.record)
            self._on_answer(gid, lid)
            if self._shared:
                self.end_needless([Key.for_gid(gid), Key.for_lid(lid)])
