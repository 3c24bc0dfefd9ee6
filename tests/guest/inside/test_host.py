"""Addresses, routes and change events from a real kernel."""

import os
import resource
import subprocess
from pathlib import Path

import trio
import trio.testing
from pyverbs.device import Context

from ibacm.fabric.verbs import VerbsFabric
from ibacm.kernel import netlink
from ibacm.kernel.host import open_linux_host
from libacm.addresses import Address
from tests.guest.inside.system import PATIENCE, shell
from tests.guest_fabric import node1

GID = node1.gid()
AT_START = {(ip, GID, 0xFFFF) for ip in ("10.0.0.1", "2001:db8:1::1", GID)}


def addresses(host):
    return {(str(each.address), each.gid, each.pkey) for each in host.interface_addresses()}


async def has_news(wait):
    """Whether anything is pending. The kernel has queued its events by the time a command ends."""
    returns = 0
    while True:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(wait)
            await trio.testing.wait_all_tasks_blocked(0.01)
            still_waiting = bool(nursery.child_tasks)
            nursery.cancel_scope.cancel()
        if still_waiting:
            return returns > 0
        returns += 1


async def test_ipoib_addresses_are_found_with_their_port_and_partition(ib0, host):
    assert addresses(host) == AT_START
    shell("""
        ip link add link ib0 name ib0.8001 up type ipoib pkey 0x8001
        ip address add 10.1.0.1 peer 10.1.0.2 dev ib0.8001 label ib0.8001:a
        echo 0x8002 >/sys/class/net/ib0/create_child
        ip address add 2001:db8:3::1/64 dev ib0.8002 nodad
        ip address add fe80::1/64 dev ib0 nodad
        ip address add 2001:db8:3::7/64 dev ib0.8002
    """)
    # The last stays tentative without carrier, and fe80::1 could be anybody's.
    assert addresses(host) == AT_START | {
        ("10.1.0.1", GID, 0x8001),
        ("2001:db8:3::1", GID, 0x8002),
    }


async def test_a_bond_has_the_port_of_its_active_member(ib0, host):
    shell("""
        ip link add bond1 type bond mode active-backup
        ip link set ib0 down
        ip link set ib0 master bond1
        ip address add 10.5.0.1/24 dev bond1
    """)
    found = addresses(host)
    shell("ip link delete bond1")
    assert ("10.5.0.1", GID, 0xFFFF) in found


async def test_the_source_is_the_routing_tables_even_without_descriptors(ib0, host):
    wanted = {
        "10.0.0.9": "10.0.0.1",
        "192.0.2.9": "192.0.2.1",
        "2001:db8:2::9": "2001:db8:1::1",
        "198.51.100.9": "None",
        "node1": "None",
    }

    def sources():
        return {ip: str(host.source_for(Address.of(ip))) for ip in wanted}

    assert sources() == wanted
    assert addresses(host) == AT_START
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (0, limits[1]))
    try:
        starved = sources(), addresses(host)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert starved == (wanted, AT_START)


async def test_each_kind_of_network_change_is_noticed(dummy1, host):
    for command in [
        "ip address add 10.2.0.1/32 dev dummy1",
        "ip address add 2001:db8:9::1/128 dev dummy1 nodad",
        "ip route add 10.3.0.0/16 dev dummy1",
        "ip route add 2001:db8:a::/64 dev dummy1",
        "ip rule add to 10.4.0.0/16 table 7",
        "ip -6 rule add to 2001:db8:b::/64 table 7",
        "ip link set dummy1 mtu 1400",
    ]:
        await has_news(host.wait_network_change)
        shell(command)
        assert await has_news(host.wait_network_change), command


async def test_devices_that_come_go_and_are_renamed_are_noticed(dummy1, host):
    for command in [
        "rdma link add rxe1 type rxe netdev dummy1",
        "rdma dev set rxe1 name renamed",
        "rdma link delete renamed",
    ]:
        assert not await has_news(host.wait_device_change)
        shell(command)
        assert await has_news(host.wait_device_change), command


async def test_uevents_are_enough_without_nldev(dummy1, log, monkeypatch):
    def open_socket(protocol, *groups, real=netlink.open_socket):
        return real(protocol, *(() if protocol == netlink.RDMA else groups))

    monkeypatch.setattr(netlink, "open_socket", open_socket)
    async with open_linux_host(log) as host:
        for command in ["rdma link add rxe1 type rxe netdev dummy1", "rdma link delete rxe1"]:
            shell(command)
            assert await has_news(host.wait_device_change), command


async def test_other_uevents_are_no_change_until_they_overrun_the_socket(host):
    uevent = os.open("/sys/class/net/lo/uevent", os.O_WRONLY)
    os.write(uevent, b"add")
    assert not await has_news(host.wait_device_change)
    smallest_uevent = 256
    for _ in range(int(Path("/proc/sys/net/core/rmem_default").read_text()) // smallest_uevent):
        os.write(uevent, b"add")
    os.close(uevent)
    assert await has_news(host.wait_device_change)


async def test_a_removal_that_waits_for_our_context_is_noticed(dummy1, host):
    fabric = VerbsFabric()
    shell("rdma link add rxe1 type rxe netdev dummy1")
    await has_news(host.wait_device_change)
    with Context(name="rxe1"), trio.fail_after(PATIENCE):
        deleting = subprocess.Popen(["rdma", "link", "delete", "rxe1"])
        await host.wait_device_change()
        assert {device.name for device in fabric.devices()} == {"rxe0", "node1_0"}
        assert deleting.poll() is None
    assert deleting.wait(PATIENCE) == 0
