"""Never stuck: silent peers, a lossy wire, a struggling SA, bad datagrams and full caches."""

import logging
import time
from random import Random
from unittest import mock

import attrs
import pytest
import trio

from ibacm.base.limits import Limits
from ibacm.fabric.interface import Datagram, FabricError
from ibacm.mad.acm import PeerRequest, PeerResponse, group_gid
from ibacm.mad.sa import SA_MAD, Attribute, parse_sa_mad
from libacm.addresses import Address, Gid
from libacm.path import PATH_RECORD
from libacm.wire import Counters, Status
from tests.cluster import named

GROUP = group_gid(0xFFFF, 3, 4)
STRANGER = Gid("fe80::5")


def request_from(source, destination="nobody"):
    return PeerRequest(7, [GROUP], Address.of(destination), Address.of(source)).encode()


async def hear(node, payload, gid=STRANGER, lid=50):
    node.endpoints[0].info.sender.channel.deliver(Datagram(payload, lid, 72, gid))
    await trio.sleep(0.001)


def cached(node):
    return set(node.states())


def tamper_with_path_replies(cluster, change):
    def tamper(packet):
        if packet.source or packet.datagram.payload[17] != Attribute.PATH_RECORD:
            return False
        cluster.lose = None
        payload = SA_MAD.encode(change(parse_sa_mad(packet.datagram.payload)))
        datagram = attrs.evolve(packet.datagram, payload=payload)
        cluster.subnet.transmit(None, packet.pkey, packet.target, datagram)
        return True

    cluster.lose = tamper


async def test_a_live_name_is_not_held_up_by_dead_ones(autojump_clock, cluster):
    host1, _ = await cluster.start_hosts(2)
    dead = [host1.ask(f"dead{number}") for number in range(3)]
    assert (await host1.ask("host2")).seconds < 0.05
    assert [(await each).status for each in dead] == [Status.ETIMEDOUT] * 3
    assert dead[0].seconds == pytest.approx(3 * (2 + 1.024), abs=0.1)


async def test_live_names_resolve_during_and_after_a_flood_of_absent_ones(autojump_clock, cluster):
    host1, *_ = await cluster.start_hosts(3, limits=Limits(lookups=5000))
    flood = [host1.ask(f"absent{number}") for number in range(10_000)]
    assert {each.status for each in flood[5000:]} == {Status.ENOMEM}
    await trio.sleep(3)
    assert (await host1.ask("host2")).seconds < 0.2
    for each in flood:
        await each
    assert {each.status for each in flood} == {Status.ENOMEM, Status.ETIMEDOUT}
    assert max(each.seconds for each in flood) < 15
    await trio.sleep(10)
    await host1.path("host3")
    assert cached(host1) == {"host2", "host3"}


@pytest.mark.parametrize(("delay", "all_fit"), [(0.001, True), (0.01, False)])
async def test_a_queue_is_cut_at_once_to_what_the_time_outs_allow(
    autojump_clock, cluster, delay, all_fit
):
    names = [f"live{number}" for number in range(2000)]
    host1 = await cluster.add().start()
    await cluster.add().start(addresses=named(*names))
    cluster.subnet.delay = lambda: delay
    requests = [await each for each in [host1.ask(name) for name in names]]
    refused = [each for each in requests if each.status]
    assert max(each.seconds for each in requests) < 3 * 3.024 + 0.5
    assert all(each.status == Status.ENOMEM for each in refused)
    assert sum(each.seconds > 0.5 for each in refused) < 50
    assert len(refused) == (0 if all_fit else pytest.approx(2000 - 940, abs=50))


async def test_a_queue_for_a_slow_sa_is_cut_likewise(autojump_clock, cluster):
    (host1,) = await cluster.start_hosts(1)
    cluster.subnet.sa.seconds_per_query = 0.01
    requests = [await each for each in [host1.ask(lid) for lid in range(100, 5100)]]
    refused = [each for each in requests if each.status == Status.ENOMEM]
    assert len(refused) > 4000 and max(each.seconds for each in requests) < 7
    assert sum(each.seconds < 0.5 for each in refused) > 0.95 * len(refused)


