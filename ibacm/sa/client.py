"""Queries to the subnet administrator: their queue, retries and time-outs. One for each port."""

from __future__ import annotations

import collections
import contextlib
import itertools
import math
from collections.abc import Callable
from typing import NoReturn

import attrs
import trio

from libacm.path import PathRecord
from libacm.wire import Status

from ..context import Context
from ..fabric.interface import FIRST_MULTICAST_LID, PARTITION_MASK, FabricError
from ..mad.sa import BUSY, PATH_DESTINATION, SA_MAD, Attribute, Method, SaMad, SaStatus, path_mask
from ..resolve.counters import Stage
from ..retry import Line, Signal, back_off
from .channel import TID_MASK, SaChannel
from .window import Window

_MOST_BUSY_REPLIES = 50
_MOST_EARLY_RETRIES = 3
_JUST_BEFORE = 0.002
# Fewer tries than this can go unanswered in a row by mere loss.
_TRIES_TO_A_DEAD_SA = 8


@attrs.frozen
class Outcome:
    """`status` is what a client is told; `cause`, what the log says of a failure."""

    status: int
    record: bytes = b""
    tries: int = 0
    cause: str = ""
    answered: bool = True

    @property
    def denied(self) -> bool:
        """The SA has looked, and there is no such thing."""
        return self.status in (SaStatus.NO_RECORDS, SaStatus.INVALID_GID)


@attrs.define(eq=False, weakref_slot=False)
class Query:
    method: Method
    attribute: Attribute
    mask: int
    record: bytes
    done: Callable[[Outcome], None]
    submitted: float = attrs.Factory(trio.current_time)
    exchange: _Exchange | None = None


@attrs.define(eq=False)
class _Exchange:
    """A query whose turn has come."""

    is_over: bool = False
    woken: Signal = attrs.Factory(Signal)
    tids: list[int] = attrs.Factory(list)
    reply: SaMad | None = None
    tries: int = 0
    busy_replies: int = 0
    restarts: int = 0
    early_retries: int = 0
    send_error: str = ""

    def has_news(self, restarts_when_sent: int) -> bool:
        return self.is_over or self.reply is not None or self.restarts != restarts_when_sent


