"""`route_prefetch`: when a port fetches its tables of routes.

All nodes see the same boot, SM event or expiry, and a table costs the SM milliseconds. If they all
fetched at once, ordinary queries would wait for minutes behind the tables. So a reason to fetch
only opens a window, `prefetch_spread` long, and the fetch starts at a random point in it.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NoReturn, Protocol

import attrs
import trio

from ..base.context import Context
from ..base.waiting import Signal
from ..cache.cache import Cache
from ..cache.state import lifetime
from ..endpoint_info import EndpointInfo
from ..sa.tables import TableError

# A table costs OpenSM 4.7 us for each port, so N tables in this time take a quarter of a core.
_SPREAD_PER_PAIR = 20e-6
_LEAST_AUTO_SPREAD = 1.0  # events come in bursts
_ASSUMED_PORTS = 10_000  # if the SA does not say
_QUEUE_SECONDS = 10  # OpenSM drops a query that has waited longer
_NEW_SM_SECONDS, _NEW_SM_PAUSE = 300, 2  # for its first sweep, and between our checks
_RETRY_SECONDS = 120  # to twice that
_DAY = 86_400.0
# While a cluster boots, a table lacks the ports that come later.
_BOOT_SECONDS, _GROWTH = 600, 1.01
_RECORD_SIZE = 64


def auto_spread(ports: int) -> float:
    return max(_LEAST_AUTO_SPREAD, _SPREAD_PER_PAIR * ports**2)


class TableOwner(Protocol):
    """An endpoint."""

    info: EndpointInfo
    cache: Cache

    @property
    def is_closed(self) -> bool: ...

    async def wait_settled(self) -> None:
        """Until it is known whether a restored cache is valid."""

    async def take_table(self, records: bytes, began: int) -> None: ...


class TableSource(Protocol):
    async def paths(self, info: EndpointInfo, timeout: float) -> bytes:
        """Raises `TableError`."""

    async def is_answering(self, info: EndpointInfo) -> bool:
        """Whether the SA has answered since the port's last event, or does so now."""

    async def subnet_size(self, info: EndpointInfo) -> int | None:
        """An upper bound on the number of ports, or None if the SA does not say."""


@attrs.frozen
class TableFetch:
    """How one endpoint's table stands. `rows` are those of the table that is in, if any."""

    pkey: int
    rows: int
    problem: str  # why the last fetch failed
    due_in: float | None  # 0 while it is in flight


@attrs.define(eq=False)
class _Plan:
    endpoint: TableOwner
    epoch: int  # the cache's `route_epoch`, when last seen
    # Where in its window the next fetch lies. An event keeps it: the earliest of several draws
    # would crowd the start of the window.
    fraction: float
    opens: float = math.inf  # for any reason but the table's age
    is_settled: bool = False
    has_asked_size: bool = False
    in_flight: bool = False
    problem: str = ""
    waiters: list[trio.Event] = attrs.Factory(list)


