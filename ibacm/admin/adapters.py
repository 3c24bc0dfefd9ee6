"""The adapters on this node's subnets, as the SA lists them, for `acme hosts`."""

from __future__ import annotations

import contextlib
from typing import NamedTuple

import attrs
import trio

from libacm.addresses import Gid, printable

from ..fabric.interface import Device, Fabric, FabricError, PortState
from ..sa.tables import TableError, fetch_nodes
from .schema import Adapter


class Inventory(NamedTuple):
    adapters: list[Adapter]
    problems: list[str]  # one for each device or port whose subnet may be missing from the list


async def fetch_adapters(fabric: Fabric) -> Inventory:
    """Ask through every active port, as each may be on a subnet of its own.

    They ask side by side, so that silent subnets cost one time-out in all. Raises `FabricError` or
    `TableError` if nothing is found.
    """
    adapters: dict[str, Adapter] = {}
    problems: list[str] = []
    silent: dict[str, str] = {}  # by the GID of our port

    async def ask(device: Device, name: str, port: int, state: PortState) -> None:
        try:
            found = await _fetch(device, port, state)
        except TableError as error:
            silent[state.gid] = f"{name} port {port}: {error}"
        else:
            ours = adapters[state.gid].listed_by if state.gid in adapters else state.gid
            adapters.update({each.gid: attrs.evolve(each, listed_by=ours) for each in found})

    with contextlib.ExitStack() as devices:
        present = fabric.devices()
        async with trio.open_nursery() as nursery:
            for info in present:
                try:
                    device = devices.enter_context(contextlib.closing(fabric.open(info)))
                    for port in range(1, device.port_count + 1):
                        if (state := device.read_port(port)) and state.active:
                            nursery.start_soon(ask, device, info.name, port, state)
                except FabricError as error:
                    problems.append(str(error))
    # A port that another port's table lists is on that subnet, so nothing is missing.
    problems += sorted(problem for gid, problem in silent.items() if gid not in adapters)
    if not adapters:
        raise TableError(problems[0] if problems else "this node has no active InfiniBand port")
    return Inventory(sorted(adapters.values(), key=lambda each: each.gid), problems)


async def _fetch(device: Device, port: int, state: PortState) -> list[Adapter]:
    return [
        Adapter(
            gid=Gid(state.gid.packed[:8] + record.port_guid.to_bytes(8, "big")),
            lid=record.lid,
            port=record.port,
            description=printable(record.description.partition(b"\0")[0]),
            node_guid=f"{record.node_guid:#018x}",
            port_count=record.port_count,
        )
        for record in await fetch_nodes(device, port, state)
    ]
