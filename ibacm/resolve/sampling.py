"""Decides which of a table's suspect routes need no check of their own. See `cache.sample`."""

from __future__ import annotations

import functools

from ..cache.cache import Cache, Found
from ..cache.routes import Route
from ..cache.state import VALID, Origin
from ..context import Context
from ..waiting import Future, Timers


class Sampling:
    def __init__(self, context: Context, cache: Cache, stale_timers: Timers) -> None:
        self._context = context
        self._cache = cache
        self._stale_timers = stale_timers
        self._checked: Future[bool] | None = None  # from when the sample is full

    async def spares(self, route: Route) -> bool:
        """Wait for the sample's checks, but no longer than for a check of the route itself."""
        if not self._is_outside(route):
            return False
        if self._checked is None:
            self._checked = Future()
            self._stale_timers.start(functools.partial(self._checked.set, True))
        self.note_answer()
        await self._checked
        return self._is_outside(route)

    def has_spared(self, found: Found, now: float) -> bool:
        """Whether the sample's checks stand for all that is suspect about this path."""
        address, route, _ = found
        if not (route and self._checked and self._checked.result):
            return False
        has_address = address is None or self._cache.state_of(address, now) is VALID
        return has_address and self._is_outside(route)

    def note_answer(self) -> None:
        if self._checked and self._cache.sample.is_decided:
            self._checked.set(True)

    def start_over(self) -> None:
        checked, self._checked = self._checked, None
        if checked:
            checked.set(True)

    def _is_outside(self, route: Route) -> bool:
        """Whether it is a table's route, in doubt only through an event, and not in the sample."""
        is_from_table = route.origin is Origin.TABLE and route.state is VALID
        is_sampled = is_from_table and self._context.options.serve_stale
        return is_sampled and not self._cache.sample.admits(route.gid)
