"""The real daemon's life: take the node's resources, serve, and give them back or pass them on."""

from __future__ import annotations

import faulthandler
import importlib
import json
import logging
import socket
from collections.abc import Callable
from contextlib import ExitStack, closing

import attrs
import trio

from ibacm import __version__
from ibacm.config.lines import ConfigError
from ibacm.config.load import Config, obstacle_to_writing
from ibacm.daemon import Daemon
from ibacm.fabric.interface import Fabric, FabricError
from ibacm.fabric.verbs import fabric_for
from ibacm.kernel.host import open_linux_host

from . import descriptors, process
from .config_files import ConfigFiles
from .descriptors import Descriptors, Role
from .errors import ServiceError
from .launch import Launch
from .listeners import refuse_if_served
from .lock import move_lock, release_lock, take_lock
from .logs import DaemonLog
from .service import Service
from .trial import Outcome, leave_hosts, take_hosts


def run_service(launch: Launch, on_serving: Callable[[], None]) -> None:
    """Serve until SIGTERM or SIGINT; a restart does not return. Raises `ServiceError`."""
    faulthandler.enable(2)  # so that the watchdog's SIGABRT shows where the daemon hung
    inherited = descriptors.inherit(launch.under_systemd)
    failure = ""
    while passed_on := _run_until_restart(launch, inherited, on_serving, failure):
        try:
            descriptors.execute(launch.command(), passed_on)
        except OSError as error:
            failure = f"not restarted: cannot run {launch.program[0]}: {error.strerror}"
        inherited, on_serving = passed_on, lambda: None


def dry_run(launch: Launch) -> str:
    """All of a start that can be done beside a running daemon. Raises `ServiceError`."""

    async def build_daemon() -> None:
        log = logging.Logger("dry run", logging.CRITICAL)
        async with open_linux_host(log) as host:
            Daemon(config, fabric, host, log, socket.gethostname())

    try:
        config = ConfigFiles(launch.options_path, launch.address_path).load(strict=True)
    except ConfigError as error:
        raise ServiceError(str(error)) from error
    options = config.options
    if obstacle := obstacle_to_writing(options, "lock_file"):
        raise ServiceError(obstacle)
    if options.metrics_listen:
        importlib.import_module("ibacm.admin.scrapes")
    fabric = _open_fabric(config)
    trio.run(build_daemon)
    leave_hosts(config)
    port = None if options.server_mode == "unix" else options.server_port
    outcome = Outcome(__version__, list(map(str, config.problems)), port, options.metrics_listen)
    return json.dumps(attrs.asdict(outcome))


def _open_fabric(config: Config) -> Fabric:
    try:
        return fabric_for(config.options.addr_prot)
    except FabricError as error:
        raise ServiceError(str(error)) from error


def _run_until_restart(
    launch: Launch, inherited: Descriptors, on_serving: Callable[[], None], failure: str
) -> Descriptors | None:
    """Returns the descriptors for the next program, or None if the daemon is to stop."""
    files = ConfigFiles(launch.options_path, launch.address_path)
    config = files.load(known_hosts=take_hosts(inherited.pop(Role.HOSTS, [])))
    fabric = _open_fabric(config)
    stops = process.defer_stop_signals()
    lock, lock_problem = _lock(config.options.lock_file, inherited)
    passed_on = None
    try:
        with closing(DaemonLog(config.options)) as log:
            try:
                if lock_problem:
                    log.logger.warning("keeping the old lock file: %s", lock_problem)
                with ExitStack() as cleanup:
                    service = Service(launch, config, fabric, log, cleanup, inherited, failure)
                    passed_on = service.run(stops, on_serving)
            except Exception as error:
                raise _logged_failure(error, log.logger) from error
    finally:
        if passed_on:
            passed_on[Role.LOCK] = [lock]
            process.pass_on_stop_signals(stops)
        else:
            release_lock(lock)
    return passed_on


def _lock(path: str, inherited: Descriptors) -> tuple[int, ServiceError | None]:
    for held in inherited.pop(Role.LOCK, []):
        try:
            return move_lock(held, path), None
        except ServiceError as error:
            return held, error
    return take_lock(path, refuse_if_served), None


def _logged_failure(error: Exception, log: logging.Logger) -> ServiceError:
    cause = error
    while grouped := getattr(cause, "exceptions", None):  # once for each nursery on the way
        cause = grouped[0]
    if isinstance(cause, (ServiceError, FabricError)):
        log.error("%s", cause)
        return ServiceError(str(cause))
    log.error("stopped by an unexpected error", exc_info=error)
    return ServiceError(f"stopped by {cause!r}; the log has the details")
