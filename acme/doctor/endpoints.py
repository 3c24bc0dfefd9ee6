"""Checks that need only a daemon's status, and so serve for this node and for a fleet."""

from __future__ import annotations

import re
import time
from collections.abc import Iterator, Sequence
from typing import Union

from ibacm.admin.node_schema import NodeStatus
from ibacm.admin.schema import EndpointStatus, MissingPort, PortStatus, Source, Status
from ibacm.config.options import Options
from ibacm.fabric.interface import FULL_MEMBER, PARTITION_MASK
from ibacm.fabric.links import Link

from ..hosts.nodeset import fold
from ..subcommands import describe_source
from .findings import RESTART, Broken, Finding, note, skipped

AnyStatus = Union[Status, NodeStatus]

START_SM = "start a subnet manager (`systemctl start opensm`, or the switch's); see `sminfo`"
FIND_ADAPTER = "look for it in `lspci`, and for its driver's errors in `dmesg`"
RECHECK_ALL = "if the SM's configuration has changed, run `acme cache recheck` on every node"
FIX_ADDRESS_FILE = "correct the address file (`acme -A` writes a new one) and `acme reload`"

# Long enough for an administrator who has changed the SM's configuration to run the doctor.
_MISMATCH_IS_NEWS_SECONDS = 3600


def option(status: AnyStatus | None, name: str) -> str:
    """The daemon's value, as the file would spell it."""
    lines = [*(status.options if status else ()), Options().line(name)]
    return next(line for line in lines if line.startswith(f"{name} ")).partition(" ")[2]


def version_numbers(version: str) -> list[int]:
    """For comparing versions. The C daemon's has none."""
    return [int(number) for number in re.findall("[0-9]+", version)]


def uses_multicast(status: AnyStatus | None) -> bool:
    return option(status, "addr_prot") != "none"


def partition_of(endpoint: EndpointStatus) -> str:
    return f"partition {endpoint.pkey & PARTITION_MASK:#06x}"


def is_limited(endpoint: EndpointStatus) -> bool:
    return not endpoint.pkey & FULL_MEMBER


def links_of(ports: Sequence[PortStatus], from_sysfs: Sequence[Link]) -> list[Link]:
    """The daemon knows only whether a port is active. sysfs says why one is not."""
    known = {link.port_name: link for link in from_sysfs}
    return [
        Link(port.device, port.port, "ACTIVE", "", port.lid, port.sm_lid)
        if port.active
        else known.get(port.port_name, Link(port.device, port.port, "DOWN"))
        for port in ports
    ]


def describe_link(link: Link) -> str:
    if link.state == "ACTIVE":
        return f"{link.port_name} is active with LID {link.lid}"
    if link.state != "DOWN":
        return f"{link.port_name} has a link, but no subnet manager has activated it"
    return f"{link.port_name} {'is disabled' if _is_disabled(link) else 'has no link'}"


def _is_disabled(link: Link) -> bool:
    return link.physical_state == "Disabled"


def port_fault(links: Sequence[Link]) -> Broken:
    """For ports that should be active, and are not."""
    cause = ", ".join(map(describe_link, links))
    if any(link.state != "DOWN" for link in links):
        return Broken(cause, START_SM, "port not active")
    if all(map(_is_disabled, links)):
        return Broken(cause, "enable it with `ibportstate`", "port down")
    return Broken(cause, "check its cable", "port down")


def used_ports(status: AnyStatus | None) -> set[str]:
    """The names of those that have been active. A daemon before 0.3.0 does not say."""
    return {port.port_name for port in status.ports if port.was_used} if status else set()


def adapter_gone(ports: Sequence[MissingPort]) -> Broken:
    devices = fold(sorted({port.device for port in ports}))
    return Broken(
        f"it lacks the adapter {devices}, which was in use", FIND_ADAPTER, "adapter missing"
    )


def note_declining(status: AnyStatus) -> Finding | None:
    """The options under which the daemon leaves requests to the SA."""
    texts = []
    if status.observing:
        texts.append("it is only observing, so jobs and the kernel ask the SA themselves")
    if option(status, "kernel_requests") == "no":
        texts.append("it has `kernel_requests no`, so the kernel asks the SA for its own paths")
    return note("; ".join(texts)) if texts else None


def check_rights(status: AnyStatus) -> Finding:
    if any(each.qkey_refused for each in status.endpoints):
        raise lacks_net_raw("the daemon")
    for port in status.ports:
        if port.active and port.sa_problem and not port.locked_memory_refused:
            raise Broken(
                f"{port.port_name} has no channel to the SA: {port.sa_problem}",
                "see that the daemon may open /dev/infiniband/*; for umad, `modprobe ib_umad`",
            )
    return Finding("the kernel has refused it nothing")


