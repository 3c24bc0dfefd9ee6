"""Gives each port its addresses: the address file's or the default names, and those of IPoIB."""

from __future__ import annotations

import collections
import math
from collections.abc import Iterable

from libacm.addresses import Address

from ..base.context import Context
from ..base.host import InterfaceAddress
from ..config.addresses import AddressLine, default_addresses, short_name
from ..fabric.interface import PARTITION_MASK
from .adapter import Adapter
from .history import PortHistory
from .numbering import PortNumbering
from .port import Addresses, Port
from .rails import PortName, may_stand_in


class Addressing:
    def __init__(self, context: Context, hostname: str, history: PortHistory) -> None:
        self._context = context
        self._history = history
        self._adapters: list[Adapter] = []
        self._ports: list[Port] = []
        self._lack = ""
        self._absent: set[str] = set()
        self.hostname = hostname
        self.interface_addresses: list[InterfaceAddress] = []
        self.numbering = PortNumbering()
        self.primary: PortName | None = None  # the port of the host name, which may be down

    def assign(self, adapters: Iterable[Adapter]) -> bool:
        """Give every port the endpoints that the addresses call for. True if any has changed."""
        self._adapters = list(adapters)
        self._ports = [port for adapter in self._adapters for port in adapter.ports.values()]
        numbered = self._number_ports()
        self._history.follow(self._ports)
        lines, self.primary = self._address_lines(numbered)
        changed = False
        for adapter in self._adapters:
            for port in adapter.ports.values():
                changed |= port.arrange(self._addresses_of(adapter, port, lines))
        self._say_what_is_missing()
        self._say_which_lines_wait(lines)
        return changed

    def _number_ports(self) -> list[PortName | None]:
        counts = {each.info: each.port_count for each in self._adapters}
        numbered = self.numbering.ports(counts)
        ordinals = {name: ordinal for ordinal, name in enumerate(numbered, 1)}
        for port in self._ports:
            port.ordinal = ordinals.get(port.name, len(numbered) + 1)
        return numbered

    def _address_lines(
        self, numbered: list[PortName | None]
    ) -> tuple[tuple[AddressLine, ...], PortName | None]:
        """The lines, and the primary port, which may be down."""
        lines, first = self._context.config.addresses, self._history.first
        if lines is not None:
            return lines, self._primary_in(lines) or first
        # The host name stays on its subnet, since it says which subnet a bare LID is on.
        able = [p for p in self._ports if p.state.active and may_stand_in(p, first, self._history)]
        holder = min(able, key=lambda port: port.ordinal).name if able else first
        return tuple(default_addresses(self.hostname, numbered, holder)), holder

    def _primary_in(self, lines: tuple[AddressLine, ...]) -> PortName | None:
        """The port of the line that has the host name, or else of the first line."""
        names = self.hostname.lower(), short_name(self.hostname).lower()
        line = min(lines, key=lambda each: each.text.lower() not in names, default=None)
        if line is None:
            return None
        for adapter in self._adapters:
            for port in adapter.ports.values():
                if self._lines_of(adapter, port, (line,)):
                    return port.name
        return line.device, line.port

    def _lines_of(
        self, adapter: Adapter, port: Port, lines: tuple[AddressLine, ...]
    ) -> list[AddressLine]:
        # A file may use a name from before a rename, unless another device has taken it.
        taken = {other.name.lower() for other in self._adapters}
        names = (adapter.former_names - taken) | {adapter.name.lower()}
        return [line for line in lines if line.device.lower() in names and line.port == port.number]

    def _addresses_of(
        self, adapter: Adapter, port: Port, lines: tuple[AddressLine, ...]
    ) -> Addresses:
        if not port.state.active:
            return {}
        default = port.state.pkeys[0] if port.state.pkeys else 0
        listed = [
            (line.pkey or default, line.address, line.text)
            for line in self._lines_of(adapter, port, lines)
        ]
        in_file = {address for _, address, _ in listed}
        guids = {gid.packed[8:] for gid in port.state.gids}
        interfaces = [
            (each.pkey, each.address, str(each.address))
            for each in self.interface_addresses
            if each.gid.packed[8:] in guids
        ]
        found: dict[int, dict[Address, str]] = collections.defaultdict(dict)
        # C lists the interfaces' addresses first; those in the file too keep the file's order.
        first = [each for each in interfaces if each[1] not in in_file]
        for pkey, address, text in first + listed + interfaces:
            found[pkey & PARTITION_MASK].setdefault(address, text)
        return found

    def _say_what_is_missing(self) -> None:
        ports, has_problem = self._ports, any(each.problem for each in self._adapters)
        if any(port.endpoints for port in ports) or (has_problem and not ports):
            lack = ""
        elif not ports:
            lack = "no InfiniBand device was found (is its driver loaded?); waiting for one"
        elif not any(port.state.active for port in ports):
            lack = "no InfiniBand port is active (cable, subnet manager?); waiting for one"
        elif self._context.config.addresses is None and not short_name(self.hostname):
            lack = "this node has no host name yet, and no IPoIB address; waiting for either"
        else:
            lack = "no active port has an address; check the address file's devices and P_Keys"
        if lack and lack != self._lack:
            self._context.report(lack)
        self._lack = lack

    def _say_which_lines_wait(self, lines: tuple[AddressLine, ...]) -> None:
        """While other addresses make endpoints, nothing else shows a mistyped device or P_Key."""
        port_counts = {
            name: math.inf if adapter.problem else adapter.port_count
            for adapter in self._adapters
            for name in (*adapter.former_names, adapter.name.lower())
        }
        absent = {
            f"{line.device} port {line.port}"
            for line in lines
            if port_counts and line.port > port_counts.get(line.device.lower(), 0)
        }
        absent.update(
            f"P_Key {line.pkey:#06x} on {line.device} port {line.port}"
            for adapter in self._adapters
            for port in adapter.ports.values()
            for line in self._lines_of(adapter, port, lines)
            if line.pkey and port.state.active and not port.is_member(line.pkey)
        )
        for what in sorted(absent - self._absent):
            self._context.report(
                f"the address file names {what}, which is not there; waiting for it"
            )
        self._absent = absent