@pytest.mark.parametrize("sa_depth", [None, 1])
@pytest.mark.parametrize("delay", [0.4, 1.5])
async def test_a_short_queue_for_a_very_slow_sa_ends_before_libacm_gives_up(
    autojump_clock, cluster, sa_depth, delay
):
    (host1,) = await cluster.start_hosts(1, sa_depth=sa_depth)
    cluster.subnet.delay = lambda: cluster.subnet.random.uniform(delay / 2, delay)
    requests = [await each for each in [host1.ask(lid) for lid in range(100, 300)]]
    assert max(each.seconds for each in requests) < 26.1
    assert Status.ENODATA in {each.status for each in requests}
    cluster.subnet.delay = lambda: 0
    assert await host1.status(300) == Status.ENODATA


async def test_a_failure_is_remembered_and_counted_without_a_query(autojump_clock, cluster):
    (host1,) = await cluster.start_hosts(1)
    for destination, status in ("dead", Status.ETIMEDOUT), (99, Status.ENODATA):
        await host1.ask(destination)
        await trio.sleep(4.9)
        assert host1.ask(destination).status == status
        await trio.sleep(0.2)
        assert (await host1.ask(destination)).status == status
    assert host1.counters == Counters(3, 6, 3, 2, 0, 2, 0)


async def test_negative_timeout_0_remembers_nothing(autojump_clock, cluster):
    (host1,) = await cluster.start_hosts(1, negative_timeout=0)
    for _ in range(2):
        await host1.ask(99)
    assert host1.counters.route_query == 2 and cached(host1) == set()


async def test_hearing_the_peer_ends_a_remembered_failure(autojump_clock, cluster):
    host1, _ = await cluster.start_hosts(2)
    late = cluster.add()
    late.change(active=False)
    forms = "host3", 13, late.gid
    assert all([await host1.status(form) for form in forms])
    late.change(active=True)
    await late.start()
    await late.path("host2")
    assert [(await host1.path(form)).dlid for form in forms] == [13] * 3


@pytest.mark.parametrize("sa_depth", [None, 1])
async def test_with_a_fifth_of_the_packets_lost_each_request_gets_one_right_answer(
    autojump_clock, cluster, sa_depth
):
    nodes = await cluster.start_hosts(6, sa_depth=sa_depth)
    cluster.subnet.loss = cluster.subnet.duplication = 0.2
    requests = [
        (node.ask(form), peer)
        for node in nodes
        for peer in nodes
        for form in (peer.name, peer.lid, peer.gid)
    ]
    await trio.sleep(120)
    found = [(pending.path, peer) for pending, peer in requests if pending.status == 0]
    assert all((path.dlid, path.dgid) == (peer.lid, peer.gid) for path, peer in found)
    assert len(found) > 0.7 * len(requests)


@pytest.mark.parametrize(("sa_depth", "at_once"), [(None, 200), (1, 10)])
async def test_a_run_of_losses_is_not_taken_for_a_dead_sa(
    autojump_clock, cluster, sa_depth, at_once
):
    """At a depth of 1 each loss stalls the queue for 2 s, so a long one would run out of time."""
    (host1,) = await cluster.start_hosts(1, sa_depth=sa_depth)
    peers = [cluster.add() for _ in range(200)]
    cluster.subnet.loss = 0.2
    statuses = []
    for first in range(0, len(peers), at_once):
        requests = [host1.ask(peer.lid) for peer in peers[first : first + at_once]]
        statuses += [(await each).status for each in requests]
    assert statuses.count(0) > 180  # three tries each, of which 36% fail, leave 191


