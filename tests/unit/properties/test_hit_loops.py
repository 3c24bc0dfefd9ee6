"""Both hit loops and the slow path, on the same tables and the same bytes."""

import importlib
import os
import select
import socket
import time
from contextlib import ExitStack
from unittest import mock

import attrs
import trio
from hypothesis import example, given, settings
from hypothesis import strategies as st
from trio.testing import MockClock

from etc import build_hit_loop
from ibacm.cache.addresses import AddressRow
from ibacm.cache.keys import PLAIN, PathParameters
from ibacm.cache.routes import LINK_LOCAL, ORIGINS, Route, split_path
from ibacm.cache.state import NEVER, VALID, Origin, State
from ibacm.serve import protocol
from ibacm.serve.hits import LOOP_VARIABLE, Hits
from ibacm.serve.journal import READER, Inbox
from libacm import Gid, PathRecord
from libacm.addresses import Address
from tests import messages
from tests.cluster import open_cluster
from tests.messages import DESTINATION, GID, LID, NAME, SOURCE, entry, lookup, path, resolve

importlib.import_module("ibacm.serve._hit_loop")  # or the Python loop would be compared with itself

INODE, SLOT, CLIENTS = 2**63 + 5, 3, 8
LIDS = [20, 21, 22, 0xBFFF]
OTHER_SUBNET = bytes.fromhex("fec0000000000001")
GIDS = [LINK_LOCAL + bytes([first]) + b"guid..." for first in (1, 0x7F, 0x80, 0xFF)]
GIDS.append(OTHER_SUBNET + GIDS[0][8:])
ADDRESSES = ["cn1", "é", "n" * 64, "192.0.2.77", "2001:db8::77", "host1"]


def mostly(usual, *others):
    return st.sampled_from([usual] * 2 * len(others) + list(others))


lids, gids, addresses = map(st.sampled_from, (LIDS, GIDS, ADDRESSES))
states, lives = mostly(VALID, *State), mostly(NEVER, 0, 10)
classes = mostly(0, 3)

# Each step is a method of `Rig`, and its arguments.
changes = st.one_of(
    st.tuples(
        st.just("put_route"), gids, lids, classes, st.sampled_from(ORIGINS), states, lives, classes
    ),
    st.tuples(
        st.just("put_address"),
        *(addresses, gids, st.sampled_from(Origin), states, lives, st.booleans()),
    ),
    st.tuples(st.just("load_hosts"), st.dictionaries(addresses, gids), lives),
    st.tuples(st.sampled_from(["flush", "forget"]), addresses),
    st.tuples(st.just("wait"), st.sampled_from([8, 10, 60])),
    st.tuples(st.sampled_from(["port_event", "doubt_routes", "shift_clock"])),
)
sources = st.sampled_from(["host1", "192.0.2.1", None])
requests = st.one_of(
    st.builds(lookup, addresses | addresses.map(str.capitalize), sources),
    st.builds(lambda name: resolve(entry(DESTINATION, NAME, name)), st.just(b"CN1\0junk")),
    st.builds(
        lambda name: resolve(entry(SOURCE | DESTINATION, NAME, name.encode()[:64])), addresses
    ),
    st.builds(path, dlid=lids | st.sampled_from([0, 0xFFFF]), traffic_class=classes).map(resolve),
    st.builds(path, dgid=gids, dlid=mostly(0, 20), qos_class=classes).map(resolve),
    st.builds(
        lambda kind, data: resolve(
            messages.address(SOURCE, "host1"), entry(DESTINATION, kind, data)
        ),
        st.sampled_from([GID, LID]),
        gids | lids.map(lambda lid: lid.to_bytes(2, "big")),
    ),
)
damage = st.none() | st.tuples(st.integers(0, 160), st.integers(0, 2), st.binary(max_size=2))
asks = st.tuples(st.just("ask"), requests, st.binary(min_size=8, max_size=8), damage)
batches = st.tuples(st.just("ask_together"), st.lists(requests, min_size=2, max_size=CLIENTS))


