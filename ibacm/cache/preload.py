"""Changes to many rows at once: a table, a route file's block, new settings or a flush.

Each function yields after every few milliseconds of work, so that its caller can serve clients.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

import attrs

from libacm.path import PATH_RECORD

from ..config.routes import RouteBlock
from .cache import Cache, Load, differences
from .keys import PLAIN
from .routes import ORIGINS, ROW, Route, split_path
from .state import CONTRADICTED, SUSPECT, VALID, Origin, staggered

_Item = TypeVar("_Item")
_SLICE = 100


def _in_slices(items: Iterable[_Item], take: Callable[[_Item], None]) -> Iterator[None]:
    remaining = iter(items)
    while batch := list(itertools.islice(remaining, _SLICE)):
        for item in batch:
            take(item)
        yield


def load_table(cache: Cache, records: bytes, began: int, now: float) -> Iterator[None]:
    """The table replaces all plain routes, but for those with news since it was asked for."""
    routes, size, life = cache.routes, PATH_RECORD.size, cache.settings.route_life

    def take(start: int) -> None:
        gid, lid, template = split_path(records[start : start + size])
        old = routes.by_gid(gid)
        if (old and old.sequence > began) or cache.is_overtaken(gid, lid, began):
            return
        heard = old.heard if old else 0
        _replace(
            cache, Route(gid, lid, template, Origin.TABLE, VALID, began, heard, now, now + life)
        )

    def drop_if_unlisted(route: Route) -> None:
        is_plain = route.parameters == PLAIN and not route.is_for_lid
        if is_plain and route.template and route.sequence < began:
            cache.remove(route)

    yield from _in_slices(range(0, len(records), size), take)
    yield from _each_route(cache, drop_if_unlisted)
    cache.table = Load(len(records) // size, now, began, life=life)
    cache.trust.note_table(began)
    cache.audited = now
    cache.tick()


def load_file(
    cache: Cache,
    block: RouteBlock,
    load: Load,
    template_of: Callable[[int, int], bytes],
    random: Callable[[], float],
) -> Iterator[None]:
    """What an earlier file said is replaced. What the fabric said is kept, as it may be newer.

    `template_of` takes a row's LID and parameters.
    """
    routes, now = cache.routes, load.time
    life = load.life = cache.settings.route_life
    state = VALID if load.is_trusted else SUSPECT
    is_trusted, cache.route_file = load.is_trusted, None

    def take(columns: tuple[int, int, int]) -> None:
        lid, guid, parameters = columns
        gid = routes.prefix + guid.to_bytes(8, "big")
        # The file may be older than a denial, and an untrusted one older than any news.
        if cache.was_denied(gid, lid, 0) if is_trusted else cache.is_overtaken(gid, lid, 0):
            return
        times = load.sequence, 0, now, now + staggered(life, random())
        row = Route(gid, lid, template_of(lid, parameters), Origin.PRELOADED, state, *times)
        _offer(cache, row, is_trusted)

    def drop_if_unlisted(route: Route) -> None:
        if route.origin is Origin.PRELOADED and route.sequence < load.sequence:
            cache.remove(route)

    rows = zip(block.lids, block.guids, block.parameters)
    if len(routes) or cache.denials or not 0 < len(set(block.guids)) == len(block.guids):
        yield from _in_slices(rows, take)
        yield from _each_route(cache, drop_if_unlisted)
    else:  # as at start-up: there is nothing to compare with, which makes it ten times as fast
        numbers, packed = {b"": 0}, bytearray((max(block.lids) + 1) * ROW.size)
        origin = ORIGINS.index(Origin.PRELOADED)
        for lid, guid, parameters in rows:
            number = numbers.setdefault(template_of(lid, parameters), len(numbers))
            ends = now + staggered(life, random())
            fields = guid.to_bytes(8, "big"), number, origin, state, load.sequence, 0, now, ends
            ROW.pack_into(packed, lid * ROW.size, *fields)
        routes.fill(packed, list(numbers))
    cache.route_file = load
    cache.tick()


def apply_settings(cache: Cache, random: Callable[[], float]) -> Iterator[None]:
    """Apply today's settings to rows that were made under others, after a reload or a restart.

    A row that they could not have made, or can never check, is dropped. A shorter lifetime counts
    from when the row was learnt. A longer one renews no row.
    """
    settings, addresses = cache.settings, cache.addresses

    def take_address(key: bytes) -> None:
        row = addresses.pinned.get(key) or addresses.learnt.get(key)
        if row is None or row.origin is Origin.LOCAL:
            return
        if settings.asks_peers or row.origin is Origin.NEIGHBOUR:
            row.expires = min(row.expires, row.learnt + settings.address_life)
        else:
            addresses.remove(key)

    def take_route(route: Route) -> None:
        life = settings.life_of_route(route.origin)
        if (
            (route.origin is Origin.GROUP and not settings.has_group_routes)
            or (route.origin is Origin.PRELOADED and not settings.has_route_file)
            or (route.parameters.service_id and not settings.keeps_service_ids)
        ):
            cache.remove(route, was_wrong=False)
        elif route.template and route.expires > route.learnt + life:
            is_from_file = route.origin is Origin.PRELOADED
            route.expires = route.learnt + staggered(life, random() * is_from_file)
            cache.routes.put(route)

    if not settings.has_route_file:
        cache.route_file = None
    for load in filter(None, (cache.table, cache.route_file)):
        load.life = min(load.life, settings.route_life)
    yield from _in_slices([*addresses.pinned, *addresses.learnt], take_address)
    yield from _each_route(cache, take_route)
    cache.tick()


def flush_routes(cache: Cache) -> Iterator[None]:
    """Remove all routes, even those that no entry shows because their address has gone."""
    cache.table = None
    if cache.route_file:
        cache.route_file.rows = 0
    yield from _each_route(cache, lambda route: cache.remove(route, was_wrong=False))


def _each_route(cache: Cache, take: Callable[[Route], None]) -> Iterator[None]:
    """No route is read ahead, since news may change it between two slices."""
    for count, route in enumerate(cache.routes, 1):
        take(route)
        if count % (4 * _SLICE) == 0:
            yield


def _offer(cache: Cache, row: Route, is_trusted: bool) -> None:
    """Where a trusted file and the fabric disagree, neither is served until the SA has answered."""
    routes = cache.routes
    known = {each.key: each for each in routes.to_port(row.gid) + routes.at_lid(row.lid)}
    live = [
        each
        for each in known.values()
        if each.origin is not Origin.PRELOADED
        and each.state is not CONTRADICTED
        and (each.template or each.heard > cache.trust.route_epoch)
    ]
    disagreeing = [
        each
        for each in live
        if (each.gid, routes.base(each.lid)) != (row.gid, routes.base(row.lid))
        or (each.key == row.key and each.template and differences(each.path, row.path))
    ]
    old = known.get(row.key)
    if disagreeing:
        for each in disagreeing if is_trusted else ():
            if each.template:
                cache.contradict(each)
    elif old and old.state is CONTRADICTED and not (is_trusted and old.origin is Origin.PRELOADED):
        pass
    elif old is None or old not in live or not old.template:
        _replace(cache, attrs.evolve(row, heard=old.heard if old else 0))
    elif is_trusted and (old.origin is Origin.SA or not cache.is_confirmed(old, row.learnt)):
        _replace(cache, attrs.evolve(row, heard=old.heard))


def _replace(cache: Cache, row: Route) -> None:
    """Older routes go if they lead to this port at another LID, or to another port at this LID."""
    routes, old = cache.routes, None
    for other in routes.to_port(row.gid):
        if routes.base(other.lid) != routes.base(row.lid):
            cache.remove(other)
        elif other.key == row.key:
            old = other
    for other in routes.at_lid(row.lid) if row.gid[:8] == routes.prefix else ():
        if other.gid != row.gid and max(other.sequence, other.heard) < row.sequence:
            cache.remove(other)
    cache.put(row, replacing=old)