async def test_a_busy_sa_is_retried_with_back_off(autojump_clock, cluster):
    host1, _ = await cluster.start_hosts(2)
    sa = cluster.subnet.sa
    sa.queue_limit, sa.answers_busy_when_full = 0, True
    cluster.packets.clear()
    pending = host1.ask(12)
    await trio.sleep(3)
    times = [packet.time for packet in host1.sent()]
    assert 6 < len(times) < 15 and times[-1] - times[-2] > 10 * (times[1] - times[0])
    sa.queue_limit = 10
    assert (await pending).path.dlid == 12
    assert host1.counters.route_query == 1


@pytest.mark.parametrize("sa_depth", [None, 1])
@pytest.mark.parametrize(("is_busy", "cause"), [(False, "no reply"), (True, "stays busy")])
async def test_a_queue_behind_a_useless_sa_fails_together(
    autojump_clock, cluster, sa_depth, is_busy, cause
):
    (host1,) = await cluster.start_hosts(1, sa_depth=sa_depth)
    sa = cluster.subnet.sa
    sa.queue_limit, sa.answers_busy_when_full = 0, is_busy
    requests = [await each for each in [host1.ask(lid) for lid in range(100, 600)]]
    assert {each.status for each in requests} == {Status.ETIMEDOUT}
    assert all(5.9 < each.seconds < 16.1 for each in requests)
    assert sa.path_queries < 20
    assert len(host1.log.lines(cause)) == 500


@pytest.mark.parametrize(
    ("status", "told"), [(0x0100, 1), (0x0300, 3), (0x0600, 6), (0x000C, 2), (0x0002, 2)]
)
async def test_no_status_but_zero_is_a_path(autojump_clock, cluster, status, told):
    host1, _ = await cluster.start_hosts(2)
    tamper_with_path_replies(cluster, lambda mad: attrs.evolve(mad, status=status))
    assert await host1.status(12) == told


@pytest.mark.parametrize("field", [{"dlid": 13}, {"dlid": 0}, {"pkey": 0x8005}])
async def test_a_record_for_something_else_is_not_believed(autojump_clock, cluster, field):
    host1, _ = await cluster.start_hosts(2)

    def change(mad):
        record = attrs.evolve(PATH_RECORD.decode(mad.record), **field)
        return attrs.evolve(mad, record=bytes(record))

    tamper_with_path_replies(cluster, change)
    path = await host1.path(12)
    assert (path.dlid, path.pkey, host1.statistics.drops) == (12, 0xFFFF, {"unsolicited": 1})


@pytest.mark.parametrize(
    ("destination", "parts"),
    [
        ("dead", ["address stage", "group ff15:4001:ffff:3:400::", "3 tries", "probably down"]),
        ("192.0.2.9", ["address stage", "neighbour table", "3 tries"]),
        (99, ["LID 99", "route stage", "SA at LID 1", "1 try", "no records", "probably down"]),
        ("a\nb\x1b[2J", [r"a\nb\x1b[2J"]),
    ],
)
async def test_a_failure_logs_one_line(autojump_clock, cluster, destination, parts):
    (host1,) = await cluster.start_hosts(1)
    for each in [host1.ask(destination) for _ in range(3)]:
        await each
    (line,) = host1.log.lines(level=logging.WARNING)
    assert [part for part in parts if part not in line] == []


async def test_the_wall_clock_has_no_say(autojump_clock, cluster, monkeypatch):
    host1, _ = await cluster.start_hosts(2, addr_timeout=1)
    await host1.path("host2")
    pending = host1.ask("dead")
    for step in 1e9, -1e9:
        await trio.sleep(1)
        monkeypatch.setattr(time, "time", lambda step=step: 1.8e9 + step)
    assert (await pending).seconds == pytest.approx(9.07, abs=0.1)
    assert host1.ask("host2").path.dlid == 12


def changed(payload, offset, value):
    return payload[:offset] + bytes([value]) + payload[offset + 1 :]


