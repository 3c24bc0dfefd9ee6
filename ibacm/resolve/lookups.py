"""Takes each destination from what it knows to a path, and answers those who wait for it.

Nothing here waits. Every piece of news (a request, a peer's message, the SA's reply, the end of a
grace period, a port event) changes the entry and then calls `_advance`, which looks only at the
entry to choose the next step.
"""

from __future__ import annotations

import functools
from collections.abc import Callable

import trio

from libacm.addresses import Address, AddressType, Gid
from libacm.path import PATH_RECORD
from libacm.wire import Status

from ..endpoint_info import EndpointInfo
from ..limits import Quota
from ..mad.sa import PATH_DESTINATION
from ..peers.client import AddressClient, AddressQuery, NotFound, PeerAddress, count_tries
from ..peers.groups import Groups, group_route
from ..peers.responder import PendingResponse, Responder
from ..sa.client import Outcome
from .cache import Cache
from .counters import Count
from .destination import PAST, PLAIN, Destination, Lookup, Origin
from .graces import GRACE, Graces
from .requests import Answer, Reply

# One check that outlasts its grace speaks for the others this long, unless the SA answers.
_SILENCE_HOLDS = 1.0
_MOST_OWED = 64


class Lookups:
    def __init__(
        self,
        place: EndpointInfo,
        groups: Groups,
        lid_has_changed: bool,
        on_route: Callable[[Gid, int], None],
    ) -> None:
        self._place = place
        self._context = place.context
        self._on_route = on_route
        self.cache = Cache(place, self._route_lost)
        self.asker = AddressClient(place, groups, lid_has_changed, self._question_done)
        self.responder = Responder(place)
        self._active: dict[Destination, Lookup] = {}
        self.graces = Graces(self._end_grace)
        self._sa_overdue_at = PAST

    def __len__(self) -> int:
        return len(self._active)

    # Clients.

    def resolve(
        self,
        entry: Destination,
        address: Address,
        source: Address | None,
        quota: Quota,
        nodelay: bool,
        reply: Reply,
    ) -> None:
        now = trio.current_time()
        if now < entry.good_until:
            self._hit(entry, reply)
            return
        self.cache.expire(entry, now)
        failure = self.cache.remembered_failure(entry, now)
        if failure:
            self.refuse(reply, failure)
            return
        lookup = entry.lookup or self._begin(entry, address, quota)
        if lookup is None:
            self.cache.remove_if_empty(entry)
            self.refuse(reply, Status.ENOMEM)
            return
        lookup.source = source
        if lookup.is_remote and quota is not self._context.remote_lookups:
            self._hurry(lookup)
        if entry.peer and not (
            entry.is_port_address or entry.path or lookup.query or lookup.denial
        ):
            self._place.tally.count(Count.ADDR_CACHE)
        if self._may_serve_stale(entry) and (entry.is_overdue or self._sa_is_silent(entry, now)):
            self._serve_stale(entry, reply)
        elif nodelay:
            self.refuse(reply, Status.ENODATA)
        else:
            lookup.waiters.append(reply)
            lookup.started = now if lookup.started is None else lookup.started
        if entry.is_suspect or lookup.denial:
            self.graces.start(entry, lookup)
        self._advance(entry)

    def refuse(self, reply: Reply, status: int) -> None:
        self._place.tally.count_reply(status)
        reply(Answer(status))

    def _hit(self, entry: Destination, reply: Reply) -> None:
        entry.hits += 1
        self._place.tally.count(Count.ROUTE_CACHE)
        reply(Answer(Status.SUCCESS, entry.path, cached=entry))

    def _may_serve_stale(self, entry: Destination) -> bool:
        return bool(entry.path) and self._context.options.serve_stale

    def _sa_is_silent(self, entry: Destination, now: float) -> bool:
        recent = max(self._place.sa.last_answer, now - _SILENCE_HOLDS)
        return entry.route_is_suspect and self._sa_overdue_at > recent

    def _serve_stale(self, entry: Destination, reply: Reply) -> None:
        self._context.statistics.stale_answers += 1
        self._hit(entry, reply)

    # Peers.

    def learn(self, entry: Destination, sighting: PeerAddress, origin: Origin) -> None:
        """`entry`'s address is at `sighting`. Tell the cache of the sighting first."""
        if entry.is_local:
            return
        self.cache.expire(entry, trio.current_time())
        lookup = entry.lookup
        moved = entry.gid != sighting.gid
        restarted = bool(sighting.qpn) and entry.qpn not in (0, sighting.qpn)
        if restarted and entry.route_origin is not Origin.PRELOADED:
            self.cache.drop_route(entry)
        if lookup:
            if moved:
                self._cancel_query(lookup)
            if sighting.group:  # the neighbour table may be behind, so its owner may yet answer
                self._cancel_question(lookup)
            lookup.denial, lookup.address_is_fresh = 0, True
        self.cache.set_address(entry, sighting.gid, origin)
        if sighting.group:
            entry.qpn = sighting.qpn
            self.cache.heard_from(sighting.gid, sighting.lid)
            keeps_route = entry.path and not entry.route_is_suspect
            if self._context.options.route_prot == "acm" and not (
                keeps_route and entry.route_origin is not Origin.GROUP
            ):
                path = group_route(self._place, sighting.group, sighting.gid, sighting.lid)
                self.cache.set_route(entry, bytes(path), sighting.gid, sighting.lid, Origin.GROUP)
        if entry.lookup:
            self._advance(entry)

    def answer_peer(self, entry: Destination, address: Address, owed: PendingResponse) -> bool:
        """Answer along our route to the peer, since the group's SL is not safe on a torus."""
        if entry.path and (not entry.is_suspect or self._context.options.serve_stale):
            self.responder.answer(owed, entry.path)
            return True
        lookup = entry.lookup or self._begin(entry, address, self._context.peer_lookups)
        if lookup is None or len(lookup.owed) >= _MOST_OWED:
            return False
        if owed not in lookup.owed:
            lookup.owed += (owed,)
        self._advance(entry)
        return True

    # The port and the administrator.

    def suspect_all(self) -> None:
        self.cache.suspect_all()
        self._sa_overdue_at = PAST
        for entry, lookup in list(self._active.items()):
            if lookup.waiters:
                self.graces.start(entry, lookup)
            self._route_lost(entry)

    def port_came_or_went(self, gid: Gid) -> None:
        self.cache.port_came_or_went(gid)
        entry = self.cache.get(Address.of(gid).key)
        if entry and entry.lookup:  # a reply that is under way may be older than this news
            self.flush(entry)

    def flush(self, entry: Destination) -> None:
        """Forget all that is known. Whoever waits gets the result of a new lookup."""
        self.cache.forget(entry)
        entry.failure = None
        if entry.lookup:
            self._cancel_query(entry.lookup)
            self._advance(entry)
        self.cache.remove_if_empty(entry)

    def changed(self, entry: Destination) -> None:
        """A file or the port has given the entry what it may have been waiting for."""
        if entry.lookup:
            self._cancel_query(entry.lookup)
            self._cancel_question(entry.lookup)
            entry.lookup.denial = 0
            if entry.is_suspect and entry.lookup.waiters:
                self.graces.start(entry, entry.lookup)
            self._advance(entry)

    def close(self, status: int) -> None:
        self.cache.clear()
        for entry, lookup in list(self._active.items()):
            self._end(entry, lookup)
            self._refuse_waiters(lookup, status)

    # The steps.

    def _begin(self, entry: Destination, address: Address, quota: Quota) -> Lookup | None:
        if not quota.take():
            return None
        lookup = Lookup(address, None, quota, trio.current_time(), self.cache.news)
        lookup.is_remote = quota is self._context.remote_lookups
        entry.lookup = self._active[entry] = lookup
        return lookup

    def _hurry(self, lookup: Lookup) -> None:
        """A local client has joined a remote one's lookup."""
        lookup.is_remote = False
        if lookup.question:
            self.asker.hurry(lookup.question)
        if lookup.query:
            self._place.sa.hurry(lookup.query)

    def _end(self, entry: Destination, lookup: Lookup) -> None:
        self._cancel_query(lookup)
        self._cancel_question(lookup)
        lookup.quota.release()
        entry.lookup = None
        del self._active[entry]
        self.cache.remove_if_empty(entry)

    def _advance(self, entry: Destination) -> None:
        lookup = entry.lookup
        assert lookup
        needs_address = not entry.has_address or lookup.denial
        if entry.path and not entry.is_suspect:
            self._succeed(entry, lookup)
        elif needs_address or entry.only_its_peer_can_confirm:
            self._ask(entry, lookup)
        elif not entry.path or entry.route_is_suspect:
            self._query(entry, lookup)
        else:
            # The route stands, but the name may have moved. Its old owner's silence proves
            # nothing (it may run no daemon), so that holds nobody beyond the grace period.
            self._ask(entry, lookup)
            if entry.lookup and entry.is_overdue:
                self._trust_address(entry)

    def _trust_address(self, entry: Destination) -> None:
        entry.address_is_suspect = False
        entry.refresh()
        self._advance(entry)

    def _route_lost(self, entry: Destination) -> None:
        lookup = entry.lookup
        if lookup and (lookup.waiters or lookup.owed):
            self._advance(entry)

    def _succeed(self, entry: Destination, lookup: Lookup) -> None:
        waiters, owed = lookup.waiters, lookup.owed
        lookup.waiters, lookup.owed = [], ()
        entry.is_overdue = False
        self._cancel_query(lookup)
        self._time(lookup, found=True)
        if lookup.question is None:
            self._end(entry, lookup)
        for each in owed:
            self.responder.answer(each, entry.path)
        answer = Answer(Status.SUCCESS, entry.path, cached=entry)
        for reply in waiters:
            reply(answer)

    def _fail(self, entry: Destination, lookup: Lookup, status: int, story: str) -> None:
        gid = entry.gid
        if entry.address_origin is Origin.PRELOADED:
            self.cache.drop_route(entry)
        else:
            self.cache.forget(entry)
        if status != Status.ENOMEM:
            self.cache.remember_failure(entry, status, lookup.news, gid)
        self._report(lookup, story)
        self._end(entry, lookup)
        self._refuse_waiters(lookup, status)

    def _refuse_waiters(self, lookup: Lookup, status: int) -> None:
        waiters, lookup.waiters = lookup.waiters, []
        for reply in waiters:
            self.refuse(reply, status)

    def _report(self, lookup: Lookup, story: str) -> None:
        if story and lookup.started is not None:
            kind = "LID " if lookup.address.type is AddressType.LID else ""
            self._context.report(f"{self._place}: cannot resolve {kind}{lookup.address}: {story}")
        self._time(lookup, found=False)

    def _time(self, lookup: Lookup, *, found: bool) -> None:
        if lookup.started is not None:
            statistics = self._context.statistics
            histogram = statistics.found if found else statistics.failed
            histogram.add(trio.current_time() - lookup.started)
            lookup.started = None

    # The address.

    def _ask(self, entry: Destination, lookup: Lookup) -> None:
        if lookup.question:
            return
        if lookup.source is None:  # only peers wait, and they will ask again
            self._end(entry, lookup)
            return
        last_owner = None
        if entry.path and entry.qpn:
            last_owner = self._place.target_along(PATH_RECORD.decode(entry.path), entry.qpn)
        lookup.question = AddressQuery(entry, lookup.address, lookup.source, last_owner)
        self.asker.ask(lookup.question, can_wait=lookup.is_remote)

    def _cancel_question(self, lookup: Lookup) -> None:
        if lookup.question:
            self.asker.cancel(lookup.question)
            lookup.question = None

    def _question_done(self, entry: Destination, result: PeerAddress | NotFound) -> None:
        lookup = entry.lookup
        assert lookup
        if isinstance(result, PeerAddress):
            self.learn(entry, result, Origin.PEER if result.group else Origin.NEIGHBOUR)
            return
        lookup.question = None
        if not result.status:
            if lookup.waiters or lookup.owed or lookup.query:
                self._advance(entry)
            else:
                self._end(entry, lookup)
        elif entry.has_address and not lookup.denial and not entry.only_its_peer_can_confirm:
            is_checked = entry.path and not entry.route_is_suspect
            if lookup.waiters or lookup.owed or lookup.query or is_checked:
                self._trust_address(entry)
            else:
                self._end(entry, lookup)
        else:
            story = result.story and f"address stage: {result.story}"
            self._fail(entry, lookup, lookup.denial or result.status, story)

    # The route.

    def _query(self, entry: Destination, lookup: Lookup, *, counted: bool = True) -> None:
        if lookup.query:
            return
        if counted:
            self._place.tally.count(Count.ROUTE_QUERY)
        lookup.news = self.cache.news
        wanted = entry.wanted_path(self._place.state, self._place.pkey)
        done = functools.partial(self._query_done, entry)
        lookup.query = self._place.sa.query_path(wanted, done, can_wait=lookup.is_remote)

    def _cancel_query(self, lookup: Lookup) -> None:
        if lookup.query:
            self._place.sa.cancel(lookup.query)
            lookup.query = None

    def _query_done(self, entry: Destination, outcome: Outcome) -> None:
        lookup = entry.lookup
        assert lookup
        lookup.query = None
        if not outcome.status:
            self._take_route(entry, lookup, outcome)
            return
        story = self._route_story(outcome, outcome.cause)
        if outcome.denied:
            story += ", so the port is probably down, gone or not in this partition"
            self._take_denial(entry, lookup, outcome.status, story)
        elif self._may_serve_stale(entry):
            self._report(lookup, f"{story}; serving the last known path meanwhile")
            self._stop_waiting(entry, lookup)
            # Checks that nobody waits for must leave room for those who do.
            if outcome.answered or lookup.quota.used > lookup.quota.limit // 2:
                self._end(entry, lookup)
            else:
                self._query(entry, lookup, counted=False)
        else:
            self._fail(entry, lookup, outcome.status, story)

    def _route_story(self, outcome: Outcome, cause: str) -> str:
        sa = f"the SA at LID {self._place.state.sm_lid}"
        return f"route stage: asked {sa} {count_tries(outcome.tries)}: {cause}"

    def _take_route(self, entry: Destination, lookup: Lookup, outcome: Outcome) -> None:
        record = outcome.record[: PATH_RECORD.size]
        lid = PATH_DESTINATION.decode(record).dlid
        gid = entry.gid or PATH_RECORD.decode(record).dgid
        if not entry.has_address:  # it ran out, or was flushed, while the SA thought
            self._advance(entry)
        elif not self.cache.heard_elsewhere(gid, lid, since=lookup.news):
            self.cache.set_route(entry, record, gid, lid, Origin.SA)
            self._on_route(gid, lid)
            if entry.address_is_suspect and lookup.waiters and not lookup.had_second_grace:
                # However long the SA took, the address's owner gets its time to answer.
                entry.is_overdue, lookup.had_second_grace = False, True
                self.graces.start(entry, lookup, anew=True)
            self._advance(entry)
        elif not lookup.asked_twice:
            lookup.asked_twice = True
            self._query(entry, lookup)
        else:
            lookup.news = self.cache.news
            cause = f"it names LID {lid}, but the peer speaks from another"
            self._fail(entry, lookup, Status.ENODATA, self._route_story(outcome, cause))

    def _take_denial(self, entry: Destination, lookup: Lookup, status: int, story: str) -> None:
        gid = entry.gid
        self.cache.drop_route(entry)
        if not (entry.is_port_address or lookup.address_is_fresh or lookup.source is None):
            # The address may have a new port, as when an adapter has been replaced.
            lookup.denial, lookup.story = status, story
            if entry.address_origin is not Origin.PRELOADED:
                self.cache.forget(entry)
            self.graces.start(entry, lookup)
            self._advance(entry)
        else:
            self._fail(entry, lookup, status, story)
        if entry.variant is PLAIN and gid:
            self.cache.drop_routes_to(gid)
        elif entry.variant is PLAIN and entry.lid:
            self.cache.drop_routes_at(entry.lid)

    # When a check takes too long.

    def _end_grace(self, entry: Destination, lookup: Lookup) -> None:
        if lookup.denial:
            self.cache.remember_failure(entry, lookup.denial, lookup.news, entry.gid)
            self._report(lookup, lookup.story)
            self._refuse_waiters(lookup, lookup.denial)
        elif entry.is_suspect:
            if lookup.query and self._place.sa.last_answer < trio.current_time() - GRACE:
                self._sa_overdue_at = trio.current_time()
            entry.is_overdue = True
            if lookup.waiters or (entry.path and not entry.route_is_suspect):
                self._advance(entry)
            self._stop_waiting(entry, lookup)

    def _stop_waiting(self, entry: Destination, lookup: Lookup) -> None:
        if entry.is_suspect and self._may_serve_stale(entry):
            entry.is_overdue = True
            waiters, lookup.waiters = lookup.waiters, []
            for reply in waiters:
                self._serve_stale(entry, reply)
