"""The neighbour table of a real IPoIB interface, with the kernel's own ARP and discovery."""

import ipaddress
import select
import socket
import struct

import pytest
import trio

from ibacm.kernel import neighbours, netlink, rtnetlink
from libacm.addresses import Address, Gid
from tests.guest.inside.scenarios import wait_for_ipoib
from tests.guest.inside.system import eventually, listeners, shell, without_net_admin
from tests.guest_fabric import PATIENCE, node1, node2, node3

GID, OLD, NEW = (Gid(node.gid()) for node in (node1, node2, node3))
IPS = ["10.0.0.20", "2001:db8:1::20"]
SCRATCH_IPS = ["10.0.0.99", "2001:db8:1::99"]
ALL, ARP, IPV6, ICMPV6, SOLICITATION = 0x0003, 0x0806, 0x86DD, 58, 135
FRAME_HEADER = struct.Struct(">4x16sH2x")  # IPoIB puts the destination before its own header


class Peers:
    """Gives the other nodes addresses, and watches whom node1 asks for them."""

    def __init__(self, tap):
        self._tap, self._asked = tap, []

    def give(self, node, ips):
        lines = (f"address add {ip}{'/64 nodad' if ':' in ip else '/16'} dev ib0" for ip in ips)
        node.shell("ip -batch - <<END\n" + "\n".join(lines) + "\nEND")

    def take_back(self):
        for node in node2, node3:
            node.shell(f"""
                ip address flush dev ib0 scope global
                ip address add {node.ip()}/16 dev ib0
            """)

    def asked_for(self, ip):
        """Each question's destination: a GID, or "all"."""
        while select.select([self._tap], [], [], 0)[0]:
            frame, (_, _, direction, *_) = self._tap.recvfrom(4096)
            if direction == socket.PACKET_OUTGOING:
                self._note(*FRAME_HEADER.unpack_from(frame), frame[FRAME_HEADER.size :])
        return {whom for asked, whom in self._asked if asked == ipaddress.ip_address(ip).packed}

    def _note(self, destination, protocol, packet):
        whom = "all" if destination[0] == 0xFF else Gid(destination)
        if protocol == ARP and packet[7] == 1:
            self._asked.append((packet[52:56], whom))
        elif protocol == IPV6 and (packet[6], packet[40]) == (ICMPV6, SOLICITATION):
            self._asked.append((packet[48:64], whom))


@pytest.fixture
def peers(ib0):
    with socket.socket(socket.AF_PACKET, socket.SOCK_RAW) as tap:
        tap.bind(("ib0", ALL))
        others = Peers(tap)
        # After a port has gone, the SM may route a new multicast group only at its next sweep.
        others.give(node2, SCRATCH_IPS)
        for ip in SCRATCH_IPS:
            wait_for_ipoib(ip)
        yield others
        others.take_back()


async def find(host, ip, pkey=0xFFFF, gid=GID):
    return await host.find_neighbour(Address.of(ip), Gid(gid), pkey)


async def find_all(host, ips):
    found = {}

    async def one(ip):
        found[ip] = await find(host, ip)

    async with trio.open_nursery() as nursery:
        for ip in ips:
            nursery.start_soon(one, ip)
    return found


def write_entry(ip, gid, state, interface="ib0"):
    owner = node2 if gid == OLD else node3
    hardware = owner.path("/sys/class/net/ib0/address").read_text().strip()
    shell(f"ip neighbour replace {ip} dev {interface} lladdr {hardware} nud {state}")


async def test_the_kernel_is_prompted_to_solicit(host, peers):
    peers.give(node2, IPS)
    for ip in IPS:
        assert await find(host, ip) == OLD
        assert peers.asked_for(ip) == {"all"}
    peers.take_back()
    for ip in IPS:
        assert await find(host, ip, pkey=0x7FFF) == OLD


async def test_it_is_prompted_without_cap_net_admin_too(host, peers):
    peers.give(node2, IPS)
    with without_net_admin():
        for ip in IPS:
            assert await find(host, ip) == OLD


async def test_a_stale_entry_is_confirmed_first(host, peers):
    peers.give(node2, IPS)
    for ip in IPS:
        write_entry(ip, OLD, "stale")
        assert await find(host, ip) == OLD
        assert peers.asked_for(ip) == {OLD}


async def test_a_stale_entry_of_a_replaced_adapter_is_not_believed(host, peers):
    for ip in IPS:
        write_entry(ip, OLD, "stale")
    peers.give(node3, IPS)
    assert await find_all(host, IPS) == dict.fromkeys(IPS, NEW)


async def test_a_failed_entry_is_not_believed(host, peers):
    for ip in IPS:
        write_entry(ip, OLD, "failed")
    assert await find_all(host, IPS) == dict.fromkeys(IPS)
    assert all("all" in peers.asked_for(ip) for ip in IPS)


async def test_only_the_interface_of_that_port_and_partition_counts(ib0, host):
    shell("""
        ip link add link ib0 name ib0.8001 up type ipoib pkey 0x8001
        ip address add 10.0.0.129/16 dev ib0.8001
    """)
    write_entry(IPS[0], OLD, "permanent")
    write_entry(IPS[0], NEW, "permanent", "ib0.8001")
    assert await find(host, IPS[0]) == OLD
    assert await find(host, IPS[0], gid="fec0::200:0:0:1001") == OLD
    assert await find(host, IPS[0], pkey=0x0001) == NEW
    assert await find(host, IPS[0], pkey=0x8002) is None
    assert await find(host, IPS[0], gid=NEW) is None


async def test_only_hosts_on_the_link_are_looked_for(ib0, host):
    beyond_a_gateway = ["203.0.113.9", "2001:db8:2::9"]
    no_route, on_ethernet, everyone = "198.51.100.1", "192.0.2.2", "10.0.255.255"
    for ip in [*beyond_a_gateway, no_route, on_ethernet, everyone, node1.ip()]:
        write_entry(ip, OLD, "permanent")
        assert await find(host, ip) is None, ip


async def test_hundreds_share_one_socket_that_listens_only_meanwhile(host, peers, monkeypatch):
    def listening():
        return listeners(netlink.ROUTE, rtnetlink.NEIGHBOUR_GROUP)

    # No lookup may run out while an emulated machine answers the others.
    shell(f"echo {1000 * PATIENCE} >/proc/sys/net/ipv4/neigh/ib0/retrans_time_ms")
    monkeypatch.setattr(neighbours, "GIVE_UP", PATIENCE)
    ips = [f"10.0.1.{n}" for n in range(200)]
    peers.give(node2, ips[::2])
    peers.give(node3, ips[1::2])
    gids = dict.fromkeys(ips[::2], OLD) | dict.fromkeys(ips[1::2], NEW)
    assert listening() == 0
    async with trio.open_nursery() as nursery:
        for silent in range(202, 210):
            nursery.start_soon(find, host, f"10.0.1.{silent}")
        await eventually(lambda: peers.asked_for("10.0.1.209"))
        assert listening() == 1
        assert await find_all(host, gids) == gids
        nursery.cancel_scope.cancel()
    assert listening() == 0
