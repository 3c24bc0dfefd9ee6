"""The real daemon's life: take the node's resources, serve until a signal, give them back."""

from __future__ import annotations

import functools
import gc
import logging
import os
import signal
import socket
from collections.abc import Callable
from contextlib import ExitStack, closing

import attrs
import trio

from ibacm import __version__
from ibacm.admin.protocol import THE_DAEMON
from ibacm.admin.server import serve_control
from ibacm.admin.status import Reloaded, Subject, changed_options, name_of
from ibacm.config.lines import ConfigError
from ibacm.config.load import Config, load_config, obstacle_to_writing
from ibacm.config.options import ADDRESS_FILE, OPTIONS_FILE, Options
from ibacm.daemon import Daemon, Sockets
from ibacm.fabric.interface import Fabric, FabricError
from ibacm.fabric.verbs import VerbsFabric
from ibacm.kernel import local_service
from ibacm.kernel.host import open_linux_host

from . import process, systemd
from .errors import ServiceError
from .listeners import Listeners
from .lock import hold_lock
from .logs import NOTICE, DaemonLog


@attrs.frozen
class ConfigFiles:
    """The paths from the command line; None stands for the usual one."""

    options: str | None
    addresses: str | None

    def load(self) -> Config:
        """Only a file that was asked for by name is missed."""
        return load_config(*self._paths(), required=self._named())

    def reload(self, running: Config) -> Config:
        """Raises `ConfigError` if a file cannot be read, or is gone."""
        required = [*self._named(), *running.files]
        config = load_config(
            *self._paths(), strict=True, required=required, running=running.options
        )
        if obstacle_to_writing(config.options, "log_file"):  # it stays where it is, SIGHUP or not
            options = attrs.evolve(config.options, log_file=running.options.log_file)
            return attrs.evolve(config, options=options)
        return config

    def _named(self) -> list[str]:
        return [path for path in (self.options, self.addresses) if path]

    def _paths(self) -> tuple[str, str]:
        return self.options or OPTIONS_FILE, self.addresses or ADDRESS_FILE


def run_service(files: ConfigFiles, under_systemd: bool, on_serving: Callable[[], None]) -> None:
    """Serve until SIGTERM or SIGINT. Raises `ServiceError`."""
    inherited = systemd.inherited_sockets() if under_systemd else None
    try:
        fabric = VerbsFabric()
    except FabricError as error:
        raise ServiceError(str(error)) from error
    config = files.load()

    early_stops = process.defer_stop_signals()
    with hold_lock(config.options.lock_file), closing(DaemonLog(config.options)) as log:
        try:
            with ExitStack() as cleanup:
                service = Service(files, config, fabric, log, cleanup, inherited)
                trio.run(service.serve, early_stops, on_serving)
        except Exception as error:
            raise _logged_failure(error, log.logger) from error


def _logged_failure(error: Exception, log: logging.Logger) -> ServiceError:
    cause = error
    while grouped := getattr(cause, "exceptions", None):  # once for each nursery on the way
        cause = grouped[0]
    if isinstance(cause, (ServiceError, FabricError)):
        log.error("%s", cause)
        return ServiceError(str(cause))
    log.error("stopped by an unexpected error", exc_info=error)
    return ServiceError(f"stopped by {cause!r}; the log has the details")


class Service:
    """Everything around the `Daemon`. Sockets open in `__init__`, and tasks start in `_start`."""

    def __init__(
        self,
        files: ConfigFiles,
        config: Config,
        fabric: Fabric,
        log: DaemonLog,
        cleanup: ExitStack,
        inherited: systemd.Inherited | None,
    ) -> None:
        self._files = files
        self._config = config
        self._fabric = fabric
        self._log = log
        self._under_systemd = inherited is not None

        log.logger.log(NOTICE, "ibacm %s starting, PID %d", __version__, os.getpid())
        log.report(config.problems)
        options = ", ".join(changed_options(config.options, Options()))
        log.logger.log(NOTICE, "options: %s", options or "the defaults")

        listeners = Listeners(cleanup, log.logger)
        if inherited:
            clients = listeners.adopt(inherited.listeners, config.options)
        else:
            clients = listeners.open(config.options)
        kernel = (inherited and inherited.kernel) or local_service.open_socket(log.logger)
        self._sockets = Sockets(clients, kernel and cleanup.enter_context(kernel))
        self._control = listeners.open_control()
        self._metrics = listeners.open_metrics(config.options)
        self._reloading = trio.Lock()

    async def serve(self, early_stops: list[int], on_serving: Callable[[], None]) -> None:
        with trio.open_signal_receiver(*process.STOP_SIGNALS, signal.SIGHUP) as signals:
            if early_stops:
                return
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._start, on_serving)
                async for number in signals:
                    if number != signal.SIGHUP:
                        break
                    self._log.configure(self._config.options)
                self._log.logger.log(NOTICE, "stopping on %s", signal.Signals(number).name)
                self._notify("STOPPING=1")
                nursery.cancel_scope.cancel()

    async def _start(self, on_serving: Callable[[], None]) -> None:
        logger = self._log.logger
        async with open_linux_host(logger) as host, trio.open_nursery() as nursery:
            daemon = Daemon(self._config, self._fabric, host, logger, socket.gethostname())
            await nursery.start(daemon.run, self._sockets)
            logger.log(NOTICE, "serving on %s", ", ".join(map(name_of, self._sockets.clients)))
            self._serve_operators(nursery, daemon)
            # Spare bursts of lookups the collector's passes. A cache frees its own entries.
            gc.freeze()
            gc.set_threshold(20_000)
            self._notify("READY=1")
            on_serving()

    def _serve_operators(self, nursery: trio.Nursery, daemon: Daemon) -> None:
        subject = Subject(
            daemon.resolver,
            daemon.server,
            [name_of(sock) for sock in self._sockets.clients],
            functools.partial(self._reload, daemon),
            [name_of(sock) for sock in self._metrics],
            serves_kernel=self._sockets.kernel is not None,
            under_systemd=self._under_systemd,
        )
        if self._control:
            nursery.start_soon(
                serve_control, self._control, {THE_DAEMON: subject}, self._log.logger
            )
        for listener in self._metrics:
            from ibacm.admin.scrapes import serve_scrapes

            nursery.start_soon(serve_scrapes, listener, subject)

    async def _reload(self, daemon: Daemon) -> Reloaded:
        log = self._log.logger
        async with self._reloading:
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
        log.log(NOTICE, "reloaded: %s", ", ".join(result.changed) or "no option has changed")
        if result.needs_restart:
            log.warning("not in force until a restart: %s", ", ".join(result.needs_restart))
        return result

    def _notify(self, state: str) -> None:
        if self._under_systemd:
            systemd.notify(state, self._log.logger)
