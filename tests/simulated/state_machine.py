"""The steps that `test_state_machine.py` mixes: requests, faults, events and changes of options."""

import functools
import itertools
import queue
import tempfile
import threading
from pathlib import Path
from unittest import mock

import trio
import trio.testing
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule

from ibacm.cache import trust
from tests.cluster import open_cluster
from tests.simulated.oracle import BLUE, DEFAULT
from tests.simulated.world import FORMS, HOSTS, LONGEST_WAIT, PATH_FORMS, World, run_inline

ANNOUNCED_WITHIN = 5
# The first of each is the plainest, and what Hypothesis shrinks to.
CHOICES = {
    "addr_prot": ["acm"] * 7 + ["none"],
    "route_prot": ["sa", "sa", "acm"],
    "loopback_prot": ["local", "none"],
    "sa_depth": [None, 1],
    "sa_transport": ["verbs", "umad"],
    "route_timeout": [-1, -1, -1, 0, 1],
    "addr_timeout": [1440, 1440, 1440, 0, 1],
    "route_audit": [60, 0, 1],
    "negative_timeout": [5, 0],
    "serve_stale": [True, True, False],
    "sa_notices": [False, True],
    "announce": [False, True],
    "route_prefetch": ["no", "no", "yes", "all"],
    "prefetch_spread": [0, 100, 100, None],
    "has_neighbours": [False, True],
    "has_hosts_file": [False, True],
    "listed_roamer": [None, None, 1, 2],  # the host that the hosts file gives a roaming name to
    "has_route_file": [False, True],
    "has_small_limits": [False, True],
    "roaming_names": [1, 1, 40],
}
options = st.fixed_dictionaries({name: st.sampled_from(each) for name, each in CHOICES.items()})
BY_RELOAD = [
    *["route_timeout", "addr_timeout", "negative_timeout", "serve_stale", "route_prefetch"],
    *["route_audit", "prefetch_spread", "has_hosts_file", "listed_roamer", "has_route_file"],
]
BY_RESTART = ["addr_prot", "route_prot", "loopback_prot", "sa_transport", "sa_notices"]
MOVES = ["swap", "both get new LIDs", "one takes the other's LID"]
BESIDES = [
    *["all is quiet", "files are rewritten", "tables fail"],
    *["reload", "restart", "acme -v", "the kernel asks"],
]


def changes_of(names):
    pairs = [(name, value) for name in names for value in dict.fromkeys(CHOICES[name])]
    return st.lists(st.sampled_from(pairs), max_size=3).map(dict)


hosts = st.integers(0, HOSTS - 1)
three_hosts = st.permutations(range(HOSTS)).map(lambda order: tuple(order[:3]))
peers_announce = precondition(
    lambda self: self.world.announces and self.world.asks_peers(*self.nodes)
)


