"""Decides which of a table's suspect routes need no check of their own. See `cache.sample`."""

from __future__ import annotations

import functools

from ..base.waiting import Future, Timers
from ..cache.cache import Cache, Found
from ..cache.routes import Route
from ..cache.state import VALID, Origin
from ..endpoint_info import EndpointInfo


class Sampling:
    def __init__(self, info: EndpointInfo, cache: Cache, stale_timers: Timers) -> None:
        self._info = info
        self._cache = cache
        self._stale_timers = stale_timers
        self._checked: Future[bool] | None = None  # from when the sample is full

    async def spares(self, route: Route) -> bool:
        """Wait for the sample's checks, but no longer than for a check of the route itself."""
        if self._is_outside(route):
            if self._checked is None:
                self._checked = Future()
                self._stale_timers.start(functools.partial(self._checked.set, True))
            self._wake_if_decided()
            await self._checked
        if self._is_outside(route):
            return True
        if self._is_sampled(route):
            self._cache.sample.begin_check(route.gid)
        return False

    def has_spared(self, found: Found, now: float) -> bool:
        """Whether the sample's checks stand for all that is suspect about this path."""
        address, route, _ = found
        if not (route and self._checked and self._checked.result):
            return False
        has_address = address is None or self._cache.state_of(address, now) is VALID
        return has_address and self._is_outside(route)

    def end_check(self, gid: bytes) -> None:
        self._cache.sample.end_check(self._cache.routes.canonical(gid))
        self._wake_if_decided()

    def start_over(self) -> None:
        checked, self._checked = self._checked, None
        if checked:
            checked.set(True)

    def _wake_if_decided(self) -> None:
        if self._checked and self._cache.sample.is_decided:
            self._checked.set(True)

    def _is_sampled(self, route: Route) -> bool:
        """Whether it is a table's route, in doubt only through an event, that a table will renew.

        With no later table, a route outside the sample would never be checked.
        """
        is_from_table = route.origin is Origin.TABLE and route.state is VALID
        options = self._info.context.options
        prefetch = options.route_prefetch
        is_renewed = prefetch == "all" or (prefetch == "yes" and self._info.is_default)
        return is_from_table and is_renewed and options.serve_stale

    def _is_outside(self, route: Route) -> bool:
        return self._is_sampled(route) and not self._cache.sample.needs(route.gid)
