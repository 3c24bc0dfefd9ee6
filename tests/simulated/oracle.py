"""Decides whether an answer is one that the daemon could have known to be wrong.

It sees what a daemon sees: port events and packets. It never looks inside one.
"""

import math

import attrs
import trio

from ibacm.fabric.interface import MULTICAST_QPN
from ibacm.mad.acm import ACM_CLASS
from ibacm.mad.sa import SA_MAD, Attribute, Method
from libacm.path import PATH_RECORD

DEFAULT, BLUE = 0xFFFF, 0x8002
ROAMING = "roaming"  # how the names that move between hosts begin
_TID, _DESTINATION, _SOURCE = slice(8, 16), 24, 88  # in an address request
_RECORDS = 56  # where those of an SA MAD start


@attrs.define
class Facts:
    """What has been true at some time."""

    lids: set = attrs.Factory(set)  # (GID, LID)
    blue_members: set = attrs.Factory(set)
    roamers: set = attrs.Factory(set)  # the GIDs that had the roaming names

    def add(self, other):
        self.lids |= other.lids
        self.blue_members |= other.blue_members
        self.roamers |= other.roamers

    def allow(self, path, is_roaming):
        return (
            (path.dgid, path.dlid) in self.lids
            and (path.pkey != BLUE or path.dgid in self.blue_members)
            and (not is_roaming or path.dgid in self.roamers)
        )


@attrs.define
class Knowledge:
    """What one host has been told."""

    since_event: Facts = attrs.Factory(Facts)  # any other answer must be counted as stale
    heard: dict = attrs.Factory(dict)  # GID -> when the host learnt of its present LID
    denied: set = attrs.Factory(set)  # GIDs that are down, as the SA has told it
    sa_replies: dict = attrs.Factory(dict)  # (GID, LID) -> when the SA last said so

    def forget_news(self):
        self.heard.clear()
        self.denied.clear()


class Oracle:
    def __init__(self, subnet, nodes):
        self._subnet, self._nodes = subnet, nodes
        self.roamer = nodes[0]
        self.ever = Facts()
        self.knowledge = {node.port: Knowledge() for node in nodes}
        self._since_new_events = {}  # for ports whose daemons may not have seen the event yet
        self._moved_at = -math.inf
        self.complaints = []
        self._roaming_tids = set()
        self.note_change()
        deliver, change = subnet._deliver, subnet.change

        def observed_delivery(packet):
            self._observe(packet)
            deliver(packet)

        def observed_change(port, **changes):
            old_lid = port.state.lid
            change(port, **changes)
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
        )

    def note_change(self):
        self._allow_everywhere(self.truth())

    def note_events_handled(self):
        for port, facts in self._since_new_events.items():
            self.knowledge[port].since_event = facts
        self._since_new_events.clear()

    def note_gap(self, node):
        """A long time without a daemon counts as an event."""
        self._since_new_events[node.port] = self.truth()

    def note_move(self, node):
        self.roamer, self._moved_at = node, trio.current_time()
        self.note_change()

    def note_cold_start(self, node):
        self.knowledge[node.port] = Knowledge(self.truth())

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

    def _owner(self, gid):
        return next(node for node in self._nodes if node.gid == gid)

    def _allow_everywhere(self, facts):
        self.ever.add(facts)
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
        if packet.source or mad.status or mad.attribute != Attribute.PATH_RECORD:
            return
        asker = self._subnet.port_at(packet.target.lid)
        is_table = mad.method != Method.GET_RESPONSE
        for offset in range(_RECORDS, len(payload) - 63 if is_table else _RECORDS + 1, 64):
            path = PATH_RECORD.decode(payload, offset)
            self._excuse(path.dgid, path.dlid, path.pkey)
            if asker and not is_table:
                self.knowledge[asker].sa_replies[path.dgid, path.dlid] = trio.current_time()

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
        if is_multicast and self._owner(gid).lid == lid:
            for port in self._listeners(packet.target):
                self.knowledge[port].heard.setdefault(gid, trio.current_time())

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
