"""Loads the route file into one port's endpoints, while the daemon serves."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from typing import NoReturn

import trio

from libacm.addresses import NO_GID

from ..base.context import Context
from ..base.waiting import Signal
from ..cache.cache import Load
from ..cache.preload import load_file
from ..cache.routes import split_path
from ..cache.trust import RouteFileTrust
from ..config.lines import Problem
from ..config.routes import RouteBlock, read_routes
from ..endpoint_info import EndpointInfo
from ..fabric.interface import PARTITION_MASK
from .endpoint import Endpoint


class Preloader:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._wanted: list[Endpoint] = []
        self._added = Signal()
        self.trust = RouteFileTrust()
        self._is_restored = False
        self._done = trio.Event()
        self._done.set()
        self.problems: tuple[Problem, ...] = ()  # of the route file, when it was last read

    def load(self, endpoint: Endpoint) -> None:
        if self._context.options.route_preload != "none":
            self._wanted.append(endpoint)
            if self._done.is_set():
                self._done = trio.Event()
            self._added.set()

    def reload(self, endpoints: list[Endpoint]) -> None:
        self.problems, self._is_restored = (), False
        for endpoint in endpoints:
            self.load(endpoint)

    def restore(self, trust: RouteFileTrust) -> None:
        """A restart counts as a reload, but does not read the same file again."""
        self.trust, self._is_restored = trust, True

    def abandon(self) -> None:
        self._done.set()

    async def wait(self) -> None:
        await self._done.wait()

    async def wait_unless_restored(self) -> None:
        """A restored cache has routes to serve, and clients are waiting for them."""
        if not self._is_restored:
            await self.wait()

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
        path, info = self._context.options.route_data_file, endpoints[0].info
        if self._is_restored:
            await endpoints[0].wait_settled()  # an event during the restart would outdate the file
            version, _ = await trio.to_thread.run_sync(_version_of, path, abandon_on_cancel=True)
            loads = [each.cache.route_file for each in endpoints]
            if all(load and load.rows and load.version == version for load in loads):
                return
        guid, lid = int.from_bytes(info.state.gid.packed[8:], "big"), info.state.lid
        (version, written_at), block = await trio.to_thread.run_sync(
            lambda: (_version_of(path), read_routes(path, guid, lid)), abandon_on_cancel=True
        )
        block = self._check(block, info, path)
        for endpoint in endpoints:
            cache, random = endpoint.cache, self._context.random.random
            if not cache.settings.has_route_file:  # a reload has turned it off meanwhile
                continue
            if cache.route_file and not cache.route_file.is_trusted:
                self.trust.is_outdated = True
            is_trusted = self.trust.take(version, written_at)
            load = Load(len(block.lids), trio.current_time(), cache.tick(), is_trusted, version)
            await endpoint.load(load_file(cache, block, load, _templates(endpoint.info), random))

    def _check(self, block: RouteBlock, info: EndpointInfo, path: str) -> RouteBlock:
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
        self._context.log.info("preloading %d routes from LID %d", len(block.lids), info.state.lid)
        return block


def _templates(info: EndpointInfo) -> Callable[[int, int], bytes]:
    """A function from a row's LID and parameters to the template of its route."""
    state = info.state

    @functools.cache
    def template(parameters: int, is_to_ourselves: bool) -> bytes:
        sl, mtu, rate = parameters.to_bytes(3, "big")
        packet_lifetime = 0 if is_to_ourselves else state.subnet_timeout
        path = info.path_to(NO_GID, 0, mtu=mtu, rate=rate, sl=sl, lifetime=packet_lifetime)
        return split_path(path[:8] + state.gid.packed + path[24:])[2]

    return lambda lid, parameters: template(parameters, lid == state.lid)


def _version_of(path: str) -> tuple[str, float]:
    """What tells this version of the file from others, and when it was written."""
    try:
        status = os.stat(path)
    except OSError:
        return "", 0.0
    return f"{path} {status.st_mtime_ns} {status.st_size}", status.st_mtime