class Runner:
    """One loop, with its clients."""

    def __init__(self, name, resolver, cleanup):
        with mock.patch.dict(os.environ, {LOOP_VARIABLE: name}):
            self.hits = hits = Hits(resolver)
        assert hits.loop_name == name
        epoll, self.inbox, self.clients = cleanup.enter_context(select.epoll()), Inbox(), {}
        for _ in range(CLIENTS):
            self.client, served = map(cleanup.enter_context, socket.socketpair())
            epoll.register(served, select.EPOLLIN)
            self.fd, self.clients[served.fileno()] = served.fileno(), self.client
        layouts = hits.client_layouts, hits.kernel_layouts
        connections = dict.fromkeys(self.clients, (INODE, SLOT)), dict.fromkeys(self.clients), None
        self.loop = hits.module.Loop(hits.finder, *layouts, epoll, self.inbox, *connections)

    def ask(self, request):
        """The reply, or None if the loop hands the request back."""
        self.hits.forget_tables()
        self.client.sendall(request)
        offset = trio.current_time() - time.monotonic()
        work = self.loop.run(offset, 0.0, -1, -1, None)
        assert self.inbox.words[READER] == INODE
        if work is None:
            assert self.inbox.page[0] == 0
            return self.client.recv(4096, socket.MSG_DONTWAIT)
        assert work == (self.fd, select.EPOLLIN, request)
        assert self.inbox.page[: len(request)] == request
        assert self.loop.run(offset, 0.0, -1, -1, None) is None
        return None

    def ask_together(self, requests):
        """As `ask` for each, from as many clients and in one batch."""
        self.hits.forget_tables()
        asking = dict(zip(self.clients, requests))
        for fd, request in asking.items():
            self.clients[fd].sendall(request)
        offset = trio.current_time() - time.monotonic()
        missed = {work[0] for work in iter(lambda: self.loop.run(offset, 0.0, -1, -1, None), None)}
        return [
            None if fd in missed else self.clients[fd].recv(4096, socket.MSG_DONTWAIT)
            for fd in asking
        ]


class Rig:
    def __init__(self, node, clock, cleanup):
        self.clock, self.resolver = clock, node.daemon.resolver
        (self.endpoint,) = node.endpoints
        self.cache, self.context = self.endpoint.cache, node.daemon.context
        self.runners = [Runner(name, self.resolver, cleanup) for name in ("python", "compiled")]
        self.hit_count = 0
        self.load_hosts(dict(zip(ADDRESSES, GIDS[:4] * 2)), 10)
        for gid, lid in zip(GIDS, LIDS):
            self.put_route(gid, lid, 0, Origin.PRELOADED, VALID, NEVER, 0)

    def put_route(self, gid, lid, sl, origin, state, life, traffic_class):
        now, sequence = trio.current_time(), self.cache.tick()
        template = split_path(bytes(PathRecord(dgid=gid, sl=sl, mtu=4)))[2]
        parameters = PathParameters(traffic_class=traffic_class) if traffic_class else PLAIN
        times = sequence, sequence, now, now + life
        self.cache.routes.put(Route(gid, lid, template, origin, state, *times, parameters))

    def put_address(self, address, gid, origin, state, life, keep):
        key, now, table = Address.of(address).key, trio.current_time(), self.cache.addresses
        row = AddressRow(
            gid, 1, origin, state, self.cache.tick(), now, now + life, table.listed(key)
        )
        table.put(key, row, keep=keep)

    def load_hosts(self, hosts, life):
        lines = {Address.of(address).key: gid for address, gid in hosts.items()}
        chosen = attrs.evolve(self.cache.settings, address_life=life)
        self.cache.addresses.load(lines, trio.current_time(), chosen)

    def flush(self, address):
        self.cache.addresses.flush(Address.of(address).key)

    def forget(self, address):
        self.cache.addresses.remove(Address.of(address).key)

    def wait(self, seconds):
        self.clock.jump(seconds)

    def port_event(self):
        self.cache.trust.note_event(self.cache.tick())

    def doubt_routes(self):
        self.cache.trust.doubt_routes(self.cache.tick(), check_each=False)

    def shift_clock(self):
        self.cache.routes.clock_offset -= 8

    def ask(self, request, tid, damage):
        """Twice, since the first may only show the shape. A damaged one comes between."""
        request = request[:8] + tid + request[16:]
        self._compare(request)
        if damage:
            at, removed, added = damage
            self._compare(request[:at] + added + request[at + removed :])
        self._compare(request)

    def ask_together(self, requests):
        """The compiled loop keeps what it has read for the batch's next request."""
        for request in requests:
            self._compare(request)
        python, compiled = self.runners
        singly = self._counted(lambda each: list(map(python.ask, each)), requests)
        assert self._counted(python.ask_together, requests) == singly
        assert self._counted(compiled.ask_together, requests) == singly

    def _compare(self, request):
        python, compiled = (self._counted(each.ask, request) for each in self.runners)
        assert python == compiled
        reply, counts, caller_hits = python
        assert caller_hits == ({SLOT: 1} if reply else {})
        is_whole = protocol.length_or_zero(request) == len(request) and protocol.is_resolve(request)
        slow = self._counted(self._ask_slowly, request) if is_whole else None
        if reply:
            self.hit_count += 1
            assert (reply, counts, {}) == slow
        else:
            assert counts == {}

    def _ask_slowly(self, request):
        answers = []
        try:
            self.resolver.resolve(protocol.parse_resolve(request, False), answers.append)
        except protocol.Refused:
            return None
        for runner in self.runners if answers else ():
            runner.hits.learn_from_client(request, answers[0])
        return protocol.resolve_reply(request, answers[0]) if answers else None

    def _counted(self, ask, request):
        """The reply, and what it added to the counts and to the callers' hits."""
        before = self._counts()
        reply = ask(request)
        return reply, *(
            {name: n - old.get(name, 0) for name, n in new.items() if n != old.get(name, 0)}
            for old, new in zip(before, self._counts())
        )

    def _counts(self):
        counts = dict(self.cache.uses.of_local_clients())
        counts.update(enumerate(self.context.totals.read() + self.endpoint.info.counters.read()))
        counts["stale"] = self.context.statistics.stale_answers
        return counts, dict(enumerate(self.context.usage.hits[:8]))


