"""Never stale: the answers follow the fabric."""

import itertools

import attrs
import pytest
import trio

from ibacm.base.host import InterfaceAddress
from ibacm.config.options import Options
from ibacm.mad.sa import Attribute, Method
from libacm.addresses import Address, Gid
from libacm.path import PathRecord
from libacm.wire import Status
from tests.cluster import is_address_request, named

GID2 = Gid("fe80::200:0:0:201")
FORMS = ["host2", "192.0.2.2", "2001:db8::2", GID2]


async def lids(node, forms=FORMS):
    return {(await node.path(form)).dlid for form in forms}


@pytest.mark.parametrize("route_prot", ["sa", "acm"])
async def test_our_new_lid_is_in_every_answer(autojump_clock, cluster, route_prot):
    host1, _ = await cluster.start_hosts(2, route_prot=route_prot)
    await lids(host1)
    host1.change(lid=40)
    await trio.sleep(1)
    assert {(await host1.path(form)).slid for form in [*FORMS, "host1", 12]} == {40}


async def test_our_old_lid_is_never_served_stale(autojump_clock, cluster):
    host1, _ = await cluster.start_hosts(2)
    await host1.path(12)
    cluster.subnet.sa.is_running = False
    host1.change(lid=40)
    await trio.sleep(0.01)
    assert await host1.status(12) == Status.ETIMEDOUT


async def test_a_try_that_a_dead_sa_lost_does_not_hold_up_a_check(autojump_clock, cluster):
    host1, host2, host3 = await cluster.start_hosts(3, sa_depth=1)
    await lids(host1, [GID2, host3.gid])
    cluster.subnet.sa.is_running = False
    host2.change(lid=40)
    host1.change()
    await trio.sleep(0.01)
    assert (await host1.path(host3.gid)).dlid == 13  # stale; its try keeps the only slot for 2 s
    await trio.sleep(1.2)
    cluster.subnet.sa.is_running = True
    assert (await host1.path(GID2)).dlid == 40


@pytest.mark.parametrize("route_prot", ["sa", "acm"])
@pytest.mark.parametrize("news", ["event", "overheard", "announce"])
async def test_a_peers_new_lid_is_learnt(autojump_clock, cluster, route_prot, news):
    options = {"route_prot": route_prot, "announce": news == "announce"}
    host1, host2, _ = await cluster.start_hosts(3, **options)
    await lids(host1, [*FORMS, 12])
    host2.change(lid=40)
    if news == "event":
        cluster.subnet.restart_sm()
    await trio.sleep(2)
    if news == "overheard":
        await host2.path("host3")
    assert await lids(host1) == {40}
    assert await host1.status(12) == Status.ENODATA


async def test_hearing_a_peer_corrects_every_partition(autojump_clock, cluster):
    host1 = await cluster.add((0xFFFF, 0x8002)).start(
        addresses=named("host1") + named("blue1", pkey=0x8002)
    )
    host2 = await cluster.add((0xFFFF, 0x8002)).start()
    blue = PathRecord(dgid=GID2, pkey=0x8002)
    await host1.path(blue)
    host2.change(lid=40)
    await trio.sleep(1)
    await host2.path("host1")
    assert (await host1.path(blue)).dlid == 40


async def test_a_lid_that_another_port_now_speaks_from_is_not_served(autojump_clock, cluster):
    host1, host2, host3 = await cluster.start_hosts(3)
    await lids(host1, [*FORMS, 12])
    host2.change(lid=40)
    host3.change(lid=12)
    await trio.sleep(1)
    await host3.path("host1")
    assert (await host1.path(12)).dgid == host3.gid
    assert await lids(host1) == {40}


async def test_a_reply_that_a_peers_move_has_overtaken_is_asked_for_again(autojump_clock, cluster):
    host1, host2, _ = await cluster.start_hosts(3)
    await host2.path("host3")
    held = []
    cluster.lose = lambda packet: packet.target.lid == 11 and not held.append(packet)
    pending = host1.ask("host2")
    await trio.sleep(0.01)
    cluster.lose = None
    host2.change(lid=40)
    await trio.sleep(0.01)
    await host2.path("host3")
    cluster.subnet.transmit(None, 0xFFFF, held[0].target, held[0].datagram)
    assert (await pending).path.dlid == 40


