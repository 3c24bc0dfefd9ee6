"""What an endpoint does with each datagram from a peer."""

from __future__ import annotations

from collections.abc import Callable

import attrs

from libacm.addresses import NO_GID, Address, Gid

from ..cache.state import Origin
from ..endpoint_info import EndpointInfo
from ..fabric.interface import FIRST_MULTICAST_LID, Datagram, Target
from ..mad.acm import PeerRequest, parse_peer_message
from ..mad.sa import McMemberRecord
from .announcer import Announcer
from .client import AddressClient
from .groups import Groups
from .responder import PendingResponse, Responder


@attrs.frozen
class PeerAddress:
    """Where a datagram came from, and the best group that we share with its sender."""

    gid: Gid
    lid: int
    qpn: int
    group: McMemberRecord


@attrs.frozen
class Listener:
    """`on_heard` gets each sender, with the address that it has shown to be its own, if any."""

    _info: EndpointInfo
    _groups: Groups
    _client: AddressClient
    _responder: Responder
    _announcer: Announcer
    _on_heard: Callable[[PeerAddress, Address | None, Origin], None]

    def take(self, datagram: Datagram, own_qpn: int) -> None:
        context, state = self._info.context, self._info.state
        is_echo = (datagram.gid, datagram.qpn) == (state.gid, own_qpn)
        if is_echo and datagram.lid == state.lid and context.options.loopback_prot == "local":
            return  # each of our requests comes back to us, and we know our own addresses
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
        if not isinstance(message, PeerRequest):
            if address := self._client.take_response(message.tid):
                self._take_claim(peer, address, Origin.PEER)
            else:
                context.drop("unsolicited", datagram.lid)
        elif not is_echo or self._client.is_asking(message.tid):
            self._take_claim(peer, message.source, Origin.OVERHEARD)
            if message.destination in self._info.addresses:
                requester = gid, peer.lid, peer.qpn, group.mgid
                self._responder.answer(
                    PendingResponse(message.destination, message.tid, *requester)
                )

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
