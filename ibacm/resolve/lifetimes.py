"""When a cache entry was learnt, and when it ends."""

from __future__ import annotations

from random import Random

import trio

from .destination import NEVER, PAST, Origin

# Entries of a file all arrive together; their ends are spread over the last quarter of their life.
_SPREAD = 0.25
_STEPS = 256
_BATCH_SECONDS = 0.1


class Lifetimes:
    """Preloaded entries share these times in batches: floats of their own cost 9 MB a subnet."""

    def __init__(self, random: Random) -> None:
        self._random = random
        self._batch_began = PAST
        self._batch_ends: dict[float, float] = {}

    def now(self, origin: Origin) -> float:
        now = trio.current_time()
        if origin is not Origin.PRELOADED:
            return now
        if now - self._batch_began > _BATCH_SECONDS:
            self._batch_began = now
            self._batch_ends.clear()
        return self._batch_began

    def end(self, minutes: int, origin: Origin) -> float:
        if minutes < 0 or origin is Origin.LOCAL:
            return NEVER
        # With 0, a NODELAY request must still be able to come back for its answer.
        life = max(60.0 * minutes, 1.0)
        if origin is not Origin.PRELOADED:
            return self.now(origin) + life
        step = int(self._random.random() * _STEPS)
        end = self.now(origin) + life * (1 - _SPREAD * step / _STEPS)
        return self._batch_ends.setdefault(end, end)
