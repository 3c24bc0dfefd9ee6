"""Puts the contents of the hosts file and the route file into an endpoint's cache."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, NoReturn, TypeVar

import trio

from libacm.addresses import Address, AddressType, Gid

from ..config.routes import read_routes
from ..context import Context
from ..fabric.interface import PortState
from ..retry import Signal
from ..topology.endpoint import Endpoint
from .cache import agree
from .destination import NEVER, Destination, Origin

_Line = TypeVar("_Line")
_SLICE = 200


class HostLine(NamedTuple):
    address: Address
    gid: Gid


class RouteRow(NamedTuple):
    lid: int
    guid: int
    sl: int
    mtu: int
    rate: int


def _lines(hosts: dict[bytes, bytes]) -> Iterable[HostLine]:
    for key, gid in hosts.items():
        yield HostLine(Address(AddressType(key[0]), key[1:]), Gid(gid))


class Preloader:
    """Loads the files into one port's endpoints, a slice at a time, while the daemon serves.

    What the fabric has told us is kept, but checked again where a file disagrees; what an
    earlier file said is replaced. After a port event, or once one of its routes was wrong, the
    route file may be out of date. Its routes then start suspect, until a reload finds a new file.
    """

    def __init__(self, context: Context) -> None:
        self._context = context
        self._wanted: list[Endpoint] = []
        self._added = Signal()
        self._is_trusted = True
        self._events = 0
        self._is_reloading = False
        self._file_version: object = None
        self._hosts = context.config.hosts
        self._done = trio.Event()
        self._done.set()

    def load(self, endpoint: Endpoint) -> None:
        if self._context.options.route_preload != "none" or self._context.config.hosts:
            self._want([endpoint])

    def reload(self, endpoints: list[Endpoint]) -> None:
        if endpoints:
            self._is_reloading = True
            self._want(endpoints)
        else:
            self._hosts = self._context.config.hosts

    def distrust(self) -> None:
        self._is_trusted = False
        self._events += 1

    def abandon(self) -> None:
        self._done.set()

    async def wait(self) -> None:
        await self._done.wait()

    async def run(self) -> NoReturn:
        while True:
            await self._added.wait()
            while self._wanted:
                await self._load_wanted()
            self._done.set()

    def _want(self, endpoints: list[Endpoint]) -> None:
        self._wanted += endpoints
        if self._done.is_set():
            self._done = trio.Event()
        self._added.set()

    async def _load_wanted(self) -> None:
        endpoints = [each for each in dict.fromkeys(self._wanted) if not each.is_closed]
        self._wanted = []
        if not endpoints:
            return
        if any(endpoint.cache.has_outdated_a_file for endpoint in endpoints):
            self.distrust()
        routes = await self._read_routes(endpoints[0].place.state)
        earlier_hosts, self._hosts = self._hosts, self._context.config.hosts
        for endpoint in endpoints:
            await _replace(
                endpoint,
                routes,
                lambda into, row: _load_route(into, row, self._is_trusted),
                lambda entry: entry.is_port_address and entry.route_origin is Origin.PRELOADED,
            )
            await _replace_hosts(endpoint, _lines(self._hosts), _lines(earlier_hosts))
            endpoint.cache.has_outdated_a_file = False

    async def _read_routes(self, port: PortState) -> Sequence[RouteRow]:
        options, events = self._context.options, self._events
        is_reloading, self._is_reloading = self._is_reloading, False
        if options.route_preload == "none":
            return ()
        guid, path = int.from_bytes(port.gid.packed[8:], "big"), options.route_data_file
        version, block = await trio.to_thread.run_sync(
            lambda: (_version_of(path), read_routes(path, guid, port.lid)), abandon_on_cancel=True
        )
        for problem in block.problems:
            self._context.report(str(problem))
        self._context.log.info("preloading %d routes from LID %d", len(block.lids), port.lid)
        if is_reloading and version != self._file_version and events == self._events:
            self._is_trusted = True
        self._file_version = version
        rows = zip(block.lids, block.guids, block.parameters)
        return [RouteRow(lid, guid, *route.to_bytes(3, "big")) for lid, guid, route in rows]


def _version_of(path: str) -> object:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return path, status.st_mtime_ns, status.st_size


async def _replace(
    endpoint: Endpoint,
    lines: Iterable[_Line],
    load: Callable[[Endpoint, _Line], list[Destination]],
    is_from_file: Callable[[Destination], bool],
) -> None:
    unlisted = {entry for entry in endpoint.cache if is_from_file(entry)}
    for count, line in enumerate(lines):
        if count % _SLICE == 0:
            await trio.lowlevel.checkpoint()
        if endpoint.is_closed:
            return
        unlisted.difference_update(load(endpoint, line))
    for count, entry in enumerate(unlisted):
        if count % _SLICE == 0:
            await trio.lowlevel.checkpoint()
        if is_from_file(entry):
            endpoint.lookups.flush(entry)


async def _replace_hosts(
    endpoint: Endpoint, lines: Iterable[HostLine], earlier: Iterable[HostLine]
) -> None:
    disputed: set[HostLine] = set()
    await _replace(
        endpoint,
        lines,
        functools.partial(_load_undisputed_host, disputed),
        lambda entry: entry.address_origin is Origin.PRELOADED,
    )
    # The fabric has outdated a line that the earlier file had too. A new line outdates the fabric.
    for count, line in enumerate(earlier if disputed else ()):
        if count % _SLICE == 0:
            await trio.lowlevel.checkpoint()
        disputed.discard(line)
    for count, line in enumerate(disputed):
        if count % _SLICE == 0:
            await trio.lowlevel.checkpoint()
        if not endpoint.is_closed:
            _load_host(endpoint, line, suspect=True)


def _has_better_route(entry: Destination, path: bytes) -> bool:
    """A file may confirm the fabric's answer. It never overrules it, since it may be the older."""
    if entry.route_origin in (None, Origin.PRELOADED):
        return False
    return not (entry.is_suspect and agree(entry.path, path))


