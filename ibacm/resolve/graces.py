"""Times how long a client waits for a check. All graces are as long, so a queue orders them."""

from __future__ import annotations

import collections
from collections.abc import Callable
from typing import NoReturn

import trio

from ..retry import Signal
from .destination import PAST, Destination, Lookup

GRACE = 0.2


class Graces:
    def __init__(self, on_end: Callable[[Destination, Lookup], None]) -> None:
        self._on_end = on_end
        self._running: collections.deque[tuple[float, Destination]] = collections.deque()
        self._added = Signal()

    def start(self, entry: Destination, lookup: Lookup, *, anew: bool = False) -> None:
        """One that is running goes on, or a burst of events could keep a client waiting."""
        if anew or lookup.grace_ends == PAST:
            lookup.grace_ends = trio.current_time() + GRACE
            self._running.append((lookup.grace_ends, entry))
            self._added.set()

    async def run(self) -> NoReturn:
        while True:
            while not self._running:
                await self._added.wait()
            ends, entry = self._running.popleft()
            await trio.sleep_until(ends)
            lookup = entry.lookup
            if lookup and lookup.grace_ends == ends:
                lookup.grace_ends = PAST
                self._on_end(entry, lookup)
