"""A subnet administrator with paths, nodes, groups and subscriptions. It can be overloaded."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable
from typing import TYPE_CHECKING

import attrs
import trio

from libacm.addresses import NO_GID, Gid
from libacm.path import PATH_RECORD, RATE_GBPS, SELECTOR_EXACTLY, PathRecord

from ...mad.sa import (
    BUSY,
    INFORM_INFO,
    LINK_RECORD,
    MC_MEMBER_RECORD,
    NOTICE,
    SA_MAD,
    SA_QPN,
    SWITCH_INFO_RECORD,
    TRAP_GID_CAME,
    TRAP_GID_WENT,
    Attribute,
    LinkRecord,
    Method,
    Notice,
    SaMad,
    SaStatus,
    SwitchInfoRecord,
    parse_sa_mad,
)
from ...mad.tables import NODE_RECORD, NodeRecord, table_reply
from ..interface import (
    FIRST_MULTICAST_LID,
    FULL_MEMBER,
    PARTITION_MASK,
    Datagram,
    PortState,
    Target,
)
from .adapter import SimulatedPort, may_talk

if TYPE_CHECKING:
    from .subnet import Packet, Subnet

_SM_PKEY = 0xFFFF
_SM_PORT = PortState(active=True, pkeys=(_SM_PKEY,), mtu=4, rate=3)
_PACKET_LIFETIME = 18
_UNSUPPORTED = 0x0C
_REPORT_TRIES = 4
_SWITCH_LID = 2


class _Refusal(Exception):
    def __init__(self, status: SaStatus) -> None:
        self.status = status


class SimulatedSa:
    def __init__(self, subnet: Subnet) -> None:
        self._subnet = subnet
        self.is_running = True
        self.seconds_per_query = 0.0
        self.seconds_per_table = 0.0
        self.answers_tables = True
        self.queue_limit = 1 << 30
        self.answers_busy_when_full = False  # otherwise it says nothing
        self.service_level: Callable[[PathRecord], int] = lambda query: 0  # the QoS policy
        self.path_queries = 0  # as they arrive, whatever becomes of them
        self.table_queries = 0  # likewise, and not counted in `path_queries`
        # With QPN and trap. A set would send reports in another order on each run.
        self.subscriptions: dict[tuple[SimulatedPort, int, int], None] = {}
        self._mlids: dict[Gid, int] = {}
        self._members: dict[int, dict[SimulatedPort, None]] = {}
        self._next_mlid = itertools.count()
        self._tids = itertools.count(1)
        self._unacknowledged: set[int] = set()
        self._free_at = 0.0
        self._queued = 0

    def forget(self) -> None:
        self.subscriptions.clear()
        self._mlids.clear()
        self._members.clear()

    def members(self, mlid: int) -> dict[SimulatedPort, None]:
        return self._members.get(mlid, {})

    def report(self, port: SimulatedPort) -> None:
        """A port has come or gone."""
        if not port.state.active:
            for members in self._members.values():
                members.pop(port, None)
        trap = TRAP_GID_CAME if port.state.active else TRAP_GID_WENT
        record = NOTICE.encode(Notice(trap, port.state.gid, issuer_lid=self._subnet.sm_lid))
        for subscriber, qpn, wanted in list(self.subscriptions):
            if wanted == trap:
                mad = SaMad(Method.REPORT, Attribute.NOTICE, next(self._tids), record=record)
                self._unacknowledged.add(mad.tid)
                self._repeat_report(Target(subscriber.state.lid, qpn), mad, _REPORT_TRIES)

    def _repeat_report(self, target: Target, mad: SaMad, tries: int) -> None:
        if not tries:
            self._unacknowledged.discard(mad.tid)
        elif mad.tid in self._unacknowledged:
            self._send(target, mad)
            self._subnet.after(0.2, lambda: self._repeat_report(target, mad, tries - 1))

    def receive(self, packet: Packet) -> None:
        port = packet.source
        try:
            mad = parse_sa_mad(packet.datagram.payload)
        except ValueError:
            return
        if not (port and self.is_running and may_talk(packet.pkey, _SM_PKEY)):
            return
        if mad.method == Method.REPORT_RESPONSE:
            self._unacknowledged.discard(mad.tid)
            return
        is_table = mad.method == Method.GET_TABLE
        self.table_queries += is_table
        self.path_queries += mad.attribute == Attribute.PATH_RECORD and not is_table
        if is_table and not self.answers_tables:
            return
        requester = Target(packet.datagram.lid, packet.datagram.qpn)
        if self._queued >= self.queue_limit:
            if self.answers_busy_when_full:
                self._send(requester, attrs.evolve(mad, method=Method.GET_RESPONSE, status=BUSY))
            return
        now = trio.current_time()
        self._queued += 1
        work = self.seconds_per_table if is_table else self.seconds_per_query
        self._free_at = max(self._free_at, now) + work
        self._subnet.after(self._free_at - now, lambda: self._serve(port, requester, mad))

    def _serve(self, port: SimulatedPort, requester: Target, mad: SaMad) -> None:
        self._queued -= 1
        if mad.method == Method.GET_TABLE:
            self._transmit(requester, self.table(port, mad))
            return
        record, status = mad.record, 0
        try:
            if (mad.method, mad.attribute) == (Method.GET, Attribute.PATH_RECORD):
                record = bytes(self.find_path(PATH_RECORD.decode(record)))
            elif (mad.method, mad.attribute) == (Method.SET, Attribute.MC_MEMBER_RECORD):
                record = self._join(port, record)
            elif (mad.method, mad.attribute) == (Method.GET, Attribute.MC_MEMBER_RECORD):
                mlid = self._mlids.get(MC_MEMBER_RECORD.decode(record).mgid, 0)
                if port not in self.members(mlid):
                    raise _Refusal(SaStatus.NO_RECORDS)
            elif (mad.method, mad.attribute) == (Method.SET, Attribute.INFORM_INFO):
                self._subscribe(port, requester.qpn, record)
            elif (mad.method, mad.attribute) == (Method.GET, Attribute.LINK_RECORD):
                record = LINK_RECORD.encode(LinkRecord(port.state.lid, _SWITCH_LID))
            elif (mad.method, mad.attribute) == (Method.GET, Attribute.SWITCH_INFO_RECORD):
                top_lid = self._subnet.top_lid
                record = SWITCH_INFO_RECORD.encode(SwitchInfoRecord(_SWITCH_LID, top_lid))
            else:
                status = _UNSUPPORTED
        except _Refusal as refusal:
            status = refusal.status << 8
        self._send(
            requester, attrs.evolve(mad, method=Method.GET_RESPONSE, status=status, record=record)
        )

    def _send(self, target: Target, mad: SaMad) -> None:
        self._transmit(target, SA_MAD.encode(mad))

    def _transmit(self, target: Target, payload: bytes) -> None:
        if self.is_running:
            datagram = Datagram(payload, self._subnet.sm_lid, SA_QPN)
            self._subnet.transmit(None, _SM_PKEY, target, datagram)

    def table(self, requester: SimulatedPort, mad: SaMad) -> bytes:
        """In one piece, as the kernel would hand it over."""
        if mad.attribute == Attribute.PATH_RECORD:
            return table_reply(mad, self._paths(PATH_RECORD.decode(mad.record)))
        if mad.attribute == Attribute.NODE_RECORD:
            return table_reply(mad, self._nodes(requester))
        return table_reply(mad, [], _UNSUPPORTED)

    def _paths(self, query: PathRecord) -> list[bytes]:
        """Like OpenSM, it gives a limited member only the full members, so not its own port."""
        records = []
        for port in self._subnet.ports:
            if any(may_talk(query.pkey, pkey) for pkey in port.state.pkeys):
                for gid in port.state.gids:
                    with contextlib.suppress(_Refusal):
                        records.append(bytes(self.find_path(attrs.evolve(query, dgid=gid))))
        return records

    def _nodes(self, requester: SimulatedPort) -> list[bytes]:
        records = []
        for port in self._subnet.ports:
            pairs = itertools.product(requester.state.pkeys, port.state.pkeys)
            if port is requester or any(itertools.starmap(may_talk, pairs)):
                record = NodeRecord(
                    lid=port.state.lid,
                    port_count=len(port.adapter.ports),
                    node_guid=port.adapter.guid,
                    port_guid=int.from_bytes(port.state.gid.packed[8:], "big"),
                    port=port.number,
                    description=port.adapter.description.encode(),
                )
                records.append(NODE_RECORD.encode(record))
        return records

    def _port(self, gid: Gid, lid: int) -> PortState:
        if gid == NO_GID and not lid:
            raise _Refusal(SaStatus.TOO_MANY_RECORDS)
        if (gid, lid) == (NO_GID, self._subnet.sm_lid):
            return attrs.evolve(_SM_PORT, lid=lid, gids=(self._subnet.sm_gid,))
        port = self._subnet.port_at(lid) if gid == NO_GID else self._subnet.port_with(gid)
        if port is None or (lid and not self._subnet.port_at(lid)):
            raise _Refusal(SaStatus.NO_RECORDS)
        if lid and not port.state.owns_lid(lid):  # as OpenSM answers for another port's LID
            raise _Refusal(SaStatus.INVALID_REQUEST)
        return port.state

    def find_path(self, query: PathRecord) -> PathRecord:
        source = self._port(query.sgid, query.slid)
        destination = self._port(query.dgid, query.dlid)
        pkeys = [
            pkey
            for pkey in source.pkeys
            if not (query.pkey and (pkey ^ query.pkey) & PARTITION_MASK)
            and (source is destination or any(may_talk(pkey, each) for each in destination.pkeys))
        ]
        if not pkeys:
            raise _Refusal(SaStatus.NO_RECORDS)
        return PathRecord(
            service_id=query.service_id,
            dgid=destination.gid if query.dgid == NO_GID else query.dgid,
            sgid=source.gid if query.sgid == NO_GID else query.sgid,
            dlid=query.dlid or destination.lid,
            slid=query.slid or source.lid,
            traffic_class=query.traffic_class,
            reversible=True,
            pkey=query.pkey or pkeys[0],
            qos_class=query.qos_class,
            sl=self.service_level(query),
            mtu_selector=SELECTOR_EXACTLY,
            mtu=min(source.mtu, destination.mtu),
            rate_selector=SELECTOR_EXACTLY,
            rate=min(source.rate, destination.rate, key=RATE_GBPS.__getitem__),
            packet_lifetime_selector=SELECTOR_EXACTLY,
            packet_lifetime=0 if source is destination else _PACKET_LIFETIME,
        )

    def _join(self, port: SimulatedPort, record: bytes) -> bytes:
        request, state = MC_MEMBER_RECORD.decode(record), port.state
        is_member = any(may_talk(request.pkey | FULL_MEMBER, pkey) for pkey in state.pkeys)
        is_too_fast = RATE_GBPS.get(request.rate, 0) > RATE_GBPS[state.rate]
        if not (state.active and is_member) or is_too_fast or request.mtu > state.mtu:
            raise _Refusal(SaStatus.INVALID_REQUEST)
        if request.mgid not in self._mlids:
            # A new SM need not give a group its old MLID, so this one never does.
            self._mlids[request.mgid] = FIRST_MULTICAST_LID + next(self._next_mlid) % 0x3FFF
        mlid = self._mlids[request.mgid]
        self._members.setdefault(mlid, {})[port] = None
        joined = attrs.evolve(request, mlid=mlid, packet_lifetime_selector=SELECTOR_EXACTLY)
        return MC_MEMBER_RECORD.encode(joined)

    def _subscribe(self, port: SimulatedPort, qpn: int, record: bytes) -> None:
        request = INFORM_INFO.decode(record)
        if request.subscribe:
            self.subscriptions[port, qpn, request.trap] = None
        elif request.qpn == qpn and (port, qpn, request.trap) in self.subscriptions:
            del self.subscriptions[port, qpn, request.trap]
        else:
            raise _Refusal(SaStatus.INVALID_REQUEST)
