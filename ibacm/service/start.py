"""From the command line to a running `Service`, in the foreground or detached."""

from __future__ import annotations

import os
import signal
from collections.abc import Callable
from contextlib import suppress

from . import process
from .errors import ServiceError, trying_to
from .process import Launch

# These are imported, mostly by trio and construct, but seldom or never used. They cost 7 MB, most
# of it OpenSSL's, and time in each restart.
_UNUSED_MODULES = "ssl", "hmac", "hashlib", "idna", "pdb", "difflib", "pickle", "shutil", "tempfile"

_SERVING = b"\0"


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
        _run_detached(run)


def _run_detached(run: Callable[[Callable[[], None]], None]) -> None:
    """Call `run(on_serving)` in a child. The parent returns once the child calls `on_serving`.

    A `ServiceError` before that is raised in the parent. The child returns when `run` does.
    """
    with trying_to("detach"):
        reader, writer = os.pipe()
        # Until the parent forwards them, a stop signal would end it alone.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, process.STOP_SIGNALS)
        child = os.fork()
    if child:
        for number in process.STOP_SIGNALS:
            signal.signal(number, lambda number, _: os.kill(child, number))
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    if child:
        os.close(writer)
        _wait_for(child, reader)
    else:
        os.close(reader)
        _be_child(run, writer)


def _wait_for(child: int, reader: int) -> None:
    with open(reader, "rb") as pipe:
        message = pipe.read()
    if message == _SERVING:
        return
    process.ignore_stop_signals()
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    ending = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
    raise ServiceError(message.decode(errors="replace") or f"the daemon {ending} before it served")


def _be_child(run: Callable[[Callable[[], None]], None], writer: int) -> None:
    os.setsid()
    os.chdir("/")
    with open(writer, "wb", buffering=0) as pipe:

        def tell_parent(message: bytes) -> None:
            with suppress(BrokenPipeError), pipe:
                pipe.write(message)

        def on_serving() -> None:
            # Whoever reads the parent's output waits until these are closed too.
            null = os.open(os.devnull, os.O_RDWR)
            for stream in 0, 1, 2:
                os.dup2(null, stream)
            os.close(null)
            tell_parent(_SERVING)

        try:
            run(on_serving)
        except ServiceError as error:
            if not pipe.closed:
                tell_parent(str(error).encode(errors="backslashreplace"))
            raise SystemExit(1) from None
