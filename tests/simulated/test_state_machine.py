"""Requests, loss, duplicates, delays, overload and every event, mixed at random over four hosts.

$IBACM_EXAMPLES runs more examples, from a fresh seed.
"""

import itertools
import os
import queue
import tempfile
import threading
from pathlib import Path
from unittest import mock

import pytest
import trio
import trio.testing
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule

from ibacm.cache import sample
from tests.simulated.cluster import open_cluster
from tests.simulated.oracle import BLUE, DEFAULT
from tests.simulated.world import FORMS, HOSTS, LONGEST_WAIT, World, run_inline

ANNOUNCED_WITHIN = 5
# The first of each is the plainest, and what Hypothesis shrinks to.
CHOICES = {
    "route_prot": ["sa", "sa", "acm"],
    "loopback_prot": ["local", "none"],
    "sa_depth": [None, 1],
    "sa_transport": ["verbs", "umad"],
    "route_timeout": [-1, -1, -1, 0, 1],
    "addr_timeout": [1440, 1440, 1440, 0],
    "negative_timeout": [5, 0],
    "serve_stale": [True, False],
    "sa_notices": [False, True],
    "announce": [False, True],
    "route_prefetch": ["no", "no", "yes", "all"],
    "prefetch_spread": [0, 5, None],
    "has_neighbours": [False, True],
    "has_hosts_file": [False, True],
    "has_route_file": [False, True],
    "has_small_limits": [False, True],
    "roaming_names": [1, 1, 40],
}
options = st.fixed_dictionaries({name: st.sampled_from(each) for name, each in CHOICES.items()})
hosts = st.integers(0, HOSTS - 1)
three_hosts = st.permutations(range(HOSTS)).map(lambda order: tuple(order[:3]))


