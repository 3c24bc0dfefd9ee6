"""The order of a node's endpoints, and which of them share a subnet.

The port that has the host name is the primary one. A request that names no source starts there.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence

from .endpoint import Endpoint
from .history import PortHistory
from .port import Port

PortName = tuple[str, int]


def may_stand_in(port: Port, primary: PortName | None, history: PortHistory) -> bool:
    """True if the port is the primary one or on its subnet, or if that subnet was never known."""
    subnet = history.subnet_at(primary) if primary else None
    return subnet is None or port.name == primary or history.subnet_of(port) == subnet


class Rails:
    def __init__(
        self, ports: Sequence[Port], primary: PortName | None, history: PortHistory
    ) -> None:
        """Of two ports that are otherwise equal, the earlier in `ports` is preferred."""
        self._subnets: dict[Endpoint, Hashable] = {}
        self._on_primary_subnet: set[Endpoint] = set()
        for port in sorted(ports, key=lambda port: port.name != primary):
            # A port whose SA has not answered counts as a subnet of its own.
            self._subnets.update(dict.fromkeys(port.endpoints, port.subnet.value or port))
            if may_stand_in(port, primary, history):
                self._on_primary_subnet.update(port.endpoints)
        self.endpoints = sorted(
            self._subnets, key=lambda each: (not self.is_primary(each), not each.info.is_default)
        )

    def is_primary(self, endpoint: Endpoint) -> bool:
        """True if the endpoint is on the host name's subnet."""
        return endpoint in self._on_primary_subnet

    def one_for_each_subnet(self, endpoints: Iterable[Endpoint]) -> list[Endpoint]:
        """The first of `endpoints` on each subnet."""
        firsts: dict[Hashable, Endpoint] = {}
        for endpoint in endpoints:
            firsts.setdefault(self._subnets[endpoint], endpoint)
        return list(firsts.values())

    def choose_listeners(self) -> None:
        """Let one endpoint of each subnet and P_Key handle the multicasts for all of them.

        Otherwise a node with eight rails would handle each announcement and request eight times.
        A second one receives them too, since a port whose switch is cut off gets no event.
        """
        able: dict[Hashable, list[Endpoint]] = {}
        for endpoint in self.endpoints:
            if endpoint.can_listen_for_others:
                able.setdefault((self._subnets[endpoint], endpoint.info.pkey), []).append(endpoint)
        for endpoint in self.endpoints:
            listeners = able.get((self._subnets[endpoint], endpoint.info.pkey), [endpoint])
            endpoint.listen_through(listeners[0], receives=endpoint in listeners[:2])
