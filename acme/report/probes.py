"""Trying on the real adapter and subnet what no simulation can confirm. It needs no daemon.

A port costs the SA five queries, each of which may be sent twice. No peer is sent anything.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import random
from collections.abc import Awaitable, Callable

import attrs
import trio

from ibacm.config.options import Options
from ibacm.fabric.interface import (
    FULL_MEMBER,
    Channel,
    Device,
    Fabric,
    FabricError,
    PortState,
)
from ibacm.mad.acm import group_gid
from ibacm.mad.sa import (
    FIRST_FIELD_MASK,
    JOIN_MASK,
    MC_MEMBER_RECORD,
    SA_MAD,
    Attribute,
    McMemberRecord,
    Method,
    SaMad,
    describe_status,
    parse_sa_mad,
    path_mask,
)
from ibacm.mad.tables import NODE_RECORD, NodeRecord
from ibacm.peers.groups import group_target, join_request
from ibacm.sa.channel import TID_MASK
from ibacm.sa.tables import TableError, fetch_paths, sa_pkey_index, sa_target
from libacm.addresses import Gid, printable
from libacm.path import PATH_RECORD, PathRecord

from ..doctor.findings import Finding, skipped
from ..subcommands import counted

TABLE_SAMPLE = 5

_TRIES = 2
_TRY_SECONDS = 1.0
_TABLE_SECONDS = 16.0
_ECHO_TRIES = 10  # the SM may take a moment to have the switches forward a new group
_ECHO_SECONDS = 0.2
_RECEIVES = 8
_LEAVE_MASK = 0x10003  # MGID, port GID and join state


class _Failed(Exception):
    """Ends a probe, with one line for the user."""


def _broken(text: str) -> Finding:
    return Finding(text, "broken")


async def probe_all(fabric: Fabric, options: Options, with_table: bool) -> list[Finding]:
    """Of every active InfiniBand port, whose name is each finding's `here`.

    Only the first port fetches a table. Raises `FabricError` if the devices cannot be listed.
    """
    findings = []
    for info in sorted(fabric.devices(), key=lambda each: each.name):
        try:
            with contextlib.closing(fabric.open(info)) as device:
                for number in range(1, device.port_count + 1):
                    state = device.read_port(number)
                    if state and state.active:
                        found = await _Port(device, number, state, options).probe(with_table)
                        findings += [each.under(f"{info.name} port {number}") for each in found]
                        with_table = False
        except FabricError as error:
            findings.append(Finding(str(error), "broken", check="device").under(info.name))
    return findings


class _Port:
    def __init__(self, device: Device, number: int, state: PortState, options: Options) -> None:
        self._device = device
        self._number = number
        self._state = state
        self._options = options
        self._pkey_index = sa_pkey_index(state)
        self._pkey = state.pkeys[self._pkey_index] if state.pkeys else 0
        self._tids = itertools.count(random.getrandbits(31))
        self._answers: dict[str, PathRecord] = {}  # by each transport that the SA has answered

    async def probe(self, with_table: bool) -> list[Finding]:
        """A failure stops no other probe: the report is to show all that works."""
        probes: dict[str, Callable[[], Awaitable[Finding]]] = {
            "SA over verbs": lambda: self._try_transport("verbs"),
            "SA over umad": lambda: self._try_transport("umad"),
            "both answers": self._compare_transports,
            "SM": self._describe_sm,
            "multicast": self._hear_own_multicast,
        }
        if with_table:
            probes["table"] = self._compare_table
        findings = []
        for name, probe in probes.items():
            try:
                finding = await probe()
            except (_Failed, FabricError, TableError) as error:
                finding = _broken(str(error))
            findings.append(attrs.evolve(finding, check=name))
        return findings

    async def _try_transport(self, transport: str) -> Finding:
        """To the port itself. A limited member has no such path, but has one to the SM."""
        state, began = self._state, trio.current_time()
        wanted = PathRecord(sgid=state.gid, dgid=state.gid, pkey=self._pkey, reversible=True)
        if not self._pkey & FULL_MEMBER:
            wanted = PathRecord(sgid=state.gid, dlid=state.sm_lid, pkey=self._pkey, reversible=True)
        self._answers[transport] = path = await self._ask_path(wanted, transport)
        return Finding(
            f"a path in {(trio.current_time() - began) * 1000:.1f} ms: SL {path.sl},"
            f" MTU {path.mtu_bytes}, {path.rate_gbps} Gb/s"
        )

    async def _compare_transports(self) -> Finding:
        if len(self._answers) < 2:
            return skipped("the SA has not answered both")
        if found := _differences(self._answers["verbs"], self._answers["umad"]):
            return _broken(f"verbs against umad: {found}")
        return Finding("are equal")

    async def _describe_sm(self) -> Finding:
        if not self._answers:
            return skipped("the SA has not answered")
        wanted = NODE_RECORD.encode(NodeRecord(lid=self._state.sm_lid))
        try:
            record = await self._ask(Method.GET, Attribute.NODE_RECORD, FIRST_FIELD_MASK, wanted)
        except _Failed as failure:  # the daemon works without such queries
            return Finding(f"at LID {self._state.sm_lid}; as to its node, {failure}", "note")
        node = NODE_RECORD.decode(record)
        description = printable(node.description.partition(b"\0")[0])
        return Finding(f'at LID {node.lid}, port GUID {node.port_guid:#018x}, "{description}"')

    async def _hear_own_multicast(self) -> Finding:
        """In a group like the daemons', but of this port alone.

        A membership is the port's, so leaving the daemons' group would cut off this node's daemon.
        """
        if not self._answers:
            return skipped("the SA has not answered")
        rate, mtu, gid = self._options.min_rate_code, self._options.min_mtu_code, self._state.gid
        mgid = Gid(group_gid(self._pkey, rate, mtu).packed[:9] + gid.packed[9:])
        membership = MC_MEMBER_RECORD.encode(join_request(mgid, gid, self._pkey, rate, mtu))
        with contextlib.closing(self._open("verbs")) as channel:
            try:
                joined = await self._ask(
                    Method.SET, Attribute.MC_MEMBER_RECORD, JOIN_MASK, membership
                )
                return await self._echo(channel, MC_MEMBER_RECORD.decode(joined))
            finally:
                with trio.CancelScope(shield=True), contextlib.suppress(_Failed, FabricError):
                    await self._ask(
                        Method.DELETE, Attribute.MC_MEMBER_RECORD, _LEAVE_MASK, membership
                    )

    async def _echo(self, channel: Channel, group: McMemberRecord) -> Finding:
        channel.attach(group.mgid, group.mlid)
        payload = os.urandom(SA_MAD.size)
        for _ in range(_ECHO_TRIES):
            await channel.send(group_target(group), payload)
            with trio.move_on_after(_ECHO_SECONDS):
                while (datagram := await channel.receive()).payload != payload:
                    pass
                # The daemon takes a peer's GID and LID from these headers.
                if (datagram.gid, datagram.lid) != (self._state.gid, self._state.lid):
                    return _broken(f"heard back, but from GID {datagram.gid}, LID {datagram.lid}")
                return Finding(f"heard back in {group.mgid}, MLID {group.mlid:#x}")
        return _broken(f"joined {group.mgid}, but heard none of {_ECHO_TRIES} datagrams back")

    async def _compare_table(self) -> Finding:
        if not self._answers:
            return skipped("the SA has not answered")
        began = trio.current_time()
        table = await fetch_paths(
            self._device, self._number, self._state, self._pkey, _TABLE_SECONDS
        )
        starts = range(0, len(table), PATH_RECORD.size)
        fetched = f"{counted(len(starts), 'route')} in {trio.current_time() - began:.2f} s"
        sample = random.sample(starts, min(TABLE_SAMPLE, len(starts)))
        for row in (PATH_RECORD.decode(table, start) for start in sample):
            wanted = PathRecord(dgid=row.dgid, sgid=row.sgid, pkey=self._pkey, reversible=True)
            if found := _differences(row, await self._ask_path(wanted)):
                return _broken(f"{fetched}; for {row.dgid}, the table against a query: {found}")
        return Finding(f"{fetched}; {len(sample)} were asked for singly, and are equal")

    async def _ask_path(self, wanted: PathRecord, transport: str | None = None) -> PathRecord:
        query = Method.GET, Attribute.PATH_RECORD, path_mask(wanted), bytes(wanted)
        return PATH_RECORD.decode(await self._ask(*query, transport))

    def _open(self, transport: str) -> Channel:
        if transport == "verbs":
            return self._device.open_channel(self._number, self._pkey_index, _RECEIVES)
        return self._device.open_mad_channel(self._number, self._pkey_index, _TRY_SECONDS)

    async def _ask(
        self, method: int, attribute: int, mask: int, record: bytes, transport: str | None = None
    ) -> bytes:
        """The record in the reply. By default, over a transport that the SA has answered."""
        with contextlib.closing(self._open(transport or next(iter(self._answers)))) as channel:
            for tid in itertools.islice(self._tids, _TRIES):
                query = SA_MAD.encode(SaMad(method, attribute, tid, mask, record))
                await channel.send(sa_target(self._state), query)
                with trio.move_on_after(_TRY_SECONDS):
                    reply = await _receive_reply(channel, tid)
                    if reply.status:
                        raise _Failed(f"the SA answers {describe_status(reply.status)}")
                    return reply.record
        raise _Failed(f"the SA at LID {self._state.sm_lid} has not answered {_TRIES} tries")


async def _receive_reply(channel: Channel, tid: int) -> SaMad:
    while True:
        with contextlib.suppress(ValueError):
            reply = parse_sa_mad((await channel.receive()).payload)
            if reply.tid & TID_MASK == tid:
                return reply


def _differences(one: PathRecord, other: PathRecord) -> str:
    """Empty if there are none. `num_paths` only repeats what the query had."""
    return ", ".join(
        f"{name} {getattr(one, name)} against {getattr(other, name)}"
        for name in attrs.fields_dict(PathRecord)
        if name != "num_paths" and getattr(one, name) != getattr(other, name)
    )
