"""Which paths of a fleet are checked. Their number grows with the nodes, not with its square."""

from __future__ import annotations

import collections
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import attrs
import trio

from ibacm.admin.schema import EndpointStatus
from libacm import Gid
from libacm.addresses import ADDRESS_SIZE, Address
from libacm.services import parse_service

from ..fleet.polling import ask_each
from ..hosts.operands import guess
from ..remote import MAX_DESTINATIONS, Node
from ..sorting import natural_order
from .endpoints import is_limited, partition_of, uses_multicast
from .findings import PEER, Broken, Finding, note
from .path import Pair, check_path
from .peer import Destination, Explainer, owns

# Every daemon hears an address request, so one for each pair would cost N². Only a sample sends
# one, and the larger the fleet, the smaller the sample.
_DELIVERIES, _SMALLEST_SAMPLE, _LARGEST_SAMPLE = 4096, 4, 32
_FEW_PAIRS = 256
_CONNECTIONS_PER_NODE = 128
_OUT_OF_TIME = Broken(
    f"the time ran out before the path to {PEER} was checked",
    "fix any other fault, or allow more time with --timeout",
    "not checked",
).found_by("cached path")


class Request(NamedTuple):
    destinations: dict[str, Address]  # by the text that was typed
    source: Address | None = None


class _Member(NamedTuple):
    node: Node
    endpoint: EndpointStatus

    def destination(self, label: str = "", address: Address | None = None) -> Destination:
        # IP addresses first, since jobs mostly ask by those.
        own = sorted(map(Address.of, self.endpoint.addresses), key=lambda each: not each.is_ip)
        addresses = (address,) if address else tuple(own[:MAX_DESTINATIONS])
        label = label or str(self.node.host)
        return Destination(label, addresses, self.node, self.endpoint, self.endpoint.gid)


