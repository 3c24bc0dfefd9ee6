"""Queries to the subnet administrator. Each port has one client."""

from __future__ import annotations

import itertools
import math
import time

import attrs
import trio

from libacm.path import PathRecord
from libacm.wire import Status

from ..base.context import Context
from ..base.counters import Count, Counters, Stage
from ..base.retry import Outcome, Query, Retrier, back_off
from ..base.waiting import Signal
from ..fabric.interface import FIRST_MULTICAST_LID, PARTITION_MASK, FabricError
from ..mad.sa import (
    BUSY,
    PATH_DESTINATION,
    SA_MAD,
    Attribute,
    Method,
    SaMad,
    SaStatus,
    describe_status,
    path_mask,
)
from .channel import TID_MASK, SaChannel
from .window import LEAST_SLOT_SECONDS, Window

_MOST_BUSY_REPLIES = 50
_MOST_EARLY_RETRIES = 3
_JUST_BEFORE = 0.002
# Fewer tries than this can go unanswered in a row by mere loss.
_TRIES_TO_A_DEAD_SA = 8
_SILENCE_HOLDS = 300.0  # after that, an SA that nobody has asked again may well be back
# A healthy SM may drop these, as NVIDIA's does with sa_enhanced_trust_model. Tables may be dropped
# too, but they have a channel of their own.
_OPTIONAL = frozenset([Attribute.LINK_RECORD, Attribute.SWITCH_INFO_RECORD])


@attrs.define(eq=False, weakref_slot=False)
class SaQuery(Query):
    method: int
    attribute: int
    mask: int = 0
    record: bytes = b""
    counters: Counters | None = None
    first_sent_at: float = 0.0  # of the try that has `tids[0]`
    busy_replies: int = 0
    early_retries: int = 0
    send_error: str = ""

    @property
    def is_optional(self) -> bool:
        """True if the lack of an answer says nothing about the SA's health or load."""
        return self.attribute in _OPTIONAL


def is_denial(outcome: Outcome) -> bool:
    """Whether the SA has looked, and there is no such record."""
    return outcome.is_answer and outcome.status in (SaStatus.NO_RECORDS, SaStatus.INVALID_GID)