async def test_an_event_queries_nothing_until_it_is_asked_for(autojump_clock, cluster):
    host1, _ = await cluster.start_hosts(2)
    await lids(host1)
    cluster.packets.clear()
    before = host1.counters
    cluster.subnet.restart_sm()
    await trio.sleep(60)
    assert host1.path_queries() == host1.address_requests() == []
    for _ in range(3):
        await host1.path("host2")
    assert len(host1.path_queries()) == 1
    assert [packet.target.lid for packet in host1.address_requests()] == [12]
    assert host1.counters.route_query == before.route_query + 1
    assert host1.counters.addr_query == before.addr_query


@pytest.mark.parametrize("transport", ["verbs", "umad"])
async def test_the_sm_moves(autojump_clock, cluster, transport):
    host1, _, _ = await cluster.start_hosts(3, sa_transport=transport)
    cluster.subnet.sa.is_running = False
    waiting = [host1.ask(12), host1.ask("host3")]
    await trio.sleep(1)
    cluster.subnet.restart_sm(lid=7)
    assert [(await each).path.dlid for each in waiting] == [12, 13]
    assert waiting[0].seconds == 1
    assert waiting[1].seconds < 6


async def test_after_an_event_a_peer_that_joins_later_is_asked_again_soon(autojump_clock, cluster):
    host1, host2 = await cluster.start_hosts(2)
    cluster.lose = lambda packet: packet.source is host2.port
    cluster.subnet.restart_sm()
    await trio.sleep(0.5)
    pending = host1.ask("host2")
    await trio.sleep(0.1)
    cluster.lose = None
    host2.change()
    assert (await pending).path.dlid == 12 and pending.seconds < 1


async def test_we_start_before_the_sm(autojump_clock, cluster):
    host1, host2 = cluster.add(), cluster.add()
    for node in host1, host2:
        node.change(active=False, lid=0)
        await node.start()
    assert await host1.status("host2") == Status.ESRCADDR
    assert host1.log.lines("no InfiniBand port is active")
    await trio.sleep(3600)
    host1.change(active=True, lid=11)
    host2.change(active=True, lid=12)
    await trio.sleep(1)
    assert await lids(host1) == {12}


async def test_joins_are_retried_with_jittered_back_off_and_routes_do_not_need_them(
    autojump_clock, cluster
):
    cluster.lose = lambda packet: packet.datagram.payload[17] == Attribute.MC_MEMBER_RECORD
    host1, host2 = await cluster.start_hosts(2, retries=0, timeout=100)
    assert (await host1.path(12)).dlid == 12
    await trio.sleep(100)
    pauses = []
    for node in host1, host2:
        times = [each.time for each in node.sent() if cluster.lose(each)]
        pauses.append([later - earlier for earlier, later in zip(times, times[1:])])
    assert pauses[0][0] < 1 and 15 <= pauses[0][-1] <= 31 and pauses[0] != pauses[1]
    assert await host1.status("host2") == Status.ETIMEDOUT
    assert host1.log.lines("cannot resolve host2")[0].count("we are not in it") == 1
    cluster.lose = None
    await trio.sleep(31)
    assert (await host1.path("host2")).dlid == 12


async def test_our_cable_is_pulled_and_returns(autojump_clock, cluster):
    host1, _ = await cluster.start_hosts(2)
    await lids(host1)
    waiting = [host1.ask("dead"), host1.ask(99, query_sa=True)]
    host1.change(active=False)
    assert [(await each).status for each in waiting] == [Status.ENOTCONN] * 2
    assert await host1.status("host2", "host1") == Status.ESRCADDR
    counted = host1.counters.route_query
    host1.change(active=True)
    await trio.sleep(1)
    assert await lids(host1) == {12}
    assert host1.endpoints[0].info.counters.read().route_query == counted + 1


