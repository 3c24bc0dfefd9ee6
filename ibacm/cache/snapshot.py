"""The stored form of a daemon's caches and counters, which a restart carries over.

    "ibacmsnp" | version, 4 bytes | CRC-32 of the rest, 4 bytes | JSON

Numbers are big-endian, and bytes within the JSON are hex. Times are seconds from the moment of the
snapshot, and `Infinity` is never. Every later release must read each version, so a change to what
is stored, `routes.ROW` included, needs a new version and a conversion from the old. A key that
is only added needs neither, if its reader has a default: earlier releases ignore it.
"""

from __future__ import annotations

import json
import struct
import zlib
from typing import Any

import attrs

from libacm.addresses import Gid

from .addresses import AddressRow, Refuted
from .cache import Cache, Load
from .keys import PLAIN, Key, PathParameters
from .routes import ROW, Route
from .state import NEVER, Origin, State

Document = dict[str, Any]

VERSION = 1
_HEADER = struct.Struct(">8sII")
_MAGIC = b"ibacmsnp"
_ORIGINS = {origin.value: origin for origin in Origin}
_STATES = tuple(State)


def encode(document: Document) -> bytes:
    body = json.dumps(document, separators=(",", ":")).encode()
    return _HEADER.pack(_MAGIC, VERSION, zlib.crc32(body)) + body


def decode(data: bytes) -> Document:
    """Raises ValueError, with the reason."""
    magic, version, crc = _HEADER.unpack_from(data.ljust(_HEADER.size))
    body = data[_HEADER.size :]
    if magic == _MAGIC and version > VERSION:
        raise ValueError(f"it is of version {version}, from a later release")
    if (magic, version, crc) != (_MAGIC, VERSION, zlib.crc32(body)):
        raise ValueError("it is cut or damaged")
    document: Document = json.loads(body)
    return document


def dump_cache(cache: Cache, now: float) -> Document:
    """Without our own addresses, the hosts file and failures, which the next daemon finds anew."""
    addresses, routes, uses = cache.addresses, cache.routes, cache.uses
    pinned = {key: row for key, row in addresses.pinned.items() if row.origin is not Origin.LOCAL}
    return {
        "sequence": cache.sequence,
        "epoch": cache.trust.route_epoch,
        "address_epoch": cache.trust.address_epoch,
        "settings": attrs.asdict(cache.settings),
        "follow_up": cache.follow_up - now,
        "addresses": _dump_addresses({**pinned, **addresses.learnt.used}, now),
        "spare_addresses": _dump_addresses(addresses.learnt.unused, now),
        "rows": routes.rows.hex(),
        "rows_time": routes.clock_offset - now,
        "templates": [template.hex() for template in routes.templates],
        "routes": [_dump_route(route, now) for route in routes.others.used.values()],
        "spare_routes": [_dump_route(route, now) for route in routes.others.unused.values()],
        "asked": [
            (key.destination.hex(), _dump_parameters(key.parameters), hits)
            for key, hits in uses.of_local_clients()
        ],
        "route_file": _dump_load(cache.route_file, now),
        "table": _dump_load(cache.table, now),
        "sample_has_failed": cache.trust.has_sample_failed,
    }


def restore_cache(cache: Cache, saved: Document, then: float) -> None:
    """Into a new cache. `then` is the moment of the snapshot, on this process's clock."""
    unhex = bytes.fromhex
    for name, keep in ("addresses", True), ("spare_addresses", False):
        for key, gid, qpn, origin, state, sequence, learnt, expires, listed in saved[name]:
            times = sequence, then + learnt, then + expires
            row = AddressRow(unhex(gid), qpn, _ORIGINS[origin], _STATES[state], *times)
            row.listed = listed and unhex(listed)
            cache.addresses.put(unhex(key), row, keep=keep)
    rows = bytearray.fromhex(saved["rows"])
    if len(rows) % ROW.size:
        raise ValueError("a route is cut")
    cache.routes.fill(rows, [unhex(template) for template in saved["templates"]])
    cache.routes.clock_offset = then + saved["rows_time"]
    for name, keep in ("routes", True), ("spare_routes", False):
        for fields in saved[name]:
            cache.routes.put(_route(fields, then), keep=keep)
    cache.uses.restore(
        (Key(unhex(key), _parameters(parameters)), hits) for key, parameters, hits in saved["asked"]
    )
    cache.route_file, cache.table = _load(saved["route_file"], then), _load(saved["table"], then)
    cache.sequence, cache.follow_up = saved["sequence"], then + saved.get("follow_up", NEVER)
    cache.trust.note_table(cache.table.sequence if cache.table else 0)
    cache.trust.note_event(saved["address_epoch" if "address_epoch" in saved else "epoch"])
    cache.trust.doubt_routes(saved["epoch"], check_each=saved["sample_has_failed"])


def dump_refuted(refuted: Refuted) -> list[Any]:
    return [(key.hex(), gid.hex(), is_by_peer) for key, (gid, is_by_peer) in refuted.items()]


def restore_refuted(saved: list[Any]) -> Refuted:
    return {bytes.fromhex(key): (bytes.fromhex(gid), by_peer) for key, gid, by_peer in saved}


def _dump_addresses(rows: dict[bytes, AddressRow], now: float) -> list[Any]:
    return [
        (
            *(key.hex(), row.gid.hex(), row.qpn, row.origin.value, row.state, row.sequence),
            *(round(row.learnt - now, 2), round(row.expires - now, 2)),
            row.listed and row.listed.hex(),
        )
        for key, row in rows.items()
    ]


def _dump_route(route: Route, now: float) -> list[Any]:
    return [
        *(route.gid.hex(), route.lid, route.template.hex(), route.origin.value, route.state),
        *(route.sequence, route.heard, route.learnt - now, route.expires - now),
        *(_dump_parameters(route.parameters), route.is_for_lid),
    ]


def _route(fields: list[Any], then: float) -> Route:
    gid, lid, template, origin, state, sequence, heard, learnt, expires, asked, for_lid = fields
    path = bytes.fromhex(gid), lid, bytes.fromhex(template)
    times = sequence, heard, then + learnt, then + expires
    return Route(*path, _ORIGINS[origin], _STATES[state], *times, _parameters(asked), for_lid)


def _dump_parameters(parameters: PathParameters) -> PathParameters | None:
    return None if parameters is PLAIN else parameters


def _parameters(fields: list[Any] | None) -> PathParameters:
    if fields is None:
        return PLAIN
    sgid, slid, dgid, *classes = fields
    return PathParameters(Gid(sgid), slid, Gid(dgid), *classes)


def _dump_load(load: Load | None, now: float) -> Document | None:
    return attrs.asdict(attrs.evolve(load, time=load.time - now)) if load else None


def _load(saved: Document | None, then: float) -> Load | None:
    return Load(**{**saved, "time": then + saved["time"]}) if saved else None
