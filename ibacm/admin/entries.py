"""Counting, listing and flushing an endpoint's entries, a slice at a time.

An entry is a destination as clients know it: a key, with the rows that the tables have for it.
"""

from __future__ import annotations

import itertools
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator
from typing import NamedTuple

import attrs
import trio

from libacm.addresses import Address, Gid

from ..cache.cache import Rows, is_plausible
from ..cache.failures import Failure
from ..cache.keys import PLAIN, Key
from ..cache.policy import Caller, Decision, Failed
from ..cache.preload import flush_routes
from ..cache.state import ABSENT, NEVER, SUSPECT, VALID, Origin
from ..topology.endpoint import Endpoint
from .protocol import Condition, Row

TakeTurn = Callable[[], Awaitable[None]]

# Each slice is one or two milliseconds of work.
COUNT_SLICE = 400
CHANGE_SLICE = 200


class Entry(NamedTuple):
    key: Key
    found: Rows
    condition: Condition
    failure: Failure | None

    @property
    def path(self) -> bytes:
        route = self.found.route
        return route.path if route and route.state in (VALID, SUSPECT) else b""

    @property
    def gid(self) -> bytes:
        address, route = self.found
        if self.failure and not address:
            return self.failure.gid or self.key.gid
        return address.gid if address else route.gid if route and self.path else b""


def entry_of(endpoint: Endpoint, key: Key, now: float) -> Entry | None:
    """None for a key that holds nothing."""
    cache = endpoint.cache
    found = address, route = cache.find(key, now)
    failure = cache.failure(key, now) if cache.failures else None
    decision = cache.decide_path(found, now, Caller.CLIENT, failure.kind if failure else Failed.NO)
    if decision is Decision.SERVE:
        return Entry(key, found, Condition.READY, None)
    if decision is Decision.REFUSE:
        return Entry(key, found, Condition.FAILED, failure)
    if is_plausible(route, now) and (address is None or is_plausible(address, now)):
        condition = Condition.SUSPECT
    elif key in endpoint.lookups.active:
        is_asked = key.destination in endpoint.peers.queries
        condition = Condition.QUERY_ADDR if is_asked else Condition.QUERY_ROUTE
    elif any(row and row.state is not ABSENT and now >= row.expires for row in (address, route)):
        condition = Condition.EXPIRED
    elif address:
        condition = Condition.ADDR_RESOLVED
    else:
        return None
    return Entry(key, found, condition, None)


def keys_of(endpoint: Endpoint) -> Iterator[Key]:
    cache, active = endpoint.cache, list(endpoint.lookups.active)
    cold = (key for key in active if not cache.is_listed(key) and key not in cache.uses)
    return itertools.chain((key for key in cold if key not in cache.failures), cache.keys())


class Slices(AsyncIterator[list[Entry]]):
    """An endpoint's entries, which may change between two slices."""

    def __init__(self, endpoint: Endpoint, size: int, take_turn: TakeTurn) -> None:
        self._endpoint = endpoint
        self._keys = keys_of(endpoint)
        self._size = size
        self._take_turn = take_turn

    async def __anext__(self) -> list[Entry]:
        await self._take_turn()
        keys, now = list(itertools.islice(self._keys, self._size)), trio.current_time()
        if not keys or self._endpoint.is_closed:
            raise StopAsyncIteration
        return [entry for key in keys if (entry := entry_of(self._endpoint, key, now))]


class Selection:
    """The entries for some addresses, or all.

    Unless `exact`, a LID or a GID selects whatever leads there.
    """

    def __init__(self, addresses: Iterable[Address], *, exact: bool = False) -> None:
        self._keys = {address.key for address in addresses}
        self.is_everything = not self._keys
        wide = () if exact else list(map(Key, self._keys))
        self._gids = {key.gid for key in wide if key.gid}
        self._lids = {key.lid for key in wide if key.lid}

    def __contains__(self, entry: Entry) -> bool:
        if self.is_everything or entry.key.destination in self._keys:
            return True
        route = entry.found.route
        return entry.gid in self._gids or (route is not None and route.lid in self._lids)


async def count_entries(endpoint: Endpoint, take_turn: TakeTurn) -> dict[str, int]:
    """A large cache takes long to count, so the counts are kept until it changes."""
    cache, counted = endpoint.cache, endpoint.entry_counts
    version = cache.sequence + len(cache.uses)  # a hit may add an entry, and takes no number
    if counted and counted[0] == version and trio.current_time() < counted[1]:
        return counted[2].copy()
    counts, until = dict.fromkeys(Condition.__members__, 0), NEVER
    async for entries in Slices(endpoint, COUNT_SLICE, take_turn):
        now = trio.current_time()
        for entry in entries:
            counts[entry.condition.name] += 1
            for row in entry.found.address, entry.found.route, entry.failure:
                if row and now < row.expires < until:
                    until = row.expires
    endpoint.entry_counts = version, until, counts.copy()
    return counts


def rows_of(endpoint: Endpoint, entries: Iterable[Entry]) -> list[Row]:
    now = trio.current_time()
    return [_row(endpoint, entry, now) for entry in entries]


def _row(endpoint: Endpoint, entry: Entry, now: float) -> Row:
    key, (address, route), condition, failure = entry
    path = entry.path
    rows = [row for row in (address, route if path else None) if row]
    asked = zip(PLAIN._fields, key.parameters, PLAIN)
    return Row(
        key.destination.hex(),
        {name: value for name, value, unset in asked if value != unset},
        condition.name,
        path.hex(),
        Gid(entry.gid) if entry.gid else None,
        round(now - max(row.learnt for row in rows), 1) if rows else None,
        endpoint.cache.uses.hits(key),
        address.origin.value if address else None,
        route.origin.value if route and path else None,
        failure.status if failure else 0,
    )


@attrs.define
class Flushed:
    flushed: int = 0
    preloaded: int = 0  # of those


async def flush_entries(
    endpoints: Iterable[Endpoint], selection: Selection, take_turn: TakeTurn
) -> Flushed:
    """The node's own addresses stay: nothing but the port could tell us of them again."""
    result = Flushed()
    for endpoint in endpoints:
        # Entries share routes, so all are chosen before any goes.
        chosen = []
        async for entries in Slices(endpoint, CHANGE_SLICE, take_turn):
            for entry in filter(selection.__contains__, entries):
                origins = [row.origin for row in entry.found if row]
                if Origin.LOCAL not in origins:
                    chosen.append(entry.key)
                    result.preloaded += Origin.PRELOADED in origins
        result.flushed += len(chosen)
        for start in range(0, len(chosen), CHANGE_SLICE):
            await take_turn()
            for key in chosen[start : start + CHANGE_SLICE]:
                endpoint.cache.flush(key, trio.current_time())
        if selection.is_everything:
            await endpoint.load(flush_routes(endpoint.cache))
    return result