async def test_a_route_that_the_sa_denies_is_gone_under_every_name(autojump_clock, cluster):
    host1, host2 = await cluster.start_hosts(2)
    await lids(host1, [*FORMS, 12])
    host2.change(active=False)
    host1.change()
    await trio.sleep(1)
    denied = await host1.ask("host2")
    assert (denied.status, denied.seconds) == (Status.ENODATA, pytest.approx(0.2))
    cluster.subnet.sa.is_running = False
    assert all([await host1.status(form) for form in [*FORMS, 12]])
    cluster.subnet.sa.is_running = True
    host2.change(active=True)
    await trio.sleep(5)
    assert await lids(host1) == {12}


async def test_a_partition_comes_and_goes(autojump_clock, cluster):
    host1 = await cluster.add().start(addresses=named("host1") + named("blue1", pkey=0x8002))
    await cluster.add((0xFFFF, 0x8002)).start(addresses=named("blue2", pkey=0x8002))
    assert await host1.status("blue2", "blue1") == Status.ESRCADDR
    host1.change(pkeys=(0xFFFF, 0x8002))
    await trio.sleep(1)
    assert (await host1.path("blue2", "blue1")).pkey == 0x8002
    waiting = host1.ask("dead", "blue1")
    cluster.subnet.sa.is_running = False
    host1.change(pkeys=(0xFFFF, 0))
    assert ((await waiting).status, waiting.seconds) == (Status.ENOTCONN, 0)
    assert await host1.status("blue2", "blue1") == Status.ESRCADDR
    assert len(host1.endpoints) == 1


async def test_a_peers_daemon_restarts(autojump_clock, cluster):
    host1, host2 = await cluster.start_hosts(2)
    await host2.path("host1")
    await host2.stop()
    await host2.start()
    assert (await host2.ask("host1")).seconds < 0.1
    assert len(host1.path_queries()) == 1  # or upgrading a fleet would cost N squared queries


@pytest.mark.parametrize("route_prot", ["sa", "acm"])
@pytest.mark.parametrize("news", ["event", "overheard", "announce"])
async def test_a_name_moves_to_another_host(autojump_clock, cluster, route_prot, news):
    host1 = await cluster.add().start(route_prot=route_prot)
    host2 = await cluster.add().start(addresses=named("host2", "db"), route_prot=route_prot)
    assert (await host1.path("db")).dlid == 12
    await host2.stop()
    await host2.start(route_prot=route_prot)
    host3 = await cluster.add().start(
        addresses=named("db"), route_prot=route_prot, announce=news == "announce"
    )
    if news == "event":
        host1.change()
    elif news == "overheard":
        await host3.path("host2")
    await trio.sleep(2)
    assert (await host1.path("db")).dlid == 13


async def test_a_replaced_adapter_is_found_when_the_sa_denies_the_old_one(autojump_clock, cluster):
    host1, host2 = await cluster.start_hosts(2, route_timeout=1)
    await host1.path("host2")
    host2.change(gids=(Gid("fe80::99"),))
    await trio.sleep(61)
    assert (await host1.path("host2")).dgid == "fe80::99"


@pytest.mark.parametrize("serve_stale", [True, False])
async def test_a_name_whose_owner_is_silent_stays_suspect(autojump_clock, cluster, serve_stale):
    host1, host2 = await cluster.start_hosts(2, serve_stale=serve_stale)
    await host1.path("host2")
    await host2.stop()
    host1.change()
    await trio.sleep(1)
    for _ in range(2):
        answer = await host1.ask("host2")
        if serve_stale:
            assert (answer.path.dlid, answer.seconds) == (12, pytest.approx(0.2))
        else:
            assert answer.status == Status.ETIMEDOUT
        await trio.sleep(60)
    assert host1.states() == {"host2": "SUSPECT"}
    assert host1.statistics.stale_answers == 2 * serve_stale


async def test_announcements_are_paced_and_on_by_default(autojump_clock, cluster):
    quiet = await cluster.add().start(announce=False)
    first, second = await cluster.start_hosts(2, announce=Options().announce)
    await trio.sleep(5)
    assert quiet.address_requests() == []
    times = [packet.time for packet in first.address_requests()]
    assert len(times) == 3 and times[1] - times[0] == pytest.approx(0.01)
    assert times[0] != second.address_requests()[0].time
    assert cluster.subnet.sa.path_queries == 0 and not first.statistics.drops


