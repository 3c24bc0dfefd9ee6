"""Decides whether an answer is one that the daemon could have known to be wrong.

It sees what a daemon sees: port events and packets. It never looks inside one.
"""

import math

import attrs
import trio

from ibacm.fabric.interface import MULTICAST_QPN
from ibacm.mad.acm import ACM_CLASS
from ibacm.mad.sa import SA_MAD, Attribute, Method
from libacm.addresses import NO_GID
from libacm.path import PATH_RECORD
from tests.simulated.stale_limit import StaleLimit, Table

DEFAULT, BLUE = 0xFFFF, 0x8002
ROAMING = "roaming"  # how the names that move between hosts begin
LISTED_ROAMING = f"{ROAMING}0"  # the one that a hosts file may list
POLICY_SL = 8  # what the second QoS policy adds to each SL
_TID, _DESTINATION, _SOURCE = slice(8, 16), 24, 88  # in an address request
_RECORDS = 56  # where those of an SA MAD start


@attrs.define
class Facts:
    """What has been true at some time."""

    lids: set = attrs.Factory(set)  # (GID, LID)
    blue_members: set = attrs.Factory(set)
    roamers: set = attrs.Factory(set)  # the GIDs that had the roaming names
    policies: set = attrs.Factory(set)  # 0 and `POLICY_SL`

    def add(self, other):
        self.lids |= other.lids
        self.blue_members |= other.blue_members
        self.roamers |= other.roamers
        self.policies |= other.policies

    def allow(self, path, is_roaming):
        return (
            (path.dgid, path.dlid) in self.lids
            and (path.pkey != BLUE or path.dgid in self.blue_members)
            and path.sl & POLICY_SL in self.policies
            and (not is_roaming or path.dgid in self.roamers)
        )


@attrs.define
class Knowledge:
    """What one host has been told."""

    since_event: Facts = attrs.Factory(Facts)  # any other answer must be counted as stale
    heard: dict = attrs.Factory(dict)  # GID -> when the host learnt of its present LID
    denied: set = attrs.Factory(set)  # GIDs that are down, as the SA has told it
    sa_replies: dict = attrs.Factory(dict)  # (GID, LID) -> when the SA last said so
    line: object = None  # the GID that its hosts file gives to `LISTED_ROAMING`
    line_refuted_at: float = math.inf  # when it learnt that another host has that name
    files_read_at: float = -math.inf

    def believes_line(self, gid):
        return gid == self.line and trio.current_time() <= self.line_refuted_at

    def take_claim(self, gid):
        if gid != self.line:
            self.line_refuted_at = min(self.line_refuted_at, trio.current_time())

    def forget_news(self):
        self.heard.clear()
        self.denied.clear()