def _load_route(endpoint: Endpoint, row: RouteRow, trusted: bool) -> list[Destination]:
    place, cache = endpoint.place, endpoint.cache
    gid = Gid(place.state.gid.packed[:8] + row.guid.to_bytes(8, "big"))
    is_own = row.lid == place.state.lid
    lifetime = 0 if is_own else place.state.subnet_timeout
    path = place.path_to(gid, row.lid, mtu=row.mtu, rate=row.rate, sl=row.sl, lifetime=lifetime)
    cache.doubt_routes_unlike(path, gid, row.lid)
    if cache.contradicts(gid, row.lid):
        return []
    loaded = []
    for address in Address.of(gid), Address.of(row.lid):  # the peer shares the first one's key
        entry = cache.obtain(address.key)
        if entry is None or _has_better_route(entry, path):
            continue
        loaded.append(entry)
        if entry.path == path and not (trusted and entry.is_suspect):
            continue
        cache.set_route(entry, path, gid, row.lid, Origin.PRELOADED)
        entry.route_is_suspect = not trusted
        if is_own:
            entry.route_expires = NEVER
        entry.refresh()
        endpoint.lookups.changed(entry)
    return loaded


def _load_undisputed_host(
    disputed: set[HostLine], endpoint: Endpoint, line: HostLine
) -> list[Destination]:
    entry = endpoint.cache.get(line.address.key)
    if entry and entry.peer and entry.peer.gid != line.gid:
        is_from_fabric = entry.address_origin not in (None, Origin.PRELOADED) or entry.qpn
        if is_from_fabric:
            disputed.add(line)
            return []
    return _load_host(endpoint, line, suspect=False)


def _load_host(endpoint: Endpoint, line: HostLine, *, suspect: bool) -> list[Destination]:
    """If `suspect`, the peers are asked on its next use, and one that has the address wins."""
    cache = endpoint.cache
    entry = cache.obtain(line.address.key)
    if entry is None or entry.is_local:
        return []
    before = entry.gid, entry.path, entry.is_suspect
    is_unchecked = entry.address_is_suspect and entry.address_origin is Origin.PRELOADED
    cache.set_address(entry, line.gid, Origin.PRELOADED)
    entry.address_is_suspect = suspect or is_unchecked
    port = cache.get(Address(AddressType.GID, line.gid.packed).key)
    if port and port.peer and port.route_origin is Origin.PRELOADED:
        if not _has_better_route(entry, port.path):
            cache.set_route(entry, port.path, line.gid, port.peer.lid, Origin.PRELOADED)
            entry.route_is_suspect = port.route_is_suspect
    elif entry.route_origin is Origin.PRELOADED:
        cache.drop_route(entry)
    entry.refresh()
    if (entry.gid, entry.path, entry.is_suspect) != before:  # or a check under way would be lost
        endpoint.lookups.changed(entry)
    return [entry]
