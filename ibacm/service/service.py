"""Everything around the `Daemon` while it runs: signals, operators, systemd and the hand-over."""

from __future__ import annotations

import functools
import gc
import os
import signal
import socket
from collections.abc import AsyncIterator, Callable
from contextlib import ExitStack, suppress

import trio

from ibacm import __version__
from ibacm.admin.protocol import THE_DAEMON, Code, Document, Refusal
from ibacm.admin.server import serve_control
from ibacm.admin.status import Reloaded, ServedDaemon, changed_options, name_of
from ibacm.config.files import ConfigFiles
from ibacm.config.lines import ConfigError
from ibacm.config.load import Config
from ibacm.config.options import Options
from ibacm.daemon import Daemon, Sockets
from ibacm.fabric.interface import Fabric
from ibacm.kernel.host import open_linux_host
from ibacm.kernel.hostname import follow_hostname
from ibacm.serve.handover import Handover, unpack
from ibacm.serve.journal import Journal

from . import process
from .descriptors import Descriptors, Role, memory_file, read_and_close
from .dry_run import DryRunResult, try_installed_program
from .errors import ServiceError, trying_to
from .logs import NOTICE, DaemonLog
from .process import Launch
from .sockets import NodeSockets, check_tcp_port
from .systemd import Systemd

_REPLY_SECONDS = 0.05  # for the reply to `acme restart` to be written


