"""Fetching a whole table from the SA. It needs an open device, but no daemon."""

from __future__ import annotations

import contextlib

import trio

from libacm.addresses import Gid

from ..fabric.interface import Device, FabricError, PortState, Target
from ..mad.sa import SA_GUID, SA_MAD, SA_QPN, SaMad
from ..mad.tables import NodeRecord, node_table_query, path_table_query, read_nodes, read_paths


class TableError(Exception):
    """No table came, or none fit for use. The message gives the likely cause."""


def sa_target(state: PortState) -> Target:
    gid = Gid(state.gid.packed[:8] + SA_GUID) if state.grh_required else None
    return Target(state.sm_lid, SA_QPN, state.sm_sl, gid=gid)


def sa_pkey_index(state: PortState) -> int:
    """The SA hears only the default partition."""
    return next((state.pkeys.index(pkey) for pkey in (0xFFFF, 0x7FFF) if pkey in state.pkeys), 0)


async def fetch_paths(
    device: Device, port: int, state: PortState, pkey: int, timeout: float
) -> bytes:
    """The path records from this port to all that it can reach in a partition, joined."""
    reply = await _fetch(device, port, state, path_table_query(state.gid, pkey), timeout)
    try:
        return read_paths(reply, state.gid, pkey)
    except ValueError as error:
        raise TableError(f"the SA's table {error}") from None


async def fetch_nodes(
    device: Device, port: int, state: PortState, timeout: float = 16
) -> list[NodeRecord]:
    """A record for each adapter port that shares a partition with this one."""
    reply = await _fetch(device, port, state, node_table_query(), timeout)
    try:
        return read_nodes(reply)
    except ValueError as error:
        raise TableError(f"the SA's table {error}") from None


async def _fetch(
    device: Device, port: int, state: PortState, query: SaMad, timeout: float
) -> bytes:
    """One try, as the SA would compute a retry in full. `timeout` covers the whole transfer."""
    if not state.active:
        raise TableError("the port is down")
    try:
        # The kernel gives a new agent only the replies to its own requests.
        channel = device.open_mad_channel(port, sa_pkey_index(state), timeout, rmpp=True)
        with contextlib.closing(channel), trio.move_on_after(timeout):
            await channel.send(sa_target(state), SA_MAD.encode(query))
            reply = await channel.receive()
            if reply.lid >> state.lmc != state.sm_lid >> state.lmc:
                raise TableError(f"the reply came from LID {reply.lid}, which is not the SM's")
            return reply.payload
    except FabricError as error:
        raise TableError(str(error)) from None
    raise TableError(
        f"no reply in {timeout:g} s, so the subnet manager is probably down or overloaded, "
        "or drops table queries (as NVIDIA's does with sa_enhanced_trust_model)"
    )
