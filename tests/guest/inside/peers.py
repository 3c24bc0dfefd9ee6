"""Hosts on the far side of `ib0` that run no daemon: they only answer ARP and solicitations."""

import contextlib
import socket
import struct

import trio

from libacm.addresses import Address, Gid
from tests.guest import dummy_ib

ALL, ARP, IPV6 = 0x0003, 0x0806, 0x86DD
ICMPV6, SOLICITATION, ADVERTISEMENT = 58, 135, 136
ARP_PACKET = struct.Struct(">HHBBH20s4s20s4s")
FRAME_HEADER = struct.Struct(">20sH2x")  # IPoIB puts the destination before its own header


def link_address(gid):
    return b"\x80\x00\x00\x48" + Gid(gid).packed


def _advertisement(target, asker, hardware):
    def icmp(checksum):
        solicited_and_override = 0x6000_0000
        header = struct.pack(">BxHI", ADVERTISEMENT, checksum, solicited_and_override)
        return header + target + b"\2\3\0\0" + hardware

    summed = target + asker + struct.pack(">II", len(icmp(0)), ICMPV6) + icmp(0)
    body = icmp(0xFFFF - int.from_bytes(summed, "big") % 0xFFFF)
    return struct.pack(">IHBB", 6 << 28, len(body), ICMPV6, 255) + target + asker + body


class Peers:
    def __init__(self):
        self.gids = {}  # by IP address, as text
        self.asked = []  # each IP address that the kernel asked for, and "all" or a GID

    def hear(self, frame):
        destination, protocol = FRAME_HEADER.unpack_from(frame)
        packet = frame[FRAME_HEADER.size :]
        if protocol == ARP:
            *kinds, _, asker_hardware, asker, _, target = ARP_PACKET.unpack_from(packet)
            if ours := self._answering(socket.inet_ntoa(target), destination):
                reply = ARP_PACKET.pack(*kinds, 2, ours, target, asker_hardware, asker)
                dummy_ib.receive("ib0", ARP, reply)
        elif protocol == IPV6 and (packet[6], packet[40]) == (ICMPV6, SOLICITATION):
            asker, target = packet[8:24], packet[48:64]
            if any(asker) and (ours := self._answering(str(Gid(target)), destination)):
                dummy_ib.receive("ib0", IPV6, _advertisement(target, asker, ours))

    def _answering(self, ip, destination):
        whom = "all" if destination[4] == 0xFF else Gid(destination[4:])
        self.asked.append((ip, whom))
        if ip in self.gids and whom in ("all", self.gids[ip]):
            return link_address(self.gids[ip])
        return None

    def asked_for(self, ip):
        return [whom for asked, whom in self.asked if Address.of(asked) == Address.of(ip)]


@contextlib.asynccontextmanager
async def open_peers():
    peers = Peers()

    async def listen(tap):
        while True:
            frame, (_, _, direction, *_) = await tap.recvfrom(4096)
            if direction == socket.PACKET_OUTGOING:
                peers.hear(frame)

    tap = socket.socket(socket.AF_PACKET, socket.SOCK_RAW)
    tap.setsockopt(socket.SOL_SOCKET, 33, 4 << 20)  # SO_RCVBUFFORCE
    tap.bind(("ib0", ALL))
    with trio.socket.from_stdlib_socket(tap) as waiting:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(listen, waiting)
            yield peers
            nursery.cancel_scope.cancel()