def lacks_net_raw(who: str) -> Broken:
    return Broken(
        f"{who} lacks CAP_NET_RAW, which ibacm needs to ask peers and to answer them",
        "drain the node, and start the daemon as root with that capability, as the shipped unit"
        " does; in a container, add --cap-add NET_RAW",
    )


def check_addresses(status: AnyStatus) -> Finding:
    """A generated address file also lists ports that are down or Ethernet, which is no fault."""
    active = {port.port_name.lower() for port in status.ports if port.active}
    for line in status.unserved_addresses:
        if line.port_name.lower() in active:
            raise Broken(
                f"{line.address} is in partition {line.pkey or 0:#06x}, which"
                f" {line.port_name} is not a member of",
                "add the port to the SM's partitions.conf, or correct the address file and"
                " `acme reload`",
            )
    idle = ", ".join(f"{each.address} is on {each.port_name}" for each in status.unserved_addresses)
    if not status.endpoints:
        raise Broken(
            f"the daemon has no address on an active port{idle and f' ({idle})'}",
            f"{FIX_ADDRESS_FILE}, or give the IPoIB interface an address",
        )
    if idle:
        return note(f"{addresses_of(status)}; but {idle}, which is not an active InfiniBand port")
    return Finding(addresses_of(status))


def addresses_of(status: AnyStatus) -> str:
    return ", ".join(text for each in status.endpoints for text in each.addresses)


def check_partition(status: AnyStatus) -> Finding:
    limited = dict.fromkeys(partition_of(each) for each in status.endpoints if is_limited(each))
    if limited:
        return note(f"a limited member of {', '.join(limited)}, where it reaches only full members")
    full = dict.fromkeys(map(partition_of, status.endpoints))
    return Finding(f"a full member of {', '.join(full)}")


def check_group(status: AnyStatus) -> Finding:
    if not uses_multicast(status):
        return skipped("addr_prot none needs no group")
    groups = []
    for endpoint in status.endpoints:
        if endpoint.group_problem or not endpoint.group:
            raise Broken(
                f"{endpoint.name}: {endpoint.group_problem or 'it is in no group'}",
                f"choose a min_mtu (now {option(status, 'min_mtu')}) and a min_rate (now"
                f" {option(status, 'min_rate')}) that every link can carry, the same on all nodes,"
                f" and {RESTART}; the SM's log has its reason",
            )
        groups.append(endpoint.group.mgid)
    return Finding(f"joined {', '.join(dict.fromkeys(groups))}")


def is_joining(status: AnyStatus) -> bool:
    return uses_multicast(status) and any(each.joining for each in status.endpoints)


def address_conflict(address: str, owners: str) -> Broken:
    return Broken(
        f"{address} belongs to {owners}, so paths to it change from one to the other",
        "remove it from all but one node's address file or IPoIB interface, and `acme reload`",
        "address conflict",
    )


def check_conflicts(status: AnyStatus) -> Finding:
    for endpoint in status.endpoints:
        for conflict in endpoint.conflicts:
            raise address_conflict(conflict.address, f"this node and to port {conflict.gid}")
    return Finding("no other node has claimed one of its addresses")


def note_mismatch(status: AnyStatus) -> Finding | None:
    """No fault, since the daemon then checks its routes. But the one route that has been corrected
    says nothing about the others, or about other nodes.
    """
    since = time.time() - _MISMATCH_IS_NEWS_SECONDS
    names = [e.name for e in status.endpoints if e.audits and e.audits.last_mismatch > since]
    if not names:
        return None
    return note(
        f"within the last hour, a cached path of {', '.join(names)} has differed from the SA's, so"
        f" the other routes from before then are checked on their next use; {RECHECK_ALL}"
    )


def check_preload(status: AnyStatus) -> Finding:
    """Lookups make up for a missing file or table, so that is only a note."""
    found = list(_sources(status))
    if not found:
        return skipped("no file or table is configured")
    text = "; ".join(f"{name}: {describe_source(source)}" for name, source in found)
    return Finding(text) if all(each.loaded and each.trusted for _, each in found) else note(text)


def check_preload_briefly(status: AnyStatus) -> Finding:
    """Without sizes and ages, which differ between the nodes of a fleet."""
    text = "; ".join(
        f"{name}: {'not trusted until checked' if source.loaded else 'not in'}"
        for name, source in _sources(status)
        if not (source.loaded and source.trusted)
    )
    return note(text) if text else Finding("all are in, and trusted")


def _sources(status: AnyStatus) -> Iterator[tuple[str, Source]]:
    for endpoint in status.endpoints:
        where = f" of {endpoint.name}" if status.endpoints[1:] else ""
        for source in endpoint.sources:
            yield source.kind + where, source
