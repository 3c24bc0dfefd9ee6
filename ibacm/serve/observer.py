"""`observe yes`: finds out what the daemon would have answered to the requests that it declines.

Any error status sends librdmacm to the kernel, and a failure reply sends the kernel to the SA. So a
declined caller gets its path as it would with no daemon.
"""

from __future__ import annotations

import math
from typing import NamedTuple, NoReturn

import trio

from ..base.context import Context
from ..base.usage import KERNEL_REPEAT, Kind
from ..base.waiting import Future, Signal, start
from ..resolve.audit import Finding
from ..resolve.declined import Declined

# The pause after a sample, for each SA query that it sent and for the address query that it may
# have sent. That keeps any one second under ten queries.
_PAUSE = 0.125
_MOST_QUEUED = 1024
_REPEAT_SECONDS = 1.0  # within which the kernel asks again for a program that was declined


class _Sample(NamedTuple):
    slot: int
    was_cached: bool  # so it is audited; otherwise it is looked up


class Observer:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._usage = context.usage
        self._queue: dict[Declined, _Sample] = {}  # oldest first
        self._has_queued = Signal()
        self._repeats_due = 0
        self._repeats_end = -math.inf

    def note(self, slot: int, request: Declined | None) -> bool:
        """Whether the cache would have answered. `request` is None if it fits no endpoint."""
        identity = self._usage.identities[slot]
        if identity.kind is Kind.PROGRAM:
            self._expect_repeat()
        if request is None:
            return False
        is_cached = request.is_cached()
        # A repeat's path is audited for the program's own request.
        if len(self._queue) < _MOST_QUEUED and not (is_cached and identity == KERNEL_REPEAT):
            self._queue.setdefault(request, _Sample(slot, is_cached))
            self._has_queued.set()
        return is_cached

    def take_repeat(self) -> bool:
        """Whether the kernel is probably asking for a program that has just been declined."""
        if not self._repeats_due or trio.current_time() > self._repeats_end:
            return False
        self._repeats_due -= 1
        return True

    def _expect_repeat(self) -> None:
        now = trio.current_time()
        self._repeats_due = 1 if now > self._repeats_end else self._repeats_due + 1
        self._repeats_end = now + _REPEAT_SECONDS

    async def run(self) -> NoReturn:
        """Work through the samples, one at a time. An idle daemon has no timer here."""
        while True:
            await self._has_queued.wait()
            while self._queue and self._context.options.observe:
                request = next(iter(self._queue))
                pause: Future[float] = Future()
                start(self._check(request, self._queue.pop(request), pause))
                await trio.sleep(await pause.wait())
            self._queue.clear()

    async def _check(self, request: Declined, sample: _Sample, pause: Future[float]) -> None:
        try:
            seconds = await self._look_up_or_audit(request, sample)
        except Exception:  # connected jobs would die with the daemon
            self._context.log.exception("internal error while checking a declined request")
            seconds = 1.0
        pause.set(seconds)

    async def _look_up_or_audit(self, request: Declined, sample: _Sample) -> float:
        """Returns how long to pause."""
        finding = None
        if not request.is_cached():
            queries = await request.look_up()
        elif sample.was_cached and (finding := await request.audit()):
            queries = 1
        else:
            return 0.0
        tally = self._usage.tallies[sample.slot]
        tally.queries_sent += queries
        tally.audits_agreed += finding is Finding.AGREES
        tally.audits_differed += finding in (Finding.PEER_CHANGED, Finding.MISMATCH)
        return _PAUSE * (queries + 1)
