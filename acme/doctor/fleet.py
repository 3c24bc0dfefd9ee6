"""`acme doctor -S NODESET`: check every node, compare them, and then check paths between them."""

from __future__ import annotations

import collections
import functools
import socket
from collections.abc import Iterator, Sequence

import attrs
import trio

import libacm
from ibacm.admin.schema import EndpointStatus
from libacm.addresses import Address
from libacm.queries import address_query
from libacm.services import parse_service
from libacm.wire import RECHECK

from ..fleet.output import OPEN_TCP
from ..fleet.polling import ask_each, reason_for
from ..remote import C_VERSION, Node, RemoteDaemon, is_refused
from . import endpoints, pairs
from .endpoints import is_limited, partition_of
from .findings import HERE, RESTART, Broken, Check, Finding, note, run_checks
from .peer import (
    Explainer,
    Timeouts,
    absent_daemon,
    both_limited,
    is_stuck,
    is_unreachable,
    owns,
    stuck_daemon,
    unreachable_host,
)
from .rails import Rails, with_subnets
from .sa import DENIED, probe_sm
from .summary import summarize

_MAX_PROBES = 256  # for daemons whose TCP port is closed; each is a multicast
_JOIN_POLL = 0.25


def timeouts_within(total: float) -> Timeouts:
    """Parts of one time-out. Of 30 s, they outlast a daemon's own tries at its default options."""
    return Timeouts(status=total / 6, sa=total / 4, lookup=total / 3, total=total)


async def examine_fleet(
    hosts: list[str], wanted: pairs.Request, explainer: Explainer
) -> tuple[list[Finding], int]:
    """The findings, and the number of paths that were checked."""
    deadline = trio.current_time() + explainer.timeouts.total
    examine = functools.partial(examine_node, timeouts=explainer.timeouts)
    nodes = await ask_each(hosts, examine)
    fleet = _Fleet(nodes)
    findings = [
        finding.under(str(node.host))
        for node in nodes
        if not is_refused(node.error)
        for finding in await fleet.check(node)
    ]
    broken = {each.here for each in findings if each.is_broken}
    working = [node for node in nodes if not node.error and node.host not in broken]
    working = await with_subnets(working, explainer.timeouts.sa)
    by_host = {node.host: node for node in working}
    nodes = [by_host.get(node.host, node) for node in nodes]
    if not wanted.destinations:
        findings += _limited_members(working)

    async def probe_closed() -> None:
        closed = [node for node in nodes if is_refused(node.error)]
        findings.extend(await _explain_refusals(closed, working, nodes, explainer.timeouts))

    async with trio.open_nursery() as nursery:
        nursery.start_soon(probe_closed)
        found, count = await pairs.check_pairs(working, nodes, wanted, explainer, deadline)
    # A node that is checking its routes after a mismatch has no fault, but is not known to be well.
    in_doubt = {each.here for each in findings if each.check == "audit"}
    remarks = {str(node.host): _remark(node) for node in nodes if node.host not in in_doubt}
    return summarize(remarks, findings + found), count


def _remark(node: Node) -> str:
    if node.status.version == C_VERSION:
        return "(C ibacm, checked as far as its protocol allows)"
    return f"(ibacm {node.status.version}, checked as far as its protocol allows)" * node.is_legacy


async def examine_node(host: str | None, timeouts: Timeouts) -> Node:
    try:
        with RemoteDaemon(host) as daemon:
            node = Node(host, await daemon.status(timeouts.status))
            if node.is_legacy:
                found = [await _locate(daemon, each, timeouts) for each in node.status.endpoints]
                node = Node(host, attrs.evolve(node.status, endpoints=[*filter(None, found)]))
            mute = {port.port_name for port in node.status.ports if port.sa_problem}
            askers = [each for each in node.status.endpoints if each.port_name not in mute]
            answers = await probe_sm(daemon, askers, timeouts.sa)
            with trio.move_on_after(timeouts.status):
                # A daemon that has only just started is still joining its groups.
                while all(answers.values()) and endpoints.is_joining(node.status):
                    await trio.sleep(_JOIN_POLL)
                    node = Node(host, await daemon.status(timeouts.status))
            return attrs.evolve(node, sa_answers=answers)
    except libacm.AcmError as error:
        return Node(host, error=error)


async def _locate(
    daemon: RemoteDaemon, endpoint: EndpointStatus, timeouts: Timeouts
) -> EndpointStatus | None:
    """C and 0.1.0 reveal a port's GID and LID only in the path to an address of its own."""
    if not endpoint.addresses:
        return None
    own = Address.of(endpoint.addresses[0])
    try:
        path = await daemon.resolve(address_query(own, own, 0), timeouts.status)
    except (libacm.BadSource, libacm.ResolveTimeout, *DENIED):
        return None
    return attrs.evolve(endpoint, gid=path.sgid, lid=path.slid)


