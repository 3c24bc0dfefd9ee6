"""Finding who has a name or an IP address: paced requests to peers, and the neighbour table."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable
from typing import TYPE_CHECKING, NoReturn

import attrs
import trio

from libacm.addresses import Address, Gid
from libacm.wire import Status

from ..endpoint_info import EndpointInfo
from ..fabric.interface import FabricError, Target
from ..mad.acm import PeerRequest
from ..mad.sa import McMemberRecord
from ..resolve.counters import Count, Stage
from ..retry import Line, Signal
from .groups import Groups, group_target

if TYPE_CHECKING:
    from ..resolve.destination import Destination

# A request holds one of the `resolve_depth` slots until it is answered, or for this long. So a
# silent peer delays others by little, and still the depth bounds what we send.
PACE = 0.01
_UNICAST_PATIENCE = 0.05
_OWNERS_LAST_WORD = 0.2
_LONGEST_SUBNET_TIMEOUT = 20  # 4 s; the largest code would keep a client waiting for hours
_SETTLING = 2.0
_MOST_EXTRA_TRIES = 5

# A long line that nobody answers would take minutes. Those who have waited are refused instead.
_HOPELESS_SENDS = 200
_HOPELESS_LINE = 256
_HOPELESS_WAIT = 2.0


@attrs.frozen
class PeerAddress:
    """A peer, heard from directly; or, with only its GID, found in the neighbour table."""

    gid: Gid
    lid: int = 0
    qpn: int = 0
    group: McMemberRecord | None = None


@attrs.frozen
class NotFound:
    status: int  # 0 if no peer has contradicted the neighbour table
    story: str  # whom we asked, how often, and the likely cause; empty if we never asked


@attrs.define(eq=False, weakref_slot=False)
class AddressQuery:
    about: Destination
    address: Address
    source: Address
    last_owner: Target | None  # asked first, which spares the group a request
    submitted: float = attrs.Factory(trio.current_time)
    exchange: _Exchange | None = None


@attrs.define(eq=False)
class _Exchange:
    tid: int
    tasks: list[trio.CancelScope] = attrs.Factory(list)  # none, if it is answered promptly
    answered: Signal = attrs.Factory(Signal)
    group_joined: Signal = attrs.Factory(Signal)
    sent: int = 0
    problem: str = ""

    def add_task(self) -> trio.CancelScope:
        self.tasks.append(trio.CancelScope())
        return self.tasks[-1]


class AddressClient:
    def __init__(
        self,
        place: EndpointInfo,
        groups: Groups,
        lid_has_changed: bool,
        done: Callable[[Destination, PeerAddress | NotFound], None],
    ) -> None:
        self._place = place
        self._groups = groups
        self._tags_first_tries = lid_has_changed
        self._done = done
        options = place.context.options
        self._slots = trio.Semaphore(options.resolve_depth)
        # Only so many retries queue for a slot, so that new questions keep their share.
        turns = max(1, options.retries)
        self._retry_turns = trio.Semaphore(turns, max_value=turns)
        self._nursery: trio.Nursery
        self._line: Line[AddressQuery] = Line()
        self._by_tid: dict[int, AddressQuery] = {}
        self._tids = itertools.count(place.context.random.getrandbits(63))
        self._unanswered = 0
        self.forbidden = False  # we lack CAP_NET_RAW, so there will never be a channel

    def ask(self, question: AddressQuery, *, can_wait: bool) -> None:
        """Unless it is cancelled, `done` is called later with a peer's sighting or `NotFound`.

        A sighting from the neighbour table comes before that, and leaves the question open.
        """
        if question.last_owner is None:
            self._place.tally.count(Count.ADDR_QUERY)
        self._line.add(question, can_wait=can_wait)

    def hurry(self, question: AddressQuery) -> None:
        self._line.hurry(question)

    def cancel(self, question: AddressQuery) -> None:
        self._line.discard(question)
        if question.exchange:
            self._by_tid.pop(question.exchange.tid, None)
            question.exchange.answered.set()
            for task in question.exchange.tasks:
                task.cancel()

    def is_asking(self, tid: int) -> bool:
        return tid in self._by_tid

    def take_response(self, tid: int, sighting: PeerAddress) -> None:
        question = self._by_tid.get(tid)
        if question and question.exchange:
            self._tags_first_tries |= question.exchange.sent > 1
            self._finish(question, sighting)

    def ask_again(self) -> None:
        """We have joined the group, perhaps anew, so earlier requests may have gone nowhere."""
        for question in self._by_tid.values():
            assert question.exchange
            question.exchange.group_joined.set()

    async def announce(self, address: Address) -> None:
        """Ask for an address of our own, so that everyone hears where it is."""
        group = self._groups.base
        if group:
            request = PeerRequest(next(self._tids), list(self._groups.joined), address, address)
            async with self._retry_turns, self._slots:
                with contextlib.suppress(FabricError):
                    await self._place.outlet.send(group_target(group), request.encode())
                await trio.sleep(PACE)

    async def run(self) -> NoReturn:
        async with trio.open_nursery() as self._nursery:
            while True:
                await self._refuse_the_hopeless()
                await self._line.wait()
                await self._slots.acquire()
                self._nursery.start_soon(self._use_slot)
        raise AssertionError("unreachable")

    async def _use_slot(self) -> None:
        """Send first tries until a retry wants the slot. Most questions need no more."""
        try:
            while self._line:
                await self._begin(self._line.pop())
                is_wanted = self._retry_turns.value != self._retry_turns.max_value
                if is_wanted or self._unanswered >= _HOPELESS_SENDS:
                    return
        finally:
            self._slots.release()

    async def _begin(self, question: AddressQuery) -> None:
        exchange = question.exchange = _Exchange(next(self._tids))
        self._by_tid[exchange.tid] = question
        began = trio.current_time()
        if question.address.is_ip:
            self._nursery.start_soon(self._ask_the_kernel, question, exchange, exchange.add_task())
        if self.forbidden:
            await trio.lowlevel.checkpoint()
        else:
            await self._send(question, exchange, question.last_owner)
        if exchange.tid in self._by_tid:
            self._nursery.start_soon(self._pursue, question, exchange, exchange.add_task(), began)

    def _finish(self, question: AddressQuery, result: PeerAddress | NotFound) -> None:
        if question.exchange and question.exchange.tid not in self._by_tid:
            return
        if isinstance(result, PeerAddress):
            self._note_answer()
        self.cancel(question)
        self._done(question.about, result)

    def _note_answer(self) -> None:
        self._unanswered = max(0, self._unanswered - 8)

    async def _ask_the_kernel(
        self, question: AddressQuery, exchange: _Exchange, scope: trio.CancelScope
    ) -> None:
        place, host = self._place, self._place.context.host
        with scope:
            gid = await host.find_neighbour(question.address, place.state.gid, place.pkey)
            if gid and exchange.tid in self._by_tid:
                exchange.answered.set()
                self._note_answer()
                self._done(question.about, PeerAddress(gid))
                await trio.sleep(_OWNERS_LAST_WORD)
                self._finish(question, NotFound(Status.SUCCESS, ""))

    async def _pursue(
        self, question: AddressQuery, exchange: _Exchange, scope: trio.CancelScope, sent_at: float
    ) -> None:
        """All that follows a first try with no prompt answer."""
        with scope:
            if self.forbidden:
                await trio.sleep(_UNICAST_PATIENCE if question.address.is_ip else 0)
                story = "asked no peer: the daemon lacks CAP_NET_RAW"
                self._finish(question, NotFound(Status.ENODATA, story))
                return
            if question.last_owner:
                await trio.sleep(_UNICAST_PATIENCE)
                self._place.tally.count(Count.ADDR_QUERY)
                sent_at = await self._send_again(question, exchange)
            await self._wait_and_retry(question, exchange, sent_at)
            self._place.context.statistics.timeouts[Stage.ADDRESS] += 1
            self._finish(question, NotFound(Status.ETIMEDOUT, self._story(question, exchange)))

    async def _wait_and_retry(
        self, question: AddressQuery, exchange: _Exchange, sent_at: float
    ) -> None:
        place, context = self._place, self._place.context
        extra_tries = 0
        for tries in itertools.count(1):
            subnet_delay = 2.0 ** (min(place.state.subnet_timeout, _LONGEST_SUBNET_TIMEOUT) - 8)
            deadline = sent_at + (context.options.timeout + subnet_delay) / 1000
            # Just after an event the peer may not be back in the group, so we soon ask again.
            is_early = sent_at < place.event_at + _SETTLING and extra_tries < _MOST_EXTRA_TRIES
            if is_early:
                deadline = min(deadline, sent_at + _SETTLING / 4)
            if await exchange.group_joined.wait_until(deadline) or is_early:
                extra_tries = min(extra_tries + 1, _MOST_EXTRA_TRIES)
            if tries - extra_tries > context.options.retries:
                return
            context.statistics.retries[Stage.ADDRESS] += 1
            sent_at = await self._send_again(question, exchange)

    async def _send_again(self, question: AddressQuery, exchange: _Exchange) -> float:
        """Returns when it was sent."""
        async with self._retry_turns:
            await self._slots.acquire()
        try:
            sent_at = trio.current_time()
            await self._send(question, exchange, None)
            return sent_at
        finally:
            self._slots.release()

    async def _send(self, question: AddressQuery, exchange: _Exchange, to: Target | None) -> None:
        """Send to the group unless told otherwise, and return once the slot may be used again."""
        self._unanswered = min(self._unanswered + 1, _HOPELESS_SENDS + 50)
        group = self._groups.base
        if group and exchange.tid in self._by_tid:
            source = self._place.source_like(question.source)
            request = PeerRequest(exchange.tid, list(self._groups.joined), question.address, source)
            try:
                payload = request.encode(self._source_tag(exchange))
                await self._place.outlet.send(to or group_target(group), payload)
                exchange.sent += to is None
            except FabricError as error:
                exchange.problem = str(error)
        await exchange.answered.wait_until(trio.current_time() + PACE)

    def _source_tag(self, exchange: _Exchange) -> bytes:
        """Padding that makes a C peer start a new entry for us, and so answer.

        It files us under all 64 bytes of our source address, and never lets go of the LID that it
        found there. Ours may have changed before we started, so retries always have the tag.
        """
        is_tagged = self._tags_first_tries or exchange.sent
        return self._place.state.lid.to_bytes(2, "big") if is_tagged else b""

    def _story(self, question: AddressQuery, exchange: _Exchange) -> str:
        group = self._groups.base
        whom = f"group {group.mgid}" if group else "the multicast group"
        tries = count_tries(exchange.sent)
        if not exchange.sent:
            cause = exchange.problem or f"we are not in it: {self._groups.problem}"
        else:
            cause = "no answer, so the peer is probably down, in another partition, or without"
            cause += " an ibacm that has this address"
        if question.address.is_ip:
            tries += " and the IPoIB neighbour table"
        return f"asked {whom} {tries}: {cause}"

    async def _refuse_the_hopeless(self) -> None:
        refused = 0
        while self._unanswered >= _HOPELESS_SENDS:
            too_old = trio.current_time() - _HOPELESS_WAIT
            oldest = self._line.oldest_of_more_than(_HOPELESS_LINE)
            question = next((each for each in oldest if each.submitted < too_old), None)
            if question is None:
                break
            self._finish(question, NotFound(Status.ENOMEM, ""))
            refused += 1
            if refused % 100 == 0:
                await trio.lowlevel.checkpoint()
        if refused:
            self._place.context.report(
                f"{self._place}: refused {refused} waiting address lookups,"
                " because hardly any before them was answered"
            )


def count_tries(tries: int) -> str:
    return f"({tries} {'try' if tries == 1 else 'tries'})"
