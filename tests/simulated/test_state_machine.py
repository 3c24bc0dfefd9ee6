"""Requests, loss, duplicates, delays and every event, mixed at random over several hosts.

$IBACM_EXAMPLES runs more examples, from a fresh seed.
"""

import math
import os
import queue
import threading
from collections import defaultdict

import trio
import trio.testing
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule

from ibacm.cache.keys import Key
from ibacm.fabric.interface import MULTICAST_QPN
from ibacm.mad.acm import ACM_CLASS
from ibacm.mad.sa import SA_MAD, Attribute
from libacm.addresses import Address
from libacm.path import PATH_RECORD, PathRecord
from tests.simulated.cluster import Pending, named, open_cluster

HOSTS = 4
BLUE = 0x8002
LONGEST_WAIT = 60
hosts = st.integers(0, HOSTS - 1)
FORMS = "name", "ip", "gid", "lid", "roaming", "absent", "blue", "class"
options = st.fixed_dictionaries(
    {
        "route_prot": st.sampled_from(["sa", "sa", "acm"]),
        "loopback_prot": st.sampled_from(["local", "none"]),
        "sa_depth": st.sampled_from([None, 1]),
        "sa_transport": st.sampled_from(["verbs", "umad"]),
        "route_timeout": st.sampled_from([-1, -1, -1, 0, 1]),
        "addr_timeout": st.sampled_from([1440, 1440, 1440, 0]),
        "negative_timeout": st.sampled_from([0, 5]),
        "serve_stale": st.booleans(),
        "sa_notices": st.booleans(),
        "announce": st.booleans(),
        "has_neighbours": st.booleans(),
        "has_hosts_file": st.booleans(),
    }
)


