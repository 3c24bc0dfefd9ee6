"""The copy of a real neighbour table, kept current by the kernel's events."""

import select

import pytest

from ibacm.kernel import neighbour_table
from libacm.addresses import Address, Gid
from tests.guest.inside.system import shell
from tests.guest_fabric import fabric, node1, node2, node3

IPS = ["10.0.0.20", "2001:db8:1::20"]


def write_entries(ips, owner, state="stale", interface="ib0"):
    hardware = owner.path("/sys/class/net/ib0/address").read_text().strip()
    lines = (f"neighbour replace {ip} dev {interface} lladdr {hardware} nud {state}" for ip in ips)
    shell("ip -batch - <<END\n" + "\n".join(lines) + "\nEND")


def changes(host, ips=IPS, rail=0):
    """Those of `ips` that have changed, each with its GID on that rail."""
    changed = host.take_network_change().neighbours
    known = host.known_neighbours(Gid(node1.gid(rail)), 0xFFFF)
    return {ip: known.get(Address.of(ip)) for ip in ips if Address.of(ip) in changed}


async def test_entries_that_move_fail_and_go_are_followed(ib0, host):
    write_entries(IPS, node2, "reachable")
    host.follow_neighbours()
    assert changes(host) == dict.fromkeys(IPS, node2.gid())
    write_entries(IPS, node2)
    assert changes(host) == {}
    write_entries(IPS, node3)
    assert changes(host) == dict.fromkeys(IPS, node3.gid())
    write_entries(IPS[:1], node3, "failed")
    shell(f"ip neighbour del {IPS[1]} dev ib0")
    assert changes(host) == dict.fromkeys(IPS)


async def test_only_ipoib_entries_wake_it_and_only_once_it_follows(dummy1, ib0, host):
    def is_woken():
        return bool(select.select(host.network_descriptors[1:], [], [], 0)[0])

    write_entries(IPS, node2)
    assert not is_woken()
    host.follow_neighbours()
    shell("ip neighbour replace 192.0.2.77 dev dummy1 lladdr 02:00:00:00:00:07")
    assert not is_woken()
    write_entries(IPS, node3)
    assert is_woken()


async def test_nothing_is_missed_in_an_overrun(ib0, host, monkeypatch):
    monkeypatch.setattr(neighbour_table, "_BUFFER", 0)  # the kernel's least holds a few events
    ips = [f"10.0.1.{number}" for number in range(1, 51)]
    write_entries(ips, node2)
    host.follow_neighbours()
    host.take_network_change()
    write_entries(ips, node3)
    assert changes(host, ips) == dict.fromkeys(ips, node3.gid())


@pytest.fixture
def bond():
    """node1's rails 2 and 4, which are on the first subnet too, as bond1."""
    for rail in 2, 4:
        fabric("add", node1, rail)
    shell("""
        ip link add bond1 type bond mode active-backup
        for member in ib2 ib4; do
            ip address flush dev $member
            ip link set $member down
            ip link set $member master bond1
        done
        ip link set bond1 up
        ip address add 10.5.0.1/24 dev bond1
    """)
    yield
    shell("ip link delete bond1")
    for rail in 2, 4:
        fabric("remove", node1, rail)


async def test_a_port_loses_the_entries_of_a_bond_that_fails_over(bond, host):
    ips = ["10.5.0.2"]
    shell("ip link set bond1 type bond active_slave ib2")
    write_entries(ips, node2, interface="bond1")
    host.follow_neighbours()
    assert changes(host, ips, rail=2) == {ips[0]: node2.gid()}
    shell("ip link set bond1 type bond active_slave ib4")
    assert changes(host, ips, rail=2) == {ips[0]: None}
    write_entries(ips, node3, interface="bond1")
    assert changes(host, ips, rail=4) == {ips[0]: node3.gid()}
