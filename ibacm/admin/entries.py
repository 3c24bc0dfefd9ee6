"""Counting, listing and flushing an endpoint's entries, a slice at a time."""

from __future__ import annotations

import itertools
from collections.abc import Awaitable, Callable, Iterable

import attrs
import trio

from libacm.addresses import Address, AddressType, Gid

from ..resolve.cache import Cache
from ..resolve.destination import PLAIN, Destination, Origin, State
from ..topology.endpoint import Endpoint
from .protocol import Condition, Row

TakeTurn = Callable[[], Awaitable[None]]

# Each slice is about a millisecond of work.
COUNT_SLICE = 1000
CHANGE_SLICE = 200


class Slices:
    """An endpoint's entries as they were when the walk began. Some may have gone since."""

    def __init__(self, endpoint: Endpoint, size: int, take_turn: TakeTurn) -> None:
        self._endpoint = endpoint
        self._entries = iter(endpoint.cache)
        self._size = size
        self._take_turn = take_turn

    def __aiter__(self) -> Slices:
        return self

    async def __anext__(self) -> list[Destination]:
        await self._take_turn()
        found = list(itertools.islice(self._entries, self._size))
        if not found or self._endpoint.is_closed:
            raise StopAsyncIteration
        return found


class Selection:
    """The entries for some addresses, or all.

    Unless `exact`, a LID or a GID selects whatever leads there.
    """

    def __init__(self, addresses: Iterable[Address], *, exact: bool = False) -> None:
        self._keys = {address.key for address in addresses}
        wide = () if exact else self._keys
        self._gids = {Gid(key[1:]) for key in wide if key[0] == AddressType.GID}
        self._lids = {int.from_bytes(key[1:], "big") for key in wide if key[0] == AddressType.LID}

    def __contains__(self, entry: Destination) -> bool:
        if not self._keys or entry.key in self._keys:
            return True
        peer = entry.peer
        return peer is not None and (peer.gid in self._gids or peer.lid in self._lids)


def condition_of(cache: Cache, entry: Destination, now: float) -> Condition | None:
    """None for an entry that holds nothing. The cache expires an entry only when it is used."""
    if now < entry.good_until:
        return Condition.READY
    if cache.remembered_failure(entry, now):
        return Condition.FAILED
    has_address = entry.peer and not entry.is_port_address
    if (has_address and now >= entry.address_expires) or (
        entry.path and now >= entry.route_expires
    ):
        return Condition.EXPIRED
    if entry.path:
        return Condition.SUSPECT
    state = entry.state
    if state is State.INIT or not (entry.peer or entry.lookup):
        return None
    return Condition[state.name]


async def count_entries(endpoint: Endpoint, take_turn: TakeTurn) -> dict[str, int]:
    counts = dict.fromkeys(Condition.__members__, 0)
    async for entries in Slices(endpoint, COUNT_SLICE, take_turn):
        now = trio.current_time()
        conditions = [condition_of(endpoint.cache, entry, now) for entry in entries]
        for condition in Condition:
            counts[condition.name] += conditions.count(condition)
    return counts


def rows_of(cache: Cache, entries: Iterable[Destination]) -> list[Row]:
    now = trio.current_time()
    return [
        _row(entry, condition, now)
        for entry in entries
        if (condition := condition_of(cache, entry, now))
    ]


def _row(entry: Destination, condition: Condition, now: float) -> Row:
    failure = entry.failure if condition is Condition.FAILED else None
    variant = {}
    if entry.variant is not PLAIN:
        variant = attrs.asdict(entry.variant, filter=lambda field, value: value != field.default)
    return Row(
        entry.key.hex(),
        variant,
        condition.name,
        entry.path.hex(),
        entry.peer.gid if entry.peer else failure.gid if failure else None,
        round(now - entry.learnt_at, 1) if entry.peer else None,
        entry.hits,
        entry.address_origin.value if entry.address_origin else None,
        entry.route_origin.value if entry.route_origin else None,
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
        async for entries in Slices(endpoint, CHANGE_SLICE, take_turn):
            now = trio.current_time()
            for entry in entries:
                if entry in selection and entry in endpoint.cache and not entry.is_local:
                    result.flushed += condition_of(endpoint.cache, entry, now) is not None
                    origins = entry.address_origin, entry.route_origin
                    result.preloaded += Origin.PRELOADED in origins
                    endpoint.lookups.flush(entry)
    return result
