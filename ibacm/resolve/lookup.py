"""Answers a request from the cache, or looks up what the cache lacks.

A lookup is one coroutine, `_look_up`, shared by all requests with its key. It awaits only futures,
so it needs no task. It sends queries, whose answers fill the cache, and carries no path itself.
Those who wait are answered in one place, `_answer_waiters`, from the cache and as `decide` says.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import NamedTuple, NoReturn

import attrs
import trio

from libacm.addresses import NO_GID, Address
from libacm.path import PATH_RECORD
from libacm.wire import Status

from ..base.counters import Count
from ..base.limits import Quota
from ..base.retry import Outcome
from ..base.waiting import Future, Timers, start
from ..cache.cache import Cache, Rows, is_plausible
from ..cache.keys import Key
from ..cache.policy import Caller, Decision, Failed
from ..cache.routes import Route
from ..cache.state import CONTRADICTED, Origin
from ..endpoint_info import EndpointInfo
from ..peers.client import AddressClient
from ..sa.client import SaQuery, is_denial
from .audit import Auditor
from .failure import LookupFailed
from .requests import Answer, Reply
from .route_queries import RouteQueries

KERNEL_WAITS = 1.0  # half the kernel's time-out; it is then declined, and asks the SA itself
STALE_AFTER = 0.2  # how long a client waits for a check, before it gets the stale path
# After one check has taken that long, stale paths are served at once for this time, or until the
# SA replies.
_SLOW_SA_HOLDS = 1.0
# News may overtake an answer, and then we ask again. These bound how long that can go on.
_MOST_ROUNDS, _LAST_ROUND_STARTS = 4, 20.0


class Waiter(NamedTuple):
    caller: Caller
    reply: Reply
    is_search: bool = False  # as in the request


@attrs.define(eq=False, weakref_slot=False)
class Lookup:
    key: Key
    address: Address  # as the client spelt it
    source: Address | None
    quota: Quota
    is_remote: bool  # only clients on other machines want it
    asked_at: float  # by the latest client; what expires after that is still good for it
    started: float | None  # None once it has been timed and logged
    waiters: list[Waiter] = attrs.Factory(list)
    deadline: float = math.inf  # when clients stop waiting for a check, or for `sa_error`'s peers
    route_query: SaQuery | None = None  # the latest
    new_queries: int = 0  # sent to the SA since a waiter was last answered
    has_address_answer: bool = False
    sa_error: Outcome | None = None  # it denied the address's port, so peers are being asked
    is_search: bool = False  # all its requests have been part of a search of several subnets
    is_withdrawn: bool = False  # they have found the destination on another subnet


class Lookups:
    def __init__(
        self,
        info: EndpointInfo,
        cache: Cache,
        peers: AddressClient,
        routes: RouteQueries,
        auditor: Auditor,
    ) -> None:
        self._info = info
        self._context = info.context
        self._cache = cache
        self._peers = peers
        self._routes = routes
        self._auditor = auditor
        self.active: dict[Key, Lookup] = {}
        self._stale_timers = Timers(STALE_AFTER)
        self._kernel_timers = Timers(KERNEL_WAITS)
        self._sa_was_slow_at = -math.inf
        self._sample_ended: Future[bool] | None = None  # from when the sample is full
        self._is_closed = False

    async def run(self) -> NoReturn:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._kernel_timers.run)
            await self._stale_timers.run()
        raise AssertionError("unreachable")

    # Requests.

    def would_serve(self, key: Key, caller: Caller) -> bool:
        """Whether a request would be answered from the cache, with no query."""
        now = trio.current_time()
        rows = self._cache.find(key, now)
        return self._cache.decide_path(rows, now, caller) <= Decision.SERVE_STALE

    def resolve(
        self,
        address: Address,
        key: Key,
        source: Address | None,
        nodelay: bool,
        quota: Quota,
        waiter: Waiter,
    ) -> None:
        cache, now = self._cache, trio.current_time()
        rows, failure, lookup = cache.find(key, now), cache.failure(key, now), self.active.get(key)
        failed, status = (failure.kind, failure.status) if failure else (Failed.NO, Status.ENOMEM)
        decision = cache.decide_path(rows, now, waiter.caller, failed)
        needs_lookup = decision in (Decision.CHECK_THEN_STALE, Decision.LOOK_UP)
        if needs_lookup and not (lookup or quota.take()):
            decision = cache.decide_path(rows, now, waiter.caller, Failed.SILENCE)
        is_local = quota is not self._context.remote_lookups
        if decision <= Decision.SERVE_STALE:
            return waiter.reply(self._serve(key, rows, decision, is_local))
        if decision is Decision.REFUSE:
            return waiter.reply(self._refuse(status, waiter))
        is_new = lookup is None
        if lookup is None:
            lookup = self.active[key] = Lookup(key, address, source, quota, not is_local, now, now)
            lookup.is_search = waiter.is_search
            cache.tick()  # the entry's state has changed
            if is_plausible(rows.address, now) and not is_plausible(rows.route, now):
                self._info.counters.count(Count.ADDR_CACHE)
        else:
            self._join(lookup, source, is_local, now)
            lookup.is_search &= waiter.is_search
            lookup.is_withdrawn = False
        may_be_stale = decision is Decision.CHECK_THEN_STALE
        if may_be_stale and (now >= lookup.deadline or self._sa_is_slow(rows, now)):
            waiter.reply(self._serve(key, rows, decision, is_local))
        elif nodelay:
            waiter.reply(self._refuse(Status.ENODATA, waiter))
        else:
            lookup.waiters.append(waiter)
            if waiter.caller is Caller.KERNEL:
                self._kernel_timers.start(functools.partial(self._decline, lookup, waiter))
            if may_be_stale or lookup.sa_error:
                self._set_deadline(lookup)
        if is_new:
            start(self._run(lookup))

    async def fill(self, address: Address, key: Key, source: Address | None) -> int:
        """A lookup that no request waits for. Returns the number of its SA queries."""
        now, quota = trio.current_time(), self._context.local_lookups
        if self._is_closed or key in self.active or self._cache.failure(key, now):
            return 0
        if not quota.take():
            return 0
        lookup = self.active[key] = Lookup(key, address, source, quota, False, now, now)
        self._cache.tick()
        await self._run(lookup)
        return lookup.new_queries

    def recheck(self, address: Address, source: Address, quota: Quota, reply: Reply) -> None:
        """Ask the peers whatever the cache holds. Their silence changes nothing."""

        def resolve() -> None:
            waiter = Waiter(Caller.CLIENT, lambda answer: reply(attrs.evolve(answer, entry=None)))
            self.resolve(address, Key(address.key), source, False, quota, waiter)

        async def ask_and_resolve() -> None:
            can_wait = quota is self._context.remote_lookups
            outcome = await self._peers.ask(address, source, None, can_wait=can_wait)
            quota.release()
            if outcome.status:
                return reply(self._refuse(outcome.status))
            resolve()

        row = self._cache.addresses.get(address.key)
        if not self._cache.settings.asks_peers or (row and row.origin is Origin.LOCAL):
            resolve()
        elif quota.take():
            start(ask_and_resolve())
        else:
            reply(self._refuse(Status.ENOMEM))

    def call_when_slow(self, action: Callable[[], None]) -> None:
        """Call `action` when a lookup that starts now should long have been answered."""
        self._stale_timers.start(action)

    def withdraw(self, key: Key, reply: Reply) -> None:
        """A search has found its destination on another subnet, so stop asking the peers here."""
        if lookup := self.active.get(key):
            lookup.waiters = [waiter for waiter in lookup.waiters if waiter.reply is not reply]
            lookup.is_withdrawn = lookup.is_search and not lookup.waiters
            if lookup.is_withdrawn and (query := self._peers.queries.get(key.destination)):
                self._peers.finish(query, Outcome(Status.ENOTCONN, is_answer=False))

    def _join(self, lookup: Lookup, source: Address | None, is_local: bool, now: float) -> None:
        lookup.source, lookup.asked_at = source, now
        if lookup.is_remote and is_local:
            lookup.is_remote = False
            if query := self._peers.queries.get(lookup.key.destination):
                self._peers.promote(query)
            if lookup.route_query:
                self._info.sa.promote(lookup.route_query)

    def _serve(
        self, key: Key, rows: Rows, decision: Decision, is_local: bool, *, is_hit: bool = True
    ) -> Answer:
        """Count a request that gets its path."""
        assert rows.route
        self._cache.note_use(key, rows, is_hit, is_local=is_local)
        self._context.statistics.stale_answers += decision is not Decision.SERVE
        if is_hit:
            self._info.counters.count(Count.ROUTE_CACHE)
            if decision <= Decision.SERVE_STALE and key not in self.active:
                self._auditor.note_use(rows.route, trio.current_time())
        return Answer(Status.SUCCESS, rows.route.path, entry=(self._cache, key), is_hit=is_hit)

    def _refuse(self, status: int, waiter: Waiter | None = None) -> Answer:
        """Count a request that gets an error. A search counts its own, once all subnets fail."""
        if not (waiter and waiter.is_search):
            self._info.counters.count_reply(status)
        return Answer(status)

    # News from outside.

    def end_needless(self) -> None:
        """A file or a table may have given the cache what lookups are waiting for."""
        for key in list(self._peers.queries):
            if self._cache.is_confirmed(self._cache.addresses.get(key), trio.current_time()):
                self._peers.found(key)
        self._routes.end_needless()

    def start_over(self) -> None:
        """The routes have been put in doubt, so a new sample begins."""
        self._sa_was_slow_at = -math.inf
        sample_ended, self._sample_ended = self._sample_ended, None
        if sample_ended:
            sample_ended.set(True)

    def close(self) -> None:
        """Answer all who wait."""
        self._is_closed = True
        outcome = Outcome(Status.ENOTCONN, is_answer=False)
        self._cache.trust.note_event(self._cache.tick())
        self.start_over()
        for query in list(self._peers.queries.values()):
            self._peers.finish(query, outcome)
        self._routes.close(outcome)
        for lookup in list(self.active.values()):
            self._end(lookup)

    # The lookup.

    async def _run(self, lookup: Lookup) -> None:
        """No `finally`: a daemon that stops leaves its waiting requests to the next one."""
        while True:
            try:
                await self._look_up(lookup)
            except LookupFailed as failed:
                if self._fail(lookup, failed):
                    continue
            except Exception:  # an internal error, after which later requests must not join it
                self._end(lookup)
                raise
            else:
                self._time(lookup, found=True)
            return self._end(lookup)

    async def _look_up(self, lookup: Lookup) -> None:
        cache, last_round = self._cache, trio.current_time() + _LAST_ROUND_STARTS
        for _ in range(_MOST_ROUNDS):
            port = await self._address(lookup)
            try:
                await self._route(lookup, port)
            except LookupFailed as failed:
                await self._look_elsewhere(lookup, port, failed)
            address, route = self._find(lookup)
            if address is None or cache.is_confirmed(address, lookup.asked_at):
                if self._leaves_to_sample(lookup, route):
                    lookup.deadline = -math.inf  # its clients have waited for the sample's checks
                    return self._answer_waiters(lookup)
                if cache.is_confirmed(route, lookup.asked_at):
                    return self._answer_waiters(lookup)
            if trio.current_time() > last_round:
                break
        reason = "each answer was overtaken by other news of that port"
        raise LookupFailed(Outcome(Status.ENODATA, reason=reason, is_answer=False))

    async def _address(self, lookup: Lookup) -> Key:
        """The key of the port that has the address."""
        if lookup.key.is_port:
            return lookup.key
        row, route = self._find(lookup)
        if row and self._cache.is_unconfirmed(row, lookup.asked_at):
            self._set_deadline(lookup)
            # The last owner may run no daemon, so its route is checked without waiting for it.
            if not (route and route.origin is Origin.GROUP):
                start(self._check_route(lookup, Key.for_gid(row.gid)))
            await self._check_address(lookup, row.qpn, route)
        elif not self._cache.is_confirmed(row, lookup.asked_at):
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
        if qpn and route and route.template and self._cache.settings.asks_peers:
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
        cache, route = self._cache, self._find(lookup).route
        if self._leaves_to_sample(lookup, route):
            await self._wait_for_sample()
            route = self._find(lookup).route
        if cache.is_confirmed(route, lookup.asked_at) or self._leaves_to_sample(lookup, route):
            return
        if route and is_plausible(route, lookup.asked_at):
            self._set_deadline(lookup)
            if lookup.waiters:  # the SA may be back, and an earlier try may hold up this check
                self._info.sa.retry_if_quiet(STALE_AFTER)
            if cache.trust.can_sample(route.origin, route.sequence):
                cache.trust.begin_check(route.gid)
        # OpenSM scans every port for a query by LID, so it is asked by GID if we know that.
        is_known = route and route.state is not CONTRADICTED and not route.is_for_lid
        if route and is_known and port.lid and port.parameters.dgid == NO_GID:
            outcome = await self._ask_sa(lookup, Key.for_gid(route.gid, port.parameters))
            if not outcome.is_answer:
                raise LookupFailed(outcome)
            if cache.is_confirmed(self._find(lookup).route, lookup.asked_at):
                return
        outcome = await self._ask_sa(lookup, port)
        if outcome.status:
            raise LookupFailed(outcome)

    async def _ask_sa(self, lookup: Lookup, port: Key) -> Outcome:
        self._check_open()
        by_name, cache = not lookup.key.is_port, self._cache
        query, is_new = self._routes.ask(port, by_name=by_name, can_wait=lookup.is_remote)
        lookup.route_query = query
        lookup.new_queries += is_new
        outcome = await query
        cache.trust.end_check(cache.routes.canonical(port.gid or port.parameters.dgid.packed))
        if self._sample_ended and cache.trust.is_sample_decided:
            self._sample_ended.set(True)
        return outcome

    async def _check_route(self, lookup: Lookup, port: Key) -> None:
        try:
            await self._route(lookup, port)
        except LookupFailed as failed:
            if is_denial(failed.outcome) and not lookup.has_address_answer:
                self._note_denial(lookup, failed.outcome)
        else:
            self._answer_waiters(lookup)

    async def _look_elsewhere(self, lookup: Lookup, port: Key, failed: LookupFailed) -> None:
        """There is no route to the port. Raise that, unless the address has another by now."""
        if lookup.key.is_port or self._is_closed:
            raise failed
        row = self._find(lookup).address
        if not (row and row.gid == port.gid and is_plausible(row, lookup.asked_at)):
            return
        if lookup.has_address_answer or not is_denial(failed.outcome):
            raise failed
        self._note_denial(lookup, failed.outcome)  # its adapter may have been replaced
        await self._ask_peers(lookup)

    def _note_denial(self, lookup: Lookup, outcome: Outcome) -> None:
        lookup.sa_error = outcome
        self._set_deadline(lookup)

    def _find(self, lookup: Lookup) -> Rows:
        return self._cache.find(lookup.key, lookup.asked_at)

    def _check_open(self) -> None:
        if self._is_closed:
            raise LookupFailed(Outcome(Status.ENOTCONN, is_answer=False))

    # The sample of a table's routes. See `cache.trust`.

    def _leaves_to_sample(self, lookup: Lookup, route: Route | None) -> bool:
        """True if the checks of the sample's routes can stand for a check of this one."""
        cache, trust = self._cache, self._cache.trust
        if not (route and trust.can_sample(route.origin, route.sequence)) or self._is_closed:
            return False
        callers = {Caller.CLIENT, *(waiter.caller for waiter in lookup.waiters)}
        decision = max(cache.decide_row(route, lookup.asked_at, caller) for caller in callers)
        return decision <= Decision.CHECK_THEN_STALE and trust.is_outside_sample(route.gid)

    async def _wait_for_sample(self) -> None:
        """Wait for the sample's checks, but no longer than for a check of the route itself."""
        if not self._cache.trust.is_sample_decided:
            if self._sample_ended is None:
                self._sample_ended = Future()
                self._stale_timers.start(functools.partial(self._sample_ended.set, True))
            await self._sample_ended

    # Those who wait.

    def _answer_waiters(self, lookup: Lookup, failed: LookupFailed | None = None) -> None:
        """Answer each waiter whose time has come. After a failure, that is all of them."""
        waiters, lookup.waiters = lookup.waiters, []
        rows, answers = self._find(lookup), []
        kind, status = (failed.kind, failed.outcome.status) if failed else (Failed.NO, 0)
        is_overdue = trio.current_time() >= lookup.deadline and not self._is_closed
        is_fresh = lookup.route_query or (rows.route and rows.route.origin is Origin.GROUP)
        for waiter in waiters:
            decision = self._cache.decide_path(rows, lookup.asked_at, waiter.caller, kind)
            if decision <= (Decision.CHECK_THEN_STALE if is_overdue else Decision.SERVE_STALE):
                is_hit = decision is not Decision.SERVE or not is_fresh
                answer = self._serve(
                    lookup.key, rows, decision, not lookup.is_remote, is_hit=is_hit
                )
                answers.append((waiter, answer))
            elif decision is Decision.REFUSE:
                answers.append((waiter, self._refuse(status, waiter)))
            else:
                lookup.waiters.append(waiter)
        if not (waiters or failed) and rows.route:  # it was for a NODELAY request
            self._cache.note_use(lookup.key, rows, 0, is_local=not lookup.is_remote)
        for waiter, answer in answers:
            self._reply(lookup, waiter, answer)

    def _reply(self, lookup: Lookup, waiter: Waiter, answer: Answer) -> None:
        queries, lookup.new_queries = lookup.new_queries, 0
        waiter.reply(attrs.evolve(answer, queries=queries) if queries else answer)

    def _decline(self, lookup: Lookup, waiter: Waiter) -> None:
        if waiter in lookup.waiters:
            lookup.waiters.remove(waiter)
            self._reply(lookup, waiter, self._refuse(Status.ETIMEDOUT, waiter))

    def _set_deadline(self, lookup: Lookup) -> None:
        """A deadline is never put off, or a burst of events could keep a client waiting."""
        now = trio.current_time()
        if lookup.deadline == math.inf or (lookup.sa_error and now >= lookup.deadline):
            lookup.deadline = now + STALE_AFTER
            self._stale_timers.start(functools.partial(self._stop_waiting, lookup))

    def _stop_waiting(self, lookup: Lookup) -> None:
        if self.active.get(lookup.key) is not lookup:
            return
        now, query = trio.current_time(), lookup.route_query
        if query and not query.result and self._info.sa.last_answer < now - STALE_AFTER:
            self._sa_was_slow_at = now
        if lookup.sa_error:
            self._fail(lookup, LookupFailed(lookup.sa_error))
        else:
            self._answer_waiters(lookup)

    def _sa_is_slow(self, rows: Rows, now: float) -> bool:
        recent = max(self._info.sa.last_answer, now - _SLOW_SA_HOLDS)
        return self._sa_was_slow_at > recent and not self._cache.is_confirmed(rows.route, now)

    # The end.

    def _fail(self, lookup: Lookup, failed: LookupFailed) -> bool:
        """Answer those who wait. True if the route is served as stale, and so is checked again."""
        cache, outcome, key, now = self._cache, failed.outcome, lookup.key, trio.current_time()
        rows = self._find(lookup)
        # Not as of `asked_at`: the checks of a route end when it expires.
        is_stale = cache.decide_path(rows, now, Caller.CLIENT, failed.kind) is Decision.SERVE_STALE
        is_elsewhere = lookup.is_withdrawn or (lookup.is_search and is_denial(outcome))
        if lookup.started is not None and not (self._is_closed or is_elsewhere):
            self._time(lookup, found=False)
            failed.report(self._info, lookup.address, is_stale=is_stale)
        # Checks that nobody waits for must leave room for those who do.
        has_room = lookup.quota.used <= lookup.quota.limit // 2
        goes_on = is_stale and has_room and not (failed.at_address or failed.was_not_sent)
        if goes_on:
            lookup.deadline = -math.inf
        elif not failed.was_not_sent:
            if rows.address and (
                is_denial(outcome) or (failed.at_address and failed.kind is Failed.DENIAL)
            ):
                cache.forget_address(key.destination)
            gid = rows.address.gid if rows.address else b""
            cache.fail(key, outcome.status, failed.kind, gid, now)
        self._answer_waiters(lookup, failed)
        return goes_on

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
            waiters, lookup.waiters = lookup.waiters, []
            for waiter in waiters:
                self._reply(lookup, waiter, self._refuse(Status.ENOTCONN, waiter))
