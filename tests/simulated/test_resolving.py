"""Lookups on a quiet subnet: addresses, routes, the cache and its counters."""

import itertools

import pytest
import trio

from ibacm.fabric.interface import MULTICAST_QPN
from ibacm.mad.acm import ACM_CLASS
from ibacm.mad.sa import MC_MEMBER_RECORD, Attribute
from ibacm.peers.client import PACE
from libacm.addresses import Address, Gid
from libacm.path import PathRecord
from libacm.wire import Counters, Status
from tests.cluster import is_address_request, named

GID2 = Gid("fe80::200:0:0:201")


def state_of(node, destination):
    return node.states().get(str(destination))


@pytest.mark.parametrize("destination", ["host2", "HOST2", "192.0.2.2", "2001:db8::2", 12, GID2])
async def test_every_kind_of_destination_gets_the_sas_path(autojump_clock, cluster, destination):
    host1, _ = await cluster.start_hosts(2)
    wanted = cluster.subnet.sa.find_path(PathRecord(dlid=12, slid=11))
    assert await host1.path(destination) == wanted
    sent = len(cluster.packets)
    assert await host1.path(destination) == wanted
    assert len(cluster.packets) == sent


async def test_an_entry_passes_through_the_states(autojump_clock, cluster):
    host1, _ = await cluster.start_hosts(2)
    cluster.subnet.delay = lambda: 0.001
    pending = host1.ask("host2")
    seen = []
    while not pending.answers:
        seen.append(state_of(host1, "host2"))
        await trio.sleep(0.0005)
    seen.append(state_of(host1, "host2"))
    states = [state for state, _ in itertools.groupby(seen)]
    assert states == ["QUERY_ADDR", "QUERY_ROUTE", "READY"]


async def test_any_number_of_requests_share_one_lookup(autojump_clock, cluster):
    host1, _ = await cluster.start_hosts(2)
    requests = [host1.ask(name) for name in ["host2", "Host2"] * 500]
    assert {(await each).path.dlid for each in requests} == {12}
    assert (len(host1.address_requests()), len(host1.path_queries())) == (1, 1)
    assert host1.counters == Counters(0, 1000, 0, 1, 0, 1, 0)


@pytest.mark.parametrize("first", ["host2", "192.0.2.2", 12, GID2])
@pytest.mark.parametrize("at_once", [False, True])
async def test_a_peer_costs_one_query_however_it_is_asked_for(
    autojump_clock, cluster, first, at_once
):
    names = [f"alias{number}" for number in range(20)]
    host1 = await cluster.add().start()
    host2 = cluster.add()
    await host2.start(addresses=host2.machine.address_lines + named(*names))
    requests = []
    for form in [first, GID2, 12, "192.0.2.2", *names]:
        requests.append(host1.ask(form))
        if not at_once:
            await requests[-1]
    assert len({(await each).path for each in requests}) == 1
    assert len(host1.path_queries()) == host1.counters.route_query == 1
    assert at_once or host1.counters.route_cache == len(requests) - 1


async def test_a_lid_whose_port_is_known_is_asked_for_by_gid(autojump_clock, cluster):
    host1, host2, _ = await cluster.start_hosts(3)
    await host2.path("host3")
    assert (await host1.path(12)).dgid == GID2
    assert [(query.dgid, query.dlid) for query in host1.path_queries()] == [(GID2, 0)]


async def test_functions_that_share_a_lid_settle_down(autojump_clock, cluster):
    host1, host2 = await cluster.start_hosts(2)
    gids = GID2, Gid("fe80::71"), Gid("fe80::72")
    host2.change(gids=gids)
    for _ in range(4):
        cluster.packets.clear()
        assert [(await host1.path(form)).dgid for form in (*gids, 12)] == [*gids, GID2]
    assert host1.path_queries() == []


async def test_an_overheard_address_needs_only_a_route(autojump_clock, cluster):
    host1, host2, host3 = await cluster.start_hosts(3)
    await host1.path("host2")
    assert state_of(host3, "host1") == "ADDR_RESOLVED"
    assert host3.path_queries() == []
    assert (await host3.path("host1")).dlid == 11
    assert host3.counters == Counters(0, 1, 0, 0, 1, 1, 0)
    # The owner had to find its own route in order to answer.
    assert (await host2.path("host1")).dlid == 11
    assert host2.counters == Counters(0, 1, 0, 0, 0, 1, 1)


async def test_address_learnt_sideways_answers_every_waiter(autojump_clock, cluster):
    host1, host2, _ = await cluster.start_hosts(3)
    cluster.lose = lambda packet: packet.source is host2.port and packet.target.lid == 11
    waiting = [host1.ask("host2") for _ in range(3)]
    await trio.sleep(0.5)
    await host2.path("host3")
    assert [(await each).path.dlid for each in waiting] == [12] * 3
    assert waiting[0].seconds < 0.6


