"""A request that `observe yes` has declined, and what can still be found out about it."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import trio

from libacm.addresses import Address

from ..cache.keys import Key
from ..cache.policy import Caller

if TYPE_CHECKING:
    from ..cache.cache import Cache
    from .audit import Auditor, Finding
    from .lookup import Lookups


class Declined(NamedTuple):
    """Its coroutines await only futures, so run them with `start`."""

    cache: Cache
    lookups: Lookups
    auditor: Auditor
    address: Address
    key: Key
    source: Address | None
    caller: Caller

    def is_cached(self) -> bool:
        return self.lookups.would_serve(self.key, self.caller)

    async def look_up(self) -> int:
        """Put the path into the cache. Returns the number of SA queries that this took."""
        return await self.lookups.fill(self.address, self.key, self.source)

    async def audit(self) -> Finding | None:
        """None if the route is not one that the SA can confirm, so no query was sent."""
        route = self.cache.find(self.key, trio.current_time()).route
        return await self.auditor.audit(route) if route and self.auditor.can_audit(route) else None