class World:
    """The subnet, what has been true on it, and what each host has been told."""

    def __init__(self, cluster, options):
        self.cluster, self.subnet, self.options = cluster, cluster.subnet, options.copy()
        self.nodes = [cluster.add((0xFFFF, BLUE)) for _ in range(HOSTS)]
        if self.options.pop("has_neighbours"):
            ips = {node.machine.interfaces[0].address: node.gid for node in self.nodes}
            for node in self.nodes:
                node.machine.neighbours = ips
        if self.options.pop("has_hosts_file"):
            self.options["hosts"] = {"host2": self.nodes[1].gid}
        self.roamer = self.nodes[0]  # it has the name "roaming"
        self.past_roamers = {self.roamer.gid}
        self.past_places = {(node.gid, node.lid) for node in self.nodes}
        self.heard = defaultdict(dict)  # port -> GID -> when it spoke from its present LID
        self.in_the_dark = set()  # hosts that no event has reached since a peer changed
        self.requests = defaultdict(list)  # for each running daemon
        self.complaints = []
        deliver = self.subnet._deliver
        self.subnet._deliver = lambda packet: (self.observe(packet), deliver(packet))

    def observe(self, packet):
        payload, gid, lid = packet.datagram.payload, packet.datagram.gid, packet.datagram.lid
        if payload[1] != ACM_CLASS:
            if SA_MAD.decode(payload).attribute != Attribute.PATH_RECORD:
                return
            path = PATH_RECORD.decode(payload, 56)
            gid, lid = path.dgid, path.dlid
        if not any((node.gid, node.lid) == (gid, lid) for node in self.nodes):
            for heard in self.heard.values():  # a late packet may rightly confuse anyone
                heard.clear()
        elif packet.target.qpn == MULTICAST_QPN and packet.pkey == 0xFFFF:
            group = packet.target.gid, packet.target.lid
            for port in self.subnet.sa.members(packet.target.lid):
                if port.state.active and any(
                    group in each.groups for each in port.channels.values()
                ):
                    self.heard[port].setdefault(gid, trio.current_time())

    def lines(self, node):
        own = node.machine.address_lines + named(f"blue-{node.name}", pkey=BLUE)
        return own + named("roaming") * (node is self.roamer)

    async def start(self, node):
        await node.start(addresses=self.lines(node), **self.options)

    async def stop(self, node):
        self.check_counters(node)
        await node.stop()
        self.requests.pop(node, None)
        assert node.port.channels == {} and node.port.adapter.open_devices == []

    def peer_changed(self):
        self.in_the_dark.update(self.nodes)

    def ask(self, node, peer, form, **flags):
        destination, source = {
            "name": (peer.name, None),
            "ip": (str(peer.machine.interfaces[0].address), None),
            "gid": (peer.gid, None),
            "lid": (peer.lid, None),
            "roaming": ("roaming", None),
            "absent": ("absent", None),
            "blue": (f"blue-{peer.name}", f"blue-{node.name}"),
            "class": (PathRecord(dgid=peer.gid, qos_class=3), None),
        }[form]
        lid = peer.lid
        pending = Pending(lambda answer: self.judge(node, peer, form, lid, answer))
        self.requests[node].append(node.ask(destination, source, pending=pending, **flags))
        return pending

    def judge(self, node, peer, form, asked_lid, answer):
        """At the moment of the answer: is it one that the host could know to be wrong?"""
        if answer.status:
            return
        path = PATH_RECORD.decode(answer.path)
        heard_at = self.heard[node.port].get(path.dgid, math.inf)
        owner = next(each for each in self.nodes if each.gid == path.dgid)
        checks = {
            "from our LID": (path.sgid, path.slid) == (node.gid, node.lid),
            "in a partition of ours": path.pkey in node.port.state.pkeys,
            "in the right partition": path.pkey == (BLUE if form == "blue" else 0xFFFF),
            "once true": (path.dgid, path.dlid) in self.past_places,
            "where the peer was heard": heard_at >= trio.current_time() or path.dlid == owner.lid,
            "with its class": path.sl == (3 if form == "class" else 0),
            "to the destination": {
                "absent": False,
                "lid": path.dlid == asked_lid,
                "roaming": path.dgid in self.past_roamers,
            }.get(form, path.dgid == peer.gid),
        }
        self.complaints += [f"{form}: {path} is not {what}" for what in checks if not checks[what]]

    def check_counters(self, node):
        requests, counters = self.requests[node], node.counters
        answers = [answer for each in requests for answer in each.answers]
        failures = sum(answer.status != 0 for answer in answers)
        assert counters.resolve == len(requests)
        assert counters.error + counters.no_data == failures
        assert counters.route_cache <= len(answers) - failures
        assert node.statistics.stale_answers <= counters.route_cache

    def check(self):
        assert self.complaints == []
        for node, requests in self.requests.items():
            for each in requests:
                assert len(each.answers) <= 1
                waited = each.seconds if each.answers else trio.current_time() - each.asked_at
                assert waited < LONGEST_WAIT
            self.check_counters(node)

    async def become_quiet(self):
        subnet = self.subnet
        subnet.loss, subnet.duplication, subnet.delay = 0, 0, lambda: 0
        subnet.sa.queue_limit = 1 << 30
        if not subnet.sa.is_running:
            subnet.restart_sm()
        for node in self.nodes:
            if (node.port.state.active, node.port.state.pkeys) != (True, (0xFFFF, BLUE)):
                node.change(active=True, pkeys=(0xFFFF, BLUE))
            if node.daemon is None:
                await self.start(node)
        await trio.sleep(LONGEST_WAIT)
        for node in self.nodes:
            if node in self.in_the_dark:
                node.change()
        self.in_the_dark.clear()
        await trio.sleep(5)

    async def check_truth(self):
        for node in self.nodes:
            for peer in self.nodes:
                for form in FORMS:
                    if form != "absent":
                        owner = self.roamer if form == "roaming" else peer
                        path = (await self.ask(node, peer, form)).path
                        assert (path.dgid, path.dlid) == (owner.gid, owner.lid), (node.name, form)

    def check_nothing_is_left(self):
        for node in self.nodes:
            assert all(len(each.answers) == 1 for each in self.requests[node])
            context = node.daemon.context
            assert context.local_lookups.used == context.peer_lookups.used == 0
            for endpoint in node.endpoints:
                assert len(endpoint.lookups.active) == len(endpoint.info.sa) == 0


