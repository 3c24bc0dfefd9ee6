"""The hosts that the state machine drives, and what must hold for them after every step."""

import math
from collections import Counter, defaultdict

import trio

from ibacm.base.limits import Limits
from ibacm.cache.keys import Key
from ibacm.config.options import Options
from libacm.addresses import Address, Gid
from libacm.path import PATH_RECORD, PathRecord
from libacm.wire import Counters, Status
from tests.simulated.cluster import Pending, named
from tests.simulated.oracle import BLUE, DEFAULT, ROAMING, Oracle

HOSTS = 4
LONGEST_WAIT = 60
QOS_CLASS, BLUE_SL = 3, 4  # the SA adds them up to the SL
FORMS = "name", "ip", "gid", "lid", "roaming", "listed", "absent", "blue", "blue gid", "class"
SMALL_LIMITS = Limits(entries=80)


async def run_inline(function, *arguments, **_):
    """Replaces `trio.to_thread.run_sync`: virtual time would run on while a thread reads a file."""
    return function(*arguments)


def service_level(query):
    return query.qos_class + BLUE_SL * (query.pkey == BLUE)


class World:
    """The last host starts outside the blue partition, so only its port has a single P_Key."""

    def __init__(self, cluster, folder, options):
        self.cluster, self.subnet, self.folder = cluster, cluster.subnet, folder
        self.options = options.copy()
        self.first_pkeys = [(DEFAULT, BLUE)] * (HOSTS - 1) + [(DEFAULT, 0)]
        self.nodes = [cluster.add(pkeys) for pkeys in self.first_pkeys]
        if self.options["announce"]:
            self.options["announce"] = Options().announce  # which tests the default too
        self.subnet.sa.service_level = service_level
        self.roaming_names = [f"{ROAMING}{n}" for n in range(self.options.pop("roaming_names"))]
        self.has_route_file = self.options.pop("has_route_file")
        self.has_hosts_file = self.options.pop("has_hosts_file")
        self.limits = SMALL_LIMITS if self.options.pop("has_small_limits") else None
        if self.options.pop("has_neighbours"):
            ips = {node.machine.interfaces[0].address: node.gid for node in self.nodes}
            for node in self.nodes:
                node.machine.neighbours = ips
        self.oracle = Oracle(self.subnet, self.nodes)
        self.route_options = {}
        self.extra_names = defaultdict(list)
        self.not_notified = set()  # hosts that no event has reached since a peer changed
        self.requests = defaultdict(list)  # for each running daemon
        self.first_counters = {}  # not 0 after a start from a snapshot
        self.sa_requests = set()  # those with `query_sa`
        self.stale_paths = defaultdict(list)  # given in this step
        self.stale_counts = Counter()  # each daemon's own count, before this step

    # Daemons.

    def lines(self, node):
        roaming = self.roaming_names * (node is self.oracle.roamer)
        own = node.machine.address_lines + named(f"blue-{node.name}", pkey=BLUE)
        return own + named(*self.extra_names[node], *roaming)

    def _route_file(self, node):
        """Like OpenSM's, it has no P_Keys, and gives the SL of one partition that both are in."""
        text, file = "", self.folder / f"routes-{node.name}"
        for source in self.nodes:
            guid = source.gid.packed[8:].hex()
            text += f'Channel Adapter 0x{guid}, base LID {source.lid}, "h", port 1\n'
            for target in sorted(self.nodes, key=lambda each: each.lid):
                is_blue = all(BLUE in each.port.state.pkeys for each in (source, target))
                text += f"{target.lid:#06x} : {BLUE_SL * is_blue} : 4 : 3\n"
        file.write_text(text)
        return {"route_preload": "opensm_full_v1", "route_data_file": str(file)}

    async def start(self, node, snapshot=b""):
        if not snapshot:
            self.oracle.note_cold_start(node)
            # A cold daemon cannot tell that its file is old. One with a snapshot gets the old file.
            self.route_options[node] = self._route_file(node) if self.has_route_file else {}
        # No daemon has the name "listed", so it resolves only while its line is loaded.
        hosts = dict.fromkeys(["host2", "listed"] * self.has_hosts_file, self.nodes[1].gid)
        await node.start(
            addresses=self.lines(node),
            limits=self.limits,
            hosts=hosts,
            snapshot=snapshot,
            **self.options,
            **self.route_options[node],
        )
        self.first_counters[node] = node.counters
        self.stale_counts[node] = node.statistics.stale_answers

    async def stop(self, node):
        self.check_counters(node)
        await node.stop()
        for record in self.requests, self.stale_paths, self.stale_counts:
            record.pop(node, None)
        assert node.port.channels == {} and node.port.adapter.open_devices == []

    async def reload(self, *nodes):
        for node in nodes:
            if node.daemon:
                await node.reload(addresses=self.lines(node))

    # Changes.

    def change_port(self, node, **changes):
        self.not_notified.update(self.nodes)
        if self.has_route_file:  # a new endpoint reads the file again, and knows nothing else
            self.oracle.knowledge[node.port].forget_news()
        node.change(**changes)

    def move_names(self, node):
        """Returns the old owner. Neither daemon has been told yet."""
        old = self.oracle.roamer
        self.oracle.note_move(node)
        self.not_notified.update(self.nodes)
        return old

    # Requests.

    def ask(self, node, peer, form, number=0, **flags):
        """`number` picks among the roaming names, or makes an absent destination distinct."""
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
        }[form]
        lid, now = peer.lid, trio.current_time()
        pending = Pending(lambda answer: self._judge(node, peer, form, lid, now, answer))
        self.requests[node].append(node.ask(destination, source, pending=pending, **flags))
        return pending

    def ask_sa(self, node, peer):
        """As `acme -v` does."""

        def note(answer):
            if answer.status == Status.ENODATA:
                self.oracle.note_denial(node, peer)

        pending = Pending(note)
        self.sa_requests.add(pending)
        self.requests[node].append(node.ask(peer.gid, pending=pending, query_sa=True))

    def _judge(self, node, peer, form, asked_lid, asked_at, answer):
        if answer.status:
            return
        path, is_roaming = PATH_RECORD.decode(answer.path), form == "roaming"
        pkey = BLUE if form.startswith("blue") else DEFAULT
        levels = {BLUE_SL * (pkey == BLUE) + QOS_CLASS * (form == "class")}
        if self.has_route_file and pkey == DEFAULT:
            levels.add(0)  # as in C, a preloaded route serves every class
        if path.dgid == node.gid:
            levels.add(0)  # a path to the port itself is made without the SA
        checks = {
            "from our LID": (path.sgid, path.slid) == (node.gid, node.lid),
            "in a partition of ours": path.pkey in node.port.state.pkeys,
            "in the right partition": path.pkey == pkey,
            "with the right SL": path.sl in levels or self._may_be_from_a_group(form, path),
            "to the destination": {
                "absent": False,
                "absent gid": False,
                "lid": path.dlid == asked_lid,
                "listed": path.dgid == self.nodes[1].gid,
                "roaming": True,
            }.get(form, path.dgid == peer.gid),
        }
        objections = [f"is not {what}" for what, holds in checks.items() if not holds]
        objections += self.oracle.objections(node, path, is_roaming)
        answered = f"{node.name}'s answer for {form}, LID {path.dlid} of {path.dgid}, SL {path.sl},"
        self.oracle.complaints += [f"{answered} {objection}" for objection in objections]
        if self.oracle.is_stale(node, path, is_roaming):
            self.stale_paths[node].append(answered)
        self.oracle.note_path(node, path, asked_at)

    def _may_be_from_a_group(self, form, path):
        return self.options["route_prot"] == "acm" and form != "class" and path.sl == 0

    # Checks.

    def check_counters(self, node):
        requests, first = self.requests[node], self.first_counters[node]
        counters = Counters(*(now - then for now, then in zip(node.counters, first)))
        answers = [a for each in requests if each not in self.sa_requests for a in each.answers]
        failures = sum(answer.status != 0 for answer in answers)
        assert counters.resolve == len(requests)
        assert counters.error + counters.no_data == failures
        assert counters.route_cache <= len(answers) - failures
        assert node.statistics.stale_answers <= node.counters.route_cache

    def check(self):
        assert not self.oracle.complaints, self.oracle.complaints[0]
        for node, requests in self.requests.items():
            for each in requests:
                assert len(each.answers) <= 1
                waited = each.seconds if each.answers else trio.current_time() - each.asked_at
                assert waited < LONGEST_WAIT
            self.check_counters(node)
            stale, counted = self.stale_paths.pop(node, []), node.statistics.stale_answers
            assert self.options["serve_stale"] or counted == 0
            assert len(stale) <= counted - self.stale_counts[node], f"{stale[0]} is unconfirmed"
            self.stale_counts[node] = counted
        self.oracle.note_events_handled()

    async def become_quiet(self):
        subnet = self.subnet
        subnet.loss, subnet.duplication, subnet.delay = 0, 0, lambda: 0
        subnet.sa.queue_limit = 1 << 30
        if not subnet.sa.is_running:
            subnet.restart_sm()
        for node, pkeys in zip(self.nodes, self.first_pkeys):
            if (node.port.state.active, node.port.state.pkeys) != (True, pkeys):
                self.change_port(node, active=True, pkeys=pkeys)
            if node.daemon is None:
                await self.start(node)
        await trio.sleep(LONGEST_WAIT)
        for node in self.nodes:
            if node in self.not_notified:
                node.change()
        self.not_notified.clear()
        await trio.sleep(5)

    async def check_truth(self):
        for node in self.nodes:
            for peer in self.nodes:
                is_blue = all(BLUE in each.port.state.pkeys for each in (node, peer))
                for form in "name", "ip", "gid", "lid", "class", *["blue", "blue gid"] * is_blue:
                    await self.expect(node, peer, form)
                if not is_blue:
                    assert (await self.ask(node, peer, "blue gid")).status, "a path to a non-member"
            await self.expect(node, self.oracle.roamer, "roaming")
            if self.has_hosts_file and self.options["addr_timeout"]:
                await self.expect(node, self.nodes[1], "listed")

    async def expect(self, node, peer, form, number=0):
        pending = await self.ask(node, peer, form, number)
        assert pending.status == 0, f"{node.name} has no path for {form}"
        found = pending.path.dgid, pending.path.dlid
        assert found == (peer.gid, peer.lid), f"{node.name} has an old path for {form}"

    def check_nothing_is_left(self):
        for node in self.nodes:
            assert all(len(each.answers) == 1 for each in self.requests[node])
            context = node.daemon.context
            assert context.local_lookups.used == context.peer_lookups.used == 0
            for endpoint in node.endpoints:
                assert len(endpoint.lookups.active) == len(endpoint.info.sa) == 0
        if self.options["route_prefetch"] == "no":
            assert trio.lowlevel.current_statistics().seconds_to_next_deadline == math.inf

    def flush(self, node, name):
        for endpoint in node.endpoints:
            if Address.of(name) not in endpoint.addresses:
                endpoint.cache.flush(Key(Address.of(name).key), trio.current_time())
