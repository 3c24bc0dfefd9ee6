"""How many SA queries may be in flight: `sa_depth`."""

from __future__ import annotations

import math

import trio

from ..base.context import Context

WIDEST = 64
_SLACK = 0.005  # scheduling noise, which says nothing about the SA's load
LEAST_SLOT_SECONDS = 0.1
_MEMORY = 10.0


class Window:
    """A number is a hard cap. `auto` widens while replies are prompt and halves on trouble.

    A reply is prompt if it took at most twice as long as the quickest one. Delay shows that the
    SA's queue is growing before it overflows, so thousands of nodes stop widening in time.
    """

    def __init__(self, context: Context) -> None:
        self._context = context
        self.start_over()

    def start_over(self) -> None:
        """What we measured says nothing about a new SA, nor about the next job's start."""
        self._size = 1.0
        self._doubles_below = float(WIDEST)
        self._halved_at = -math.inf
        self._quickest = math.inf
        self._usual = 0.0
        self._silences = 0
        self._timed_at = math.inf

    @property
    def size(self) -> int:
        return self._context.options.sa_depth or int(self._size)

    def slot_seconds(self, timeout: float) -> float:
        """How long an unanswered query keeps its slot, so that a lost one stalls nobody."""
        if self._context.options.sa_depth:
            return timeout
        return min(timeout, max(LEAST_SLOT_SECONDS, 4 * self._usual) * (1 << self._silences))

    def start_over_if_idle(self) -> None:
        if trio.current_time() - self._timed_at > _MEMORY and not self._silences:
            self.start_over()

    def note_reply(self, seconds: float | None, *, has_backlog: bool) -> None:
        self._silences = 0
        if seconds is None:
            return
        self._timed_at = trio.current_time()
        self._quickest = min(self._quickest, seconds)
        self._usual += (seconds - self._usual) / 4
        if seconds > 2 * self._quickest + _SLACK:
            self._size = self._doubles_below = max(1, self._size - 1 / self._size)
        elif has_backlog:
            step = 1 if self._size < self._doubles_below else 1 / self._size
            self._size = min(WIDEST, self._size + step)

    def note_trouble(self, sent_at: float, *, silent: bool) -> None:
        """Queries that were in flight together halve the window only once."""
        if sent_at >= self._halved_at:
            self._halved_at = trio.current_time()
            self._size = self._doubles_below = max(1, self._size / 2)
            self._silences = min(self._silences + 1, 16) if silent else 0