async def test_the_owner_answers_along_its_own_route(autojump_clock, cluster):
    host1, host2 = await cluster.start_hosts(2)
    cluster.subnet.sa.service_level = lambda query: 5
    await host1.path("host2")
    (answer,) = [each for each in host2.sent() if each.datagram.payload[1] == ACM_CLASS]
    assert (answer.target.sl, answer.target.gid) == (5, host1.gid)


async def test_nodelay_misses_at_once_and_hits_later(autojump_clock, cluster):
    host1, _ = await cluster.start_hosts(2)
    cluster.add()
    for destination, lid in ("host2", 12), (13, 13):
        assert host1.ask(destination, nodelay=True).status == Status.ENODATA
        await trio.sleep(1)
        assert host1.ask(destination, nodelay=True).path.dlid == lid
    assert host1.counters == Counters(0, 4, 2, 1, 0, 2, 2)


async def test_query_sa_skips_the_cache_both_ways(autojump_clock, cluster):
    host1, _ = await cluster.start_hosts(2)
    await host1.path(12, query_sa=True)
    assert state_of(host1, 12) is None
    await host1.path(12)
    await host1.path(12, query_sa=True)
    assert await host1.status(99, query_sa=True) == Status.ENODATA
    assert all(query.pkey == 0xFFFF and query.slid == 11 for query in host1.path_queries())
    assert host1.counters == Counters(0, 4, 0, 0, 0, 4, 0)
    assert host1.endpoints[0].info.counters.read() == Counters(1, 1, 0, 0, 0, 4, 0)


async def test_a_lid_with_another_ports_gid_is_no_path_and_harms_nobody(autojump_clock, cluster):
    host1, _, host3 = await cluster.start_hosts(3)
    assert await host1.status(PathRecord(dlid=12, dgid=host3.gid)) == Status.EINVAL
    await host1.path(12)
    assert await host1.status(PathRecord(dlid=12, dgid=host3.gid)) == Status.EINVAL
    assert host1.ask(PathRecord(dlid=12, dgid=GID2)).path.dlid == 12


async def test_routes_from_the_group_need_no_sa(autojump_clock, cluster):
    host1, host2 = await cluster.start_hosts(2, route_prot="acm", min_mtu=1024)
    joins = [
        MC_MEMBER_RECORD.decode(mad.record) for mad in host1.sa_mads(Attribute.MC_MEMBER_RECORD)
    ]
    assert [join.mgid for join in joins] == ["ff15:4001:ffff:3:300::", "ff15:4001:ffff:3:400::"]
    path = await host1.path("host2")
    assert (path.dlid, path.dgid, path.mtu, path.num_paths) == (12, GID2, 4, 1)
    assert host1.path_queries() == host2.path_queries() == []


async def test_a_slower_peer_shares_only_the_base_group(autojump_clock, cluster):
    slow = cluster.add()
    slow.change(mtu=3)
    await slow.start(route_prot="acm", min_mtu=1024)
    fast = await cluster.add().start(route_prot="acm", min_mtu=1024)
    assert (await fast.path("host1")).mtu == 3


async def test_local_loopback_sends_nothing_and_never_expires(autojump_clock, cluster):
    (host1,) = await cluster.start_hosts(1, addr_timeout=1, route_timeout=1)
    sent = len(cluster.packets)
    await trio.sleep(86400)
    path = host1.ask("192.0.2.1").path
    assert (path.dlid, path.mtu_selector, path.mtu, path.packet_lifetime) == (11, 0, 4, 0)
    assert len(cluster.packets) == sent


@pytest.mark.parametrize("destination", ["host1", "192.0.2.1"])
async def test_without_loopback_we_answer_ourselves_over_the_fabric(
    autojump_clock, cluster, destination
):
    (host1,) = await cluster.start_hosts(1, loopback_prot="none")
    path = await host1.path(destination, "host1")
    assert (path.dlid, path.mtu_selector) == (11, 2)
    assert len(host1.address_requests()) == 1


async def test_a_route_expires_to_its_address_and_an_address_to_nothing(autojump_clock, cluster):
    host1, _ = await cluster.start_hosts(2, route_timeout=1, addr_timeout=3)
    await host1.path("host2")
    for pause, queries in (59, (1, 1)), (2, (1, 2)), (120, (2, 3)):
        await trio.sleep(pause)
        await host1.path("host2")
        assert (host1.counters.addr_query, host1.counters.route_query) == queries


async def test_minus_one_is_never(autojump_clock, cluster):
    host1, _ = await cluster.start_hosts(2, addr_timeout=-1)
    await host1.path("host2")
    await trio.sleep(10 * 365 * 86400)
    assert host1.ask("host2").path.dlid == 12


