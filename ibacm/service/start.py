"""From the command line to a running `Service`, in the foreground or detached."""

from __future__ import annotations

import os
import signal
from collections.abc import Callable

from . import process
from .detach import run_detached


def start(
    options_path: str | None, address_path: str | None, foreground: bool, systemd: bool
) -> None:
    """Return when the daemon has stopped or, in its parent, serves. Raises `ServiceError`."""
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # there is no log to reopen yet
    process.fill_standard_streams()
    # A detached daemon works in the root folder.
    options_path = options_path and os.path.abspath(options_path)
    address_path = address_path and os.path.abspath(address_path)

    def run(on_serving: Callable[[], None]) -> None:
        # Only after the fork: neither a lock nor libibverbs' state survives one.
        from .run import ConfigFiles, run_service

        process.return_freed_tables()
        run_service(ConfigFiles(options_path, address_path), systemd, on_serving)
        process.ignore_stop_signals()

    if foreground or systemd:
        run(lambda: None)
    else:
        run_detached(run)