async def check_pairs(
    working: Sequence[Node],
    nodes: Sequence[Node],
    wanted: Request,
    explainer: Explainer,
    deadline: float,
) -> tuple[list[Finding], int]:
    """Paths start only at `working` nodes. Returns what was seen, and the number of paths."""
    pairs = list(
        _to_destinations(working, nodes, wanted) if wanted.destinations else _ring(working)
    )
    # The first round asks the peers: for a sample, and once for each destination of unknown GID.
    sample = min(_LARGEST_SAMPLE, max(_SMALLEST_SAMPLE, _DELIVERIES // len(nodes)))
    stride = math.ceil(len(pairs) / sample)
    first_to = {pair.destination: index for index, pair in reversed(list(enumerate(pairs)))}
    asking = {*range(0, len(pairs), stride or 1)}
    asking |= {index for destination, index in first_to.items() if not destination.gid}

    def may_ask(pair: Pair) -> bool:
        """Under addr_prot none a node need not know every address of its peers."""
        peer = pair.destination.peer
        ends = pair.node.status, peer.status if peer else None
        return bool(wanted.destinations) or all(map(uses_multicast, ends))

    first = [attrs.evolve(pairs[i], asks_peers=may_ask(pairs[i])) for i in sorted(asking)]
    outcomes = await check_all(first, explainer, deadline)
    gids = {pair.destination: pair.found_gid for pair in first if pair.found_gid}
    blamed = {pair.destination for pair, each in zip(first, outcomes) if each[-1].blames_peer}
    rest = [
        attrs.evolve(
            pair,
            destination=attrs.evolve(pair.destination, gid=gid),
            # Under addr_prot none, asking for an address sends nothing.
            asks_peers=bool(wanted.destinations) and not uses_multicast(pair.node.status),
        )
        for index, pair in enumerate(pairs)
        if index not in asking and pair.destination not in blamed
        if (gid := pair.destination.gid or gids.get(pair.destination))
    ]
    outcomes += await check_all(rest, explainer, deadline)
    findings = []
    for pair, outcome in zip(first + rest, outcomes):
        here, destination = str(pair.node.host), pair.destination
        owner = str(destination.peer.host) if destination.peer else destination.label
        findings += [
            each.under(owner if each.blames_peer else here, here, destination.label)
            for each in outcome
            if each.is_broken or each.check == "source"
        ]
    return findings, sum(each != [_OUT_OF_TIME] for each in outcomes)


async def check_all(
    pairs: Sequence[Pair], explainer: Explainer, deadline: float = math.inf
) -> list[list[Finding]]:
    """The findings for each pair."""

    async def check(pair: Pair) -> list[Finding]:
        with trio.move_on_at(deadline):
            await trio.lowlevel.checkpoint_if_cancelled()
            return await _check(explainer, pair)
        return [_OUT_OF_TIME]

    at_once = _CONNECTIONS_PER_NODE * len({pair.node.host for pair in pairs})
    return await ask_each(pairs, check, at_once)


async def _check(explainer: Explainer, pair: Pair) -> list[Finding]:
    """A host's name often stands for its Ethernet address. Its daemon has the name itself."""
    outcome = await check_path(pair, explainer)
    label, address = pair.destination.label, pair.destination.addresses[0]
    if outcome[-1].check != "source" or pair.source or not address.is_ip:
        return outcome
    if guess(label).format != "n" or len(label.encode()) > ADDRESS_SIZE:
        return outcome
    name = attrs.evolve(pair.destination, addresses=(Address.name(label),))
    by_name = attrs.evolve(pair, destination=name)
    findings = await check_path(by_name, explainer)
    pair.found_gid = by_name.found_gid
    remark = f"no IPoIB route leads to the IP address of {PEER}, so it was asked for by name"
    return [note(remark, "source"), *findings]


def _networks(node: Node) -> Iterator[tuple[tuple[object, ...], EndpointStatus]]:
    """A node's nth port on a subnet is paired with the others' nth.

    If the subnet is not known, its prefix stands for it, although subnets often share one.
    """
    seen: collections.Counter[tuple[object, ...]] = collections.Counter()
    for endpoint in sorted(node.status.endpoints, key=lambda e: natural_order(e.name.encode())):
        subnet = node.subnets.get(endpoint.port_name) or Gid(endpoint.gid).packed[:8]
        network = partition_of(endpoint), subnet
        if endpoint.addresses:
            yield (*network, seen[network]), endpoint
        seen[network] += 1


def _ring(nodes: Sequence[Node]) -> Iterator[Pair]:
    """Each endpoint to the next in its network; in a small network, to several."""
    networks = collections.defaultdict(list)
    for node in nodes:
        for network, endpoint in _networks(node):
            networks[network].append(_Member(node, endpoint))
    for members in networks.values():
        everyone = [each.destination() for each in members]
        full = [each for each in everyone if each.endpoint and not is_limited(each.endpoint)]
        steps = range(1, 1 + max(1, _LARGEST_SAMPLE // len(members)))
        for index, (node, endpoint) in enumerate(members):
            reachable = full if is_limited(endpoint) else everyone
            chosen = [reachable[(index + step) % len(reachable)] for step in steps if reachable]
            for destination in dict.fromkeys(chosen):
                if destination is not everyone[index]:
                    yield Pair(node, destination, Address.of(endpoint.addresses[0]))


def _to_destinations(
    working: Sequence[Node], nodes: Sequence[Node], wanted: Request
) -> Iterator[Pair]:
    """All pairs if they are few. Otherwise each node and each destination is in at least one."""
    destinations = list(_identify(working, nodes, wanted))
    if not (working and destinations):
        return
    larger, smaller = sorted((len(working), len(destinations)), reverse=True)
    for shift in range(min(smaller, max(1, _FEW_PAIRS // larger))):
        for index in range(larger):
            # Shifted by one, so that a fleet with itself as DEST does not only ask for itself.
            other = index + shift + 1
            source, to = (index, other) if len(working) == larger else (other, index)
            node, destination = working[source % len(working)], destinations[to % len(destinations)]
            yield Pair(node, destination, wanted.source or _source_for(node, destination))


def _source_for(node: Node, destination: Destination) -> Address | None:
    """An address in the destination's network. With None, the daemon chooses."""
    if destination.peer:
        theirs = [key for key, each in _networks(destination.peer) if each is destination.endpoint]
        for network, endpoint in _networks(node):
            if network in theirs:
                return Address.of(endpoint.addresses[0])
    return None


def _identify(
    working: Sequence[Node], nodes: Sequence[Node], wanted: Request
) -> Iterator[Destination]:
    """Find each destination's owner. Those whose fault is reported anyway are left out."""
    by_host = {_host_of(node): node for node in nodes}
    is_working = {node.host for node in working}
    members = [_Member(node, each) for node in nodes for _, each in _networks(node)]
    owners = {text.lower(): each for each in members for text in each.endpoint.addresses}
    idle = {
        line.address.lower()
        for node in nodes
        if node.host not in is_working
        for line in node.status.unserved_addresses
    }
    for label, address in wanted.destinations.items():
        text = str(address).lower()
        if address.is_port_address:
            owner = next((each for each in members if owns(each.endpoint, address)), None)
        else:
            owner = owners.get(text)
        if owner:
            if owner.node.host in is_working:
                yield owner.destination(label, address)
        elif node := by_host.get(label.lower()):  # by its name on the management network
            if node.host in is_working and (own := [each for _, each in _networks(node)]):
                default = max(own, key=lambda each: each.pkey & 0x7FFF)
                yield _Member(node, default).destination(label)
        elif text not in idle:
            yield Destination(label, (address,))


def _host_of(node: Node) -> str:
    return str(node.host) if node.error else parse_service(str(node.host)).address.lower()
