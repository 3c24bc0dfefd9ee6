"""Loads the hosts file and the route file into one port's endpoints, while the daemon serves."""

from __future__ import annotations

import os
from typing import NoReturn

import trio

from ..base.context import Context
from ..base.waiting import Signal
from ..cache.cache import Load
from ..cache.preload import load_file
from ..cache.state import NEVER, lifetime
from ..config.lines import Problem
from ..config.routes import RouteBlock, read_routes
from ..endpoint_info import EndpointInfo
from ..fabric.interface import PARTITION_MASK
from .endpoint import Endpoint


class Preloader:
    """After a port event, or once one of its routes was wrong, the route file may be out of date.

    Its routes then start suspect, until a reload finds that it has been rewritten.
    """

    def __init__(self, context: Context) -> None:
        self._context = context
        self._wanted: list[Endpoint] = []
        self._added = Signal()
        self._is_trusted = True
        self._events = 0
        self._is_reloading = False
        self._version = ""
        self._is_restored = False
        self._done = trio.Event()
        self._done.set()
        self.problems: tuple[Problem, ...] = ()  # of the route file, when it was last read

    def load(self, endpoint: Endpoint) -> None:
        options = self._context.options
        # With no peers to ask, a line that expired could never be renewed.
        life = NEVER if options.addr_prot == "none" else lifetime(options.addr_timeout)
        endpoint.cache.addresses.load(self._context.config.hosts, trio.current_time(), life)
        endpoint.cache.failures.clear()
        endpoint.cache.changed()
        endpoint.lookups.end_needless()
        if options.route_preload != "none" or endpoint.cache.route_file:
            self._wanted.append(endpoint)
            if self._done.is_set():
                self._done = trio.Event()
            self._added.set()

    def reload(self, endpoints: list[Endpoint]) -> None:
        self.problems = ()
        for endpoint in endpoints:
            self.load(endpoint)
        self._is_reloading = bool(self._wanted)

    def distrust(self) -> None:
        self._is_trusted = False
        self._events += 1

    def dump(self) -> tuple[bool, str]:
        return self._is_trusted, self._version

    def restore(self, is_trusted: bool, version: str) -> None:
        """A restart counts as a reload, but does not read the same file again."""
        self._is_trusted, self._version, self._is_reloading = is_trusted, version, True
        self._is_restored = True

    def abandon(self) -> None:
        self._done.set()

    async def wait(self) -> None:
        await self._done.wait()

    async def run(self) -> NoReturn:
        while True:
            await self._added.wait()
            while self._wanted:
                endpoints = [each for each in dict.fromkeys(self._wanted) if not each.is_closed]
                self._wanted = []
                if endpoints:
                    await self._load_routes(endpoints)
            self._done.set()

    async def _load_routes(self, endpoints: list[Endpoint]) -> None:
        for load in filter(None, (each.cache.route_file for each in endpoints)):
            self._is_trusted &= load.is_trusted
        options, is_restored, self._is_restored = self._context.options, self._is_restored, False
        if is_restored and options.route_preload != "none":
            path = options.route_data_file
            version = await trio.to_thread.run_sync(_version_of, path, abandon_on_cancel=True)
            loads = [each.cache.route_file for each in endpoints]
            if all(load and load.rows and load.version == version for load in loads):
                self._is_reloading = False
                return
            # It is not yet known whether the gap hid an event, so only a rewritten file is trusted.
            self._is_trusted = False
        block = await self._read(endpoints[0].info)
        for endpoint in endpoints:
            cache, now = endpoint.cache, trio.current_time()
            load = Load(len(block.lids), now, cache.tick(), self._is_trusted, self._version)
            await endpoint.load(load_file(cache, endpoint.info, block, load))
            if options.route_preload == "none":
                cache.route_file = None

    async def _read(self, info: EndpointInfo) -> RouteBlock:
        options, events, port = self._context.options, self._events, info.state
        is_reloading, self._is_reloading = self._is_reloading, False
        if options.route_preload == "none":
            return RouteBlock()
        guid, path = int.from_bytes(port.gid.packed[8:], "big"), options.route_data_file
        version, block = await trio.to_thread.run_sync(
            lambda: (_version_of(path), read_routes(path, guid, port.lid)), abandon_on_cancel=True
        )
        # Each row is for whichever partition the two ports share, and does not say which.
        if len({pkey & PARTITION_MASK for pkey in info.state.pkeys} - {0}) > 1:
            why = (
                f"it has no P_Keys, and {info.device_name} port {info.port} has several partitions"
            )
            advice = "routes will come from the SA, for which there is `route_prefetch`"
            block = RouteBlock(problems=(Problem(path, 0, f"not used: {why}; {advice}"),))
        self.problems = block.problems
        for problem in block.problems:
            self._context.report(str(problem))
        self._context.log.info("preloading %d routes from LID %d", len(block.lids), port.lid)
        if is_reloading and version != self._version and events == self._events:
            self._is_trusted = True
        self._version = version
        return block


def _version_of(path: str) -> str:
    try:
        status = os.stat(path)
    except OSError:
        return ""
    return f"{path} {status.st_mtime_ns} {status.st_size}"