class _Fleet:
    """The checks of one node that depend on what the others report."""

    def __init__(self, nodes: Sequence[Node]) -> None:
        self._rails = Rails(nodes)
        versions = [node.status.version for node in nodes if not node.error]
        self._newest = max(versions, key=endpoints.version_numbers, default="")
        self._groups: dict[str, collections.Counter[str]] = collections.defaultdict(
            collections.Counter
        )
        # By partition and address, then by GID, as one node may be listed under two names.
        self._owners: dict[tuple[str, str], dict[str, str]] = collections.defaultdict(dict)
        for node in nodes:
            for endpoint in node.status.endpoints:
                partition = partition_of(endpoint)
                if endpoint.group:
                    self._groups[partition][endpoint.group.mgid] += 1
                for address in endpoint.addresses:
                    self._owners[partition, address.lower()][endpoint.gid] = str(node.host)

    async def check(self, node: Node) -> list[Finding]:
        if node.error:
            return [_unreachable(node.error).found_by("daemon")]
        findings = list(self._rails.findings_for(node))
        if any(each.is_broken for each in findings):
            return findings
        status = node.status
        not_for_legacy: dict[str, Check] = {
            "version": lambda: self._check_version(node),
            "mode": lambda: endpoints.note_declining(status),
            "privileges": lambda: endpoints.check_rights(status),
            "source": lambda: Finding(endpoints.check_addresses(status).detail),
            "group": lambda: self._check_group(node),
        }
        checks: dict[str, Check] = {
            **({} if node.is_legacy else not_for_legacy),
            "conflicts": lambda: self._check_conflicts(node),
            "audit": lambda: endpoints.note_mismatch(status),
            "preload": lambda: endpoints.check_preload_briefly(status),
        }
        return findings + await run_checks(checks)

    def _check_version(self, node: Node) -> Finding | None:
        if node.status.version == self._newest:
            return None
        return note(
            f"it runs ibacm {node.status.version}, and other nodes {self._newest}; if that is"
            f" installed there too, {RESTART}"
        )

    def _check_group(self, node: Node) -> Finding:
        finding = endpoints.check_group(node.status)
        for endpoint in node.status.endpoints:
            if endpoint.group:
                ((usual, _),) = self._groups[partition_of(endpoint)].most_common(1)
                if endpoint.group.mgid != usual:
                    raise Broken(
                        f"it is in group {endpoint.group.mgid}, but the others are in {usual}",
                        f"give all nodes the same min_mtu and min_rate, and {RESTART}",
                    )
        return finding

    def _check_conflicts(self, node: Node) -> Finding:
        for endpoint in node.status.endpoints:
            for address in map(str.lower, endpoint.addresses):
                if len(set(self._owners[partition_of(endpoint), address].values())) > 1:
                    raise endpoints.address_conflict(address, f"each of {HERE}")
        return endpoints.check_conflicts(node.status)


def _unreachable(error: libacm.AcmError) -> Broken:
    if is_stuck(error):
        return stuck_daemon("its ibacm")
    if isinstance(error.__cause__, socket.gaierror):
        return Broken(reason_for(error), "check the spelling", "unknown host")
    if is_unreachable(error):
        return unreachable_host(reason_for(error), error)
    return Broken(reason_for(error), "check the host and the port, and run `acme doctor` there")


def _limited_members(nodes: Sequence[Node]) -> Iterator[Finding]:
    """Several limited members are a fault, unless they can talk in another partition."""
    limited: dict[str, dict[str, Node]] = collections.defaultdict(dict)
    for node in nodes:
        for endpoint in filter(is_limited, node.status.endpoints):
            limited[partition_of(endpoint)][node.status.endpoints[0].gid] = node
    for partition, by_gid in limited.items():
        if len(members := list(by_gid.values())) < 2:
            continue
        fault = both_limited(f"{HERE} are all" if members[2:] else f"{HERE} are both", partition)
        finding = fault.found_by("partition")
        full = [
            {partition_of(each) for each in node.status.endpoints if not is_limited(each)}
            for node in members
        ]
        if set.intersection(*full):
            finding = note(finding.detail, "partition")
        for node in members:
            yield finding.under(str(node.host))


async def _explain_refusals(
    closed: Sequence[Node], working: Sequence[Node], nodes: Sequence[Node], timeouts: Timeouts
) -> list[Finding]:
    """Is the daemon absent, or only its TCP port off? Another node asks for its name to see."""

    def name_of(node: Node) -> Address:
        return Address.name(parse_service(str(node.host)).address.partition(".")[0][:64])

    # If a node does not answer to its own host name, its peers may not either.
    askers = [
        node
        for node in (working if closed else ())
        if not node.is_legacy and endpoints.uses_multicast(node.status)
        if any(owns(each, name_of(node)) and not is_limited(each) for each in node.status.endpoints)
    ]

    async def probe(index: int) -> Broken:
        if askers and index < _MAX_PROBES:
            asker = askers[index % len(askers)]
            query = address_query(name_of(closed[index]), name_of(asker), RECHECK)
            try:
                with RemoteDaemon(asker.host) as daemon:
                    await daemon.resolve(query, timeouts.lookup)
                cause = "its ibacm answers on the fabric, but not on TCP, so it was not checked"
                return Broken(cause, OPEN_TCP, "TCP off")
            except (libacm.ResolveTimeout, libacm.ServiceTimeout):
                return absent_daemon("no ibacm answers on its TCP port, or on the fabric")
            except libacm.AcmError:
                pass
        if any(not node.error for node in nodes):
            return absent_daemon("nothing listens on ibacm's TCP port, unlike on other nodes")
        cause = "ibacm is not running, or its TCP port is off, as it is by default"
        return Broken(cause, f"to open it, {OPEN_TCP}", "connection refused")

    faults = await ask_each(range(len(closed)), probe)
    return [each.found_by("daemon").under(str(node.host)) for node, each in zip(closed, faults)]