GOOD = request_from("stranger")
BAD_DATAGRAMS = {
    "empty": {"payload": b""},
    "short": {"payload": GOOD[:255]},
    "oversized": {"payload": GOOD + bytes(1792)},
    "version": {"payload": changed(GOOD, 0, 2)},
    "class": {"payload": changed(GOOD, 1, 3)},
    "class version": {"payload": changed(GOOD, 2, 9)},
    "method": {"payload": changed(GOOD, 3, 2)},
    "status": {"payload": changed(GOOD, 4, 1)},
    "control": {"payload": changed(GOOD, 7, 0)},
    "destination type 0": {"payload": changed(GOOD, 16, 0)},
    "source type 0": {"payload": changed(GOOD, 18, 0)},
    "source type 6": {"payload": changed(GOOD, 18, 6)},
    "no groups": {"payload": changed(GOOD, 20, 0)},
    "200 groups": {"payload": changed(GOOD, 20, 200)},
    "empty name": {"payload": changed(GOOD, 88, 0)},
    "foreign group": {"payload": changed(GOOD, 153, 0)},
    "unasked reply": {"payload": PeerResponse(7, [GROUP]).encode()},
    "no GRH": {"payload": GOOD, "gid": None},
    "multicast sender": {"payload": GOOD, "gid": GROUP},
    "LID 0": {"payload": GOOD, "lid": 0},
    "multicast LID": {"payload": GOOD, "lid": 0xC001},
    "our GID elsewhere": {"payload": GOOD, "gid": Gid("fe80::200:0:0:101")},
}


@pytest.mark.parametrize("name", BAD_DATAGRAMS)
async def test_a_bad_datagram_is_counted_and_dropped(autojump_clock, cluster, name):
    (host1,) = await cluster.start_hosts(1)
    await hear(host1, **BAD_DATAGRAMS[name])
    assert (sum(host1.statistics.drops.values()), cached(host1)) == (1, set())
    await hear(host1, GOOD)
    assert cached(host1) == {"stranger"}


async def test_random_datagrams_stop_no_queue(autojump_clock, cluster):
    host1, _ = await cluster.start_hosts(2)
    random = Random(1)
    for channel in host1.port.channels.values():
        for size in [256] * 100 + list(range(100)):
            channel.deliver(Datagram(random.randbytes(size), 1, 1, STRANGER))
    assert (await host1.path("host2")).dlid == 12
    assert (sum(host1.statistics.drops.values()), cached(host1)) == (400, {"host2"})


async def test_a_peer_cannot_take_over_our_address_or_another_ports_lid(autojump_clock, cluster):
    host1, _, host3 = await cluster.start_hosts(3)
    for source in "host1", 12, Gid("fe80::200:0:0:201"):
        await hear(host1, request_from(source, "host1"), host3.gid, host3.lid)
    assert len([packet for packet in host1.sent() if packet.target.lid == 13]) == 3
    assert [(await host1.path(form)).dlid for form in ("host1", 12)] == [11, 12]


async def test_broken_queue_pairs_are_replaced(autojump_clock, cluster):
    host1, _ = await cluster.start_hosts(2)
    for channel in host1.port.channels.values():
        channel.deliver(FabricError("the queue has failed"))
    await trio.sleep(1)
    assert (await host1.path("host2")).dlid == 12
    assert len(host1.port.channels) == 2


async def test_overheard_addresses_displace_none_that_a_client_uses(autojump_clock, cluster):
    host1 = await cluster.add().start(limits=Limits(entries=3))
    await cluster.start_hosts(4)
    await host1.path("host2")
    for number in range(20):
        await hear(host1, request_from(f"heard{number}"))
    assert cached(host1) == {"host2", "heard17", "heard18", "heard19"}
    for name in "host3", "host4", "host5":
        await host1.path(name)
    assert "host2" not in cached(host1) and {"host3", "host4", "host5"} < cached(host1)


async def test_with_too_many_lookups_a_new_one_is_refused_at_once(autojump_clock, cluster):
    (host1,) = await cluster.start_hosts(1, limits=Limits(lookups=2))
    assert [host1.ask(name).answers for name in ("a", "b")] == [[], []]
    assert host1.ask("c").status == Status.ENOMEM
    assert host1.ask("host1").status == 0


