"""Why a destination cannot be reached. Its daemon's TCP port and the SA tell the causes apart."""

from __future__ import annotations

import contextlib
import errno
import itertools
import math
import re
import socket
from collections.abc import Callable, Mapping, Sequence

import attrs
import trio

import libacm
from ibacm.admin.schema import EndpointStatus
from libacm.addresses import Address, AddressType, Gid

from ..fleet.polling import reason_for
from ..remote import Node, RemoteDaemon, is_refused, read_node
from . import endpoints
from .endpoints import is_limited, partition_of
from .findings import HERE, PEER, RESTART, Broken
from .sa import ask_sa

# The host that each port belongs to, by its node description. Empty if the SA cannot be asked.
ListAdapters = Callable[[], Mapping[Gid, str]]

_IPOIB_AFFIX = re.compile(r"^ib\d*-|[-.](?:ib|ipoib|opa)\d*(?=\.|$)")
_IN_EVERY_PORT = 0xFFFF  # a full member of the default partition reaches every port
_MAX_RAILS = 16
_MAKE_FULL = "make one end a full member in the SM's partitions.conf"


@attrs.frozen
class Timeouts:
    status: float
    sa: float
    lookup: float
    total: float = math.inf


@attrs.frozen(eq=False)
class Destination:
    label: str
    addresses: tuple[Address, ...]  # of one endpoint; the first is asked for
    peer: Node | None = None
    endpoint: EndpointStatus | None = None  # the peer's
    gid: str | None = None


class OnOtherSubnet(Exception):
    """The SA has no path to the destination from the endpoint that asked, but has from this one."""

    def __init__(self, endpoint: EndpointStatus) -> None:
        self.endpoint = endpoint


def same_port(gid: str, other: str) -> bool:
    """Files spell a GID with the link-local prefix, and the SA with the subnet's."""
    return Gid(gid).packed[8:] == Gid(other).packed[8:]


def owns(endpoint: EndpointStatus, address: Address) -> bool:
    if address.type is AddressType.GID:
        return same_port(endpoint.gid, str(address))
    if address.type is AddressType.LID:
        return endpoint.lid == int(str(address))
    return str(address).lower() in map(str.lower, endpoint.addresses)


def same_host(name: str, other: str) -> bool:
    return name.lower().partition(".")[0] == other.lower().partition(".")[0]


def both_limited(ends: str, partition: str) -> Broken:
    return Broken(
        f"{ends} limited members of {partition}, which cannot reach each other",
        _MAKE_FULL,
        "limited members",
    )


def check_compatible(ours: EndpointStatus, theirs: EndpointStatus) -> None:
    """Raises `Broken` if the two endpoints cannot talk."""
    if partition_of(ours) != partition_of(theirs):
        raise Broken(
            f"{HERE} asks in {partition_of(ours)}, but {PEER} is in {partition_of(theirs)}",
            "use addresses in one partition, or correct the SM's partitions.conf",
            "partition",
        )
    if is_limited(ours) and is_limited(theirs) and not same_port(ours.gid, theirs.gid):
        raise both_limited(f"{HERE} and {PEER} are both", partition_of(ours))


def stuck_daemon(who: str, *, blames_peer: bool = False) -> Broken:
    return Broken(
        f"{who} accepts connections but does not answer, so it is stopped or stuck",
        "there, `kill -CONT` it if `ps -C ibacm -o pid,stat` shows T; otherwise run `acme doctor`",
        "daemon stuck",
        blames_peer=blames_peer,
    )


def absent_daemon(cause: str, *, blames_peer: bool = False) -> Broken:
    fix = "run `systemctl start ibacm` there"
    return Broken(cause, fix, "daemon absent", blames_peer=blames_peer)


def is_stuck(error: libacm.AcmError | None) -> bool:
    return isinstance(error, libacm.ServiceTimeout) and not error.service


def is_unreachable(error: libacm.AcmError | None) -> bool:
    """Whether no TCP connection was made, and none was refused."""
    cause = error.__cause__ if error else None
    return isinstance(cause, OSError) and not is_refused(error)