class Fabric(RuleBasedStateMachine):
    """Hypothesis drives. trio's thread stands still between steps, so that runs repeat."""

    def __init__(self):
        super().__init__()
        self.actions, self.errors = queue.Queue(), queue.Queue()
        self.is_running = False

    @initialize(seed=st.integers(0, 1000), options=options, is_cold=st.booleans())
    def boot(self, seed, options, is_cold):
        async def main():
            async with open_cluster(seed) as cluster:
                self.world = World(cluster, options)
                self.subnet, self.nodes = cluster.subnet, self.world.nodes
                self.subnet.sa.service_level = lambda query: query.qos_class
                while action := self.actions.get():
                    self.errors.put(await self.error_of(action))

        def run():
            ending = None
            try:
                trio.run(main, clock=trio.testing.MockClock(autojump_threshold=0))
            except BaseException as error:
                ending = error
            self.is_running = False
            self.errors.put(ending)

        self.is_running, self.tasks_when_quiet = True, None
        threading.Thread(target=run, daemon=True).start()
        self.quiet(truth=not is_cold)

    async def error_of(self, action):
        try:
            result = action()
            if hasattr(result, "send"):
                await result
            await trio.sleep(1e-6)
            await trio.testing.wait_all_tasks_blocked()
            self.world.check()
        except Exception as error:
            return error
        return None

    def step(self, action):
        """None ends the run."""
        self.actions.put(action)
        if error := self.errors.get():
            raise error

    def teardown(self):
        try:
            if self.is_running:
                self.quiet(truth=True)
        finally:
            if self.is_running:
                self.step(None)

    def quiet(self, truth=False):
        async def settle():
            await self.world.become_quiet()
            if truth:
                await self.world.check_truth()
                await trio.sleep(LONGEST_WAIT)
            self.world.check_nothing_is_left()
            statistics = trio.lowlevel.current_statistics()
            self.tasks_when_quiet = self.tasks_when_quiet or statistics.tasks_living
            assert statistics.tasks_living == self.tasks_when_quiet
            assert statistics.seconds_to_next_deadline == math.inf

        self.step(settle)

    @rule(
        asks=st.lists(st.tuples(hosts, hosts, st.sampled_from(FORMS), st.booleans()), max_size=12)
    )
    def request(self, asks):
        def ask():
            for asker, peer, form, nodelay in asks:
                if self.nodes[asker].daemon:
                    self.world.ask(self.nodes[asker], self.nodes[peer], form, nodelay=nodelay)

        self.step(ask)

    @rule(asker=hosts)
    def request_everything(self, asker):
        self.request([(asker, peer, form, False) for peer in range(HOSTS) for form in FORMS])

    @rule()
    def all_is_quiet(self):
        self.quiet(truth=True)

    @rule(seconds=st.sampled_from([0.004, 0.05, 0.15, 0.3, 2.1, 7, 61]))
    def wait(self, seconds):
        self.step(lambda: trio.sleep(seconds))

    @rule(
        loss=st.sampled_from([0, 0.2, 0.6]),
        duplication=st.sampled_from([0, 0.3]),
        delay=st.sampled_from([0, 0.01, 0.3, 2.5]),
    )
    def weather(self, loss, duplication, delay):
        self.subnet.loss, self.subnet.duplication = loss, duplication
        self.subnet.delay = lambda: self.subnet.random.uniform(0, delay)

    @rule(what=st.sampled_from(["stops", "is busy", "restarts", "moves"]))
    def sm(self, what):
        sa = self.subnet.sa
        sa.queue_limit, sa.answers_busy_when_full = (0 if what == "is busy" else 1 << 30), True
        if what == "stops":
            sa.is_running = False
        elif what != "is busy":
            lid = 3 - self.subnet.sm_lid if what == "moves" else None
            self.step(lambda: self.subnet.restart_sm(lid))

    @rule(host=hosts, pick=st.integers(0, 2), then_another_asks=st.booleans())
    def new_lid(self, host, pick, then_another_asks):
        """Among few LIDs, so that hosts take over each other's."""
        node, world = self.nodes[host], self.world
        lid = sorted(set(range(11, 14 + HOSTS)) - {each.lid for each in self.nodes})[pick]
        world.past_places.add((node.gid, lid))
        for heard in world.heard.values():
            heard.pop(node.gid, None)
        world.peer_changed()
        self.step(lambda: node.change(lid=lid))
        self.request_everything(host)
        if then_another_asks:
            self.wait(0.05)
            self.request_everything((host + 1) % HOSTS)

    @rule(host=hosts)
    def cable(self, host):
        node = self.nodes[host]
        self.step(lambda: node.change(active=not node.port.state.active))

    @rule(host=hosts)
    def partition(self, host):
        node = self.nodes[host]
        self.step(lambda: node.change(pkeys=(0xFFFF, node.port.state.pkeys[1] ^ BLUE)))

    @rule(host=hosts, burst=st.integers(1, 3))
    def bare_event(self, host, burst):
        for _ in range(burst):
            self.step(self.nodes[host].change)

    @rule(host=hosts)
    def daemon_stops_or_starts(self, host):
        node = self.nodes[host]
        self.step(lambda: self.world.stop(node) if node.daemon else self.world.start(node))

    @rule(host=hosts, then_quiet=st.booleans())
    def name_moves(self, host, then_quiet):
        world = self.world
        old, world.roamer = world.roamer, self.nodes[host]
        world.past_roamers.add(world.roamer.gid)
        world.peer_changed()

        async def reload():
            for node in old, world.roamer:
                if node.daemon:
                    await node.reload(addresses=world.lines(node))

        self.step(reload)
        if then_quiet:
            self.quiet(truth=True)

    @rule(host=hosts, name=st.sampled_from(["host1", "host2", "roaming"]))
    def flush(self, host, name):
        def flush():
            for endpoint in self.nodes[host].endpoints if self.nodes[host].daemon else []:
                if Address.of(name) not in endpoint.addresses:
                    endpoint.cache.flush(Key(Address.of(name).key), trio.current_time())

        self.step(flush)


EXAMPLES = os.environ.get("IBACM_EXAMPLES")
TestFabric = Fabric.TestCase
TestFabric.settings = settings(
    max_examples=int(EXAMPLES or 60),
    stateful_step_count=40,
    derandomize=not EXAMPLES,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