class SaClient(Retrier[SaQuery]):
    def __init__(self, context: Context, channel: SaChannel) -> None:
        super().__init__(context)
        self._channel = channel
        self.window = Window(context)
        self._tids = itertools.count(context.random.getrandbits(31))
        self._busy_pauses = back_off(context.random, 0.01, 1)
        self._restarted_at = -math.inf
        self._last_busy = -math.inf
        self._unanswered = 0  # tries in a row
        self._silent_since = math.inf
        self._last_sent = -math.inf
        self.last_answer = -math.inf
        self.answer_time = self.timeout_time = 0.0  # in Unix time, for the metrics
        self.timed_out = Signal()
        self.went_unanswered = Signal()  # a try, though the query may go on

    @property
    def is_silent(self) -> bool:
        """Whether the SA has left all our recent tries unanswered."""
        now = trio.current_time()
        return self._silent_since + self._try_seconds / 2 < now < self._last_sent + _SILENCE_HOLDS

    @property
    def _is_asking(self) -> bool:
        """True if a query is open that a healthy SA would answer."""
        return not all(query.is_optional for query in self._open)

    def query_path(self, path: PathRecord, counters: Counters, *, can_wait: bool) -> SaQuery:
        query = SaQuery(Method.GET, Attribute.PATH_RECORD, path_mask(path), bytes(path), counters)
        return self.submit(query, can_wait=can_wait)

    async def ask(self, method: Method, attribute: Attribute, mask: int, record: bytes) -> Outcome:
        """For a trio task, as to join or subscribe. It goes ahead of the path queries."""
        query = self.submit(SaQuery(method, attribute, mask, record), urgent=True)
        try:
            return await query.wait()
        finally:
            self.finish(query, Outcome(Status.ENOTCONN, is_answer=False))

    def probe(self, since: float) -> None:
        """Make `is_silent` current, unless the SA has answered since then or is being asked."""
        if self.last_answer <= since and not self._is_asking:
            self.submit(SaQuery(Method.GET, Attribute.CLASS_PORT_INFO))

    def retry_if_quiet(self, seconds: float) -> None:
        """Repeat the tries under way, if nothing has been sent or answered for so long."""
        if max(self._last_sent, self.last_answer) < trio.current_time() - seconds:
            for query in dict.fromkeys(self._by_tid.values()):
                self._retry_early(query)

    def submit(self, query: SaQuery, *, urgent: bool = False, can_wait: bool = False) -> SaQuery:
        if not self._is_asking:
            self._unanswered = 0
            self.window.start_over_if_idle()
        return super().submit(query, urgent=urgent, can_wait=can_wait)

    def restart(self) -> None:
        """The subnet may have changed: ask again, and trust no reply that is under way."""
        self._restarted_at, self._silent_since = trio.current_time(), math.inf
        self.window.start_over()
        for query in dict.fromkeys(self._by_tid.values()):
            self._forget_tries(query)
            self._retry_after(query, 0)

    def take_reply(self, mad: SaMad) -> bool:
        """False if nobody asked for it."""
        query = self._by_tid.get(mad.tid & TID_MASK)
        if query is None or mad.attribute != query.attribute:
            return False
        is_path = mad.attribute == Attribute.PATH_RECORD
        if is_path and not mad.status and not _is_answer_to(query.record, mad.record):
            return False
        del self._by_tid[mad.tid & TID_MASK]
        now, self._silent_since = trio.current_time(), math.inf
        if mad.status & BUSY:
            self._take_busy(query, now)
            return True
        if self._last_busy >= self.last_answer:
            self._busy_pauses = back_off(self._context.random, 0.01, 1)
        self.last_answer, self._unanswered = now, 0
        self.answer_time = time.time()
        # The first try is timed even if it was repeated, or every query to an SA that takes longer
        # than a slot would be sent twice. A join is other work than a path.
        is_timed = is_path and mad.tid & TID_MASK == query.tids[0]
        seconds = now - query.first_sent_at if is_timed else None
        self.window.note_reply(seconds, has_backlog=bool(self._queue))
        self.finish(query, _outcome_of(mad, query.tries))
        return True

    def _take_busy(self, query: SaQuery, now: float) -> None:
        query.busy_replies += 1
        self._last_busy = now
        self._context.statistics.sa_busy += 1
        if not query.is_optional:
            self.window.note_trouble(query.sent_at, silent=False)
        if query.busy_replies >= _MOST_BUSY_REPLIES:
            self._time_out(query)
        else:
            self._retry_after(query, next(self._busy_pauses))

    @property
    def _depth(self) -> int:
        return self.window.size

    @property
    def _try_seconds(self) -> float:
        return self._context.options.timeout / 1000

    async def _send(self, query: SaQuery) -> None:
        # Each try has its own ID, since the kernel's MAD layer refuses one that is in flight.
        tid = next(self._tids) & TID_MASK
        if not query.tids:
            query.first_sent_at = query.sent_at
        self._add_tid(query, tid)
        if query.is_optional:
            query.slot_ends = min(query.slot_ends, query.sent_at + LEAST_SLOT_SECONDS)
        else:
            query.slot_ends = query.sent_at + self.window.slot_seconds(self._try_seconds)
            self._count_try(query)
        mad = SaMad(query.method, query.attribute, tid, query.mask, query.record)
        try:
            await self._channel.send(SA_MAD.encode(mad))
        except FabricError as error:
            query.send_error = str(error)

    def _count_try(self, query: SaQuery) -> None:
        if query.tries > 1:
            self._context.statistics.retries[Stage.ROUTE] += 1
            self.went_unanswered.set()
        elif query.counters:
            query.counters.count(Count.ROUTE_QUERY)
        self._unanswered += 1
        self._silent_since, self._last_sent = min(self._silent_since, query.sent_at), query.sent_at

    def _lose_slot(self, query: SaQuery) -> None:
        if query.is_optional:
            return
        self.window.note_trouble(query.sent_at, silent=True)
        # An SA that answers other queries has lost this one, so there is no reply to wait for.
        if self.last_answer >= query.sent_at - _JUST_BEFORE:
            self._retry_early(query)

    def _retry_early(self, query: SaQuery) -> None:
        if query.early_retries < _MOST_EARLY_RETRIES:
            query.early_retries += 1
            self._retry_after(query, 0)

    def _give_up_at(self, oldest: SaQuery) -> float:
        """Behind a dead SA the queue would take one time-out for each query; all end together."""
        latest = super()._give_up_at(oldest)
        if self._unanswered <= _TRIES_TO_A_DEAD_SA:
            return latest
        new_sa = min(self._restarted_at, oldest.submitted + self._total_seconds)
        return min(latest, max(oldest.submitted, self.last_answer, new_sa) + self._total_seconds)

    def _time_out(self, query: SaQuery) -> None:
        if query.send_error:
            reason = query.send_error
        elif self._last_busy >= query.submitted:
            reason = "the SA stays busy, so it is probably overloaded"
        else:
            reason = "no reply, so the subnet manager is probably down or overloaded"
        if not query.is_optional:
            self._context.statistics.timeouts[Stage.ROUTE] += 1
            self.timeout_time = time.time()
            self.timed_out.set()
            self.went_unanswered.set()
        self.finish(query, Outcome(Status.ETIMEDOUT, b"", query.tries, reason, is_answer=False))


def _is_answer_to(query: bytes, answer: bytes) -> bool:
    asked, got = PATH_DESTINATION.decode(query), PATH_DESTINATION.decode(answer)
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
    reason = f"it answered {describe_status(reply.status)}"
    return Outcome(reply.status >> 8 or Status.EINVAL, b"", tries, reason)
