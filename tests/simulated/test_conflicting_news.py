"""News that is late, partial or at odds with other news never leaves a wrong path in the cache."""

import attrs
import pytest
import trio

from ibacm.base.host import InterfaceAddress
from libacm.addresses import Address, Gid
from libacm.path import PathRecord
from libacm.wire import Status
from tests.cluster import named

GID2 = Gid("fe80::200:0:0:201")
HOSTS = {"host2": GID2}
VIP = "192.0.2.99"


def give(node, ip):
    node.machine.interfaces.append(InterfaceAddress(Address.of(ip), node.gid, 0xFFFF))
    node.machine.note_network_change()


def take(node):
    node.machine.interfaces.pop()
    node.machine.note_network_change()


@pytest.mark.parametrize("neighbour", [False, True])
async def test_the_neighbour_table_cannot_confirm_a_groups_route(
    autojump_clock, cluster, neighbour
):
    host1, host2 = await cluster.start_hosts(2, route_prot="acm")
    cluster.subnet.delay = lambda: 0.001
    await host1.path("192.0.2.2")
    if neighbour:
        host1.machine.neighbours[Address.of("192.0.2.2")] = host2.gid
    host2.change(lid=40)
    cluster.subnet.restart_sm()
    await trio.sleep(10)
    await host1.path("192.0.2.2")
    await trio.sleep(3600)
    assert (await host1.path("192.0.2.2")).dlid == 40


async def test_a_groups_route_to_a_listed_host_is_checked(autojump_clock, cluster):
    host1 = await cluster.add().start(route_prot="acm", hosts=HOSTS)
    host2 = await cluster.add().start(route_prot="acm")
    await host2.path("host1")
    assert (await host1.path("host2")).dlid == 12
    host2.change(lid=40)
    cluster.subnet.restart_sm()
    await trio.sleep(10)
    await host1.path("host2")
    await trio.sleep(3600)
    assert (await host1.path("host2")).dlid == 40


async def test_retries_do_not_claim_an_address_that_we_gave_up(autojump_clock, cluster):
    host1, host2, host3 = await cluster.start_hosts(3, announce=True)
    give(host2, VIP)
    await trio.sleep(5)
    host2.ask("192.0.2.77", VIP)
    await trio.sleep(0.1)
    take(host2)
    give(host3, VIP)
    await trio.sleep(2)
    assert (await host1.path(VIP)).dlid == 13
    await trio.sleep(3600)
    assert (await host1.path(VIP)).dlid == 13


@pytest.mark.parametrize("form", ["host2", 12])
async def test_a_lid_that_the_sa_gives_to_another_port_is_checked(autojump_clock, cluster, form):
    host1, host2, host3 = await cluster.start_hosts(3)
    await host1.path(form)
    host2.change(lid=40)
    host3.change(lid=12)
    await trio.sleep(1)
    assert (await host1.path(host3.gid)).dlid == 12
    await host3.path("host1")  # and it speaks from there
    await trio.sleep(10)
    path = await host1.path(form)
    assert (path.dgid, path.dlid) != (GID2, 12)


async def test_the_owners_answer_overrides_the_neighbour_table(autojump_clock, cluster):
    host1, host2, host3 = await cluster.start_hosts(3)
    cluster.subnet.delay = lambda: 0.001
    give(host3, VIP)
    await trio.sleep(1)
    host1.machine.neighbours[Address.of(VIP)] = host2.gid  # REACHABLE for some seconds more
    await host1.path(VIP)
    host1.machine.neighbours[Address.of(VIP)] = host3.gid
    await trio.sleep(3600)
    assert (await host1.path(VIP)).dlid == 13


@pytest.mark.parametrize("sa_seconds,stale", [(0.01, False), (0.25, False), (0.16, True)])
async def test_a_slow_sa_leaves_time_to_check_the_address(
    autojump_clock, cluster, sa_seconds, stale
):
    host1 = await cluster.add().start(serve_stale=stale)
    host2 = await cluster.add().start(addresses=named("host2", "db"))
    await host1.path("db")
    await host2.reload(addresses=named("host2"))
    host3 = await cluster.add().start(addresses=named("host3", "db"))
    await host3.path("host1")
    host1.change()
    await trio.sleep(60)
    cluster.subnet.sa.seconds_per_query = sa_seconds
    assert (await host1.path("db")).dlid == 13


async def test_a_reply_for_the_old_gid_is_not_filed_under_the_new(autojump_clock, cluster):
    host1 = await cluster.add().start(addr_timeout=1)
    host2, host3 = cluster.add(), cluster.add()
    ip = Address.of(VIP)
    host1.machine.neighbours[ip] = host2.gid
    await host1.path(VIP)
    await trio.sleep(59)
    cluster.subnet.sa.is_running = False
    host1.change()
    await trio.sleep(0.1)
    await host1.path(VIP)
    host1.machine.neighbours[ip] = host3.gid
    await trio.sleep(61)
    pending = host1.ask(VIP)
    await trio.sleep(0.1)
    cluster.subnet.sa.is_running = True
    assert (await pending).path.dgid == host3.gid


