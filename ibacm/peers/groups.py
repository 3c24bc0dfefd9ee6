"""An endpoint's multicast groups. We never leave one: the membership is the port's."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NoReturn

import attrs
import trio

from libacm.addresses import Gid
from libacm.path import SELECTOR_EXACTLY, PathRecord

from ..base.retry import keep_registered
from ..base.waiting import Signal
from ..endpoint_info import EndpointInfo
from ..fabric.interface import (
    FIRST_MULTICAST_LID,
    FULL_MEMBER,
    MULTICAST_QPN,
    QKEY,
    Channel,
    FabricError,
    Target,
)
from ..mad.acm import group_gid
from ..mad.sa import JOIN_MASK, MC_MEMBER_RECORD, Attribute, McMemberRecord, Method, SaStatus
from ..sa.client import is_denial

_SITE_LOCAL = 5
_JOIN_AS_MEMBER = 1
_MGID_AND_PORT_GID = 0b11


class Groups:
    def __init__(self, info: EndpointInfo, on_joined: Callable[[bool], None]) -> None:
        """`on_joined` is told whether routes made from the earlier records may now be wrong."""
        self._info = info
        self._on_joined = on_joined
        self._again = Signal()
        self._base: McMemberRecord | None = None
        self._channel: Channel | None = None
        self._listens = True
        self._attached: McMemberRecord | None = None
        self.on_change: Callable[[], None] = lambda: None  # of `base` or `problem`
        self.joined: dict[Gid, McMemberRecord] = {}  # from least to most preferred
        self.problem = "the join is under way"
        self.tried = trio.Event()
        self._on_membership: Callable[[bool], None] | None = None

    @property
    def base(self) -> McMemberRecord | None:
        """The group that carries requests. It stays in use while we join it again."""
        return self._base

    def best_shared(self, theirs: Sequence[Gid]) -> McMemberRecord | None:
        return next((self.joined[gid] for gid in reversed(theirs) if gid in self.joined), None)

    def listen(self, listens: bool) -> None:
        """Whether to receive the group's datagrams. A member can send to it either way."""
        if listens != self._listens:
            self._listens = listens
            if self._base and not self._attach(self._base):
                self.rejoin()

    def rejoin(self) -> None:
        self._again.set()

    def check_membership_first(self, on_membership: Callable[[bool], None]) -> None:
        """Before the first join, ask the SA whether the port is still in the group."""
        self._on_membership = on_membership

    async def _is_member(self) -> bool:
        info = self._info
        wanted = McMemberRecord(group_gid(info.pkey, *self._wanted()[0]), info.state.gid)
        query = Method.GET, Attribute.MC_MEMBER_RECORD, _MGID_AND_PORT_GID
        outcome = await info.sa.ask(*query, MC_MEMBER_RECORD.encode(wanted))
        return not outcome.status

    async def run(self, channel: Channel) -> NoReturn:
        on_membership, self._on_membership = self._on_membership, None
        if on_membership:
            on_membership(await self._is_member())
        self._channel = channel
        try:
            random = self._info.context.random
            await keep_registered(self._join_all, self._again, random)
        finally:
            self._channel = self._base = self._attached = None
            self.on_change()

    def _wanted(self) -> list[tuple[int, int]]:
        options, port = self._info.context.options, self._info.state
        wanted = [(options.min_rate_code, options.min_mtu_code)]
        if options.route_prot == "acm" and (port.rate, port.mtu) not in wanted:
            wanted.append((port.rate, port.mtu))
        return wanted

    async def _join_all(self) -> bool:
        wanted = self._wanted()
        records: list[McMemberRecord] = []
        for rate, mtu in wanted:
            record = await self._join(rate, mtu)
            if record is None:
                break
            records.append(record)
        if records:
            self._adopt(records)
        self.on_change()
        self.tried.set()
        return self._base is not None and len(records) == len(wanted)

    async def _join(self, rate: int, mtu: int) -> McMemberRecord | None:
        info = self._info
        request = join_request(
            group_gid(info.pkey, rate, mtu), info.state.gid, info.pkey, rate, mtu
        )
        encoded = MC_MEMBER_RECORD.encode(request)
        outcome = await info.sa.ask(Method.SET, Attribute.MC_MEMBER_RECORD, JOIN_MASK, encoded)
        if not outcome.status:
            record = MC_MEMBER_RECORD.decode(outcome.record)
            if record.mgid == request.mgid and record.mlid >= FIRST_MULTICAST_LID:
                return record
        cause = outcome.reason or "it answered with another group"
        if is_denial(outcome) or outcome.status == SaStatus.INVALID_REQUEST:
            cause += ", so the partition, min_mtu or min_rate is probably not this port's"
        self._fail(f"the SA (LID {info.state.sm_lid}) did not let us join {request.mgid}: {cause}")
        return None

    def _attach(self, base: McMemberRecord) -> bool:
        """Attach the queue pair to this group if we listen, and to no other. False on failure."""
        assert self._channel
        try:
            if self._attached and not (self._listens and self._attached.mlid == base.mlid):
                old, self._attached = self._attached, None
                self._channel.detach(old.mgid, old.mlid)
            if self._listens and self._attached is None:
                self._channel.attach(base.mgid, base.mlid)
                self._attached = base
        except FabricError as error:
            self._base = None
            self._fail(f"cannot attach to {base.mgid}: {error}")
            return False
        return True

    def _adopt(self, records: list[McMemberRecord]) -> None:
        if not self._attach(records[0]):
            return
        changed = any(
            attrs.evolve(self.joined.get(new.mgid, new), mlid=new.mlid) != new for new in records
        )
        self._base, self.problem = records[0], ""
        self.joined = {record.mgid: record for record in records}
        for record in records:
            self._info.context.log.info(
                "%s: joined %s, MLID %#x", self._info, record.mgid, record.mlid
            )
        self._on_joined(changed)

    def _fail(self, problem: str) -> None:
        self.problem = problem
        self._info.context.report(f"{self._info}: {problem}; will try again")