async def test_traffic_and_qos_class_reach_the_sa_and_key_the_cache(autojump_clock, cluster):
    host1, _ = await cluster.start_hosts(2)
    cluster.subnet.sa.service_level = lambda query: query.qos_class + query.traffic_class
    for _ in range(2):
        for qos, traffic in (0, 0), (1, 0), (2, 0), (0, 7):
            path = await host1.path(PathRecord(dgid=GID2, qos_class=qos, traffic_class=traffic))
            assert path.sl == qos + traffic
    masks = [mad.mask for mad in host1.sa_mads(Attribute.PATH_RECORD)]
    assert masks == [0x202C, 0x602C, 0x602C, 0x242C]


@pytest.mark.parametrize(("route_key", "asked"), [("none", [0]), ("service_id", [1, 2])])
async def test_the_service_id_counts_only_when_told(autojump_clock, cluster, route_key, asked):
    host1, _ = await cluster.start_hosts(2, route_key=route_key)
    for service_id in 1, 2, 1:
        await host1.path(PathRecord(dgid=GID2, service_id=service_id))
    assert [query.service_id for query in host1.path_queries()] == asked


async def test_the_neighbour_table_finds_a_peer_without_a_daemon(autojump_clock, cluster):
    (host1,) = await cluster.start_hosts(1)
    host1.machine.neighbours[Address.of("192.0.2.2")] = cluster.add().gid
    pending = await host1.ask("192.0.2.2")
    assert (pending.path.dlid, pending.seconds) == (12, 0)


@pytest.mark.parametrize("depth", [1, 4])
async def test_sa_depth_caps_the_queries_in_flight(autojump_clock, cluster, depth):
    (host1,) = await cluster.start_hosts(1, sa_depth=depth)
    peers = [cluster.add() for _ in range(20)]
    cluster.subnet.delay = lambda: 0.25
    requests = [host1.ask(peer.lid) for peer in peers]
    await trio.sleep(0.4)
    assert len(host1.path_queries()) == depth
    assert [(await each).path.dlid for each in requests] == [peer.lid for peer in peers]


async def test_sa_depth_auto_widens_while_replies_are_prompt_and_halves_on_busy(
    autojump_clock, cluster
):
    (host1,) = await cluster.start_hosts(1)
    peers = [cluster.add() for _ in range(200)]
    cluster.subnet.delay = lambda: 0.001
    requests = [await each for each in [host1.ask(peer.lid) for peer in peers]]
    assert max(each.seconds for each in requests) < 200 * 0.002 / 8
    window = host1.endpoints[0].info.sa.window
    wide, sa = window.size, cluster.subnet.sa
    sa.queue_limit, sa.answers_busy_when_full = 0, True
    host1.ask(cluster.add().gid)
    await trio.sleep(0.003)
    assert window.size == wide // 2 > 1
    sa.queue_limit = 100
    await trio.sleep(60)
    host1.ask(cluster.add().gid)
    await trio.sleep(0.001)
    assert window.size == 1  # the next job starts as gently as the first


@pytest.mark.parametrize("depth", [1, 3])
async def test_resolve_depth_paces_unanswered_requests(autojump_clock, cluster, depth):
    (host1,) = await cluster.start_hosts(1, resolve_depth=depth)
    requests = [host1.ask(f"dead{number}") for number in range(100)]
    assert {(await each).status for each in requests} == {Status.ETIMEDOUT}
    times = [packet.time for packet in host1.address_requests()]
    assert len(times) == 300
    assert min(later - earlier for earlier, later in zip(times, times[depth:])) >= PACE * 0.999


@pytest.mark.parametrize("depth", [1, 3])
async def test_send_depth_caps_the_answers_in_flight(autojump_clock, cluster, depth):
    owner = await cluster.add().start(send_depth=depth)
    askers = await cluster.start_hosts(6)
    channel = owner.endpoints[0].info.sender.channel
    send, in_flight, most = channel.send, [], 0

    async def send_slowly(target, payload):
        nonlocal most
        in_flight.append(target)
        most = max(most, len(in_flight))
        await trio.sleep(0.1)
        await send(target, payload)
        in_flight.pop()

    channel.send = send_slowly
    assert {(await each).path.dlid for each in [node.ask("host1") for node in askers]} == {11}
    assert most == depth


async def test_recv_depth_bounds_what_waits_to_be_read(autojump_clock, cluster):
    host1 = await cluster.add().start(recv_depth=3)
    host2 = await cluster.add().start()
    await host2.path("host1")
    packet = next(filter(is_address_request, host2.sent()))
    assert packet.target.qpn == MULTICAST_QPN
    channel = host1.endpoints[0].info.sender.channel
    for _ in range(10):
        channel.deliver(packet.datagram)
    await trio.sleep(1)
    assert len([each for each in host1.sent() if each.target.lid == 12]) == 1 + 3


async def test_an_idle_daemon_has_no_timer(autojump_clock, cluster):
    host1, _ = await cluster.start_hosts(2, sa_notices=True, announce=True)
    await host1.path("host2")
    await host1.status("dead")
    host1.change()
    await trio.sleep(5)
    assert trio.lowlevel.current_statistics().seconds_to_next_deadline == float("inf")
