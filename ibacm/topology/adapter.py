"""What the daemon keeps for each RDMA device."""

from __future__ import annotations

import math
from collections.abc import Iterator

import attrs
import trio

from ..fabric.interface import Device, DeviceInfo
from .port import Port


@attrs.define(eq=False)
class Adapter:
    """A device that is present. It is open only while it has InfiniBand ports."""

    info: DeviceInfo
    pauses: Iterator[float]
    former_names: set[str] = attrs.Factory(set)
    device: Device | None = None
    ports: dict[int, Port] = attrs.Factory(dict)
    port_count: int = 0
    scope: trio.CancelScope = attrs.Factory(trio.CancelScope)
    open_at: float = -math.inf
    problem: str = ""

    @property
    def name(self) -> str:
        return self.info.name
