"""Asks who has a name or an IP address: the peers, and the kernel's neighbour table."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from typing import NoReturn

import attrs
import trio

from libacm.addresses import Address, Gid
from libacm.wire import Status

from ..base.counters import Count, Stage
from ..base.retry import Outcome, Query, Retrier
from ..endpoint_info import EndpointInfo
from ..fabric.interface import FabricError, Target
from ..mad.acm import PeerRequest
from .groups import Groups, group_target

PACE = 0.01  # for how long an unanswered request holds one of the `resolve_depth` slots
_UNICAST_TIMEOUT = 0.06
_OWNER_TIMEOUT = 0.2  # the neighbour table may be behind, so the owner may still correct it
_LONGEST_SUBNET_TIMEOUT = 20  # 4 s; the largest code would keep a client waiting for hours
_SETTLING = 2.0  # after an event, until the peers are back in the group
_MOST_FREE_TRIES = 5


@attrs.define(eq=False, weakref_slot=False)
class AddressQuery(Query):
    address: Address
    source: Address
    last_owner: Target | None  # is asked first, so that the group need not be
    multicasts: int = 0
    send_error: str = ""
    neighbour_search: trio.CancelScope | None = None


class AddressClient(Retrier[AddressQuery]):
    """Whoever learns an address, in whatever way, puts it in the cache and then calls `found`."""

    def __init__(
        self,
        info: EndpointInfo,
        groups: Groups,
        lid_has_changed: bool,
        on_neighbour: Callable[[Address, Gid], None],
    ) -> None:
        super().__init__(info.context)
        self._info = info
        self._groups = groups
        self._tags_first_tries = lid_has_changed
        self._on_neighbour = on_neighbour
        self._nursery: trio.Nursery
        self._tids = itertools.count(info.context.random.getrandbits(63))
        self._expected: dict[int, tuple[Address, float]] = {}  # by ID, without a query; until when
        self.queries: dict[bytes, AddressQuery] = {}  # by `Address.key`
        # Why no peer can ever be asked; empty if they can.
        self.why_disabled = "addr_prot is none" if info.context.options.addr_prot == "none" else ""

    def ask(
        self, address: Address, source: Address, last_owner: Target | None, *, can_wait: bool
    ) -> AddressQuery:
        query = self.queries.get(address.key)
        if query is None:
            query = self.queries[address.key] = AddressQuery(address, source, last_owner)
            if last_owner is None:
                self._info.counters.count(Count.ADDR_QUERY)
            self.submit(query, can_wait=can_wait)
            if self.why_disabled and not address.is_ip:
                self._give_up(query)
        return query

    def found(self, key: bytes) -> None:
        if query := self.queries.get(key):
            self.finish(query, Outcome(Status.SUCCESS))

    def finish(self, query: AddressQuery, outcome: Outcome) -> None:
        if query in self._open:
            del self.queries[query.address.key]
            if query.neighbour_search:
                query.neighbour_search.cancel()
        super().finish(query, outcome)

    def is_asking(self, tid: int) -> bool:
        return tid in self._by_tid

    def take_response(self, tid: int) -> Address | None:
        """The address that a response is for; None if we asked for none."""
        if query := self._by_tid.get(tid):
            self._tags_first_tries |= query.multicasts > 1
            return query.address
        address, until = self._expected.pop(tid, (None, -math.inf))
        return address if trio.current_time() < until else None

    def ask_again(self) -> None:
        """We have joined the group, perhaps anew, so earlier requests may have gone nowhere."""
        for query in self._by_tid.values():
            if query.free_tries < _MOST_FREE_TRIES:
                self._retry_after(query, 0)

    async def ask_for_own(self, address: Address, target: Target) -> None:
        """Whoever hears this learns where the address is, and another owner answers it."""
        tid = next(self._tids)
        self._expect(tid, address, self._total_seconds)
        request = PeerRequest(tid, list(self._groups.joined), address, address)
        await self._info.sender.send(target, request.encode())

    async def run(self) -> NoReturn:
        async with trio.open_nursery() as self._nursery:
            await super().run()
        raise AssertionError("unreachable")

    def _expect(self, tid: int, address: Address, seconds: float) -> None:
        now = trio.current_time()
        for old in list(itertools.islice(self._expected, 2)):
            if self._expected[old][1] < now:
                del self._expected[old]
        self._expected[tid] = address, now + seconds

    @property
    def _depth(self) -> int:
        return self._context.options.resolve_depth

    @property
    def _try_seconds(self) -> float:
        subnet_delay = 2.0 ** (min(self._info.state.subnet_timeout, _LONGEST_SUBNET_TIMEOUT) - 8)
        return (self._context.options.timeout + subnet_delay) / 1000

    async def _send(self, query: AddressQuery) -> None:
        info, group = self._info, self._groups.base
        is_unicast = query.last_owner is not None and query.tries == 1
        self._time_try(query, is_unicast)
        if query.tries == 1:
            self._add_tid(query, next(self._tids))
            if query.address.is_ip:
                query.neighbour_search = trio.CancelScope()
                self._nursery.start_soon(self._ask_the_kernel, query, query.neighbour_search)
        elif query.last_owner and query.tries == 2:
            info.counters.count(Count.ADDR_QUERY)
        elif not self.why_disabled:
            self._context.statistics.retries[Stage.ADDRESS] += 1
        if query.tries - query.free_tries > self._context.options.retries and not self.why_disabled:
            info.sa.probe(since=query.submitted)  # a peer cannot answer without the SA
        if group is None:
            return
        source = info.source_like(query.source)
        request = PeerRequest(query.tids[0], list(self._groups.joined), query.address, source)
        payload = request.encode(self._source_tag(query))
        try:
            query.multicasts += not is_unicast
            target = query.last_owner if is_unicast else None
            await info.sender.send(target or group_target(group), payload)
        except FabricError as error:
            query.multicasts -= not is_unicast
            query.send_error = str(error)

    def _time_try(self, query: AddressQuery, is_unicast: bool) -> None:
        now = query.sent_at
        query.slot_ends = now + PACE
        is_settling = now < self._info.event_at + _SETTLING and query.free_tries < _MOST_FREE_TRIES
        if is_unicast or is_settling:
            query.free_tries += 1
            seconds = _UNICAST_TIMEOUT if is_unicast else _SETTLING / 4
            query.try_ends = min(query.try_ends, now + seconds)

    def _source_tag(self, query: AddressQuery) -> bytes:
        """Padding that makes a C peer start a new entry for us, and so answer.

        It files us under all 64 bytes of our source address, and keeps the LID and the QP number
        that it first overheard. Either may have changed since, so retries always have the tag. So
        do first tries if we announce, since every peer has then overheard the daemon before us.
        """
        channel = self._info.sender.channel
        if channel and (
            self._tags_first_tries or query.multicasts or self._context.options.announce
        ):
            return channel.qpn.to_bytes(3, "big") + self._info.state.lid.to_bytes(2, "big")
        return b""

    async def _ask_the_kernel(self, query: AddressQuery, scope: trio.CancelScope) -> None:
        info = self._info
        with scope:
            gid = await self._context.host.find_neighbour(query.address, info.state.gid, info.pkey)
            if query not in self._open:
                return
            if gid:
                self._expect(query.tids[0], query.address, _OWNER_TIMEOUT)
                self._on_neighbour(query.address, gid)
            elif self.why_disabled:
                self._give_up(query)

    def _give_up(self, query: AddressQuery) -> None:
        where = "the hosts file" + " or the IPoIB neighbour table" * query.address.is_ip
        reason = f"it is not in {where}, and no peer was asked: {self.why_disabled}"
        self.finish(query, Outcome(Status.ENODATA, reason=reason, is_answer=False))

    def _time_out(self, query: AddressQuery) -> None:
        if self.why_disabled:
            self._give_up(query)
            return
        group, state = self._groups.base, self._info.state
        whom = f"group {group.mgid}" if group else "the multicast group"
        whom += f" {count_tries(query.multicasts)}"
        whom += " and the IPoIB neighbour table" * query.address.is_ip
        if not query.multicasts:
            cause = query.send_error or f"we are not in it: {self._groups.problem}"
        elif self._info.sa.is_silent:
            cause = (
                f"no answer, nor from the SA at LID {state.sm_lid}, which a peer needs in order to"
                " answer; so the subnet manager is probably down or overloaded"
            )
        else:
            cause = (
                "no answer, so the peer is probably down, in another partition, or without an"
                " ibacm that has this address"
            )
        self._context.statistics.timeouts[Stage.ADDRESS] += 1
        reason = f"asked {whom}: {cause}"
        self.finish(query, Outcome(Status.ETIMEDOUT, b"", query.multicasts, reason, False))


def count_tries(tries: int) -> str:
    return f"({tries} {'try' if tries == 1 else 'tries'})"
