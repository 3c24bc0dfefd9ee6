"""One whole daemon: wires the sockets, the resolver, the fabric and the kernel together."""

from __future__ import annotations

import logging
import socket
import time
from collections.abc import Callable, Sequence
from random import Random
from typing import NoReturn

import attrs
import trio

from .admin.remote import NodeQueries
from .admin.status import Reloaded, changed_options
from .base.context import Context
from .base.host import Host, NetworkChange
from .base.limits import Limits
from .config.load import Config
from .config.options import Options
from .fabric.interface import Fabric
from .serve.accounting import KernelAccounting
from .serve.handover import Handover
from .serve.server import Server
from .topology.resolver import Resolver
from .topology.restart import Restorer, take_snapshot

# The options that a running daemon can change. The others shape its sockets, queues or groups.
RELOADABLE = frozenset(
    [
        *["log_file", "log_level"],
        *["timeout", "retries", "sa_depth", "addr_timeout", "route_timeout"],
        *["route_preload", "route_data_file", "addr_preload", "addr_data_file"],
        *["support_ips_in_addr_cfg", "serve_stale", "announce", "route_key", "negative_timeout"],
        *["route_prefetch", "prefetch_spread", "route_audit", "observe"],
    ]
)


@attrs.frozen
class Sockets:
    """Bound and listening. The caller makes them, and closes them."""

    clients: Sequence[socket.socket]
    kernel: socket.socket | None = None
    handover: Handover | None = None  # has the last process's clients, and keeps ours for the next


class Daemon:
    def __init__(
        self,
        config: Config,
        fabric: Fabric,
        host: Host,
        log: logging.Logger,
        hostname: str,
        *,
        limits: Limits | None = None,
        random: Random | None = None,
        shares_process: bool = False,
        snapshot: bytes = b"",
        boot_time: Callable[[], float] = lambda: time.clock_gettime(time.CLOCK_BOOTTIME),
        wall_time: Callable[[], float] = time.time,
    ) -> None:
        """`snapshot` is an earlier daemon's. `boot_time` is a clock that both of them share."""
        self._boot_time = boot_time
        self.context = Context(config, host, log, limits or Limits(), random or Random())
        self.context.wall_time = wall_time
        self.resolver = Resolver(
            self.context, fabric, hostname, lambda: self.server.hits.forget_shapes()
        )
        node_query = NodeQueries(self.resolver).answer
        self.server = Server(self.resolver, node_query, linger=not shares_process)
        self.kernel_resolver = KernelAccounting(self.server.accounting, self.resolver)
        if snapshot:
            devices = self.resolver.devices
            devices.on_open = Restorer(self.context, devices, snapshot, boot_time).restore

    def snapshot(self) -> bytes:
        """The caches and the counters, for the next daemon."""
        return take_snapshot(self.context, self.resolver.devices, self._boot_time())

    async def run(
        self, sockets: Sockets, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED
    ) -> None:
        """Serve until cancelled."""
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._follow_the_network)
            nursery.start_soon(self.server.accounting.observer.run)
            await nursery.start(self.resolver.devices.run)
            handover, kernel = sockets.handover, sockets.kernel
            waiting = handover.kernel_requests(kernel) if handover and kernel else None
            if sockets.clients or kernel:
                await nursery.start(self.server.run, sockets.clients, handover)
            if kernel:
                from .serve.local_service import serve_kernel

                nursery.start_soon(
                    serve_kernel, kernel, self.kernel_resolver, self.context, self.server, waiting
                )
            task_status.started()

    async def reconfigure(self, config: Config) -> list[str]:
        """Take on what can change now, and name the options that need a restart."""
        old, new = self.context.options, config.options
        names = [field.name for field in attrs.fields(Options)]
        changed = [name for name in names if getattr(old, name) != getattr(new, name)]
        kept = {name: getattr(old, name) for name in changed if name not in RELOADABLE}
        self.context.config = attrs.evolve(config, options=attrs.evolve(new, **kept))
        self.server.hits.forget_shapes()
        devices = self.resolver.devices
        devices.arrange(changed=True)
        for endpoint in devices.endpoints:
            await endpoint.reconfigure()
        for port in devices.ports:
            port.preloader.reload(port.endpoints)
        for port in devices.ports:
            await port.preloader.wait()
        return list(kept)

    async def reload(self, config: Config) -> Reloaded:
        """`reconfigure`, with an account of it for the administrator."""
        before = self.context.options
        await self.reconfigure(config)
        options = self.context.options
        files, problems = list(config.files), [str(problem) for problem in config.problems]
        if options.route_preload != "none":
            # Each port reads that file itself, and reports what is wrong with its own block.
            files.append(options.route_data_file)
            ports = self.resolver.devices.ports
            problems += dict.fromkeys(
                str(each) for port in ports for each in port.preloader.problems
            )
        needs_restart = changed_options(config.options, options)
        return Reloaded(files, changed_options(options, before), needs_restart, problems)

    async def _follow_the_network(self) -> NoReturn:
        host = self.context.host

        def take_waiting() -> None:
            self._take_network_change(host.take_network_change())

        with self.context.events.watch(host.network_descriptors, take_waiting):
            while True:
                self._take_network_change(await host.wait_network_change())

    def _take_network_change(self, change: NetworkChange) -> None:
        if change.routing:
            self.resolver.devices.read_interfaces()
        if change.neighbours:
            for endpoint in self.resolver.endpoints:
                endpoint.neighbours.check(change.neighbours)