@pytest.mark.parametrize("keeper", [0, 1])
async def test_two_owners_of_a_name_say_so_until_one_gives_it_up(autojump_clock, cluster, keeper):
    host1, owners = await cluster.add().start(), []
    for name in "ab":
        owners.append(await cluster.add().start(addresses=named(name, "db"), announce=True))
        await trio.sleep(600)
    for owner, other in owners, owners[::-1]:
        assert owner.endpoints[0].conflicts == {Address.of("db"): other.gid}
        assert len(owner.log.lines(f"{other.gid} (LID {other.lid}) has our address db")) == 1
    await owners[1 - keeper].reload(addresses=named("c"))
    await trio.sleep(35)
    assert [each.endpoints[0].conflicts for each in owners] == [{}, {}]
    assert (await host1.path("db")).dlid == owners[keeper].lid
    await trio.sleep(5)
    assert trio.lowlevel.current_statistics().seconds_to_next_deadline == float("inf")


async def test_a_recheck_finds_a_name_that_has_moved_unannounced(autojump_clock, cluster):
    host1 = await cluster.add().start()
    host2 = await cluster.add().start(addresses=named("host2", "db"))
    await host1.path("db")
    await host2.reload(addresses=named("host2"))
    assert await host1.status("db", recheck=True) == Status.ETIMEDOUT
    assert host1.ask("db").path.dlid == 12
    await cluster.add().start(addresses=named("host3", "db"))
    (answer,) = (await host1.ask("db", recheck=True)).answers
    assert answer.entry is None and host1.ask("db").path.dlid == 13


async def test_only_a_query_for_the_cached_path_can_drop_it(autojump_clock, cluster):
    host1, host2 = await cluster.start_hosts(2)
    path = await host1.path("host2")
    assert await host1.status(attrs.evolve(path, dlid=77), query_sa=True) == Status.ENODATA
    assert host1.ask("host2").path == path
    host2.change(active=False)
    assert await host1.status(path, query_sa=True) == Status.ENODATA
    assert [await host1.status(form) for form in ("host2", 12)] == [Status.ENODATA] * 2


@pytest.mark.parametrize("order", list(itertools.permutations(range(4))))
@pytest.mark.parametrize("pause", [0, 0.3])
async def test_every_order_of_events_ends_the_same(autojump_clock, cluster, order, pause):
    host1 = cluster.add()
    host1.change(active=False)
    await host1.start()
    await cluster.add((0xFFFF, 0x8002)).start(
        addresses=named("host2") + named("198.51.100.2", pkey=0x8002)
    )

    def add_address():
        address = InterfaceAddress(Address.of("198.51.100.1"), host1.gid, 0x8002)
        host1.machine.interfaces.append(address)
        host1.machine.note_network_change()

    events = [
        lambda: host1.change(active=True),
        lambda: host1.change(pkeys=(0xFFFF, 0x8002), lid=40),
        cluster.subnet.restart_sm,
        add_address,
    ]
    for index in order:
        events[index]()
        await trio.sleep(pause)
    await trio.sleep(1)
    for destination, pkey in ("host2", 0xFFFF), ("198.51.100.2", 0x8002):
        path = await host1.path(destination)
        assert (path.slid, path.dlid, path.pkey) == (40, 12, pkey)
    assert len(host1.port.channels) == 3


async def test_a_join_reply_that_arrives_during_a_reset_does_no_harm(autojump_clock, cluster):
    host1, _ = await cluster.start_hosts(2)
    cluster.subnet.delay = lambda: 0.3
    host1.change()
    await trio.sleep(0.55)
    host1.change(active=False)
    await trio.sleep(0.01)
    host1.change(active=True)
    await trio.sleep(0.01)
    cluster.subnet.delay = lambda: 0
    await trio.sleep(3)
    assert host1.statistics.drops == {"unsolicited": 1}
    assert await lids(host1) == {12}


