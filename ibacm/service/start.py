"""From the command line to a running `Service`, in the foreground or detached."""

from __future__ import annotations

import os
import signal
from collections.abc import Callable

from . import process
from .detach import run_detached
from .launch import Launch

# trio and construct import these. They cost 6 MB, most of it OpenSSL's, and time in each restart.
_UNUSED_MODULES = ("ssl", "hmac", "hashlib", "idna", "pdb")


def start(launch: Launch, foreground: bool) -> None:
    """Return when the daemon has stopped or, in its parent, serves. Raises `ServiceError`."""
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # there is no log to reopen yet
    process.fill_standard_streams()
    is_watched = os.environ.get("WATCHDOG_PID") == str(os.getpid())

    def run(on_serving: Callable[[], None]) -> None:
        if is_watched:  # under Type=forking too
            os.environ["WATCHDOG_PID"] = str(os.getpid())
        process.show_as(launch.program[0] if len(launch.program) == 1 else "ibacm")
        process.defer_imports(*_UNUSED_MODULES)
        # Only after the fork: neither a lock nor libibverbs' state survives one.
        from .run import run_service

        process.return_freed_tables()
        run_service(launch, on_serving)
        process.ignore_stop_signals()

    if foreground or launch.under_systemd:
        run(lambda: None)
    else:
        run_detached(run)
