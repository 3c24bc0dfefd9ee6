"""The hosts that the state machine drives, and what must hold for them after every step."""

import itertools
import math
import os
from collections import Counter, defaultdict

import attrs
import trio

from ibacm.base.limits import Limits
from ibacm.cache.keys import Key
from ibacm.cache.policy import Caller
from ibacm.config.options import Options
from libacm.addresses import Address, Gid
from libacm.path import PATH_RECORD, PathRecord
from libacm.wire import Counters, Status
from tests.cluster import Pending, named
from tests.simulated.oracle import BLUE, DEFAULT, LISTED_ROAMING, POLICY_SL, ROAMING, Oracle
from tests.simulated.stale_limit import TABLE_TIMEOUT

HOSTS = 4
LONGEST_WAIT = 60
QOS_CLASS, BLUE_SL = 3, 4  # the SA adds them up to the SL
PATH_FORMS = "gid", "lid", "blue gid", "class", "gid and old lid", "gid and lid"
FORMS = "name", "ip", *PATH_FORMS, "roaming", "listed", "absent", "blue"
SMALL_LIMITS = Limits(entries=80)


async def run_inline(function, *arguments, **_):
    """Replaces `trio.to_thread.run_sync`: virtual time would run on while a thread reads a file."""
    return function(*arguments)


def service_level(query):
    return query.qos_class + BLUE_SL * (query.pkey == BLUE)


def seconds_of(minutes):
    """Of `addr_timeout` or `route_timeout`."""
    return math.inf if minutes < 0 else max(60 * minutes, 1)


@attrs.frozen
class Asked:
    node: object
    peer: object
    form: str
    number: int
    is_kernel: bool
    lid: int  # that the request names, if any
    time: float = attrs.Factory(trio.current_time)


