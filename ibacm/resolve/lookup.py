"""Answers a request from the cache, or looks up what the cache lacks.

A lookup is one coroutine, `_look_up`, shared by all requests with its key. It awaits only futures,
so it needs no task. It carries no path: each answer is read from the cache as it is given.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import attrs
import trio

from libacm.addresses import NO_GID, Address
from libacm.path import PATH_RECORD
from libacm.wire import Status

from ..base.counters import Count
from ..base.limits import Quota
from ..base.retry import Outcome
from ..base.waiting import Timers, start
from ..cache.cache import Cache, Found
from ..cache.keys import Key
from ..cache.routes import Route
from ..cache.state import ABSENT, CONTRADICTED, SUSPECT, VALID, Origin, may_serve
from ..endpoint_info import EndpointInfo
from ..peers.client import AddressClient
from ..sa.client import SaQuery, is_denial
from .failure import LookupFailed
from .requests import Answer, Reply
from .route_queries import RouteQueries
from .sampling import Sampling

STALE_AFTER = 0.2  # how long a client waits for a check, before it gets the suspect path
# After one check has taken that long, stale paths are served at once for this time, or until the
# SA replies.
_SLOW_SA_HOLDS = 1.0
# News may overtake an answer, and then we ask again. These bound how long that can go on.
_MOST_ROUNDS, _LAST_ROUND_STARTS = 4, 20.0


@attrs.define(eq=False, weakref_slot=False)
class Lookup:
    key: Key
    address: Address  # as the client spelt it
    source: Address | None
    quota: Quota
    is_remote: bool  # only clients on other machines want it
    asked_at: float  # by the latest client; what expires after that is still good for it
    started: float | None  # None once it has been timed and logged
    waiters: list[Reply] = attrs.Factory(list)
    route_query: SaQuery | None = None  # the latest
    has_address_answer: bool = False
    sa_error: Outcome | None = None  # it denied the address's port, so peers are being asked
    has_timer: bool = False
    is_overdue: bool = False


class Lookups:
    def __init__(
        self,
        info: EndpointInfo,
        cache: Cache,
        peers: AddressClient,
        on_route: Callable[[bytes, int], None],
    ) -> None:
        self._info = info
        self._context = info.context
        self._cache = cache
        self._peers = peers
        self.routes = RouteQueries(info, cache, on_route)
        self.active: dict[Key, Lookup] = {}
        self.stale_timers = Timers(STALE_AFTER)
        self._sa_was_slow_at = -math.inf
        self._sampling = Sampling(info, cache, self.stale_timers)
        self._is_closed = False

    # Requests.

    def resolve(
        self,
        address: Address,
        key: Key,
        source: Address | None,
        nodelay: bool,
        quota: Quota,
        reply: Reply,
    ) -> None:
        now, is_local = trio.current_time(), quota is not self._context.remote_lookups
        found = self._cache.find(key, now)
        if found.state is VALID:
            return self._serve(key, found, [reply], is_local)
        is_stale = may_serve(found.state, self._context.options.serve_stale)
        failure, lookup = self._cache.failure(key, now), self.active.get(key)
        if (
            failure
            or (is_stale and self._sampling.has_spared(found, now))
            or not (lookup or quota.take())
        ):
            if is_stale:
                return self._serve(key, found, [reply], is_local)
            return self._refuse([reply], failure.status if failure else Status.ENOMEM)
        is_new = lookup is None
        if lookup is None:
            lookup = self.active[key] = Lookup(key, address, source, quota, not is_local, now, now)
            self._cache.tick()  # the entry's state has changed
            if found.state in (ABSENT, CONTRADICTED) and self._cache.state_of(found.address, now):
                self._info.counters.count(Count.ADDR_CACHE)
        else:
            self._join(lookup, source, is_local, now)
        if is_stale and (lookup.is_overdue or self._sa_is_slow(found, now)):
            self._serve(key, found, [reply], is_local)
        elif nodelay:
            self._refuse([reply], Status.ENODATA)
        else:
            lookup.waiters.append(reply)
            if is_stale or lookup.sa_error:
                self._start_timer(lookup)
        if is_new:
            start(self._run(lookup))

    def recheck(self, address: Address, source: Address, quota: Quota, reply: Reply) -> None:
        """Ask the peers whatever the cache holds. Their silence changes nothing."""

        async def ask_and_resolve() -> None:
            can_wait = quota is self._context.remote_lookups
            outcome = await self._peers.ask(address, source, None, can_wait=can_wait)
            quota.release()
            if outcome.status:
                return self._refuse([reply], outcome.status)
            self.resolve(address, Key(address.key), source, False, quota, reply_once)

        def reply_once(answer: Answer) -> None:
            reply(attrs.evolve(answer, cached=None))

        row = self._cache.addresses.get(address.key)
        if self._peers.obstacle or (row and row.origin is Origin.LOCAL):
            self.resolve(address, Key(address.key), source, False, quota, reply_once)
        elif quota.take():
            start(ask_and_resolve())
        else:
            self._refuse([reply], Status.ENOMEM)

    def _join(self, lookup: Lookup, source: Address | None, is_local: bool, now: float) -> None:
        lookup.source, lookup.asked_at = source, now
        if lookup.is_remote and is_local:
            lookup.is_remote = False
            if query := self._peers.queries.get(lookup.key.destination):
                self._peers.promote(query)
            if lookup.route_query:
                self._info.sa.promote(lookup.route_query)

    def _serve(
        self, key: Key, found: Found, replies: list[Reply], is_local: bool, *, is_hit: bool = True
    ) -> None:
        cached = self._cache.issue(key, found, keep=is_local)
        answer = Answer(Status.SUCCESS, cached.path, cached=cached)
        for reply in replies:
            if is_hit:
                cached.hits += 1
                self._info.counters.count(Count.ROUTE_CACHE)
            self._context.statistics.stale_answers += found.state is SUSPECT
            reply(answer)

    def _refuse(self, replies: list[Reply], status: int) -> None:
        for reply in replies:
            self._info.counters.count_reply(status)
            reply(Answer(status))

    # News from outside.

    def end_needless(self) -> None:
        """A file or a table may have given the cache what lookups are waiting for."""
        for key in list(self._peers.queries):
            if self._cache.state_of(self._cache.addresses.get(key), trio.current_time()) is VALID:
                self._peers.found(key)
        self.routes.end_needless()

    def port_event(self) -> None:
        self._cache.port_event()
        self._sa_was_slow_at = -math.inf
        self._sampling.start_over()

    def close(self) -> None:
        """Answer all who wait."""
        self._is_closed = True
        outcome = Outcome(Status.ENOTCONN, is_answer=False)
        self.port_event()
        for query in list(self._peers.queries.values()):
            self._peers.finish(query, outcome)
        self.routes.close(outcome)
        for lookup in list(self.active.values()):
            self._end(lookup)

    # The lookup.

    async def _run(self, lookup: Lookup) -> None:
        """No `finally`: a daemon that stops leaves its waiting requests to the next one."""
        while True:
            try:
                found = await self._look_up(lookup)
            except LookupFailed as failed:
                if self._fail(lookup, failed):
                    continue
            except Exception:  # an internal error, after which later requests must not join it
                self._end(lookup)
                raise
            else:
                is_from_group = found.route and found.route.origin is Origin.GROUP
                self._answer(lookup, found, is_hit=not (lookup.route_query or is_from_group))
                self._time(lookup, found=True)
            return self._end(lookup)

    async def _look_up(self, lookup: Lookup) -> Found:
        last_round = trio.current_time() + _LAST_ROUND_STARTS
        for _ in range(_MOST_ROUNDS):
            port = await self._address(lookup)
            try:
                await self._route(lookup, port)
            except LookupFailed as failed:
                await self._look_elsewhere(lookup, port, failed)
            found = self._find(lookup)
            is_spared = self._sampling.has_spared(found, lookup.asked_at)
            if found.state is VALID or (self._may_serve(found) and is_spared):
                return found
            if trio.current_time() > last_round:
                break
        reason = "each answer was overtaken by other news of that port"
        raise LookupFailed(Outcome(Status.ENODATA, reason=reason, is_answer=False))

    async def _address(self, lookup: Lookup) -> Key:
        """The key of the port that has the address."""
        if lookup.key.is_port:
            return lookup.key
        row, route, _ = self._find(lookup)
        state = self._cache.state_of(row, lookup.asked_at)
        if row and state is SUSPECT:
            self._start_timer(lookup)
            # The last owner may run no daemon, so its route is checked without waiting for it.
            if not (route and route.origin is Origin.GROUP):
                start(self._check_route(lookup, Key.for_gid(row.gid)))
            await self._check_address(lookup, row.qpn, route)
        elif state is not VALID:
            await self._ask_peers(lookup)
        row = self._cache.addresses.get(lookup.key.destination)
        assert row
        return Key.for_gid(row.gid)

    async def _check_address(self, lookup: Lookup, qpn: int, route: Route | None) -> None:
        try:
            await self._ask_peers(lookup, qpn, route)
        except LookupFailed as failed:
            row = self._cache.addresses.get(lookup.key.destination)
            was_sent = failed.outcome.tries or failed.outcome.status == Status.ENODATA
            if lookup.sa_error or not (row and row.origin is Origin.PRELOADED and was_sent):
                raise
            # No peer has objected to the hosts file's new line.
            now = trio.current_time()
            self._cache.learn_address(lookup.key.destination, row.gid, 0, row.origin, now)

    async def _ask_peers(self, lookup: Lookup, qpn: int = 0, route: Route | None = None) -> None:
        assert lookup.source
        self._check_open()
        last_owner = None
        if qpn and route and route.template and not self._peers.obstacle:
            last_owner = self._info.target_along(PATH_RECORD.decode(route.path), qpn)
        can_wait = lookup.is_remote
        outcome = await self._peers.ask(
            lookup.address, lookup.source, last_owner, can_wait=can_wait
        )
        if outcome.status:
            sa_error = None if self._is_closed else lookup.sa_error
            raise LookupFailed(sa_error or outcome, at_address=not sa_error)
        lookup.has_address_answer, lookup.sa_error = True, None

    async def _route(self, lookup: Lookup, port: Key) -> None:
        """Return once the SA has answered, or if it need not be asked."""
        route = self._find(lookup).route
        state = self._cache.state_of(route, lookup.asked_at)
        if state is VALID:
            return
        if route and state is SUSPECT:
            self._start_timer(lookup)
            if await self._sampling.spares(route):
                return
        # OpenSM scans every port for a query by LID, so it is asked by GID if we know that.
        is_known = route and route.state is not CONTRADICTED and not route.is_for_lid
        if route and is_known and port.lid and port.parameters.dgid == NO_GID:
            outcome = await self._ask_sa(lookup, Key.for_gid(route.gid, port.parameters))
            if not outcome.is_answer:
                raise LookupFailed(outcome)
            if self._find(lookup).state is VALID:
                return
        outcome = await self._ask_sa(lookup, port)
        if outcome.status:
            raise LookupFailed(outcome)

    async def _ask_sa(self, lookup: Lookup, port: Key) -> Outcome:
        self._check_open()
        by_name = not lookup.key.is_port
        lookup.route_query = self.routes.ask(port, by_name=by_name, can_wait=lookup.is_remote)
        outcome = await lookup.route_query
        self._sampling.end_check(port.gid or port.parameters.dgid.packed)
        return outcome

    async def _check_route(self, lookup: Lookup, port: Key) -> None:
        try:
            await self._route(lookup, port)
        except LookupFailed as failed:
            if is_denial(failed.outcome) and not lookup.has_address_answer:
                self._note_denial(lookup, failed.outcome)
        else:
            if lookup.is_overdue and self._may_serve(found := self._find(lookup)):
                self._answer(lookup, found, is_hit=False)

    async def _look_elsewhere(self, lookup: Lookup, port: Key, failed: LookupFailed) -> None:
        """There is no route to the port. Raise that, unless the address has another by now."""
        if lookup.key.is_port or self._is_closed:
            raise failed
        row = self._find(lookup).address
        if not (row and row.gid == port.gid and self._cache.state_of(row, lookup.asked_at)):
            return
        if lookup.has_address_answer or not is_denial(failed.outcome):
            raise failed
        self._note_denial(lookup, failed.outcome)  # its adapter may have been replaced
        await self._ask_peers(lookup)

    def _note_denial(self, lookup: Lookup, outcome: Outcome) -> None:
        lookup.sa_error = outcome
        self._start_timer(lookup)

    def _find(self, lookup: Lookup) -> Found:
        return self._cache.find(lookup.key, lookup.asked_at)

    def _check_open(self) -> None:
        if self._is_closed:
            raise LookupFailed(Outcome(Status.ENOTCONN, is_answer=False))

    # Stale paths.

    def _may_serve(self, found: Found) -> bool:
        return may_serve(found.state, self._context.options.serve_stale) and not self._is_closed

    def _start_timer(self, lookup: Lookup) -> None:
        """A running timer is not restarted, or a burst of events could keep a client waiting."""
        if not lookup.has_timer:
            lookup.has_timer = True
            self.stale_timers.start(functools.partial(self._stop_waiting, lookup))

    def _stop_waiting(self, lookup: Lookup) -> None:
        if self.active.get(lookup.key) is not lookup:
            return
        lookup.has_timer, lookup.is_overdue = False, True
        now, found, query = trio.current_time(), self._find(lookup), lookup.route_query
        if query and not query.result and self._info.sa.last_answer < now - STALE_AFTER:
            self._sa_was_slow_at = now
        if lookup.sa_error:
            self._fail(lookup, LookupFailed(lookup.sa_error))
        elif self._may_serve(found):
            self._answer(lookup, found)

    def _sa_is_slow(self, found: Found, now: float) -> bool:
        recent = max(self._info.sa.last_answer, now - _SLOW_SA_HOLDS)
        return self._sa_was_slow_at > recent and self._cache.state_of(found.route, now) is SUSPECT

    # The end.

    def _answer(self, lookup: Lookup, found: Found, *, is_hit: bool = True) -> None:
        waiters, lookup.waiters = lookup.waiters, []
        is_hit |= found.state is SUSPECT
        self._serve(lookup.key, found, waiters, not lookup.is_remote, is_hit=is_hit)

    def _fail(self, lookup: Lookup, failed: LookupFailed) -> bool:
        """Answer those who wait. True if a suspect route should still be checked until it ends."""
        outcome, found, key = failed.outcome, self._find(lookup), lookup.key
        is_stale = self._may_serve(found) and not is_denial(outcome)
        if lookup.started is not None and not self._is_closed:
            self._time(lookup, found=False)
            failed.report(self._info, lookup.address, is_stale=is_stale)
        if is_stale:
            lookup.is_overdue = True
            self._answer(lookup, found)
            # Checks that nobody waits for must leave room for those who do.
            has_room = lookup.quota.used <= lookup.quota.limit // 2
            is_silent = outcome.status == Status.ETIMEDOUT and not outcome.is_answer
            if is_silent and has_room and not failed.at_address:
                return True
        if is_denial(outcome) and found.address:
            self._cache.forget_address(key.destination)
        if not failed.was_not_sent:
            gid = found.address.gid if found.address else b""
            self._cache.fail(key, outcome.status, gid, trio.current_time())
        waiters, lookup.waiters = lookup.waiters, []
        self._refuse(waiters, outcome.status)
        return False

    def _time(self, lookup: Lookup, *, found: bool) -> None:
        if lookup.started is not None:
            statistics = self._context.statistics
            histogram = statistics.found if found else statistics.failed
            histogram.add(trio.current_time() - lookup.started)
            lookup.started = None

    def _end(self, lookup: Lookup) -> None:
        if self.active.get(lookup.key) is lookup:
            del self.active[lookup.key]
            self._cache.tick()
            lookup.quota.release()
            self._refuse(lookup.waiters, Status.ENOTCONN)