class TestServeStale:
    async def silence_the_sa(self, cluster, **options):
        host1, host2 = await cluster.start_hosts(2, **options)
        await lids(host1)
        cluster.subnet.sa.is_running = False
        host1.change()
        await trio.sleep(0.01)
        return host1, host2

    async def test_only_the_first_request_waits(self, autojump_clock, cluster):
        host1, _ = await self.silence_the_sa(cluster)
        hits = host1.counters.route_cache
        first = await host1.ask("host2")
        assert (first.path.dlid, first.seconds) == (12, pytest.approx(0.2))
        assert host1.ask(GID2).path.dlid == 12
        for pause in 0, 1, 600:
            await trio.sleep(pause)
            assert host1.ask("host2").path.dlid == 12
        assert host1.statistics.stale_answers == host1.counters.route_cache - hits == 5

    async def test_it_keeps_checking_unasked(self, autojump_clock, cluster):
        host1, host2 = await self.silence_the_sa(cluster)
        await host1.path(GID2)
        await trio.sleep(100)
        assert len(host1.path_queries()) < 60
        assert len(host1.log.lines("last known path")) == 1
        host2.change(lid=40)
        cluster.subnet.sa.is_running = True
        await trio.sleep(5)
        assert host1.ask(GID2).path.dlid == 40

    async def test_a_peer_heard_elsewhere_is_not_served(self, autojump_clock, cluster):
        host1, host2 = await self.silence_the_sa(cluster)
        await host1.path(GID2)
        request = next(filter(is_address_request, host1.sent()))
        payload = request.datagram.payload.replace(b"host1", b"other")
        moved = attrs.evolve(request.datagram, payload=payload, gid=GID2, lid=40)
        cluster.subnet.transmit(host2.port, 0xFFFF, request.target, moved)
        await trio.sleep(0.01)
        assert all([await host1.status(form) for form in FORMS])

    async def test_a_storm_of_events_keeps_nobody_waiting(self, autojump_clock, cluster):
        host1, _ = await self.silence_the_sa(cluster)
        stale, cold = host1.ask(GID2), host1.ask(13)
        for _ in range(600):
            host1.change()
            await trio.sleep(0.05)
        assert (stale.path.dlid, stale.seconds) == (12, pytest.approx(0.2))
        assert cold.status == Status.ETIMEDOUT and cold.seconds <= 12

    async def test_nodelay_gets_no_unchecked_path(self, autojump_clock, cluster):
        host1, _ = await self.silence_the_sa(cluster)
        assert host1.ask("host2", nodelay=True).status == Status.ENODATA
        await trio.sleep(0.3)
        assert host1.ask("host2", nodelay=True).path.dlid == 12

    async def test_it_can_be_turned_off(self, autojump_clock, cluster):
        host1, _ = await self.silence_the_sa(cluster, serve_stale=False)
        assert await host1.status("host2") == Status.ETIMEDOUT


@pytest.mark.parametrize("transport", ["verbs", "umad"])
async def test_notices(autojump_clock, cluster, transport):
    sa = cluster.subnet.sa
    host1 = await cluster.add().start(sa_notices=True, sa_transport=transport)
    host2 = await cluster.add().start()
    await trio.sleep(1)
    assert {(port, trap) for port, _, trap in sa.subscriptions} == {
        (host1.port, 64),
        (host1.port, 65),
    }
    cluster.subnet.restart_sm()
    await trio.sleep(1)
    await lids(host1, [*FORMS, 12])
    cluster.packets.clear()

    host2.change(active=False)
    await trio.sleep(1)
    assert [await host1.status(form) for form in (GID2, 12)] == [Status.ENODATA] * 2
    host2.change(active=True, lid=40)
    await trio.sleep(1)
    assert await lids(host1) == {40}
    reports = [each for each in cluster.packets if each.datagram.payload[3] == Method.REPORT]
    assert len(reports) == len(host1.sa_mads(Attribute.NOTICE)) == 2

    await host1.stop()
    assert sa.subscriptions == {}


async def test_exit_is_prompt_when_the_sa_will_not_confirm_it(autojump_clock, cluster):
    (host1,) = await cluster.start_hosts(1, sa_notices=True)
    await trio.sleep(1)
    cluster.subnet.sa.is_running = False
    with trio.fail_after(0.3):
        await host1.stop()
    assert host1.port.channels == {}