class World:
    """The last host starts outside the blue partition, so only its port has a single P_Key."""

    def __init__(self, cluster, folder, options):
        self.cluster, self.subnet, self.folder = cluster, cluster.subnet, folder
        self.first_pkeys = [(DEFAULT, BLUE)] * (HOSTS - 1) + [(DEFAULT, 0)]
        self.nodes = [cluster.add(pkeys) for pkeys in self.first_pkeys]
        self.asked_lids = {}  # the LID that a host's client last gave with a peer's GID
        self.subnet.sa.service_level = lambda query: service_level(query) + self.oracle.policy
        options = options.copy()
        self.announces = options["announce"]
        if self.announces:
            options["announce"] = Options().announce  # which tests the default too
        self.roaming_names = [f"{ROAMING}{n}" for n in range(options.pop("roaming_names"))]
        self.limits = SMALL_LIMITS if options.pop("has_small_limits") else None
        self.has_neighbours = options.pop("has_neighbours")
        if self.has_neighbours:
            ips = {node.machine.interfaces[0].address: node.gid for node in self.nodes}
            for node in self.nodes:
                node.machine.neighbours = ips
        self.options = {node: options.copy() for node in self.nodes}
        self.oracle = Oracle(self.subnet, self.nodes)
        self.has_packet_faults = False
        self.flushed = set()  # hosts whose line for the roaming name is gone until a reload
        self.hosts_read_at = {}
        self.extra_names = defaultdict(list)
        self.not_notified = set()  # hosts that no event has reached since a peer changed
        self.waiting = defaultdict(set)  # the unanswered requests of each running daemon
        self.tallies = defaultdict(Counter)  # of its requests, and how they were answered
        self.first_counters = {}  # not 0 after a start from a snapshot
        self.stale_paths = defaultdict(list)  # given in this step
        self.stale_counts = Counter()  # each daemon's own count, before this step

    # Daemons.

    def lines(self, node):
        roaming = self.roaming_names * (node is self.oracle.roamer)
        own = node.machine.address_lines + named(f"blue-{node.name}", pkey=BLUE)
        return own + named(*self.extra_names[node], *roaming)

    def write_route_file(self, node):
        """Like OpenSM's, it has no P_Keys, and gives the SL of one partition that both are in."""
        text, file = "", self.folder / f"routes-{node.name}"
        active = [each for each in self.nodes if each.port.state.active]
        for source in active:
            guid = source.gid.packed[8:].hex()
            text += f'Channel Adapter 0x{guid}, base LID {source.lid}, "h", port 1\n'
            for target in sorted(active, key=lambda each: each.lid):
                is_blue = all(BLUE in each.port.state.pkeys for each in (source, target))
                sl = BLUE_SL * is_blue + self.oracle.policy
                text += f"{target.lid:#06x} : {sl} : 4 : 3\n"
        file.write_text(text)
        os.utime(file, (trio.current_time(),) * 2)

    def _configuration(self, node):
        """The hosts file and the options, for a daemon that reads them now."""
        options = self.options[node].copy()
        # No daemon has the name "listed", so it resolves only while its line is loaded.
        hosts = dict.fromkeys(
            ["host2", "listed"] * options.pop("has_hosts_file"), self.nodes[1].gid
        )
        if (listed := options.pop("listed_roamer")) is not None:
            hosts[LISTED_ROAMING] = self.nodes[listed].gid
        if options.pop("has_route_file"):
            file = self.folder / f"routes-{node.name}"
            options.update(route_preload="opensm_full_v1", route_data_file=str(file))
            self.oracle.limit.forget_rows(node.port)  # the file's rows may replace a table's
        if not self.asks_peers(node):
            self.oracle.knowledge[node.port].line_refuted_at = math.inf
        self.oracle.note_configuration(node, hosts.get(LISTED_ROAMING))
        self.flushed.discard(node)
        self.hosts_read_at[node] = trio.current_time()
        return hosts, options

    def asks_peers(self, *nodes):
        return all(self.options[node]["addr_prot"] == "acm" for node in nodes)

    async def start(self, node, snapshot=b""):
        if not snapshot:
            self.oracle.note_cold_start(node)
            # A cold daemon cannot tell that its file is old. One with a snapshot gets the old file.
            self.write_route_file(node)
        hosts, options = self._configuration(node)
        await node.start(
            addresses=self.lines(node),
            limits=self.limits,
            hosts=hosts,
            snapshot=snapshot,
            **options,
        )
        self.first_counters[node] = node.counters
        self.stale_counts[node] = node.statistics.stale_answers

    async def stop(self, node):
        self.check_counters(node)
        await node.stop()
        self.oracle.limit.note_stop(node.port)
        self.note_health()
        for record in self.waiting, self.tallies, self.stale_paths, self.stale_counts:
            record.pop(node, None)
        assert node.port.channels == {} and node.port.adapter.open_devices == []

    async def reload(self, *nodes):
        for node in nodes:
            if node.daemon:
                hosts, options = self._configuration(node)
                changes = {"hosts": hosts, "options": Options(**options)}
                assert await node.reload(addresses=self.lines(node), **changes) == []

    # Changes.

    def set_packet_faults(self, loss, duplication, delay):
        subnet, self.has_packet_faults = self.subnet, bool(loss or duplication or delay)
        subnet.loss, subnet.duplication = loss, duplication
        subnet.delay = lambda: subnet.random.uniform(0, delay)
        self.note_health()

    def note_health(self):
        sa = self.subnet.sa
        is_there = [n.daemon and n.port.state.active and self.asks_peers(n) for n in self.nodes]
        self.oracle.limit.note_health(
            sa=sa.is_running and sa.queue_limit and not self.has_packet_faults, peers=all(is_there)
        )

    def change_port(self, node, **changes):
        self.not_notified.update(self.nodes)
        # A new endpoint reads the file again, and knows nothing else.
        if self.options[node]["has_route_file"]:
            self.oracle.knowledge[node.port].forget_news()
        node.change(**changes)
        self.note_health()

    def change_policy(self):
        self.oracle.policy ^= POLICY_SL
        self.oracle.note_change()
        self.not_notified.update(self.nodes)

    def recheck(self, node):
        self.oracle.note_recheck(node)
        for endpoint in node.endpoints:
            endpoint.doubt_routes(check_each=True)

    def move_names(self, node):
        """Returns the old owner. Neither daemon has been told yet."""
        old = self.oracle.roamer
        self.oracle.note_move(node)
        self.not_notified.update(self.nodes)
        return old

    # Requests.

    def ask(self, node, peer, form, number=0, is_kernel=False, **flags):
        """`number` picks among the roaming names, or makes an absent destination distinct."""
        if form == "gid and lid":
            self.asked_lids[node, peer] = peer.lid
        lid = self.asked_lids.get((node, peer), peer.lid) if form == "gid and old lid" else peer.lid
        destination, source = {
            "name": (peer.name, None),
            "ip": (str(peer.machine.interfaces[0].address), None),
            "gid": (peer.gid, None),
            "lid": (peer.lid, None),
            "roaming": (f"{ROAMING}{number}", None),
            "listed": ("listed", None),
            "absent": (f"absent{number}", None),
            "absent gid": (Gid(f"fe80::1:{number:x}"), None),
            "blue": (f"blue-{peer.name}", f"blue-{node.name}"),
            "blue gid": (PathRecord(dgid=peer.gid, pkey=BLUE), None),
            "class": (PathRecord(dgid=peer.gid, qos_class=QOS_CLASS), None),
            "gid and lid": (PathRecord(dgid=peer.gid, dlid=lid), None),
            "gid and old lid": (PathRecord(dgid=peer.gid, dlid=lid), None),
        }[form]
        if is_kernel:
            flags["caller"] = Caller.KERNEL
        asked = Asked(node, peer, form, number, is_kernel, lid)

        def take(answer):
            self.tallies[node]["failures" if answer.status else "paths"] += 1
            if not answer.status:
                self._judge(asked, answer)

        return self._send(node, take, destination, source, **flags)

    def ask_sa(self, node, peer):
        """As `acme -v` does."""

        def take(answer):
            if answer.status == Status.ENODATA:
                self.oracle.note_denial(node, peer)

        self._send(node, take, peer.gid, query_sa=True)

    def _send(self, node, take, *addresses, **flags):
        def take_once(answer):
            if len(pending.answers) > 1 or pending.seconds >= LONGEST_WAIT:
                self.oracle.complaints.append(f"{node.name} has answered twice, or too late")
            self.waiting[node].discard(pending)
            take(answer)

        pending = Pending(take_once)
        self.waiting[node].add(pending)
        self.tallies[node]["requests"] += 1
        return node.ask(*addresses, pending=pending, **flags)

    def _judge(self, asked, answer):
        node, path, oracle = asked.node, PATH_RECORD.decode(answer.path), self.oracle
        known = oracle.knowledge[node.port]
        if not path.sl and self._may_be_without_the_sa(asked, path):
            path = attrs.evolve(path, sl=oracle.policy)
        is_listed = asked.form == "roaming" and asked.number == 0
        # A line of the hosts file is the administrator's word, until a peer has refuted it.
        is_roaming = asked.form == "roaming" and not (is_listed and known.believes_line(path.dgid))
        objections = self._check_fields(asked, path) + self._check_ages(asked, path, is_roaming)
        if is_roaming and not self.asks_peers(node) and path.dgid != node.gid:
            objections.append("is not from the hosts file, though `addr_prot` is none")
        is_line = is_roaming and is_listed and path.dgid == known.line
        if is_line and path.dgid not in known.since_event.roamers:
            objections.append("is a line of the hosts file that a peer has refuted")
        objections += oracle.objections(node, path, is_roaming)
        answered = f"{node.name}'s answer for {asked.form}, LID {path.dlid} of {path.dgid},"
        if oracle.is_stale(node, path, is_roaming):
            self.stale_paths[node].append(answered)
            if why := self._why_not_stale(asked, path):
                objections.append(f"is stale, though {why}")
        oracle.complaints += [f"{answered} {objection}" for objection in objections]
        oracle.note_path(node, path, asked.time)
        if is_listed and self.asks_peers(node) and node not in {oracle.roamer, *self.flushed}:
            known.take_claim(path.dgid)

    def _check_fields(self, asked, path):
        node, peer, form, options = asked.node, asked.peer, asked.form, self.options[asked.node]
        pkey = BLUE if form.startswith("blue") else DEFAULT
        levels = {BLUE_SL * (pkey == BLUE) + QOS_CLASS * (form == "class")}
        if options["has_route_file"] and pkey == DEFAULT:
            levels.add(0)  # as in C, a preloaded route serves every class
        if self._may_be_without_the_sa(asked, path):
            levels.add(0)
        checks = {
            "from our LID": (path.sgid, path.slid) == (node.gid, node.lid),
            "in a partition of ours": path.pkey in node.port.state.pkeys,
            "in the right partition": path.pkey == pkey,
            f"right in its SL, {path.sl}": path.sl & ~POLICY_SL in levels,
            "to the LID": path.dlid == asked.lid or "lid" not in form,
            "to the destination": {
                "absent": False,
                "absent gid": False,
                "lid": True,
                "listed": path.dgid == self.nodes[1].gid and options["has_hosts_file"],
                "roaming": True,
            }.get(form, path.dgid == peer.gid),
        }
        return [f"is not {what}" for what, holds in checks.items() if not holds]

    def _check_ages(self, asked, path, is_roaming):
        """Today's time-outs hold, whatever they were when the rows were made."""
        oracle, options = self.oracle, self.options[asked.node]
        learnt = {"route_timeout": oracle.last_held((path.dgid, path.dlid))}
        if options["has_route_file"]:
            read_at = oracle.knowledge[asked.node.port].files_read_at
            learnt["route_timeout"] = max(learnt["route_timeout"], read_at)
        if is_roaming and path.dgid in oracle.ever.roamers:
            learnt["addr_timeout"] = oracle.last_held(path.dgid)
        return [
            f"is older than `{name}`"
            for name, time in learnt.items()
            if asked.time > time + seconds_of(options[name]) + 0.1
        ]

    def _why_not_stale(self, asked, path):
        node, options = asked.node, self.options[asked.node]
        if asked.is_kernel:
            return "the kernel asked"
        if not options["serve_stale"]:
            return "`serve_stale` is off"
        has_wrong_route = self.oracle.is_stale(node, path, is_roaming=False)
        needs_peers = not has_wrong_route or self._may_be_from_a_group(asked)
        spread = self._spread(node, path.pkey) if has_wrong_route else None
        return self.oracle.limit.objection(
            node.port, path.pkey, needs_peers=needs_peers, spread=spread
        )

    def _spread(self, node, pkey=DEFAULT):
        """The time within which it fetches this partition's table, or None if it does not."""
        options = self.options[node]
        fetches = options["route_prefetch"] in (["all"] if pkey == BLUE else ["yes", "all"])
        return (options["prefetch_spread"] or 2) if fetches and options["route_timeout"] else None

    def _may_be_without_the_sa(self, asked, path):
        is_loopback = path.dgid == asked.node.gid and asked.form not in PATH_FORMS
        return is_loopback or self._may_be_from_a_group(asked)

    def _may_be_from_a_group(self, asked):
        return self.options[asked.node]["route_prot"] == "acm" and asked.form not in PATH_FORMS

    # Checks.

    def check_counters(self, node):
        tally, first = self.tallies[node], self.first_counters[node]
        counters = Counters(*(now - then for now, then in zip(node.counters, first)))
        assert counters.resolve == tally["requests"]
        assert counters.error + counters.no_data == tally["failures"]
        assert counters.route_cache <= tally["paths"]
        assert node.statistics.stale_answers <= node.counters.route_cache

    def check(self):
        assert not self.oracle.complaints, self.oracle.complaints[0]
        for node, waiting in self.waiting.items():
            assert all(trio.current_time() - each.asked_at < LONGEST_WAIT for each in waiting)
            self.check_counters(node)
            stale, counted = self.stale_paths.pop(node, []), node.statistics.stale_answers
            assert len(stale) <= counted - self.stale_counts[node], f"{stale[0]} is unconfirmed"
            self.stale_counts[node] = counted
        self.oracle.note_events_handled()
        self.note_health()

    async def become_quiet(self):
        """An SM that drops table queries goes on doing so."""
        subnet = self.subnet
        self.set_packet_faults(0, 0, 0)
        subnet.sa.queue_limit = 1 << 30
        if not subnet.sa.is_running:
            subnet.restart_sm()
        for node, pkeys in zip(self.nodes, self.first_pkeys):
            if (node.port.state.active, node.port.state.pkeys) != (True, pkeys):
                self.change_port(node, active=True, pkeys=pkeys)
            if node.daemon is None:
                await self.start(node)
        self.note_health()
        await trio.sleep(LONGEST_WAIT)
        for node in self.nodes:
            if node in self.not_notified:
                node.change()
        self.not_notified.clear()
        spreads = [self._spread(node) for node in self.nodes]
        await trio.sleep(max(each + 2 * TABLE_TIMEOUT if each else 5 for each in spreads))

    async def check_truth(self):
        for node in self.nodes:
            for peer in self.nodes:
                await self._check_pair(node, peer)
            await self.expect_roamer(node)
            options = self.options[node]
            age = trio.current_time() - self.hosts_read_at[node]
            is_young = age < 0.7 * seconds_of(options["addr_timeout"]) or not self.asks_peers(node)
            if options["has_hosts_file"] and is_young:
                await self.expect(node, self.nodes[1], "listed")

    async def _check_pair(self, node, peer):
        is_blue = all(BLUE in each.port.state.pkeys for each in (node, peer))
        forms = ["gid", "lid", "class", "gid and lid", *["blue gid"] * is_blue]
        if self.asked_lids.get((node, peer), peer.lid) != peer.lid:
            pending = await self.ask(node, peer, "gid and old lid")
            assert pending.status, f"{node.name} has a path for a GID and its old LID"
        await self.expect(node, peer, "gid", is_kernel=True)
        if self.asks_peers(node, peer):
            forms = ["name", "ip", *forms, *["blue"] * is_blue]
        for form in forms:
            await self.expect(node, peer, form)
        if not is_blue:
            assert (await self.ask(node, peer, "blue gid")).status, "a path to a non-member"

    async def expect_policy(self, node):
        for peer, form in itertools.product(self.nodes, ("gid", "lid", "class", "gid and lid")):
            sl = (await self.ask(node, peer, form)).path.sl
            assert sl & POLICY_SL == self.oracle.policy, f"{node.name} has an old SL for {form}"

    async def expect_roamer(self, node):
        roamer, known = self.oracle.roamer, self.oracle.knowledge[node.port]
        if known.line and known.believes_line(known.line):
            if not self.asks_peers(node) and node not in {roamer, *self.flushed}:
                await self.expect(node, self.nodes[self.options[node]["listed_roamer"]], "roaming")
        elif self.asks_peers(node, roamer):
            await self.expect(node, roamer, "roaming")

    async def expect(self, node, peer, form, **flags):
        pending = await self.ask(node, peer, form, **flags)
        assert not self.oracle.complaints, self.oracle.complaints[0]
        assert pending.status == 0, f"{node.name} has no path for {form}"
        found = pending.path.dgid, pending.path.dlid
        assert found == (peer.gid, peer.lid), f"{node.name} has an old path for {form}"

    def check_nothing_is_left(self):
        for node in self.nodes:
            assert not self.waiting[node]
            context = node.daemon.context
            assert context.local_lookups.used == context.peer_lookups.used == 0
            for endpoint in node.endpoints:
                assert len(endpoint.lookups.active) == len(endpoint.info.sa) == 0
        if all(options["route_prefetch"] == "no" for options in self.options.values()):
            assert trio.lowlevel.current_statistics().seconds_to_next_deadline == math.inf

    def flush(self, node, name):
        self.oracle.limit.forget_rows(node.port)
        if name == LISTED_ROAMING:
            self.oracle.knowledge[node.port].line_refuted_at = math.inf
            self.flushed.add(node)
        for endpoint in node.endpoints:
            if Address.of(name) not in endpoint.addresses:
                endpoint.cache.flush(Key(Address.of(name).key), trio.current_time())
