"""The ports that have been active, so that one that has failed can be told from an unused one."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import attrs

from .port import Port


@attrs.define
class UsedPort:
    """A port as it was when it was last active."""

    device: str
    port: int
    guid: str
    subnet: str | None = None
    ordinal: int = 0


class PortHistory:
    def __init__(self) -> None:
        self._used: dict[tuple[str, int], UsedPort] = {}
        self._active: set[tuple[str, int]] = set()

    def of(self, port: Port) -> UsedPort | None:
        return self._used.get(port.name)

    def subnet_of(self, port: Port) -> str | None:
        return self.subnet_at(port.name)

    def subnet_at(self, name: tuple[str, int]) -> str | None:
        """For a port that is down or has gone, the subnet that it was on."""
        used = self._used.get(name)
        return used.subnet if used else None

    @property
    def first(self) -> tuple[str, int] | None:
        """The port with the lowest number in its default name."""
        return min(self._used, key=lambda name: self._used[name].ordinal, default=None)

    def missing(self, present: Sequence[Port]) -> list[UsedPort]:
        """Those whose adapter has gone, or cannot be opened."""
        names = {port.name for port in present}
        return [used for name, used in self._used.items() if name not in names]

    def lost_subnets(self, present: Sequence[Port]) -> list[UsedPort]:
        """One port for each subnet on which all our ports are now down or gone."""
        reached = {None, *(self.subnet_of(port) for port in present if port.state.active)}
        lost = {used.subnet: used for used in self._used.values() if used.subnet not in reached}
        return list(lost.values())

    def follow(self, present: Sequence[Port]) -> None:
        self._follow_renames(present)
        active = {port.name: port for port in present if port.state.active}
        for name, port in active.items():
            used = self._used.setdefault(name, UsedPort(*name, ""))
            old, new = used.subnet, port.subnet.value
            used.guid, used.subnet, used.ordinal = _guid_of(port), new or old, port.ordinal
            if old and new and old != new and name in self._active:
                # The link stayed up, so this is the same subnet under another SM.
                for other_name, other in self._used.items():
                    if other.subnet == old and other_name not in active:
                        other.subnet = new
        self._active = {name for name, port in active.items() if port.subnet.value}
        if len(self._used) > 1:
            for port in present:
                port.subnet.want()

    def _follow_renames(self, present: Sequence[Port]) -> None:
        by_guid = {_guid_of(port): port for port in present}
        for used in self.missing(present):
            if port := by_guid.get(used.guid):
                del self._used[used.device, used.port]
                used.device, used.port = port.name
                self._used[used.device, used.port] = used

    def dump(self) -> list[Any]:
        return [attrs.astuple(used) for used in self._used.values()]

    def restore(self, saved: list[Any]) -> None:
        for device, port, guid, subnet, ordinal in saved:
            used = UsedPort(str(device), int(port), str(guid), subnet and str(subnet), int(ordinal))
            self._used[used.device, used.port] = used


def _guid_of(port: Port) -> str:
    return f"0x{port.state.gid.packed[8:].hex()}"
