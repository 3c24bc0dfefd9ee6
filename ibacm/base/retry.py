"""Queries over unreliable datagrams, for the SA and the peers alike; and retrying in general.

Nothing here wakes an idle daemon.
"""

from __future__ import annotations

import abc
import collections
import heapq
import itertools
import math
from collections.abc import Awaitable, Callable, Iterator
from random import Random
from typing import Generic, NoReturn, TypeVar

import attrs
import trio

from libacm.wire import Status

from ..fabric.interface import FabricError
from .context import Context
from .waiting import Future, RequestQueue, Signal

# A queue of this length is never shed. It is what libacm keeps in flight.
_SHORT_QUEUE = 256
# Behind a slow SA even a short queue would last minutes. libacm gives up after 30 s.
_LONGEST_IN_QUEUE = 20.0
# The queue's pace is the mean over so many queries: enough to even out a pause of the daemon.
_FEWEST_SAMPLES, _MOST_SAMPLES = 32, 2048
# The pace says little while the window still widens. After a loss it regains its width in this
# time, even with an SA that is 20 ms away.
_STEADY_AFTER = 0.3
_STEPS_IN_A_ROW = 32  # before other tasks get their turn


@attrs.frozen
class Outcome:
    """`status` is what a client is told; `reason`, what the log says of a failure."""

    status: int
    record: bytes = b""
    tries: int = 0
    reason: str = ""
    is_answer: bool = True  # the other side has replied, if only with an error


@attrs.define(eq=False, weakref_slot=False, kw_only=True)
class Query(Future[Outcome]):
    submitted: float = 0.0
    tids: tuple[int, ...] = ()
    tries: int = 0
    free_tries: int = 0  # of those, the ones that do not count against `retries`
    sent_at: float = 0.0
    slot_ends: float = math.inf
    try_ends: float = math.inf


Q = TypeVar("Q", bound=Query)