async def test_an_sm_that_moves_without_an_event_is_found(autojump_clock, cluster):
    host1, _ = await cluster.start_hosts(2)
    cluster.subnet.sm_lid = 7
    host1.port.state = attrs.evolve(host1.port.state, sm_lid=7)
    await host1.status(12)
    await trio.sleep(600)
    assert await host1.status(12) == 0


async def test_a_notice_overrules_the_reply_that_it_overtook(autojump_clock, cluster):
    host1 = await cluster.add().start(sa_notices=True)
    host2 = cluster.add()
    await trio.sleep(1)
    held = []
    cluster.lose = lambda p: p.target.lid == 11 and not held.append(p)
    host1.ask(GID2)
    await trio.sleep(0.01)
    cluster.lose = None
    host2.change(active=False)
    await trio.sleep(0.01)
    cluster.subnet.transmit(None, 0xFFFF, held[0].target, held[0].datagram)
    await trio.sleep(60)
    assert await host1.status(GID2) == Status.ENODATA


async def test_hearing_in_one_partition_ends_a_failure_in_another(autojump_clock, cluster):
    host1 = await cluster.add((0xFFFF, 0x8002)).start(
        addresses=named("host1") + named("blue1", pkey=0x8002)
    )
    host2 = await cluster.add((0xFFFF, 0x8002)).start()
    host2.change(active=False)
    blue = PathRecord(dgid=GID2, pkey=0x8002)
    assert await host1.status(blue) == Status.ENODATA
    host2.change(active=True)
    await trio.sleep(1)
    await host2.path("host1")
    assert await host1.status(blue) == 0


async def test_peers_behind_one_router_do_not_doubt_each_other(autojump_clock, cluster):
    (host1,) = await cluster.start_hosts(1)
    router, far = cluster.add(), [Gid(f"fec0::{number}") for number in range(1, 4)]
    router.change(gids=(router.gid, *far))
    host1.change(gids=(host1.gid, Gid("fec0::99")))
    await trio.sleep(1)
    assert [(await host1.path(gid)).dlid for gid in far * 2] == [12] * 6
    assert host1.counters.route_query == 3


async def test_a_port_that_goes_before_we_have_subscribed_again_is_not_missed(
    autojump_clock, cluster
):
    host1 = await cluster.add().start(sa_notices=True)
    host2 = cluster.add()
    await trio.sleep(1)
    assert len(host1.log.lines("subscribed")) == 1
    cluster.subnet.restart_sm()
    await trio.sleep(0.001)
    await host1.path(GID2)
    host2.change(active=False)
    await trio.sleep(1)
    assert await host1.status(GID2) == Status.ENODATA


async def test_a_move_that_a_clients_own_query_shows_holds_in_every_partition(
    autojump_clock, cluster
):
    host1, host2 = cluster.add((0xFFFF, 0x8002)), cluster.add((0xFFFF, 0x8002))
    await host1.start(addresses=named("host1") + named("blue", pkey=0x8002))
    blue = PathRecord(dgid=GID2, pkey=0x8002)
    await host1.path(blue)
    host2.change(lid=40)
    await host1.path(GID2, query_sa=True)
    assert (await host1.path(blue)).dlid == 40


async def test_a_route_by_a_ports_second_lid_is_contradicted_at_its_first(autojump_clock, cluster):
    """With an LMC, the SA may answer a query by GID with any of the port's LIDs."""
    host1, host2, host3 = (cluster.add() for _ in range(3))
    for node, lid in (host1, 16), (host2, 32), (host3, 48):
        node.change(lid=lid, lmc=2)
    sa = cluster.subnet.sa
    find_path = sa.find_path
    sa.find_path = lambda query: attrs.evolve(path := find_path(query), dlid=path.dlid | 1)
    await host1.start()
    assert (await host1.path(GID2)).dlid == 33
    host2.change(lid=64)
    host3.change(lid=32)
    await host3.start(announce=True)
    await trio.sleep(5)
    assert (await host1.path(GID2)).dlid == 65


async def test_a_delayed_reply_does_not_overrule_a_denial_to_a_client(autojump_clock, cluster):
    host1, host2 = await cluster.add().start(sa_depth=4), cluster.add()
    await host1.path(GID2)
    host1.change()
    await trio.sleep(1)
    cluster.subnet.delay = iter([0, 0.05, *[0] * 100]).__next__
    host1.ask(GID2, nodelay=True)
    await trio.sleep(0.01)
    host2.change(active=False)
    assert await host1.status(GID2, query_sa=True) == Status.ENODATA
    await trio.sleep(1)
    assert await host1.status(GID2) == Status.ENODATA