def unreachable_host(cause: str, error: libacm.AcmError, *, blames_peer: bool = False) -> Broken:
    fix = "check that the node is up, and that no firewall is in the way"
    if error.errno == errno.ETIMEDOUT:  # the C daemon's backlog holds one connection
        fix += "; a C ibacm that is stopped or stuck looks the same"
    return Broken(cause, fix, "unreachable", blames_peer=blames_peer)


def no_endpoint(node: Node, who: str, *, blames_peer: bool = False) -> Broken:
    """For a daemon that does not say why."""
    return Broken(
        f"{who} ({node.status.version}) has no working endpoint, so its port is down or has no"
        " address",
        "check its cable, and `ibstat` there",
        "port down",
        blames_peer=blames_peer,
    )


@attrs.frozen
class Explainer:
    timeouts: Timeouts
    may_dial: bool  # not for a simulation, whose names are made up
    tcp_is_on: bool  # on the nodes that ask, and so presumably on their peers
    list_adapters: ListAdapters = dict

    async def explain(
        self,
        daemon: RemoteDaemon,
        endpoint: EndpointStatus,
        destination: Destination,
        gid: str | None,
        *,
        is_silent: bool,
        other_subnets: Sequence[EndpointStatus],
    ) -> Broken:
        """`is_silent`: no peer has answered for the address. Otherwise the SA has denied a path.

        Raises `OnOtherSubnet` if one of the endpoints `other_subnets` has a path.
        """
        address = destination.addresses[0]
        host = await self._host_name(address)
        peer = destination.peer
        if peer is None and host:
            peer = await read_node(host, self.timeouts.status)
        if peer and not peer.error:
            try:
                gid = _check_peer(endpoint, peer, address, is_silent) or gid
            except Broken as broken:
                return broken
        if peer and isinstance(peer.error and peer.error.__cause__, socket.gaierror):
            peer = None  # it is no host's name

        # The SA's list of adapters is large, so it is fetched only where it tells something.
        adapters: Mapping[Gid, str] = {}
        if (host and not gid) or endpoint.pkey != _IN_EVERY_PORT:
            adapters = await trio.to_thread.run_sync(self.list_adapters)
        named = [port for port, name in adapters.items() if host and same_host(name, host)]
        ports = [gid] if gid else named[:_MAX_RAILS]
        for port in ports if is_silent else ():
            if await ask_sa(daemon, endpoint, port, self.timeouts.sa):
                return self._no_daemon(peer, is_on_fabric=True)
        for other, port in itertools.product(other_subnets, ports):
            if await ask_sa(daemon, other, port, self.timeouts.sa):
                raise OnOtherSubnet(other)
        # That no adapter has the host's name means something only if this one has a host's name.
        is_missing = peer and any(same_port(endpoint.gid, each) for each in adapters)
        if ports or is_missing or not is_silent:
            is_listed = any(same_port(port, each) for port in ports for each in adapters)
            return _no_path(endpoint, is_listed, has_list=bool(adapters))
        return self._no_daemon(peer, is_on_fabric=False)

    async def _host_name(self, address: Address) -> str:
        """The name on the management network, as `node7` for `node7-ib`. Empty if unknown."""
        name = str(address) if address.type is AddressType.NAME else ""
        if not self.may_dial:
            return ""
        if address.is_ip:
            with contextlib.suppress(OSError), trio.move_on_after(self.timeouts.status):
                name, _ = await trio.socket.getnameinfo((str(address), 0), socket.NI_NAMEREQD)
        return _IPOIB_AFFIX.sub("", name) if re.fullmatch(r"[\w.-]+", name) else ""

    def _no_daemon(self, peer: Node | None, *, is_on_fabric: bool) -> Broken:
        known = (
            f"the port of {PEER} is on the fabric" if is_on_fabric else f"nobody answers for {PEER}"
        )
        error = peer.error if peer else None
        if is_stuck(error):
            return stuck_daemon(f"{known}, and the ibacm there", blames_peer=True)
        if is_refused(error) and self.tcp_is_on:
            return absent_daemon(f"{known}, and no ibacm runs there", blames_peer=True)
        if error and is_unreachable(error) and self.tcp_is_on:
            cause = f"{known}, and its host cannot be reached over TCP: {reason_for(error)}"
            return unreachable_host(cause, error, blames_peer=True)
        if peer and not error:
            return Broken(
                f"{known}, and its ibacm answers on TCP, but multicast does not pass between them",
                "give both the same min_mtu and min_rate, " * peer.is_legacy
                + "look for multicast errors in the SM's log, or allow more time with --timeout",
                "multicast",
            )
        if peer:
            return Broken(
                f"{known}{', but nobody answers for it' * is_on_fabric}: its ibacm is absent or"
                " stuck, or lacks this address",
                "run `acme doctor` there; with the TCP port open on both, this one tells which",
                "no answer",
                blames_peer=True,
            )
        return Broken(
            known + ", but nobody answers for it" * is_on_fabric,
            "check the spelling, and run `acme doctor` on that node: its ibacm needs this address,"
            " our partition, and our min_mtu and min_rate",
            "no answer",
            blames_peer=True,
        )