class Retrier(abc.ABC, Generic[Q]):
    """Sends each query in its turn, and again until it is answered or its tries are spent.

    A try holds one of `depth` slots until it is answered or its time in the slot ends, which may
    be well before the try does. So a silent peer delays the others little, and the depth still
    bounds what is sent. One task does all the sending and timing; a query is only an entry.
    """

    def __init__(self, context: Context) -> None:
        self._context = context
        self._open: collections.OrderedDict[Q, None] = collections.OrderedDict()
        self._queue: RequestQueue[Q] = RequestQueue()
        self._retries: collections.OrderedDict[Q, None] = collections.OrderedDict()
        self._retries_in_a_row = 0
        self._slots: set[Q] = set()
        self._timers: list[tuple[float, int, Q]] = []  # a heap; some may be void
        self._order = itertools.count()
        self._by_tid: dict[int, Q] = {}
        self._left_queue_at: collections.deque[float] = collections.deque(maxlen=_MOST_SAMPLES)
        self._widest = 0  # the greatest depth since the queue formed
        self._widened_at = -math.inf
        self._shed_at = -math.inf
        self._arrivals = 0  # since the task's last turn
        self._wake = Signal()

    def __len__(self) -> int:
        return len(self._open)

    # What the two protocols differ in.

    @property
    @abc.abstractmethod
    def _depth(self) -> int: ...

    @property
    @abc.abstractmethod
    def _try_seconds(self) -> float: ...

    @abc.abstractmethod
    async def _send(self, query: Q) -> None:
        """Send one try. Its `slot_ends` and `try_ends` may be brought forward before that."""

    @abc.abstractmethod
    def _time_out(self, query: Q) -> None:
        """Finish a query that has had no answer."""

    def _lose_slot(self, query: Q) -> None:
        """A try goes on unanswered without its slot."""

    def _give_up_at(self, oldest: Q) -> float:
        """When the oldest query times out, whether or not it has had its tries."""
        return oldest.submitted + _LONGEST_IN_QUEUE + self._total_seconds

    # Queries.

    def submit(self, query: Q, *, urgent: bool = False, can_wait: bool = False) -> Q:
        query.submitted = trio.current_time()
        self._open[query] = None
        self._arrivals += 1
        self._queue.add(query, urgent=urgent, can_wait=can_wait)
        if len(self._slots) < self._depth or len(self._queue) > _SHORT_QUEUE:
            self._wake.set()
        return query

    def promote(self, query: Q) -> None:
        """A local client now waits for a query that only remote ones wanted."""
        self._queue.promote(query)

    def finish(self, query: Q, outcome: Outcome) -> None:
        """End a query, answered or not. Whatever awaits it resumes at once."""
        if query not in self._open:
            return
        del self._open[query]
        self._queue.discard(query)
        self._retries.pop(query, None)
        self._slots.discard(query)
        self._forget_tries(query)
        query.slot_ends = query.try_ends = math.inf
        if self._queue or self._retries:
            self._wake.set()
        query.set(outcome)

    def _add_tid(self, query: Q, tid: int) -> None:
        query.tids += (tid,)
        self._by_tid[tid] = query

    def _forget_tries(self, query: Q) -> None:
        for tid in query.tids:
            self._by_tid.pop(tid, None)
        query.tids = ()

    def _retry_after(self, query: Q, pause: float) -> None:
        """End the try that is under way, at no cost in tries. It keeps any slot until then."""
        if query.try_ends != math.inf:
            query.free_tries += 1
            query.slot_ends = query.try_ends = trio.current_time() + pause
            self._start_timer(query)
            self._wake.set()

    @property
    def _total_seconds(self) -> float:
        return self._try_seconds * (self._context.options.retries + 1)

    # The task.

    async def run(self) -> NoReturn:
        while True:
            # Each new query adds a step, or a flood would come in faster than it is refused.
            steps, self._arrivals = _STEPS_IN_A_ROW + self._arrivals, 0
            for _ in range(steps):
                now = trio.current_time()
                oldest = next(iter(self._open), None)
                give_up_at = self._give_up_at(oldest) if oldest else math.inf
                if self._next_timer() <= now:
                    self._end_slot_or_try(heapq.heappop(self._timers)[2], now)
                elif oldest and give_up_at <= now:
                    self._time_out(oldest)
                elif self._shed_backlog(now):
                    pass
                elif (self._queue or self._retries) and len(self._slots) < self._depth:
                    await self._try(self._next_query(now), now)
                else:
                    self._wake.clear()
                    await self._wake.wait_until(min(self._next_timer(), give_up_at))
                    break
            else:
                await trio.lowlevel.checkpoint()

    def _next_query(self, now: float) -> Q:
        """Retries go first, but new queries keep their share."""
        has_turn = self._retries_in_a_row < max(1, self._context.options.retries)
        if self._retries and (has_turn or not self._queue):
            self._retries_in_a_row += 1
            return self._retries.popitem(last=False)[0]
        self._retries_in_a_row = 0
        return self._queue.pop()

    async def _try(self, query: Q, now: float) -> None:
        if not self._queue or self._depth > self._widest:
            self._left_queue_at.clear()
            self._widest, self._widened_at = self._depth if self._queue else 0, now
        elif not query.tries:
            self._left_queue_at.append(now)
        self._slots.add(query)
        query.tries += 1
        query.sent_at = now
        query.slot_ends = query.try_ends = now + self._try_seconds
        await self._send(query)
        if query in self._open:
            self._start_timer(query)

    def _start_timer(self, query: Q) -> None:
        heapq.heappush(
            self._timers, (min(query.slot_ends, query.try_ends), next(self._order), query)
        )

    def _next_timer(self) -> float:
        while self._timers:
            when, _, query = self._timers[0]
            if when == min(query.slot_ends, query.try_ends):
                return when
            heapq.heappop(self._timers)
        return math.inf

    def _end_slot_or_try(self, query: Q, now: float) -> None:
        self._slots.discard(query)
        query.slot_ends = math.inf
        if now < query.try_ends:
            self._start_timer(query)
            self._lose_slot(query)
            return
        query.try_ends = math.inf
        # Under overload, the wait in the queue counts against the time for retries.
        is_late = self._is_overloaded(now) and query.submitted + self._total_seconds < now
        if is_late or query.tries - query.free_tries > self._context.options.retries:
            self._time_out(query)
        else:
            self._retries[query] = None

    def _is_overloaded(self, now: float) -> bool:
        return now < self._shed_at + 2 * self._total_seconds

    def _shed_backlog(self, now: float) -> bool:
        """Refuse the oldest query if the queue, at its present pace, outlasts all tries of one."""
        times, excess = self._left_queue_at, []
        is_steady = len(times) >= _FEWEST_SAMPLES and now >= self._widened_at + _STEADY_AFTER
        if len(self._queue) > _SHORT_QUEUE and is_steady:
            # Up to a window of queries leave together, and the last window may have only begun.
            pace = max((times[-1] - times[0]) / (len(times) + self._depth - 2), 1e-9)
            excess = self._queue.oldest_past(max(_SHORT_QUEUE, self._total_seconds / pace))
        if excess:
            self._shed_at = now
        elif self._is_overloaded(now):
            too_old = now - self._total_seconds
            excess = [each for each in self._queue.oldest_past(0) if each.submitted < too_old]
        if excess:
            reason = "more are waiting than can be sent within the time-outs"
            self.finish(excess[0], Outcome(Status.ENOMEM, reason=reason, is_answer=False))
        return bool(excess)


def back_off(random: Random, first: float, longest: float) -> Iterator[float]:
    """Pauses that double, jittered so that a cluster's nodes do not retry together."""
    pause = first
    while True:
        yield pause * random.uniform(0.5, 1)
        pause = min(2 * pause, longest)


async def keep_registered(
    register: Callable[[], Awaitable[bool]], again: Signal, random: Random
) -> NoReturn:
    """Call `register` until it succeeds, and start over whenever `again` is set."""
    while True:
        for pause in back_off(random, 0.5, 30):
            again.clear()
            if await register():
                await again.wait()
                break
            if await again.wait_until(trio.current_time() + pause):
                break
        # Every node has had the same event, and events come in bursts.
        await trio.sleep(random.uniform(0.02, 0.2))


async def keep_open(
    serve: Callable[[], Awaitable[None]],
    on_error: Callable[[FabricError], None],
    random: Random,
    retry_now: Signal | None = None,
) -> NoReturn:
    """Call `serve`, which opens a channel, again whenever it ends; after an error, with a pause."""
    retry_now = retry_now or Signal()
    while True:
        for pause in back_off(random, 0.1, 30):
            opened_at = trio.current_time()
            try:
                await serve()
                break
            except FabricError as error:
                on_error(error)
            if trio.current_time() - opened_at > 30:  # a new fault, so the pauses start over
                break
            await retry_now.wait_until(trio.current_time() + pause)