def play(steps, **options):
    """Returns how many requests were hits."""
    clock = MockClock(autojump_threshold=0)

    async def main():
        async with open_cluster() as cluster:
            node = cluster.add()
            await node.start(announce=False, **options)
            with ExitStack() as cleanup:
                rig = Rig(node, clock, cleanup)
                for name, *arguments in steps:
                    getattr(rig, name)(*arguments)
            return rig.hit_count

    return trio.run(main, clock=clock)


@settings(max_examples=60)
@given(
    st.lists(asks | batches | changes, min_size=10, max_size=60),
    mostly("sa", "acm"),
    st.sampled_from([0, 60]),
)
@example([("ask", lookup("cn1"), bytes(8), (7, 153, b""))], "sa", 0)
def test_a_hit_is_the_same_from_both_loops_and_the_slow_path(steps, route_prot, route_audit):
    play(steps, route_prot=route_prot, route_audit=route_audit)


def test_a_batch_of_requests_that_differ_in_one_place_each():
    routes = [("put_route", GIDS[1], LIDS[1], 3, Origin.SA, VALID, NEVER, 0)]
    by_lid = [resolve(path(dlid=lid)) for lid in (20, 21, 22, 0xFFFF, 20)]
    by_lid += [resolve(path(dlid=20, traffic_class=3)), resolve(path(dlid=20, pkey=0x8002))]
    by_name = [lookup(name, source) for source in ("host1", "host2") for name in ADDRESSES[:3]]
    by_gid = [resolve(path(dgid=gid)) for gid in GIDS]
    assert play([*routes, *(("ask_together", each) for each in (by_lid, by_name, by_gid))]) == 8


def test_a_request_with_a_gid_and_a_lid_does_not_hide_the_shape_with_only_the_gid():
    both = resolve(path(dgid=GIDS[0], dlid=LIDS[0]))
    by_gid = [resolve(path(dgid=gid)) for gid in (GIDS[1], GIDS[0])]
    assert play([("ask", both, bytes(8), None), ("ask_together", by_gid)]) == 2


def test_each_form_is_a_hit_once_its_shape_is_known():
    """So the property above is not met by loops that answer nothing."""
    forms = [
        [resolve(path(dlid=lid)) for lid in LIDS],
        [resolve(path(dlid=lid, traffic_class=3)) for lid in LIDS],
        [resolve(path(dgid=Gid(gid))) for gid in GIDS[:4]],
        [lookup(name) for name in ("CN1", "é", "n" * 64, "host1")],
        [lookup("192.0.2.77", None)],
        [lookup("2001:db8::77")],
    ]
    for form in forms:
        steps = [("ask", request, b"some tid", None) for request in form]
        assert play(steps) == 2 * len(form) - 1


def test_a_binary_from_new_headers_keeps_none_alive_in_an_old_python():
    """In 3.12's headers these macros take no reference, even for the stable ABI of 3.9."""
    assert "Py_RETURN_" not in build_hit_loop.SOURCE.read_text()
