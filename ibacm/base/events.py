"""Lets a request wait for the events that came before it.

Each source of events has a task that reads it. But trio runs ready tasks in no fixed order, and a
daemon that was busy or paused finds a request and an earlier event ready together. So whoever has
read a request calls `Events.take` before answering it.
"""

from __future__ import annotations

import contextlib
import logging
import select
from collections.abc import Callable, Iterator, Sequence

Handler = Callable[[], None]


class Events:
    def __init__(self, log: logging.Logger) -> None:
        self._log = log
        # Made on first use, because a simulation runs thousands of daemons in one process.
        self._poll: select.epoll | None = None
        self._by_descriptor: dict[int, Handler] = {}
        self._simulated: list[Handler] = []

    @property
    def descriptor(self) -> int | None:
        """Readable while an event waits. None in a simulation, where only trio's tasks make any."""
        return self._poll.fileno() if self._poll else None

    @contextlib.contextmanager
    def watch(self, descriptors: Sequence[int], handler: Handler) -> Iterator[None]:
        """`handler` reads what is waiting and acts on it, without blocking.

        A simulated source has no descriptors, so its handler is called by every `take`.
        """
        with contextlib.ExitStack() as undo:
            if not descriptors:
                self._simulated.append(handler)
                undo.callback(self._simulated.remove, handler)
            for descriptor in descriptors:
                self._poll = self._poll or select.epoll()
                self._poll.register(descriptor, select.EPOLLIN)
                undo.callback(self._poll.unregister, descriptor)
                self._by_descriptor[descriptor] = handler
                undo.callback(self._by_descriptor.pop, descriptor)
            yield

    def take(self) -> None:
        """Act on every event that is waiting."""
        ready = self._poll.poll(0, len(self._by_descriptor) or 1) if self._poll else ()
        for handler in [self._by_descriptor[each] for each, _ in ready] + self._simulated:
            try:
                handler()
            except Exception:
                self._log.exception("internal error while taking an event")