class Oracle:
    def __init__(self, subnet, nodes):
        self._subnet, self._nodes = subnet, nodes
        self.roamer, self.policy = nodes[0], 0
        self.ever = Facts()
        self.knowledge = {node.port: Knowledge() for node in nodes}
        self._since_new_events = {}  # for ports whose daemons may not have seen the event yet
        self._moved_at = -math.inf
        self.complaints = []
        self._roaming_tids = set()
        self.limit = StaleLimit()
        self._is_prompt = True  # the packet that is being delivered was sent just now
        self._truth = Facts()  # as of the last change
        self._last_held = {}  # (GID, LID), or a roamer's GID -> when it was last true or told
        self.note_change()
        deliver, change = subnet._deliver, subnet.change

        def observed_delivery(packet):
            self._is_prompt = packet.time == trio.current_time() and subnet.sa.queue_limit > 0
            self._observe(packet)
            deliver(packet)

        def observed_change(port, **changes):
            old, old_lid = port.state, port.state.lid
            change(port, **changes)
            self.limit.note_event(port)
            self.knowledge[port].files_read_at = trio.current_time()
            if (old.active, old.lid) != (port.state.active, port.state.lid):
                self._forget_tables(port, DEFAULT, BLUE)
            elif old.pkeys != port.state.pkeys:
                self._forget_tables(port, BLUE)
            if old.active != port.state.active:  # the SA may send notices of that
                for table in self.limit.tables.values():
                    table.take_news(old.gid, None, is_certain=False)
            self._since_new_events[port] = Facts()
            for known in self.knowledge.values():
                if port.state.lid != old_lid:
                    known.heard.pop(port.state.gid, None)
                if port.state.active:
                    known.denied.discard(port.state.gid)
            self.note_change()

        subnet._deliver, subnet.change = observed_delivery, observed_change

    def truth(self):
        return Facts(
            {(node.gid, node.lid) for node in self._nodes},
            {node.gid for node in self._nodes if BLUE in node.port.state.pkeys},
            {self.roamer.gid},
            {self.policy},
        )

    def note_change(self):
        self._note_held(self._truth)
        self._truth = self.truth()
        self._allow_everywhere(self._truth)

    def note_events_handled(self):
        for port, facts in self._since_new_events.items():
            self.knowledge[port].since_event = facts
        self._since_new_events.clear()

    def note_gap(self, node):
        """A long time without a daemon counts as an event."""
        self._since_new_events[node.port] = self.truth()
        self.limit.note_event(node.port)

    def note_recheck(self, node):
        """It is an event for the routes, after which no sample stands for a table."""
        known = self.knowledge[node.port]
        known.since_event = attrs.evolve(self.truth(), roamers=known.since_event.roamers)
        self.limit.note_event(node.port)
        for table in self.limit.tables_of(node.port):
            table.refuted_at = min(table.refuted_at, trio.current_time())

    def note_move(self, node):
        self.roamer, self._moved_at = node, trio.current_time()
        self.knowledge[node.port].line_refuted_at = math.inf  # its own name replaces that row
        self.note_change()

    def note_cold_start(self, node):
        self.knowledge[node.port] = Knowledge(self.truth())
        self._forget_tables(node.port, DEFAULT, BLUE)

    def note_configuration(self, node, line):
        """Its daemon starts or reloads, with this GID for `LISTED_ROAMING` in its hosts file."""
        known = self.knowledge[node.port]
        if line != known.line:
            known.line, known.line_refuted_at = line, math.inf
        known.files_read_at = trio.current_time()
        self.limit.note_change(node.port)

    def _forget_tables(self, port, *pkeys):
        for pkey in pkeys:
            self.limit.tables.pop((port, pkey), None)

    def note_path(self, node, path, asked_at):
        """An answer shows that the host has taken in the SA's reply that it waited for."""
        known, now = self.knowledge[node.port], trio.current_time()
        is_true = self._owner(path.dgid).lid == path.dlid
        if is_true and known.sa_replies.get((path.dgid, path.dlid), -math.inf) >= asked_at:
            known.heard.setdefault(path.dgid, now)

    def note_denial(self, node, peer):
        if not peer.port.state.active:
            self.knowledge[node.port].denied.add(peer.gid)

    def objections(self, node, path, is_roaming):
        """Why the path is wrong even as a stale answer."""
        known, now = self.knowledge[node.port], trio.current_time()
        heard = [each for each in self._nodes if known.heard.get(each.gid, math.inf) < now]
        checks = {
            "was never true": not self.ever.allow(path, is_roaming),
            "is not where the peer was heard": any(
                each.gid == path.dgid and each.lid != path.dlid for each in heard
            ),
            "leads to where another peer was heard": any(
                each.gid != path.dgid and each.lid == path.dlid for each in heard
            ),
            "was denied by the SA": path.dgid in known.denied and path.pkey == DEFAULT,
        }
        return [text for text, applies in checks.items() if applies]

    def is_stale(self, node, path, is_roaming):
        return not self.knowledge[node.port].since_event.allow(path, is_roaming)

    def last_held(self, fact):
        """When a (GID, LID), or a GID's having the roaming names, was last true or told."""
        self._note_held(self._truth)
        return self._last_held.get(fact, -math.inf)

    def _note_held(self, facts):
        self._last_held.update(dict.fromkeys(facts.lids | facts.roamers, trio.current_time()))

    def _owner(self, gid):
        return next(node for node in self._nodes if node.gid == gid)

    def _allow_everywhere(self, facts):
        self.ever.add(facts)
        self._note_held(facts)
        for known in self.knowledge.values():
            known.since_event.add(facts)
        for each in self._since_new_events.values():
            each.add(facts)

    def _observe(self, packet):
        payload = packet.datagram.payload
        if payload[1] == ACM_CLASS:
            self._observe_peer(packet)
            return
        mad = SA_MAD.decode(payload.ljust(SA_MAD.size, b"\0"))  # a table may be shorter
        if mad.attribute != Attribute.PATH_RECORD:
            return
        now, first = trio.current_time(), PATH_RECORD.decode(mad.record)
        asker = packet.source or self._subnet.port_at(packet.target.lid)
        table = self.limit.tables.get((asker, first.pkey))
        if packet.source:
            if table and mad.method == Method.GET_TABLE:
                table.asked_at = min(table.asked_at, now)
        elif mad.method != Method.GET_RESPONSE:
            offsets = range(_RECORDS, len(payload) - 63, 64)
            paths = [PATH_RECORD.decode(payload, offset) for offset in offsets]
            for path in paths:
                self._allow_everywhere(Facts(policies={path.sl & POLICY_SL}))
                self._excuse(path.dgid, path.dlid, path.pkey)
            self.limit.tables[asker, first.pkey] = Table({each.dgid: each.dlid for each in paths})
        elif mad.status:
            is_plain = not (first.qos_class or (first.dlid and first.dgid != NO_GID))
            if table:
                table.take_news(first.dgid, first.dlid or None, is_plain and self._is_prompt)
        else:
            self._allow_everywhere(Facts(policies={first.sl & POLICY_SL}))
            self._excuse(first.dgid, first.dlid, first.pkey)
            for each in self.limit.tables_of(asker):
                is_replaced = each is table and not first.qos_class
                if is_replaced or each.rows.get(first.dgid) != first.dlid:
                    each.take_news(first.dgid, first.dlid, self._is_prompt)
            if asker:
                self.knowledge[asker].sa_replies[first.dgid, first.dlid] = now

    def _observe_peer(self, packet):
        payload, gid, lid = packet.datagram.payload, packet.datagram.gid, packet.datagram.lid
        self._excuse(gid, lid, packet.pkey)
        if payload.startswith(ROAMING.encode(), _DESTINATION):
            self._roaming_tids.add(payload[_TID])
        is_answer = payload[3] & 0x80 and payload[_TID] in self._roaming_tids
        if is_answer or payload.startswith(ROAMING.encode(), _SOURCE):
            self._allow_everywhere(Facts(roamers={gid}))
            if gid != self.roamer.gid and packet.time > self._moved_at:
                self.complaints.append(f"{gid} claims a name that it has given up")
        is_multicast = packet.target.qpn == MULTICAST_QPN and packet.pkey == DEFAULT
        listeners = self._listeners(packet.target) if is_multicast else []
        is_announced = payload.startswith(LISTED_ROAMING.encode() + b"\0", _SOURCE)
        for port, known in self.knowledge.items():
            if port in listeners and self._owner(gid).lid == lid:
                known.heard.setdefault(gid, trio.current_time())
            if (is_answer or is_announced) and gid == known.line:
                known.line_refuted_at = math.inf
            elif is_announced and port in listeners and port is not self.roamer.port:
                known.take_claim(gid)
            if packet.target.qpn == MULTICAST_QPN or packet.target.lid == port.state.lid:
                for table in self.limit.tables_of(port):
                    if (gid, lid) not in table.rows.items():
                        table.take_news(gid, lid, port in listeners and self._is_prompt)

    def _excuse(self, gid, lid, pkey):
        """A packet may arrive after it has become untrue, and then it excuses a wrong answer."""
        self._allow_everywhere(Facts({(gid, lid)}, {gid} if pkey == BLUE else set()))
        for known in self.knowledge.values():
            known.denied.discard(gid)
            if self._owner(gid).lid != lid:
                known.heard.clear()

    def _listeners(self, target):
        group = target.gid, target.lid
        return [
            port
            for port in self._subnet.sa.members(target.lid)
            if port.state.active and any(group in each.groups for each in port.channels.values())
        ]
