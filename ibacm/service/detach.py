"""Go to the background, while the parent stays to learn whether the daemon came to serve."""

from __future__ import annotations

import os
import signal
from collections.abc import Callable
from contextlib import suppress

from .errors import ServiceError, trying_to
from .process import STOP_SIGNALS, ignore_stop_signals

_SERVING = b"\0"


def run_detached(run: Callable[[Callable[[], None]], None]) -> None:
    """Call `run(on_serving)` in a child. The parent returns once the child calls `on_serving`.

    A `ServiceError` before that is raised in the parent. The child returns when `run` does.
    """
    with trying_to("detach"):
        reader, writer = os.pipe()
        # Until the parent forwards them, a stop signal would end it alone.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        child = os.fork()
    if child:
        for number in STOP_SIGNALS:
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
    ignore_stop_signals()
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
