"""What an endpoint does with each datagram from a peer."""

from __future__ import annotations

import math
from collections.abc import Callable

import attrs
import trio

from libacm.addresses import NO_GID, Address, Gid

from ..cache.bounded import BoundedDict
from ..cache.state import Origin
from ..endpoint_info import EndpointInfo
from ..fabric.interface import FIRST_MULTICAST_LID, Datagram, Target
from ..mad.acm import PeerRequest, parse_peer_message
from ..mad.sa import McMemberRecord
from .announcer import Announcer
from .client import AddressClient
from .groups import Groups
from .responder import PendingResponse, Responder

_BURST_SECONDS = 0.2  # a port's announcements come within this time of each other
_MOST_UNPAIRED = 1024  # a full receive queue; beyond that, a request is only handled twice


@attrs.frozen
class PeerAddress:
    """Where a datagram came from, and the best group that we share with its sender."""

    gid: Gid
    lid: int
    qpn: int
    group: McMemberRecord


@attrs.define(eq=False)
class Listener:
    """`on_heard` gets each sender, with the address that it has shown to be its own, if any.

    `has_entry` tells whether the endpoint has cached an address, or is looking for it.
    """

    _info: EndpointInfo
    _groups: Groups
    _client: AddressClient
    _responder: Responder
    _announcer: Announcer
    _on_heard: Callable[[PeerAddress, Address | None, Origin], None]
    _has_entry: Callable[[bytes], bool]
    # Those of the node's other ports on this subnet, which get the group's requests from us.
    others: list[Listener] = attrs.Factory(list)
    _passed_on: dict[Gid, int] = attrs.Factory(dict)  # the LIDs that they have just been told
    _passed_on_until: float = -math.inf
    # The datagrams that only one of the two receiving ports has had so far, and which port.
    _unpaired: BoundedDict[Datagram, Listener] = attrs.Factory(lambda: BoundedDict(_MOST_UNPAIRED))

    def take(self, datagram: Datagram, handler: Listener) -> None:
        """`handler` takes the requests for all ports on this subnet, and may be this one."""
        context, state = self._info.context, self._info.state
        if handler.others:
            if handler._unpaired.pop(datagram) not in (None, self):
                return
            handler._unpaired.put(datagram, self)
        elif self._is_echo(datagram) and self._ignores_echo(datagram.lid):
            return
        try:
            message = parse_peer_message(datagram.payload)
            gid = _sender_gid(datagram)
        except ValueError as error:
            return context.drop("malformed", datagram.lid, error)
        group = self._groups.best_shared(message.groups)
        if group is None:
            return context.drop("no shared group", datagram.lid)
        if gid == state.gid and not state.owns_lid(datagram.lid):
            return context.drop("unsolicited", datagram.lid, "with our own GID")
        peer = PeerAddress(gid, datagram.lid, datagram.qpn, group)
        if isinstance(message, PeerRequest):
            handler._take_request(peer, message)
            if handler.others:
                handler._pass_on(peer, message)
        elif address := self._client.take_response(message.tid):
            self._take_claim(peer, address, Origin.PEER)
        else:
            context.drop("unsolicited", datagram.lid)

    def _is_echo(self, sender: Datagram | PeerAddress) -> bool:
        channel = self._info.sender.channel
        return bool(channel and (sender.gid, sender.qpn) == (self._info.state.gid, channel.qpn))

    def _ignores_echo(self, lid: int) -> bool:
        """Each of our requests comes back to us, which matters only with no local loopback."""
        return lid == self._info.state.lid and self._info.context.options.loopback_prot == "local"

    def _take_request(self, peer: PeerAddress, request: PeerRequest) -> None:
        is_echo = self._is_echo(peer)
        if is_echo and (self._ignores_echo(peer.lid) or not self._client.is_asking(request.tid)):
            return
        self._take_claim(peer, request.source, Origin.OVERHEARD)
        if request.destination in self._info.addresses:
            requester = peer.gid, peer.lid, peer.qpn, peer.group.mgid
            self._responder.answer(PendingResponse(request.destination, request.tid, *requester))

    def _pass_on(self, peer: PeerAddress, request: PeerRequest) -> None:
        """The others learn of the sender's LID. They get its address only if it concerns them."""
        if trio.current_time() >= self._passed_on_until:
            self._passed_on, self._passed_on_until = {}, trio.current_time() + _BURST_SECONDS
        is_news = self._passed_on.get(peer.gid) != peer.lid
        self._passed_on[peer.gid] = peer.lid
        source, key = request.source, request.source.key
        destination = None if request.destination == source else request.destination
        for other in self.others:
            info = other._info
            is_for_it = source in info.addresses or destination in info.addresses
            if info.sender.channel and (is_for_it or other._has_entry(key)):
                other._take_request(peer, request)
            elif is_news:
                other._on_heard(peer, None, Origin.OVERHEARD)

    def _take_claim(self, peer: PeerAddress, address: Address, origin: Origin) -> None:
        """No peer can take over one of our addresses, or name another port's LID or GID."""
        info = self._info
        is_ours = address in info.addresses and peer.gid != info.state.gid
        if is_ours and peer.gid.packed[8:] not in info.context.first_lids:  # not our other port
            rival = Target(peer.lid, peer.qpn, peer.group.sl, peer.group.rate, gid=peer.gid)
            self._announcer.note_conflict(address, rival)
        self._on_heard(peer, None if is_ours or address.is_port_address else address, origin)


def _sender_gid(datagram: Datagram) -> Gid:
    gid = datagram.gid
    if gid is None or gid == NO_GID or gid.packed[0] == 0xFF:
        raise ValueError("without the sender's GID")
    if not 0 < datagram.lid < FIRST_MULTICAST_LID:
        raise ValueError("without the sender's LID")
    return gid