def join_request(mgid: Gid, port_gid: Gid, pkey: int, rate: int, mtu: int) -> McMemberRecord:
    """It creates the group if there is none yet."""
    return McMemberRecord(
        mgid,
        port_gid,
        QKEY,
        mtu_selector=SELECTOR_EXACTLY,
        mtu=mtu,
        # OpenSM lets no limited member into a group that has a limited P_Key itself.
        pkey=pkey | FULL_MEMBER,
        rate_selector=SELECTOR_EXACTLY,
        rate=rate,
        scope=_SITE_LOCAL,
        join_state=_JOIN_AS_MEMBER,
    )


def group_target(group: McMemberRecord) -> Target:
    return Target(
        group.mlid,
        MULTICAST_QPN,
        group.sl,
        group.rate,
        gid=group.mgid,
        hop_limit=group.hop_limit,
        traffic_class=group.traffic_class,
        flow_label=group.flow_label,
    )


def group_route(info: EndpointInfo, group: McMemberRecord, dgid: Gid, dlid: int) -> PathRecord:
    """`route_prot acm`: what carries the group is taken to carry two of its members."""
    return PathRecord(
        dgid=dgid,
        sgid=group.port_gid,
        dlid=dlid,
        slid=info.state.lid,
        flow_label=group.flow_label,
        hop_limit=group.hop_limit,
        traffic_class=group.traffic_class,
        reversible=True,
        num_paths=1,
        pkey=info.pkey,
        sl=group.sl,
        mtu_selector=group.mtu_selector,
        mtu=group.mtu,
        rate_selector=group.rate_selector,
        rate=group.rate,
        packet_lifetime_selector=group.packet_lifetime_selector,
        packet_lifetime=group.packet_lifetime,
    )
