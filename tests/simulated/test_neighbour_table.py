"""A learnt IP address follows the kernel's neighbour table."""

import pytest
import trio

from ibacm.base.host import InterfaceAddress
from libacm.addresses import Address
from libacm.wire import Status

VIP = "192.0.2.50"
IP = Address.of(VIP)


@pytest.fixture
async def hosts(autojump_clock, cluster):
    """host1 has learnt from its table that the address is on host2, which runs no daemon."""
    host1, host2, host3 = await cluster.add().start(), cluster.add(), cluster.add()
    host1.machine.set_neighbour(IP, host2.gid)
    assert (await host1.path(VIP)).dgid == host2.gid
    return host1, host2, host3


async def test_an_address_moves_with_its_entry(autojump_clock, hosts):
    host1, _, host3 = hosts
    host1.machine.set_neighbour(IP, host3.gid)
    await trio.sleep(0.001)
    assert (await host1.path(VIP)).dgid == host3.gid


async def test_an_address_ends_with_its_entry(autojump_clock, hosts):
    host1, *_ = hosts
    host1.machine.set_neighbour(IP, None)
    await trio.sleep(0.001)
    assert VIP not in host1.states()
    assert await host1.status(VIP) == Status.ETIMEDOUT


async def test_an_entry_that_keeps_its_gid_costs_nothing(autojump_clock, hosts):
    host1, host2, _ = hosts
    host1.machine.set_neighbour(IP, host2.gid)
    await trio.sleep(0.001)
    assert await host1.status(VIP, nodelay=True) == Status.SUCCESS


@pytest.mark.parametrize("now_at", [1, 2, None])
async def test_a_restored_address_is_checked_against_the_table(autojump_clock, hosts, now_at):
    host1 = hosts[0]
    snapshot = host1.daemon.snapshot()
    await host1.stop()
    host1.machine.neighbours = {IP: hosts[now_at].gid} if now_at else {}
    await host1.start(snapshot=snapshot)
    assert (VIP in host1.states()) == (now_at == 1)
    if now_at:
        assert (await host1.path(VIP)).dgid == hosts[now_at].gid


@pytest.mark.parametrize("was_asked_for", [True, False])
async def test_a_peers_address_ends_when_the_table_has_it_elsewhere(
    autojump_clock, cluster, was_asked_for
):
    host1, host2, host3 = await cluster.add().start(), cluster.add(), cluster.add()
    host2.machine.interfaces.append(InterfaceAddress(IP, host2.gid, 0xFFFF))
    await host2.start(announce=True)
    await trio.sleep(60)
    if was_asked_for:
        assert (await host1.path(VIP)).dgid == host2.gid
    await host2.stop()
    host1.machine.set_neighbour(IP, None)  # says nothing against the peer
    await trio.sleep(0.001)
    assert VIP in host1.states()
    host1.machine.set_neighbour(IP, host3.gid)
    await trio.sleep(0.001)
    assert (await host1.path(VIP)).dgid == host3.gid


@pytest.mark.parametrize("moves", ["before the first request", "later"])
async def test_the_table_overrules_the_hosts_file(autojump_clock, cluster, moves):
    host1, host2, host3 = cluster.add(), cluster.add(), cluster.add()
    await host1.start(hosts={VIP: host2.gid})
    if moves == "later":
        assert (await host1.path(VIP)).dgid == host2.gid
    for server in host3, host2, host3, host2:
        host1.machine.set_neighbour(IP, server.gid)
        await trio.sleep(0.001)
        assert (await host1.path(VIP)).dgid == server.gid
    host1.machine.set_neighbour(IP, None)  # the line was right last, so it counts again
    await trio.sleep(0.001)
    assert (await host1.path(VIP)).dgid == host2.gid


async def test_and_a_line_that_its_owner_has_confirmed(autojump_clock, cluster):
    host1, host2, host3 = cluster.add(), cluster.add(), cluster.add()
    await host1.start(hosts={VIP: host2.gid})
    host2.machine.interfaces.append(InterfaceAddress(IP, host2.gid, 0xFFFF))
    await host2.start(announce=True)
    await trio.sleep(60)
    assert (await host1.path(VIP)).dgid == host2.gid
    await host2.stop()
    host1.machine.set_neighbour(IP, host3.gid)
    await trio.sleep(0.001)
    assert (await host1.path(VIP)).dgid == host3.gid


async def test_the_table_is_not_followed_until_an_ip_is_asked_for(autojump_clock, cluster):
    host1, followed = cluster.add(), []
    host1.machine.follow_neighbours = lambda: followed.append(True)
    await host1.start()
    await cluster.add().start()
    await host1.path("host2")
    assert not followed
    await host1.path("192.0.2.2")
    assert followed
