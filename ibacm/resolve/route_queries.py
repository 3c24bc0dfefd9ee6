"""An endpoint's path queries. All who need one route share one query, which fills the cache."""

from __future__ import annotations

from collections.abc import Callable

import attrs
import trio

from libacm.addresses import NO_GID, Gid
from libacm.path import PATH_RECORD, PathRecord
from libacm.wire import Status

from ..base.counters import Count
from ..base.limits import Quota
from ..base.retry import Outcome
from ..base.waiting import start
from ..cache.cache import Cache
from ..cache.keys import Key
from ..cache.routes import split_path
from ..cache.state import VALID, lifetime, may_serve
from ..endpoint_info import EndpointInfo
from ..sa.client import SaQuery, is_denial
from .requests import Answer, Reply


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

    def ask(self, key: Key, *, by_name: bool, can_wait: bool) -> SaQuery:
        """Ask for the route to a LID or a GID. The cache has it before any caller resumes."""
        info = self._info
        if key.gid:
            key = Key.for_gid(self._cache.routes.canonical(key.gid), key.parameters)
        query = self._shared.get(key)
        if query is None:
            wanted = self._wanted_path(key, by_name)
            query = self._shared[key] = info.sa.query_path(wanted, info.counters, can_wait=can_wait)
            start(self._store(key, query))
        elif not can_wait:
            info.sa.promote(query)
        return query

    async def path_to_peer(self, gid: Gid) -> bytes:
        """The path for a response. It is empty if there is none, and the peer will ask again."""
        cache, serve_stale = self._cache, self._info.context.options.serve_stale
        for may_ask in True, False:
            now = trio.current_time()
            route = cache.route_to(gid.packed, now)
            if route and may_serve(cache.state_of(route, now), serve_stale):
                return route.path
            if may_ask:
                await self.ask(Key.for_gid(gid.packed), by_name=True, can_wait=False)
        return b""

    def ask_for_client(self, key: Key, path: PathRecord, quota: Quota, reply: Reply) -> None:
        """A client's own query is not answered from the cache, but may show it to be wrong."""
        if quota.take():
            start(self._relay(key, path, quota, reply))
        else:
            self._info.counters.own[Count.ERROR] += 1
            reply(Answer(Status.ENOMEM))

    def end_needless(self, keys: list[Key] | None = None) -> None:
        """End those of these queries, or of all, whose route has come in some other way."""
        for key in list(self._shared) if keys is None else keys:
            query = self._shared.get(key)
            if query and self._cache.find(key, trio.current_time()).state is VALID:
                self._info.sa.finish(query, Outcome(Status.SUCCESS))

    def close(self, outcome: Outcome) -> None:
        for query in [*self._shared.values(), *self._unshared]:
            self._info.sa.finish(query, outcome)

    def _wanted_path(self, key: Key, by_name: bool) -> PathRecord:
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
        if is_denial(outcome):
            cache.deny(key)
        elif outcome.record:
            options = self._info.context.options
            # As in C, a route lasts no longer than an address. Nothing reports a new QoS policy.
            life = min(lifetime(options.route_timeout), lifetime(options.addr_timeout))
            if cache.learn_route(key, outcome.record, asked, trio.current_time(), life):
                gid, lid, _ = split_path(outcome.record)
                self._on_answer(gid, lid)
                if self._shared:
                    self.end_needless([Key.for_gid(gid), Key.for_lid(lid)])

    async def _relay(self, key: Key, path: PathRecord, quota: Quota, reply: Reply) -> None:
        info, asked = self._info, self._cache.tick()
        if path.sgid == NO_GID and not path.slid:
            path = attrs.evolve(path, sgid=info.state.gid, slid=info.state.lid)
        path = attrs.evolve(path, pkey=path.pkey or info.pkey)
        can_wait = quota is info.context.remote_lookups
        query = info.sa.query_path(path, info.counters, can_wait=can_wait)
        self._unshared.add(query)
        outcome = await query
        self._unshared.remove(query)
        quota.release()
        record = outcome.record[: PATH_RECORD.size]
        if (record or is_denial(outcome)) and (path.dlid or path.dgid != NO_GID):
            gid, lid, _ = split_path(record)
            if record and not self._cache.is_overtaken(gid, lid, asked, by_lid=True):
                self._cache.locate(gid, lid)
                self._on_answer(gid, lid)
            self._cache.verify(key, path, record or None, asked)
        # As in C, such a failure is the endpoint's error, but not the daemon's.
        info.counters.own[Count.ERROR] += bool(outcome.status)
        reply(Answer(outcome.status, record))