class Fabric(RuleBasedStateMachine):
    """Hypothesis drives. trio's thread stands still between steps, so that runs repeat."""

    def __init__(self):
        super().__init__()
        self.actions, self.errors = queue.Queue(), queue.Queue()
        self.is_running = self.has_flooded = False
        self.numbers = itertools.count()

    @initialize(seed=st.integers(0, 1000), options=options, is_cold=st.booleans())
    def boot(self, seed, options, is_cold):
        async def main(folder):
            async with open_cluster(seed) as cluster:
                self.world = World(cluster, folder, options)
                self.subnet, self.nodes = cluster.subnet, self.world.nodes
                while action := self.actions.get():
                    self.errors.put(await self.error_of(action))

        def run():
            ending, inline = None, mock.patch.object(trio.to_thread, "run_sync", run_inline)
            small_sample = mock.patch.object(sample, "SIZE", 2)  # or four hosts would never fill it
            try:
                with inline, small_sample, tempfile.TemporaryDirectory() as folder:
                    trio.run(main, Path(folder), clock=trio.testing.MockClock(autojump_threshold=0))
            except BaseException as error:
                ending = error
            self.is_running = False
            self.errors.put(ending)

        self.is_running, self.has_failed, self.tasks_when_quiet = True, False, None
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
            self.has_failed = True
            raise error

    def teardown(self):
        try:
            if self.is_running and not self.has_failed:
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
            tasks = trio.lowlevel.current_statistics().tasks_living
            self.tasks_when_quiet = self.tasks_when_quiet or tasks
            assert tasks == self.tasks_when_quiet

        self.step(settle)

    def ask_many(self, asker, form, numbers):
        node = self.nodes[asker]
        if node.daemon:
            self.step(lambda: [self.world.ask(node, node, form, number) for number in numbers])

    # Clients.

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

    @rule(asker=hosts)
    def request_roaming_names(self, asker):
        self.ask_many(asker, "roaming", range(len(self.world.roaming_names)))

    @rule(asker=hosts)
    def request_absent_ports(self, asker):
        """More than the small limits leave room for."""
        self.ask_many(asker, "absent gid", itertools.islice(self.numbers, 100))

    @rule(who=three_hosts, peer_stays=st.booleans())
    def verify_with_the_sa(self, who, peer_stays):
        asker, peer, _ = who
        node = self.nodes[asker]
        if not peer_stays:
            self.change_port(peer, active=False)
        if node.daemon:
            self.step(lambda: [self.world.ask_sa(node, each) for each in self.nodes])
            self.wait(0.05)
            self.request_everything(asker)

    @rule(host=hosts, name=st.sampled_from(["host1", "host2", "roaming0"]))
    def flush(self, host, name):
        if self.nodes[host].daemon:
            self.step(lambda: self.world.flush(self.nodes[host], name))

    # Time and the subnet.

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
    def packet_faults(self, loss, duplication, delay):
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

    # Ports.

    def change_port(self, host, **changes):
        self.step(lambda: self.world.change_port(self.nodes[host], **changes))

    def free_lids(self):
        """They are few, so that hosts take over each other's."""
        return sorted(set(range(11, 14 + HOSTS)) - {each.lid for each in self.nodes})

    @rule(host=hosts, pick=st.integers(0, 2), then_another_asks=st.booleans())
    def new_lid(self, host, pick, then_another_asks):
        self.change_port(host, lid=self.free_lids()[pick])
        self.request_everything(host)
        if then_another_asks:
            self.wait(0.05)
            self.request_everything((host + 1) % HOSTS)

    @rule(who=three_hosts, form=st.sampled_from(["gid", "name", "lid"]))
    def lids_swap_and_the_sm_stops(self, who, form):
        asker, first, second = who
        lids = self.nodes[first].lid, self.nodes[second].lid
        for host, lid in (first, self.free_lids()[0]), (second, lids[0]), (first, lids[1]):
            self.change_port(host, lid=lid)
        self.sm("restarts")
        self.request([(asker, first, form, False)])
        self.wait(0.3)
        self.sm("stops")
        self.request_everything(asker)
        self.wait(0.3)

    @rule(host=hosts)
    def cable(self, host):
        self.change_port(host, active=not self.nodes[host].port.state.active)

    @rule(host=hosts)
    def partition(self, host):
        self.change_port(host, pkeys=(DEFAULT, self.nodes[host].port.state.pkeys[1] ^ BLUE))

    @rule(host=hosts, burst=st.integers(1, 3))
    def bare_event(self, host, burst):
        for _ in range(burst):
            self.step(self.nodes[host].change)

    # Daemons and their names.

    @rule(host=hosts)
    def daemon_stops_or_starts(self, host):
        node = self.nodes[host]
        self.step(lambda: self.world.stop(node) if node.daemon else self.world.start(node))

    @rule(
        who=three_hosts,
        gap=st.sampled_from([0, 3, 100]),
        meanwhile=st.sampled_from(["nothing", "names move", "a peer gets a new LID"]),
        sm_restarts=st.booleans(),
    )
    def daemon_restarts_from_a_snapshot(self, who, gap, meanwhile, sm_restarts):
        host, peer, _ = who
        world, node, saved = self.world, self.nodes[host], []
        if node.daemon is None:
            return

        async def stop():
            saved.extend([node.daemon.snapshot(), node.counters])
            await world.stop(node)

        async def start():
            snapshot, counters = saved
            await world.start(node, snapshot)
            assert node.counters.resolve == counters.resolve

        self.step(stop)
        if meanwhile == "names move":
            self.names_move(peer, then_quiet=False)
        elif meanwhile != "nothing":
            self.change_port(peer, lid=self.free_lids()[0])
        if sm_restarts:
            self.sm("restarts")
        self.wait(gap)
        if gap > LONGEST_WAIT:
            self.step(lambda: world.oracle.note_gap(node))
        self.step(start)
        self.request_everything(host)

    @rule(host=hosts, then_quiet=st.booleans())
    def names_move(self, host, then_quiet):
        node = self.nodes[host]
        self.step(lambda: self.world.reload(self.world.move_names(node), node))
        if then_quiet:
            self.quiet(truth=True)

    @rule(who=three_hosts, is_flooded=st.booleans())
    def names_in_use_move_and_the_sm_restarts(self, who, is_flooded):
        """A flood is slow to simulate, so each run has one at most."""
        asker, new_owner, _ = who
        absent = 250 * (is_flooded and not self.has_flooded)
        self.has_flooded |= is_flooded
        self.request_roaming_names(asker)
        self.wait(2.1)
        self.names_move(new_owner, then_quiet=False)
        self.sm("restarts")
        self.ask_many(asker, "absent", itertools.islice(self.numbers, absent))
        self.request_roaming_names(asker)
        self.ask_many(asker, "absent", itertools.islice(self.numbers, absent + absent // 5))
        self.wait(7)
        self.request_roaming_names(asker)

    @precondition(lambda self: self.world.options["announce"])
    @rule(host=hosts)
    def names_move_in_a_restart(self, host):
        """No port has an event, so only announcements can tell of it."""
        world = self.world

        async def restart():
            for node in self.nodes:
                await world.expect(node, world.oracle.roamer, "roaming")
            both = {world.move_names(self.nodes[host]): None, self.nodes[host]: None}
            for change in world.stop, world.start:
                for node in both:
                    await change(node)
            await trio.sleep(ANNOUNCED_WITHIN)
            for node in self.nodes:
                await world.expect(node, self.nodes[host], "roaming")

        self.quiet()
        self.step(restart)

    @precondition(lambda self: self.world.options["announce"])
    @rule(who=three_hosts, seconds_apart=st.sampled_from([0, 7]))
    def two_hosts_claim_a_name(self, who, seconds_apart):
        world, name = self.world, f"twice{next(self.numbers)}"
        owners = [self.nodes[host] for host in who[:2]]

        async def claim():
            for node in owners:
                await trio.sleep(seconds_apart)
                world.extra_names[node].append(name)
                await world.reload(node)
            await trio.sleep(ANNOUNCED_WITHIN)
            for node, other in itertools.permutations(owners):
                warnings = "".join(node.log.lines(name))
                assert str(other.gid) in warnings, f"{node.name} does not warn of a second owner"
            world.extra_names.clear()
            await world.reload(*owners)

        self.quiet()
        self.step(claim)


EXAMPLES = os.environ.get("IBACM_EXAMPLES")
TestFabric = Fabric.TestCase
TestFabric.settings = settings(
    max_examples=int(EXAMPLES or 30),
    stateful_step_count=30,
    derandomize=not EXAMPLES,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)

MOVE = "names_in_use_move_and_the_sm_restarts"
# Options and steps that have once led to a wrong path, or left a client waiting.
KNOWN_RUNS = {
    "a check is shed unsent": ({}, [(MOVE, (2, 1, 3), True)]),
    "checks outlast the stale timer": (
        {"serve_stale": False, "roaming_names": 40},
        [(MOVE, (2, 1, 3), False)],
    ),
    "another peer has the LID": ({}, [("lids_swap_and_the_sm_stops", (0, 1, 2), "name")]),
    "a route file on two partitions": ({"has_route_file": True}, []),
    "names move in a restart": ({"announce": True}, [("names_move_in_a_restart", 1)]),
    "two owners": ({"announce": True}, [("two_hosts_claim_a_name", (0, 1, 2), 7)]),
    "the SA denies a cached path": ({}, [("verify_with_the_sa", (0, 1, 2), False)]),
    "a response waits for the SA while its name leaves": (
        {},
        [
            ("flush", 2, "roaming0"),
            ("flush", 0, "host3"),
            ("sm", "stops"),
            (MOVE, (2, 1, 3), False),
        ],
    ),
    "a short queue waits for a slow SA": (
        {},
        [("packet_faults", 0, 0, 2.5), ("request_absent_ports", 0), ("wait", 61)],
    ),
    "lookups fill the cache": (
        {"has_hosts_file": True, "has_small_limits": True},
        [("request_absent_ports", 0)],
    ),
}


def replay(options, steps, seed=0, is_cold=False):
    machine = Fabric()
    try:
        machine.boot(seed, {name: each[0] for name, each in CHOICES.items()} | options, is_cold)
        for name, *arguments in steps:
            getattr(machine, name)(*arguments)
    finally:
        machine.teardown()


@pytest.mark.parametrize("name", KNOWN_RUNS)
def test_a_known_run(name):
    replay(*KNOWN_RUNS[name])