class Prefetcher:
    """One for each port, so that one table is in flight."""

    def __init__(
        self, context: Context, source: TableSource, endpoints: Callable[[], Sequence[TableOwner]]
    ) -> None:
        self._context = context
        self._source = source
        self._endpoints = endpoints
        self._plans: dict[TableOwner, _Plan] = {}
        self._ports = 0  # as last learnt from the SA
        self._logged_size = ""
        self._changed = Signal()

    def review(self) -> None:
        """Call after a port event, a flush, or a change of the endpoints or the options."""
        now, endpoints = trio.current_time(), self._endpoints()
        for gone in self._plans.keys() - set(endpoints):
            plan = self._plans.pop(gone)
            plan.problem = "the port or partition went down"
            _wake(plan.waiters)
        for endpoint in endpoints:
            cache = endpoint.cache
            if endpoint not in self._plans:
                self._plans[endpoint] = _Plan(
                    endpoint, cache.trust.route_epoch, self._context.random.random()
                )
            plan = self._plans[endpoint]
            is_current = cache.table is not None and cache.table.sequence > cache.trust.route_epoch
            is_trying = plan.in_flight or (plan.problem and plan.opens < math.inf)
            if plan.epoch != cache.trust.route_epoch:
                plan.epoch, plan.has_asked_size, is_trying = cache.trust.route_epoch, False, False
                if is_current:  # a restored cache has proved valid
                    plan.opens = math.inf
            cache.trust.is_table_due = self._is_automatic(plan)
            if not self._is_automatic(plan):
                plan.opens = math.inf
            elif (plan.problem or not is_current) and not is_trying:
                plan.opens = min(plan.opens, now)
        self._changed.set()

    def fetches(self) -> list[TableFetch]:
        """For the endpoints that fetch by themselves, or have been asked to."""
        self.review()
        return [
            self._describe(plan)
            for plan in self._plans.values()
            if self._is_automatic(plan) or plan.endpoint.cache.table or plan.problem or plan.waiters
        ]

    async def fetch_now(self) -> list[TableFetch]:
        """Fetch the default partition's table, or all under `route_prefetch all`, and wait."""
        self.review()
        plans = [plan for plan in self._plans.values() if self._is_covered(plan)]
        events = [trio.Event() for _ in plans]
        for plan, event in zip(plans, events):
            plan.waiters.append(event)
        for event in events:
            await event.wait()
        return [self._describe(plan) for plan in plans]

    async def run(self) -> NoReturn:
        while True:
            self.review()
            self._changed.clear()
            plan = min(self._plans.values(), key=self._due, default=None)
            due = self._due(plan) if plan else math.inf
            if plan is None or due > trio.current_time():
                await self._changed.wait_until(due)
            elif plan.waiters or await self._prepare(plan):
                await self._fetch(plan)

    # When.

    def _is_covered(self, plan: _Plan) -> bool:
        return self._context.options.route_prefetch == "all" or plan.endpoint.info.is_default

    def _is_automatic(self, plan: _Plan) -> bool:
        options = self._context.options
        is_on = options.route_prefetch != "no" and options.route_timeout != 0
        return is_on and self._is_covered(plan)

    @property
    def _is_auto(self) -> bool:
        return self._context.options.prefetch_spread is None

    def _spread(self, plan: _Plan) -> float:
        seconds = self._context.options.prefetch_spread
        if seconds is not None:
            return seconds
        # Until the SA has been asked, these lower bounds spread that question too.
        state, table = plan.endpoint.info.state, plan.endpoint.cache.table
        told = self._ports or _ASSUMED_PORTS * plan.has_asked_size
        ports = max(told, state.lid >> state.lmc, table.rows if table else 0)
        return auto_spread(ports) * sum(map(self._is_covered, self._plans.values()))

    def _due(self, plan: _Plan) -> float:
        if plan.waiters:
            return -math.inf
        if not self._is_automatic(plan):
            return math.inf
        opens, spread, table = plan.opens, self._spread(plan), plan.endpoint.cache.table
        if table and not plan.problem and table.sequence > plan.epoch:
            minutes = self._context.options.route_timeout
            # A reload may have lengthened `route_timeout`, which does not renew the rows.
            life = min(table.life, _DAY if minutes < 0 else lifetime(minutes))
            # The window closes just before the routes expire, unless that would overload the SM.
            closes = life - min(life / 20, self._timeout)
            renewal = table.time + max(closes - spread, spread / 2)
            opens = min(opens, renewal, plan.endpoint.cache.follow_up)
        return opens + plan.fraction * spread

    @property
    def _timeout(self) -> float:
        options = self._context.options
        return _QUEUE_SECONDS + options.timeout / 1000 * (options.retries + 1)

    def _describe(self, plan: _Plan) -> TableFetch:
        table, wait = plan.endpoint.cache.table, self._due(plan) - trio.current_time()
        wait = 0.0 if plan.in_flight else max(0.0, wait)
        due_in = None if wait == math.inf else round(wait, 1)
        return TableFetch(plan.endpoint.info.pkey, table.rows if table else 0, plan.problem, due_in)

    # The work.

    async def _prepare(self, plan: _Plan) -> bool:
        """Whether to fetch now. If not, something has been learnt that may put the fetch off."""
        info = plan.endpoint.info
        if not plan.is_settled:
            plan.is_settled = True
            if plan.endpoint.cache.table:
                await plan.endpoint.wait_settled()
                return False
        # A new SM raises our events during its first sweep, and drops all queries until that ends.
        is_sm_new = trio.current_time() < info.event_at + _NEW_SM_SECONDS
        if is_sm_new and not await self._source.is_answering(info):
            plan.opens = trio.current_time() + _NEW_SM_PAUSE
            return False
        if self._is_auto and not plan.has_asked_size:
            await self._ask_size(plan)
            return False
        return True

    async def _ask_size(self, plan: _Plan) -> None:
        """Before each fetch, since the subnet may have grown. The fetch then comes later."""
        info, plan.has_asked_size = plan.endpoint.info, True
        self._ports = await self._source.subnet_size(info) or self._ports
        size = f"has up to {self._ports} ports" if self._ports else "is of unknown size"
        if size != self._logged_size:
            self._logged_size, spread = size, self._spread(plan)
            self._context.log.info(
                "%s: the subnet %s, so fetches are spread over %.0f s", info, size, spread
            )

    async def _fetch(self, plan: _Plan) -> None:
        endpoint, random = plan.endpoint, self._context.random
        info, cache = endpoint.info, endpoint.cache
        # Whoever asks from now on wants a newer table than this one.
        waiters = plan.waiters.copy()
        plan.opens, plan.fraction = math.inf, random.random()
        plan.in_flight, plan.has_asked_size = True, False
        rows_before = cache.table.rows if cache.table else 0
        began, started = cache.tick(), trio.current_time()
        try:
            records = await self._source.paths(info, self._timeout)
        except TableError as error:
            again = trio.current_time() + _RETRY_SECONDS * (1 + random.random())
            if not endpoint.is_closed:
                cache.trust.note_failed_fetch()
                self._note_problem(plan, str(error))
        else:
            await endpoint.take_table(records, began)
            rows, now = len(records) // _RECORD_SIZE, trio.current_time()
            if rows > _GROWTH * rows_before:
                cache.follow_up = now + _BOOT_SECONDS
            elif cache.follow_up <= now:
                cache.follow_up = math.inf
            again = math.inf
            if not endpoint.is_closed:
                plan.problem = ""
                self._context.log.info(
                    "%s: fetched a table of %d routes in %.2f s", info, rows, now - started
                )
        plan.opens, plan.in_flight = min(plan.opens, again), False
        del plan.waiters[: len(waiters)]
        _wake(waiters)

    def _note_problem(self, plan: _Plan, problem: str) -> None:
        if problem != plan.problem:
            again = "; will try again in a few minutes" * self._is_automatic(plan)
            self._context.report(
                f"{plan.endpoint.info}: could not fetch the table of routes: {problem}{again}"
            )
        plan.problem = problem


def _wake(waiters: list[trio.Event]) -> None:
    while waiters:
        waiters.pop().set()