async def test_a_silent_sa_is_not_blamed_on_the_peer(autojump_clock, cluster):
    host1, _ = await cluster.start_hosts(2)
    cluster.subnet.sa.is_running = False
    assert await host1.status("host2") == Status.ETIMEDOUT
    (line,) = host1.log.lines("cannot resolve")
    assert "subnet manager is probably down" in line and "peer is probably" not in line


async def test_a_flood_of_one_failure_leaves_the_others_in_the_status(autojump_clock, cluster):
    (host1,) = await cluster.start_hosts(1)
    await host1.ask("dead")
    for lid in range(100, 200):
        await host1.ask(lid)
    errors = [message for _, message in host1.statistics.last_errors]
    assert len(errors) == 10 and "dead" in errors[0] and "LID 199" in errors[-1]


async def test_remote_clients_have_their_own_share_of_lookups(autojump_clock, cluster):
    host1, _ = await cluster.start_hosts(2, limits=Limits(lookups=2, remote_lookups=2))
    remote = [host1.ask(f"dead{number}", remote=True) for number in range(3)]
    assert remote[2].status == host1.ask(12, query_sa=True, remote=True).status == Status.ENOMEM
    assert (await host1.path("host2")).dlid == 12


async def test_without_cap_net_raw_routes_work_and_addresses_fail_at_once(autojump_clock, cluster):
    host1 = cluster.add()
    host1.machine.fabric.has_cap_net_raw = False
    await host1.start()
    host2 = await cluster.add().start()
    assert [(await host1.path(form)).dlid for form in (12, host2.gid, "host1")] == [12, 12, 11]
    for name in "host2", "192.0.2.2":
        pending = await host1.ask(name)
        assert pending.status == Status.ENODATA and pending.seconds < 0.1
    assert host1.log.lines("CAP_NET_RAW", logging.WARNING)


async def test_a_remote_flood_costs_no_local_lookup(autojump_clock, cluster):
    host1, *others = await cluster.start_hosts(9)

    async def flood():
        for n in range(200):
            for k in range(25):
                host1.ask(f"absent{n}-{k}", remote=True)
            await trio.sleep(0.025)

    cluster.nursery.start_soon(flood)
    await trio.sleep(2.5)
    asked = []
    for node in others:
        asked.append(host1.ask(node.name))
        await trio.sleep(0.1037)
    got = [((await each).status, round(each.seconds, 2)) for each in asked]
    assert all(status == 0 for status, _ in got)


async def test_checks_that_nobody_waits_for_leave_room(autojump_clock, cluster):
    host1 = await cluster.add().start(limits=Limits(lookups=2))
    for _ in range(3):
        cluster.add()
    for lid in 12, 13, 14:
        await host1.path(lid)
    cluster.subnet.sa.is_running = False
    host1.change()
    await trio.sleep(1)
    await host1.path(12)
    await host1.path(13)
    await trio.sleep(600)  # nobody waits for anything
    assert await host1.status(14) == 0


async def test_a_local_client_does_not_wait_behind_remote_ones(autojump_clock, cluster):
    host1, _ = await cluster.start_hosts(2)
    for name in [*map("early{}".format, range(99)), "host2", *map("late{}".format, range(99))]:
        host1.ask(name, remote=True)
    assert (await host1.ask("host2")).seconds < 0.05


async def test_no_subnet_timeout_keeps_a_client_waiting_for_long(autojump_clock, cluster):
    host1 = cluster.add()
    host1.change(subnet_timeout=31)
    await host1.start()
    assert (await host1.ask("dead")).seconds < 20


async def test_a_fault_in_a_lookup_leaves_no_later_request_waiting(autojump_clock, cluster):
    host1, _ = await cluster.start_hosts(2)
    fault = mock.patch.object(host1.endpoints[0].peers, "ask", side_effect=KeyError)
    with fault, pytest.raises(KeyError):
        host1.ask("host2")
    assert (await host1.path("host2")).dlid == 12
    assert host1.daemon.context.local_lookups.used == 0