class Fabric(RuleBasedStateMachine):
    """Hypothesis drives. trio's thread stands still between steps, so that runs repeat."""

    def __init__(self):
        super().__init__()
        self.actions, self.errors = queue.Queue(), queue.Queue()
        self.is_running = self.has_flooded = False
        self.numbers, self.steps_since_truth = itertools.count(), 0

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
            small_sample = mock.patch.object(trust, "SAMPLE_SIZE", 2)  # four hosts can fill it
            try:
                with inline, small_sample, tempfile.TemporaryDirectory() as folder:
                    trio.run(main, Path(folder), clock=trio.testing.MockClock(autojump_threshold=0))
            except BaseException as error:
                ending = error
            self.is_running = False
            self.errors.put(ending)

        self.is_running, self.has_failed, self.tasks_when_quiet = True, False, {}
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
        self.steps_since_truth += 1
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
            shape = [each[name] for each in self.world.options.values() for name in BY_RESTART]
            assert tasks == self.tasks_when_quiet.setdefault(tuple(shape), tasks)

        self.step(settle)
        if truth:
            self.steps_since_truth = 0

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

    @rule(asker=hosts, form=st.sampled_from(FORMS))
    def request_each_peer(self, asker, form):
        """Unlike a request by name, one by GID tells the host nothing of the other peers."""
        self.request([(asker, peer, form, False) for peer in range(HOSTS)])

    @rule(asker=hosts, form=st.sampled_from(PATH_FORMS))
    def the_kernel_requests_each_peer(self, asker, form):
        node = self.nodes[asker]
        if node.daemon:
            ask = self.world.ask
            self.step(lambda: [ask(node, peer, form, is_kernel=True) for peer in self.nodes])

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

    @precondition(lambda self: self.steps_since_truth > 5)  # it is slow, and Hypothesis's favourite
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
        self.step(lambda: self.world.set_packet_faults(loss, duplication, delay))

    @rule(answers=st.booleans())
    def tables(self, answers):
        self.subnet.sa.answers_tables = answers

    @rule(what=st.sampled_from(["stops", "is busy", "restarts", "moves"]))
    def sm(self, what):
        sa = self.subnet.sa
        sa.queue_limit, sa.answers_busy_when_full = (0 if what == "is busy" else 1 << 30), True
        if what == "stops":
            sa.is_running = False
        if what in ("stops", "is busy"):
            self.step(self.world.note_health)
        else:
            lid = 3 - self.subnet.sm_lid if what == "moves" else None
            self.step(lambda: self.subnet.restart_sm(lid))

    @rule()
    def new_qos_policy(self):
        self.step(self.world.change_policy)

    @rule(host=hosts)
    def recheck(self, host):
        if self.nodes[host].daemon:
            self.step(lambda: self.world.recheck(self.nodes[host]))

    @rule(who=three_hosts, by=st.sampled_from(["acme -v", "an audit"]))
    def a_new_qos_policy_is_found(self, who, by):
        """One route shows it, and all the others are then right."""
        asker, peer, _ = who
        node = self.nodes[asker]
        self.reload(asker, {"route_timeout": -1, "addr_timeout": 1440, "route_audit": 60})
        self.quiet()
        self.recheck(asker)  # an earlier policy's routes go
        self.step(lambda: self.world.expect_policy(node))
        self.new_qos_policy()
        if by == "acme -v":
            self.step(lambda: self.world.ask_sa(node, self.nodes[peer]))
        else:
            self.wait(61)
            self.request([(asker, peer, "gid", False)])
        self.step(lambda: self.world.expect_policy(node))

    # Ports.

    def change_port(self, host, **changes):
        self.step(lambda: self.world.change_port(self.nodes[host], **changes))

    def free_lids(self):
        """They are few, so that hosts take over each other's."""
        return sorted(set(range(11, 14 + HOSTS)) - {each.lid for each in self.nodes})

    def move_two(self, first, second, how):
        lids = self.nodes[first].lid, self.nodes[second].lid
        self.change_port(first, lid=self.free_lids()[-1])
        others = [lid for lid in self.free_lids() if lid != lids[0]]
        self.change_port(second, lid=others[-1] if how == "both get new LIDs" else lids[0])
        if how == "swap":
            self.change_port(first, lid=lids[1])

    @rule(
        who=st.permutations(range(HOSTS)).map(tuple),
        how=st.sampled_from(MOVES),
        form=st.sampled_from(PATH_FORMS),
        seconds=st.sampled_from([0.3, 7, 130]),
        besides=st.lists(st.sampled_from(BESIDES), unique=True),
        changes=changes_of(BY_RELOAD + BY_RESTART),
    )
    def peers_move_and_the_sm_restarts(self, who, how, form, seconds, besides, changes=()):
        """The other two hosts ask: first for routes that are still right, to fill a sample."""
        first, second, *askers = who
        if "all is quiet" in besides:
            self.quiet()
        self.request(list(itertools.product(askers, who, PATH_FORMS, [False])))
        if "files are rewritten" in besides:
            self.route_files_are_rewritten()
        if "tables fail" in besides:
            self.tables(answers=False)
        self.move_two(first, second, how)
        self.sm("restarts")
        self.wait(seconds)
        for asker in askers:
            node = self.nodes[asker]
            if "reload" in besides:
                self.reload(asker, {name: changes[name] for name in changes if name in BY_RELOAD})
            if "restart" in besides:
                self.restart(asker, changes)
            self.request([(asker, peer, "gid", False) for peer in askers])
            if "acme -v" in besides and node.daemon:
                self.step(functools.partial(self.world.ask_sa, node, self.nodes[first]))
            if "the kernel asks" in besides:
                self.the_kernel_requests_each_peer(asker, "gid")
            self.request_each_peer(asker, form)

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
        self.move_two(first, second, "swap")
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

    @rule()
    def route_files_are_rewritten(self):
        self.step(lambda: [self.world.write_route_file(node) for node in self.nodes])

    @rule(host=hosts, changes=changes_of(BY_RELOAD))
    def reload(self, host, changes):
        node = self.nodes[host]
        self.world.options[node].update(changes)
        self.step(lambda: self.world.reload(node))

    @rule(host=hosts, changes=changes_of(BY_RELOAD + BY_RESTART))
    def restart(self, host, changes):
        self._restart(host, changes, lambda: None)

    @rule(
        who=three_hosts,
        gap=st.sampled_from([0, 3, 100]),
        meanwhile=st.sampled_from(["nothing", "names move", "a peer gets a new LID"]),
        sm_restarts=st.booleans(),
        changes=changes_of(BY_RELOAD + BY_RESTART),
    )
    def much_happens_in_a_restart(self, who, gap, meanwhile, sm_restarts, changes):
        host, peer, _ = who

        def happen():
            if meanwhile == "names move":
                self.names_move(peer, then_quiet=False)
            elif meanwhile != "nothing":
                self.change_port(peer, lid=self.free_lids()[0])
            if sm_restarts:
                self.sm("restarts")
            self.wait(gap)
            if gap > LONGEST_WAIT:
                self.step(lambda: self.world.oracle.note_gap(self.nodes[host]))

        self._restart(host, changes, happen)
        self.request_everything(host)

    def _restart(self, host, changes, meanwhile):
        """From a snapshot."""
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
        world.options[node].update(changes)
        meanwhile()
        self.step(start)

    @rule(host=hosts, then_quiet=st.booleans())
    def names_move(self, host, then_quiet):
        node = self.nodes[host]
        self.step(lambda: self.world.reload(self.world.move_names(node), node))
        if then_quiet:
            self.quiet(truth=True)

    @rule(
        who=three_hosts,
        seconds=st.sampled_from([0.3, 61]),
        addr_prot=st.sampled_from(["acm", "none"]),
    )
    def a_hosts_line_is_overruled(self, who, seconds, addr_prot):
        """After a restart, the name moves to where the line has it."""
        asker, listed, owner = who
        self.reload(asker, {"listed_roamer": listed})
        self.names_move(owner, then_quiet=False)
        self.wait(2.1)
        self.request_roaming_names(asker)
        self.wait(seconds)
        self.restart(asker, {"addr_prot": addr_prot})
        self.request_roaming_names(asker)
        self.names_move(listed, then_quiet=False)
        self.request_roaming_names(asker)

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

    @peers_announce
    @rule(host=hosts)
    def names_move_in_a_restart(self, host):
        """No port has an event, so only announcements can tell of it."""
        world = self.world

        async def restart():
            for node in self.nodes:
                await world.expect_roamer(node)
            both = {world.move_names(self.nodes[host]): None, self.nodes[host]: None}
            for change in world.stop, world.start:
                for node in both:
                    await change(node)
            await trio.sleep(ANNOUNCED_WITHIN)
            for node in self.nodes:
                await world.expect_roamer(node)

        self.quiet()
        self.step(restart)

    @peers_announce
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


def replay(options, steps, seed=0, is_cold=False):
    machine = Fabric()
    try:
        machine.boot(seed, {name: each[0] for name, each in CHOICES.items()} | options, is_cold)
        for name, *arguments in steps:
            getattr(machine, name)(*arguments)
    finally:
        machine.teardown()