class SaClient:
    def __init__(self, context: Context, link: SaChannel) -> None:
        self._context = context
        self._link = link
        self.window = Window(context)
        self._nursery: trio.Nursery | None = None
        self._line: Line[Query] = Line()
        self._open: collections.OrderedDict[Query, None] = collections.OrderedDict()
        self._silence_changed = Signal()
        self._by_tid: dict[int, Query] = {}
        self._tids = itertools.count(context.random.getrandbits(31))
        self._busy_pauses = back_off(context.random, 0.01, 1)
        self._restarted_at = -math.inf
        self._last_busy = -math.inf
        self._unanswered = 0
        self.last_answer = -math.inf
        self.timed_out = Signal()

    def __len__(self) -> int:
        return len(self._open)

    def query_path(
        self, path: PathRecord, done: Callable[[Outcome], None], *, can_wait: bool
    ) -> Query:
        """`done` is called once, later, unless the query is cancelled."""
        query = Query(Method.GET, Attribute.PATH_RECORD, path_mask(path), bytes(path), done)
        self._submit(query, can_wait=can_wait)
        return query

    async def set(self, attribute: Attribute, mask: int, record: bytes) -> Outcome:
        """Join or subscribe, ahead of the path queries."""
        send, receive = trio.open_memory_channel[Outcome](1)
        query = Query(Method.SET, attribute, mask, record, send.send_nowait)
        self._submit(query, urgent=True)
        try:
            return await receive.receive()
        finally:
            self.cancel(query)

    def hurry(self, query: Query) -> None:
        self._line.hurry(query)

    def cancel(self, query: Query) -> None:
        self._open.pop(query, None)
        self._line.discard(query)
        if query.exchange:
            self._forget_tries(query.exchange)
            query.exchange.is_over = True
            query.exchange.woken.set()
        if not self._open and self._unanswered > _TRIES_TO_A_DEAD_SA:
            self._silence_changed.set()

    def restart(self) -> None:
        """The subnet may have changed: ask again, and trust no reply that is under way."""
        self._restarted_at = trio.current_time()
        self.window.start_over()
        for exchange in [query.exchange for query in self._open if query.exchange]:
            self._forget_tries(exchange)
            exchange.reply = None
            exchange.restarts += 1
            exchange.woken.set()

    def take_reply(self, mad: SaMad) -> bool:
        """False if nobody asked for it."""
        query = self._by_tid.get(mad.tid & TID_MASK)
        if query is None or query.exchange is None or mad.attribute != query.attribute:
            return False
        is_path = mad.attribute == Attribute.PATH_RECORD and not mad.status
        if is_path and not _is_answer_to(query.record, mad.record):
            return False
        del self._by_tid[mad.tid & TID_MASK]
        if query.exchange.reply is None or query.exchange.reply.status & BUSY:
            query.exchange.reply = mad
        query.exchange.woken.set()
        return True

    async def run(self) -> NoReturn:
        async with trio.open_nursery() as nursery:
            self._nursery = nursery
            nursery.start_soon(self._give_up_on_silence)
            try:
                while True:
                    await self._line.wait()
                    await self.window.acquire()
                    if self._line:
                        self._start(nursery, self._line.pop())
                    else:
                        self.window.release()
            finally:
                self._nursery = None
        raise AssertionError("unreachable")

    def _submit(self, query: Query, *, urgent: bool = False, can_wait: bool = False) -> None:
        if not self._open:
            self._unanswered = 0
        self._open[query] = None
        nursery = self._nursery
        if nursery and not self._line and self.window.take_if_free():
            self._start(nursery, query)
        else:
            self._line.add(query, urgent=urgent, can_wait=can_wait)

    def _start(self, nursery: trio.Nursery, query: Query) -> None:
        query.exchange = _Exchange()
        nursery.start_soon(self._pursue, query, query.exchange)

    def _forget_tries(self, exchange: _Exchange) -> None:
        for tid in exchange.tids:
            self._by_tid.pop(tid, None)
        exchange.tids.clear()

    def _finish(self, query: Query, outcome: Outcome) -> None:
        if query in self._open:
            self.cancel(query)
            query.done(outcome)

    async def _pursue(self, query: Query, exchange: _Exchange) -> None:
        """Starts with a place in the window."""
        while True:
            await self._try(query, exchange)
            if exchange.is_over:
                return
            if exchange.reply:
                self._finish(query, _outcome_of(exchange.reply, exchange.tries))
                return
            free_tries = exchange.busy_replies + exchange.restarts + exchange.early_retries
            spent = exchange.tries - free_tries > self._context.options.retries
            if spent or exchange.busy_replies >= _MOST_BUSY_REPLIES:
                self._time_out(query)
                return
            await self.window.acquire()

    async def _try(self, query: Query, exchange: _Exchange) -> None:
        """Send once and wait. Gives up the place in the window."""
        timeout = self._context.options.timeout / 1000
        sent_at, restarts = trio.current_time(), exchange.restarts
        try:
            # The reply to an earlier try may have come while this one waited for its place.
            if exchange.reply is None and not exchange.is_over:
                await self._send(query, exchange)
            patience = self.window.patience(timeout)
            await _wait_for_news(exchange, restarts, sent_at + patience)
            if not exchange.has_news(restarts):
                self.window.note_trouble(sent_at, silent=True)
                # An SA that answers the others has lost this one; why wait out the time-out?
                is_lost = patience < timeout and self.last_answer >= sent_at - _JUST_BEFORE
                if is_lost and exchange.early_retries < _MOST_EARLY_RETRIES:
                    exchange.early_retries += 1
                    return
            elif await self._weigh_reply(query, exchange, sent_at):
                return
        finally:
            self.window.release()
        await _wait_for_news(exchange, restarts, sent_at + timeout)
        await self._weigh_reply(query, exchange, sent_at)

    async def _weigh_reply(self, query: Query, exchange: _Exchange, sent_at: float) -> bool:
        """Whether there was one. "Busy" is waited out, and is then no reply."""
        if exchange.reply is None:
            return False
        now = trio.current_time()
        if exchange.reply.status & BUSY:
            exchange.reply = None
            exchange.busy_replies += 1
            self._last_busy = now
            self._context.statistics.sa_busy += 1
            self.window.note_trouble(sent_at, silent=False)
            await trio.sleep(next(self._busy_pauses))
            if exchange.reply and exchange.reply.status & BUSY:
                exchange.reply = None
            return True
        if self._last_busy >= self.last_answer:
            self._busy_pauses = back_off(self._context.random, 0.01, 1)
        self.last_answer, self._unanswered = now, 0
        # After a retry we cannot tell how long the SA took, and a join is other work than a path.
        is_timed = exchange.tries == 1 and query.attribute == Attribute.PATH_RECORD
        self.window.note_reply(now - sent_at if is_timed else None)
        return True

    async def _send(self, query: Query, exchange: _Exchange) -> None:
        # Each try has its own ID, since the kernel's MAD layer refuses one that is in flight.
        tid = next(self._tids) & TID_MASK
        exchange.tids.append(tid)
        self._by_tid[tid] = query
        self._context.statistics.retries[Stage.ROUTE] += exchange.tries > 0
        exchange.tries += 1
        self._unanswered += 1
        if self._unanswered == _TRIES_TO_A_DEAD_SA + 1:
            self._silence_changed.set()
        mad = SaMad(query.method, query.attribute, tid, query.mask, query.record)
        try:
            await self._link.send(SA_MAD.encode(mad))
        except FabricError as error:
            exchange.send_error = str(error)

    async def _give_up_on_silence(self) -> NoReturn:
        """Behind a dead SA a queue would take one time-out for each query; end them together."""
        while True:
            deadline = math.inf
            if self._open and self._unanswered > _TRIES_TO_A_DEAD_SA:
                options = self._context.options
                allowed = options.timeout / 1000 * (options.retries + 1)
                oldest = next(iter(self._open))
                new_sa = min(self._restarted_at, oldest.submitted + allowed)
                deadline = max(oldest.submitted, self.last_answer, new_sa) + allowed
                if trio.current_time() >= deadline:
                    self._time_out(oldest)
                    await trio.lowlevel.checkpoint()
                    continue
            await self._silence_changed.wait_until(deadline)

    def _time_out(self, query: Query) -> None:
        exchange = query.exchange or _Exchange()
        if exchange.send_error:
            cause = exchange.send_error
        elif self._last_busy >= query.submitted:
            cause = "the SA stays busy, so it is probably overloaded"
        else:
            cause = "no reply, so the subnet manager is probably down or overloaded"
        self._context.statistics.timeouts[Stage.ROUTE] += 1
        self.timed_out.set()
        self._finish(query, Outcome(Status.ETIMEDOUT, b"", exchange.tries, cause, answered=False))


async def _wait_for_news(exchange: _Exchange, restarts: int, deadline: float) -> None:
    while not exchange.has_news(restarts):
        if not await exchange.woken.wait_until(deadline):
            return


def _is_answer_to(question: bytes, answer: bytes) -> bool:
    asked, got = PATH_DESTINATION.decode(question), PATH_DESTINATION.decode(answer)
    return (
        got.dlid != 0
        and asked.dlid in (0, got.dlid)
        # OpenSM answers for a link-local GID with the subnet's own prefix.
        and asked.guid in (0, got.guid)
        and (got.dlid >= FIRST_MULTICAST_LID or not (asked.pkey ^ got.pkey) & PARTITION_MASK)
    )


def _outcome_of(reply: SaMad, tries: int) -> Outcome:
    if not reply.status:
        return Outcome(Status.SUCCESS, reply.record, tries)
    code = reply.status >> 8
    cause = f"status {reply.status:#06x}"
    with contextlib.suppress(ValueError):
        cause = f'"{SaStatus(code).name.lower().replace("_", " ")}"'
    return Outcome(code or Status.EINVAL, b"", tries, f"it answered {cause}")