class Service:
    """Sockets open in `__init__`, and tasks start in `_start`. `failure` is of the last restart."""

    def __init__(
        self,
        launch: Launch,
        config: Config,
        fabric: Fabric,
        log: DaemonLog,
        cleanup: ExitStack,
        inherited: Descriptors,
        failure: str = "",
    ) -> None:
        self._launch = launch
        self._files = ConfigFiles(launch.options_path, launch.address_path)
        self._config = config
        self._fabric = fabric
        self._log = log
        self._failure = failure
        self._systemd = Systemd(log.logger)
        self._has_store = launch.under_systemd and self._systemd.is_listening
        self._daemon: Daemon | None = None
        self._scope = trio.CancelScope()
        self._changing = trio.Lock()  # one reload or restart at a time
        self._restart_due = trio.Event()
        self._is_restarting = False
        self._parsed_hosts: list[int] = []  # from the dry run

        log.logger.log(NOTICE, "ibacm %s starting, PID %d", __version__, os.getpid())
        log.report(config.problems)
        options = ", ".join(changed_options(config.options, Options()))
        log.logger.log(NOTICE, "options: %s", options or "the defaults")

        self._sockets = NodeSockets(
            config.options, launch.under_systemd, inherited, cleanup, log.logger
        )
        # The last process's until we serve, and ours once we stop.
        self._snapshot = b"".join(map(read_and_close, inherited[Role.SNAPSHOT][:1]))
        self._handover = self._take_over(inherited)

    def _take_over(self, inherited: Descriptors) -> Handover:
        log, store = self._log.logger, None
        journal = Journal(next(iter(inherited[Role.JOURNAL]), None), log)
        journal.restarts -= bool(self._failure)
        others = [fd for packed in inherited[Role.PACKED_CLIENTS] for fd in unpack(packed)]
        others += self._sockets.listeners.accepted
        if self._has_store:
            store = functools.partial(self._systemd.store, Role.CLIENT)
            self._systemd.store(Role.JOURNAL, [journal.fd])
            for role in Role.LISTENER, Role.METRICS:
                self._systemd.replace(role, self._sockets.by_role[role])
            # Not the kernel's socket: SELinux forbids systemd to hold it, and while nobody
            # listens the kernel asks the SA at once, instead of after a time-out.
            for role in Role.KERNEL, Role.PACKED_CLIENTS, Role.SNAPSHOT:
                self._systemd.replace(role, [])
        handover = Handover(journal, log, inherited[Role.CLIENT], others, store)
        if inherited[Role.JOURNAL]:
            log.log(NOTICE, "taking over %d clients", len(handover.descriptors))
        return handover

    def run(self, stops: list[int], on_serving: Callable[[], None]) -> Descriptors | None:
        """Returns the descriptors for the next program, if it is to restart.

        `stops` has the signals that come while trio is not running.
        """
        try:
            trio.run(self._serve, stops, on_serving)
        except Exception:
            self._leave_to_systemd()
            raise
        if stops or not self._is_restarting:
            self._leave_to_systemd()
            return None
        self._systemd.allow_time_to_start()
        self._sockets.listeners.keep_files(with_control=True)
        passed_on = self._pack(with_stored=True)
        passed_on.update(self._sockets.duplicates())
        passed_on[Role.JOURNAL] = [self._handover.journal.fd]
        passed_on[Role.HOSTS] = self._parsed_hosts[-1:]
        return passed_on

    def _leave_to_systemd(self) -> None:
        """It does not say whether it will start us again. If not, it closes all that it holds."""
        if self._has_store:
            self._sockets.listeners.keep_files(with_control=False)
            for role, fds in self._pack(with_stored=False).items():
                self._systemd.store(role, fds)

    def _pack(self, *, with_stored: bool) -> Descriptors:
        packed = Descriptors(list)
        packed[Role.PACKED_CLIENTS] = [self._handover.pack_clients(with_stored=with_stored)]
        if self._snapshot:
            with suppress(OSError):  # without memory for it, the cache starts cold
                packed[Role.SNAPSHOT] = [memory_file("ibacm-snapshot", self._snapshot)]
        return packed

    async def _serve(self, stops: list[int], on_serving: Callable[[], None]) -> None:
        with trio.open_signal_receiver(*process.STOP_SIGNALS, signal.SIGHUP) as signals:
            if stops:
                return
            with self._scope:
                async with trio.open_nursery() as nursery:
                    nursery.start_soon(self._obey_signals, signals)
                    nursery.start_soon(self._start, on_serving)
                    await self._restart_due.wait()
                    await trio.sleep(_REPLY_SECONDS)
                    self._log.logger.log(NOTICE, "restarting")
                    self._is_restarting = True
                    self._stop()

    async def _obey_signals(self, signals: AsyncIterator[int]) -> None:
        async for number in signals:
            if number == signal.SIGHUP:
                self._log.configure(self._config.options)
                continue
            self._log.logger.log(NOTICE, "stopping on %s", signal.Signals(number).name)
            self._systemd.notify("STOPPING=1")
            self._is_restarting = False
            self._stop()

    def _stop(self) -> None:
        """In one step, since the cancellation empties the cache and fails the lookups."""
        daemon, self._daemon = self._daemon, None
        if not self._is_restarting:
            self._sockets.stop_serving_kernel(self._handover.kernel_waiting)
        if daemon and (self._is_restarting or self._has_store):
            daemon.server.hand_over()
            try:
                self._snapshot = self._snapshot or daemon.snapshot()
            except Exception:
                self._log.logger.exception("internal error; the cache is not kept")
        self._scope.cancel()

    async def _start(self, on_serving: Callable[[], None]) -> None:
        logger, sockets = self._log.logger, self._sockets
        async with open_linux_host(logger) as host, trio.open_nursery() as nursery:
            hostname = socket.gethostname()
            gc.disable()  # restoring a cache makes many objects and no garbage
            daemon = self._daemon = Daemon(
                self._config, self._fabric, host, logger, hostname, snapshot=self._snapshot
            )
            await nursery.start(
                daemon.run, Sockets(sockets.clients, sockets.kernel, self._handover)
            )
            self._snapshot = b""
            logger.log(NOTICE, "serving on %s", ", ".join(map(name_of, sockets.clients)))
            if self._failure:
                daemon.context.report(self._failure)
            nursery.start_soon(follow_hostname, daemon.resolver.devices.set_hostname)
            self._serve_operators(nursery, daemon)
            # Collect rarely, to keep bursts of lookups fast. A cache frees its own entries.
            gc.freeze()
            gc.set_threshold(20_000)
            gc.enable()
            self._systemd.notify("READY=1")
            nursery.start_soon(self._systemd.feed_watchdog)
            on_serving()

    def _serve_operators(self, nursery: trio.Nursery, daemon: Daemon) -> None:
        sockets = self._sockets
        served = ServedDaemon(
            daemon.resolver,
            daemon.server,
            [name_of(sock) for sock in sockets.clients],
            functools.partial(self._reload, daemon),
            [name_of(sock) for sock in sockets.metrics],
            serves_kernel=bool(sockets.kernel and daemon.context.options.kernel_requests),
            under_systemd=self._launch.under_systemd,
            restart=functools.partial(self._restart, daemon),
            restarts=self._handover.journal.restarts,
        )
        if sockets.control:
            by_host = {THE_DAEMON: served}
            nursery.start_soon(serve_control, sockets.control, by_host, self._log.logger)
        for listener in sockets.metrics:
            from ibacm.admin.scrapes import serve_scrapes

            nursery.start_soon(serve_scrapes, listener, served)

    async def _restart(self, daemon: Daemon) -> Document:
        """Replies just before the restart. Raises `Refusal`."""
        async with self._changing:
            with ExitStack() as on_failure:
                try:
                    with trying_to("prepare the dry run"):
                        hosts = memory_file("ibacm-hosts", b"")
                    on_failure.callback(os.close, hosts)
                    serves_ports = bool(daemon.resolver.devices.ports)
                    result = await try_installed_program(self._launch, hosts, serves_ports)
                    # In a thread: it looks up a name, and files.
                    problems = await trio.to_thread.run_sync(
                        self._check_change, result, daemon.context.config, abandon_on_cancel=True
                    )
                except ServiceError as error:
                    daemon.context.report(f"not restarted: {error}")
                    raise Refusal(Code.FAILED, f"{error}; the running daemon goes on") from None
                on_failure.pop_all()
        self._parsed_hosts.append(hosts)
        self._restart_due.set()
        return {"version": result.version, "problems": problems + result.problems}

    def _check_change(self, result: DryRunResult, running: Config) -> list[str]:
        """The warnings that depend on what this daemon holds. Raises `ServiceError`."""
        tcp = [sock for sock in self._sockets.clients if sock.family != socket.AF_UNIX]
        ours = {sock.getsockname()[1] for sock in [*tcp, *self._sockets.metrics]}
        if result.tcp_port and result.tcp_port not in ours and not self._launch.under_systemd:
            check_tcp_port("127.0.0.1", result.tcp_port)
        problems = [f"{path} is gone, so the defaults apply" for path in self._files.gone(running)]
        if result.metrics_listen and result.metrics_listen[1] not in ours:
            try:
                check_tcp_port(*result.metrics_listen)
            except ServiceError as error:  # as at any start, jobs are served without metrics
                problems.append(f"metrics_listen: {error}")
        return problems

    async def _reload(self, daemon: Daemon) -> Reloaded:
        log = self._log.logger
        async with self._changing:
            try:
                # In a thread: the files may be long, or on a file server that hangs.
                self._config = await trio.to_thread.run_sync(
                    self._files.reload, daemon.context.config, abandon_on_cancel=True
                )
            except ConfigError as error:
                daemon.context.report(f"not reloaded: {error}")
                raise
            self._log.configure(self._config.options)
            self._log.report(self._config.problems)
            result = await daemon.reload(self._config)
        log.log(NOTICE, "reloaded: %s", ", ".join(result.changed) or "the same options apply")
        if result.needs_restart:
            log.warning("not in force until `acme restart`: %s", ", ".join(result.needs_restart))
        return result
