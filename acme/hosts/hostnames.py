"""Looking up many host names side by side."""

from __future__ import annotations

import contextlib
import queue
import socket
import threading
from collections.abc import Iterable

_THREADS = 64


def addresses_of(names: Iterable[str], timeout: float) -> dict[str, str]:
    """The first IP address of each name that has one. Gives up after `timeout` with no answer."""
    waiting = list(set(names))
    count = len(waiting)
    answers: queue.SimpleQueue[tuple[str, str | None]] = queue.SimpleQueue()

    def work() -> None:
        with contextlib.suppress(IndexError):
            while True:
                name = waiting.pop()
                answers.put((name, _first_address(name)))

    try:
        for _ in range(min(count, _THREADS)):
            # Daemon threads, because a lookup cannot be interrupted and must not delay the exit.
            threading.Thread(target=work, daemon=True).start()
    except RuntimeError:  # out of threads, as on a login node with a low `ulimit -u`
        work()
    found = {}
    with contextlib.suppress(queue.Empty):
        for _ in range(count):
            name, address = answers.get(timeout=timeout)
            if address:
                found[name] = address
    waiting.clear()
    return found


def _first_address(name: str) -> str | None:
    try:
        results = socket.getaddrinfo(name.encode(), None, type=socket.SOCK_STREAM)
    except (OSError, ValueError):
        return None
    return str(results[0][4][0])
