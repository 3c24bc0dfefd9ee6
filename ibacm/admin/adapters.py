"""The adapters on this node's subnets, as the SA lists them, for `acme hosts`."""

from __future__ import annotations

import contextlib

from libacm.addresses import Gid, printable

from ..fabric.interface import Device, Fabric
from ..sa.tables import TableError, fetch_nodes
from .schema import Adapter


async def fetch_adapters(fabric: Fabric) -> list[Adapter]:
    """Ask through every active port, as each may be on a subnet of its own.

    Raises `FabricError` or `TableError` if any fails: with a rail missing, a multi-rail host would
    seem to have one port.
    """
    adapters = {}
    for info in fabric.devices():
        with contextlib.closing(fabric.open(info)) as device:
            for port in range(1, device.port_count + 1):
                try:
                    adapters.update({each.gid: each for each in await _fetch(device, port)})
                except TableError as error:
                    raise TableError(f"{info.name} port {port}: {error}") from None
    if not adapters:
        raise TableError("this node has no active InfiniBand port")
    return list(adapters.values())


async def _fetch(device: Device, port: int) -> list[Adapter]:
    state = device.read_port(port)
    if not (state and state.active):
        return []
    return [
        Adapter(
            gid=Gid(state.gid.packed[:8] + record.port_guid.to_bytes(8, "big")),
            lid=record.lid,
            port=record.port,
            description=printable(record.description.partition(b"\0")[0]),
        )
        for record in await fetch_nodes(device, port, state)
    ]