def _check_peer(ours: EndpointStatus, peer: Node, address: Address, is_silent: bool) -> str | None:
    """The GID of the peer's port, if its daemon reports that. Raises `Broken`."""
    status = peer.status
    candidates = [each for each in status.endpoints if owns(each, address)]
    if not candidates:
        links = endpoints.links_of(status.ports, status.links)
        needed = {
            line.port_name
            for line in status.unserved_addresses
            if line.address.lower() == str(address).lower()
        }
        down = [link for link in links if link.state != "ACTIVE"]
        if down := [link for link in down if link.port_name in needed or down == links]:
            fault = endpoints.port_fault(down).finding
            cause = f"the port of {PEER} is not on the fabric: {fault.detail}"
            raise Broken(cause, fault.fix or "", fault.title, blames_peer=True)
        if not status.endpoints:
            raise no_endpoint(peer, f"the ibacm of {PEER}", blames_peer=True)
        if is_silent and not status.truncated:
            raise Broken(
                f"the ibacm on {peer.host} has {endpoints.addresses_of(status)}, but not {address}",
                "add it to that node's address file or IPoIB interface, and `acme reload` there",
                "address",
                blames_peer=True,
            )
        return None
    theirs = max(candidates, key=lambda each: partition_of(each) == partition_of(ours))
    check_compatible(ours, theirs)
    if is_silent and not peer.is_legacy:
        _check_group(ours, peer, theirs)
    return theirs.gid if theirs.lid else None


def _check_group(ours: EndpointStatus, peer: Node, theirs: EndpointStatus) -> None:
    if not endpoints.uses_multicast(peer.status):
        raise Broken(
            f"the ibacm of {PEER} has addr_prot none, so it answers no address request",
            f"give {HERE} a hosts file (`acme hosts` prints one), or set addr_prot acm there",
            "group",
        )
    if theirs.group_problem:
        cause = f"the ibacm of {PEER} is in no multicast group: {theirs.group_problem}"
        raise Broken(cause, "run `acme doctor` there", "group", blames_peer=True)
    if ours.group and theirs.group and ours.group.mgid != theirs.group.mgid:
        raise Broken(
            f"{HERE} is in group {ours.group.mgid}, but {PEER} in {theirs.group.mgid}",
            f"give both the same min_mtu and min_rate, and {RESTART}",
            "group",
        )


def _no_path(ours: EndpointStatus, is_listed: bool, has_list: bool) -> Broken:
    """The SA lists only the ports that the asking port may talk to, in some partition."""
    partition = partition_of(ours)
    if is_listed and ours.pkey != _IN_EVERY_PORT:
        needs = "a full member" if is_limited(ours) else "a member"
        return Broken(
            f"the port of {PEER} is on the fabric, but is not {needs} of {partition}"
            + f", of which {HERE} is a limited member" * is_limited(ours),
            "correct the SM's partitions.conf",
            "partition",
        )
    if is_limited(ours):
        return Broken(
            f"{HERE} is a limited member of {partition}, and the SA shows it no path to {PEER}:"
            " both are limited members, unless that port is not on the fabric",
            _MAKE_FULL,
            "limited members",
        )
    is_in_all = has_list or ours.pkey == _IN_EVERY_PORT
    return Broken(
        f"the port of {PEER} is not on the fabric" + f", or not in {partition}" * (not is_in_all),
        "check its cable, and that the node is up",
        "port down",
        blames_peer=True,
    )
