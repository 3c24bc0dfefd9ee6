"""The neighbour table of a real IPoIB interface, with the kernel's own ARP and discovery."""

import pytest
import trio

from ibacm.kernel import neighbours, netlink, rtnetlink
from libacm.addresses import Address, Gid
from tests.guest.dummy_ib import GID
from tests.guest.inside.peers import link_address, open_peers
from tests.guest.inside.system import PATIENCE, eventually, listeners, shell, without_net_admin

OLD, NEW = Gid("fe80::200:0:0:201"), Gid("fe80::200:0:0:301")
IPS = ["198.51.100.2", "2001:db8:1::2"]


@pytest.fixture
async def peers(carrier):
    async with open_peers() as far_side:
        yield far_side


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
    hardware = link_address(gid).hex(":")
    shell(f"ip neighbour replace {ip} dev {interface} lladdr {hardware} nud {state}")


async def test_the_kernel_is_prompted_to_solicit(host, peers):
    for ip in IPS:
        peers.gids[ip] = OLD
        assert await find(host, ip) == OLD
        assert set(peers.asked_for(ip)) == {"all"}
        del peers.gids[ip]
        assert await find(host, ip, pkey=0x7FFF) == OLD


async def test_it_is_prompted_without_cap_net_admin_too(host, peers):
    with without_net_admin():
        for ip in IPS:
            peers.gids[ip] = OLD
            assert await find(host, ip) == OLD


async def test_a_stale_entry_is_confirmed_first(host, peers):
    for ip in IPS:
        write_entry(ip, OLD, "stale")
        peers.gids[ip] = OLD
        assert await find(host, ip) == OLD
        assert set(peers.asked_for(ip)) == {OLD}


async def test_a_stale_entry_of_a_replaced_adapter_is_not_believed(host, peers):
    for ip in IPS:
        write_entry(ip, OLD, "stale")
        peers.gids[ip] = NEW
    assert await find_all(host, IPS) == dict.fromkeys(IPS, NEW)


async def test_a_failed_entry_is_not_believed(host, peers):
    for ip in IPS:
        write_entry(ip, OLD, "failed")
    assert await find_all(host, IPS) == dict.fromkeys(IPS)
    assert all("all" in peers.asked_for(ip) for ip in IPS)


async def test_only_the_interface_of_that_port_and_partition_counts(ib0, host):
    shell("""
        ip link add link ib0 name ib0.8001 up type ipoib pkey 0x8001
        ip address add 198.51.100.129/24 dev ib0.8001
    """)
    write_entry(IPS[0], OLD, "permanent")
    write_entry(IPS[0], NEW, "permanent", "ib0.8001")
    assert await find(host, IPS[0]) == OLD
    assert await find(host, IPS[0], gid="fec0::200:0:0:101") == OLD
    assert await find(host, IPS[0], pkey=0x0001) == NEW
    assert await find(host, IPS[0], pkey=0x8002) is None
    assert await find(host, IPS[0], gid=NEW) is None


async def test_only_hosts_on_the_link_are_looked_for(ib0, host):
    beyond_a_gateway = ["203.0.113.9", "2001:db8:2::9"]
    no_route, on_ethernet, everyone = "10.0.0.1", "192.0.2.2", "198.51.100.255"
    for ip in [*beyond_a_gateway, no_route, on_ethernet, everyone, "198.51.100.1"]:
        write_entry(ip, OLD, "permanent")
        assert await find(host, ip) is None, ip


async def test_hundreds_share_one_socket_that_listens_only_meanwhile(host, peers, monkeypatch):
    def listening():
        return listeners(netlink.ROUTE, rtnetlink.NEIGHBOUR_GROUP)

    # No lookup may run out while an emulated machine answers the others.
    shell(f"echo {1000 * PATIENCE} >/proc/sys/net/ipv4/neigh/ib0/retrans_time_ms")
    monkeypatch.setattr(neighbours, "GIVE_UP", PATIENCE)
    gids = {f"198.51.100.{n}": Gid(f"fe80::{n:x}") for n in range(2, 202)}
    peers.gids.update(gids)
    assert listening() == 0
    async with trio.open_nursery() as nursery:
        for silent in range(202, 210):
            nursery.start_soon(find, host, f"198.51.100.{silent}")
        await eventually(lambda: peers.asked_for("198.51.100.209"))
        assert listening() == 1
        assert await find_all(host, gids) == gids
        nursery.cancel_scope.cancel()
    assert listening() == 0
