"""The real daemon's life: take the node's resources, serve, and give them back or pass them on."""

from __future__ import annotations

import faulthandler
import logging
from collections.abc import Callable
from contextlib import ExitStack, closing

from ibacm.config.files import ConfigFiles
from ibacm.fabric.interface import FabricError
from ibacm.fabric.verbs import fabric_for

from . import descriptors, process
from .descriptors import Descriptors, Role
from .dry_run import load_saved_hosts
from .errors import ServiceError
from .lock import release_lock, take_lock
from .logs import DaemonLog
from .process import Launch
from .service import Service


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


def _run_until_restart(
    launch: Launch, inherited: Descriptors, on_serving: Callable[[], None], failure: str
) -> Descriptors | None:
    """Returns the descriptors for the next program, or None if the daemon is to stop."""
    files = ConfigFiles(launch.options_path, launch.address_path)
    config = files.load(known_hosts=load_saved_hosts(inherited.pop(Role.HOSTS, [])))
    fabric = fabric_for(config.options.addr_prot)
    stops = process.defer_stop_signals()
    lock, lock_problem = take_lock(config.options.lock_file, inherited.pop(Role.LOCK, []))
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


def _logged_failure(error: Exception, log: logging.Logger) -> ServiceError:
    cause = error
    while grouped := getattr(cause, "exceptions", None):  # once for each nursery on the way
        cause = grouped[0]
    if isinstance(cause, (ServiceError, FabricError)):
        log.error("%s", cause)
        return ServiceError(str(cause))
    log.error("stopped by an unexpected error", exc_info=error)
    return ServiceError(f"stopped by {cause!r}; the log has the details")
