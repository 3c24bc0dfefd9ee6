"""Comparing the ports of a fleet's nodes: which are missing, down or slow, and on which subnet."""

from __future__ import annotations

import collections
import functools
from collections.abc import Iterable, Iterator, Sequence

import attrs

from libacm import PathRecord
from libacm.queries import path_query
from libacm.wire import QUERY_SA

from ..fleet.polling import ask_each
from ..hosts.nodeset import fold
from ..remote import Node, RemoteDaemon
from . import endpoints
from .endpoints import FIND_ADAPTER, START_SM, is_limited
from .findings import Broken, Finding, note
from .peer import no_endpoint
from .sa import path_between, silent_sa


class Rails:
    """A rail is the ports that have one name on all nodes, or are known to be on one subnet."""

    def __init__(self, nodes: Sequence[Node]) -> None:
        ports = [port for node in nodes for port in node.status.ports]
        self._sm_lids = sorted({port.sm_lid for port in ports if port.active})
        self._states = collections.Counter((port.port_name, port.active) for port in ports)
        self._rates: dict[str, collections.Counter[float]] = collections.defaultdict(
            collections.Counter
        )
        for port in ports:
            if port.rate_gbps:
                self._rates[port.port_name][port.rate_gbps] += 1
        self._adapter_sets = collections.Counter(filter(None, map(_adapters_in_use, nodes)))
        # Port names and subnets.
        self._with_link: set[str] = set()
        self._with_sm: set[str] = set()
        for node in nodes:
            for link in endpoints.links_of(node.status.ports, node.status.links):
                if link.state != "DOWN":
                    self._with_link |= _rail_of(node, link.port_name)
            for name, has_answered in node.sa_answers.items():
                if has_answered:
                    self._with_sm |= _rail_of(node, name)

    def findings_for(self, node: Node) -> Iterator[Finding]:
        """All of them, since a fault of one rail says nothing about another."""
        status = node.status
        if node.is_legacy and not status.endpoints:
            yield no_endpoint(node, "its ibacm").found_by("port")
        elif not (node.is_legacy or status.ports or status.missing_ports):
            cause = "its ibacm has no InfiniBand port"
            yield Broken(cause, "run `acme doctor` there", "no device").found_by("port")
        else:
            yield from self._missing_adapters(node)
            yield from self._ports_out_of_use(node)
            yield from self._slow_links(node)

    def _missing_adapters(self, node: Node) -> Iterator[Finding]:
        if node.status.missing_ports:
            yield endpoints.adapter_gone(node.status.missing_ports).found_by("device")
            return
        present = {port.device for port in node.status.ports}
        (usual, count), *_ = self._adapter_sets.most_common(1) or [(frozenset[str](), 0)]
        if not (present and present < usual):
            return
        cause = f"it lacks the adapter {fold(sorted(usual - present))}, which other nodes use"
        # A node with less than half of them, or one of many that are alike, is of another kind.
        if 2 * len(present) >= len(usual) and count > self._adapter_sets[_adapters_in_use(node)]:
            yield Broken(cause, FIND_ADAPTER, "adapter missing").found_by("device")

    def _ports_out_of_use(self, node: Node) -> Iterator[Finding]:
        status = node.status
        links = endpoints.links_of(status.ports, status.links)
        inactive = [link for link in links if link.state != "ACTIVE"]
        used = endpoints.used_ports(status)
        if used or len(inactive) < len(links):
            inactive = [e for e in inactive if e.port_name in used or self._is_usual(e.port_name)]
        down = [link.port_name for link in inactive if link.state == "DOWN"]
        without_sm = [link.port_name for link in inactive if link.state != "DOWN"]
        without_sm += [name for name, answers in node.sa_answers.items() if not answers]

        if without_sm and not self._with_sm:
            at = f" at LID {', '.join(map(str, self._sm_lids))}" if self._sm_lids else ""
            cause = f"the subnet manager{at} answers no node"
            yield Broken(cause, START_SM, "SM down").found_by("SM")
            return
        if no_sm := self._lacking_everywhere(node, without_sm, self._with_sm):
            cause = f"the subnet manager of {', '.join(no_sm)} answers no node"
            yield Broken(cause, START_SM, "SM down").found_by("SM")
        if no_link := self._lacking_everywhere(node, down, self._with_link):
            cause = f"no node has a link on {', '.join(no_link)}"
            yield Broken(cause, "check that subnet's switches", "subnet down").found_by("port")

        for name, endpoint in {each.port_name: each for each in status.endpoints}.items():
            if name in without_sm and name not in no_sm:
                yield silent_sa(endpoint).found_by("SM")
        if own := [link for link in inactive if link.port_name not in (*no_sm, *no_link)]:
            yield endpoints.port_fault(own).found_by("port")

    def _is_usual(self, port_name: str) -> bool:
        """Whether at least half of the nodes that have this port use it."""
        return self._states[port_name, True] >= self._states[port_name, False]

    def _lacking_everywhere(self, node: Node, names: Iterable[str], good: set[str]) -> list[str]:
        """Those of these ports whose rail has several nodes, and is good on none."""
        return sorted(
            name
            for name in names
            if self._states[name, True] + self._states[name, False] > 1
            and not _rail_of(node, name) & good
        )

    def _slow_links(self, node: Node) -> Iterator[Finding]:
        """Only a note: paths still resolve, and a fleet may have adapters of two generations."""
        for port in node.status.ports:
            if port.rate_gbps:
                rates = self._rates[port.port_name]
                usual = max(rates, key=lambda rate: (rates[rate], rate))
                if port.rate_gbps < usual:
                    yield note(
                        f"{port.port_name} runs at {port.rate_gbps:g} Gb/s, but on other nodes at"
                        f" {usual:g}; check its cable, and its width and speed in `ibstat`",
                        "port",
                    )


def _adapters_in_use(node: Node) -> frozenset[str]:
    return frozenset(port.device for port in node.status.ports if port.active or port.was_used)


def _rail_of(node: Node, port_name: str) -> set[str]:
    return {port_name, node.subnets.get(port_name, port_name)}


async def with_subnets(nodes: Sequence[Node], timeout: float) -> list[Node]:
    """The nodes, with the subnet of each port that is on one which some other port reports.

    Only a daemon with several active ports reports their subnets. Any other port is on the subnet
    to which the SA gives it a path.
    """
    gids = {
        node.subnets[each.port_name]: each.gid
        for node in nodes
        for each in node.status.endpoints
        if each.port_name in node.subnets and not is_limited(each)
    }
    return await ask_each(nodes, functools.partial(_find_subnets, gids=gids, timeout=timeout))


async def _find_subnets(node: Node, gids: dict[str, str], timeout: float) -> Node:
    """`gids` has one port of each subnet."""
    unknown = [each for each in node.status.endpoints if each.port_name not in node.subnets]
    tries = [(endpoint, subnet) for endpoint in unknown for subnet in gids]
    if not tries:
        return node
    queries = [path_query(path_between(each, gids[subnet]), QUERY_SA) for each, subnet in tries]
    with RemoteDaemon(node.host) as daemon:
        outcomes = await daemon.resolve_all(queries, timeout)
    found = {
        endpoint.port_name: subnet
        for (endpoint, subnet), outcome in zip(tries, outcomes)
        if isinstance(outcome, PathRecord)
    }
    return attrs.evolve(node, subnets={**node.subnets, **found})
