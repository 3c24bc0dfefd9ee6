"""When tables are fetched, and what a failed fetch costs. Time is virtual."""

import attrs
import pytest
import trio

from ibacm.mad.sa import Attribute, Method, parse_sa_mad
from libacm.addresses import Address
from libacm.path import PathRecord
from libacm.wire import Status
from tests.cluster import named

HOUR, DAY = 3600, 86_400
AT_ONCE = {"route_prefetch": "yes", "prefetch_spread": 0}


def port_of(node):
    return node.daemon.resolver.devices.ports[0]


def table_times(*nodes):
    packets = [packet for node in nodes for packet in node.sent()]
    return [each.time for each in packets if each.datagram.payload[1:4] == b"\x03\x02\x12"]


def single_queries(node):
    return sum(mad.method == Method.GET for mad in node.sa_mads(Attribute.PATH_RECORD))


def failures(node):
    return node.log.lines("could not fetch")


async def reload(node, **options):
    await node.reload(options=attrs.evolve(node.daemon.context.options, **options))


@pytest.fixture
async def sa(cluster):
    return cluster.subnet.sa


@pytest.fixture
async def pair(cluster):
    return cluster.add(), cluster.add()


async def test_with_the_table_in_a_request_sends_nothing(pair, sa, autojump_clock):
    node, other = pair
    await node.start(hosts={"host2": other.gid}, **AT_ONCE)
    await trio.sleep(1)
    paths = [await node.path(each) for each in (other.gid, other.lid, "host2")]
    assert (sa.table_queries, sa.path_queries, node.address_requests()) == (1, 0, [])
    query = PathRecord(dgid=other.gid, sgid=node.gid, reversible=True, pkey=0xFFFF)
    assert paths == [sa.find_path(query)] * 3


async def test_until_it_arrives_and_for_what_it_lacks_the_sa_is_asked_singly(
    cluster, pair, sa, autojump_clock
):
    node, other = pair
    await node.start(route_prefetch="yes", prefetch_spread=HOUR)
    assert (await node.path(other.gid)).dlid == other.lid
    assert (sa.table_queries, sa.path_queries) == (0, 1)
    while not sa.table_queries:
        await trio.sleep(60)
    late = cluster.add()
    await node.path(late.gid)
    await node.path(PathRecord(dgid=other.gid, qos_class=7))
    assert (sa.table_queries, sa.path_queries) == (1, 3)


@pytest.mark.parametrize("options", [{}, {"route_prefetch": "yes", "route_timeout": 0}])
async def test_when_it_is_off_only_a_command_fetches(pair, sa, options, autojump_clock):
    node, _ = pair
    await node.start(**options)
    node.change()
    await trio.sleep(HOUR)
    assert (sa.table_queries, port_of(node).prefetcher.fetches()) == (0, [])
    (fetch,) = await port_of(node).prefetcher.fetch_now()
    assert (fetch.pkey, fetch.rows, fetch.problem, fetch.due_in) == (0xFFFF, 2, "", None)
    await trio.sleep(3 * DAY)
    assert sa.table_queries == 1


async def test_a_reload_turns_it_on_and_off(pair, sa, autojump_clock):
    node, _ = pair
    await node.start()
    await reload(node, **AT_ONCE)
    await trio.sleep(1)
    assert sa.table_queries == 1
    await reload(node, route_prefetch="no")
    await trio.sleep(3 * DAY)
    assert sa.table_queries == 1


@pytest.mark.parametrize(("setting", "pkeys"), [("yes", {0xFFFF}), ("all", {0xFFFF, 0x8002})])
async def test_each_partition_has_a_table_and_one_is_in_flight(
    cluster, sa, setting, pkeys, autojump_clock
):
    node = cluster.add((0xFFFF, 0x8002))
    sa.seconds_per_table = 1
    addresses = named("a") + named("b", pkey=0x8002)
    await node.start(addresses=addresses, route_prefetch=setting, prefetch_spread=0)
    await trio.sleep(10)
    assert {each.pkey for each in port_of(node).prefetcher.fetches() if each.rows} == pkeys
    times = table_times(node)
    assert (len(times), times[-1] - times[0]) == (len(pkeys), pytest.approx(len(pkeys) - 1))


async def test_fetches_are_spread_after_start_up_and_after_a_burst_of_events(
    cluster, autojump_clock
):
    nodes = [cluster.add() for _ in range(60)]
    for node in nodes:
        await node.start(addr_prot="none", route_prefetch="yes", prefetch_spread=300)
    for _ in range(2):
        began = trio.current_time()
        await trio.sleep(HOUR)
        times = [
            next(time for time in table_times(node) if time >= began) - began for node in nodes
        ]
        assert max(times) < 301
        assert all(10 <= sum(at <= time < at + 100 for time in times) <= 30 for at in (0, 100, 200))
        for _ in range(10):
            cluster.subnet.restart_sm()
            await trio.sleep(0.001)
    assert len(table_times(*nodes)) == 60 * 3  # the first, its follow-up, and one for the burst


@pytest.mark.parametrize(("minutes", "period"), [(-1, DAY), (60, HOUR)])
async def test_a_table_is_renewed_before_its_routes_expire(pair, minutes, period, autojump_clock):
    node, other = pair
    await node.start(route_prefetch="yes", prefetch_spread=60, route_timeout=minutes)
    await trio.sleep(720)
    for _ in range(1000):
        await node.path(other.gid)
        await trio.sleep(period / 200)
    times = table_times(node)[1:]  # from the follow-up to the first
    gaps = [later - earlier for earlier, later in zip(times, times[1:])]
    assert len(set(gaps)) == 5 and all(period - 80 < gap < period for gap in gaps)
    assert single_queries(node) == 0


async def test_so_is_one_whose_route_timeout_a_reload_has_lifted(pair, autojump_clock):
    node, other = pair
    await node.start(route_timeout=60, **AT_ONCE)
    await trio.sleep(1)
    await reload(node, route_timeout=-1)
    await trio.sleep(2 * HOUR)
    await node.path(other.gid)
    assert (len(table_times(node)), single_queries(node)) == (2, 0)


async def test_a_short_route_timeout_does_not_outpace_the_spread(pair, sa, autojump_clock):
    await pair[0].start(route_prefetch="yes", prefetch_spread=HOUR, route_timeout=1)
    await trio.sleep(100 * HOUR)
    assert 80 < sa.table_queries < 120


async def test_an_event_during_a_fetch_calls_for_another(pair, sa, autojump_clock):
    node, _ = pair
    sa.seconds_per_table = 5
    await node.start(addr_prot="none", **AT_ONCE)
    await trio.sleep(1)
    node.change()
    await trio.sleep(HOUR)
    first, second, _follow_up = table_times(node)
    assert second - first == pytest.approx(5)


async def test_a_new_sm_gets_no_table_query_until_its_first_sweep_is_over(
    cluster, pair, sa, autojump_clock
):
    node, _ = pair
    await node.start(**AT_ONCE)
    await trio.sleep(1)
    cluster.subnet.restart_sm()
    sa.is_running = False
    await trio.sleep(100)
    sa.is_running = True
    await trio.sleep(10)
    assert (len(table_times(node)), failures(node)) == (2, [])


@pytest.mark.parametrize("new_sm", [False, True])
async def test_a_restored_table_is_fetched_again_only_when_due(
    cluster, pair, sa, new_sm, autojump_clock
):
    node, _ = pair
    await node.start(**AT_ONCE)
    await trio.sleep(DAY / 2)
    snapshot = node.daemon.snapshot()
    await node.stop()
    if new_sm:
        cluster.subnet.restart_sm()
    cluster.subnet.delay = lambda: 0.01
    await node.start(snapshot=snapshot, **AT_ONCE)
    await trio.sleep(DAY / 2 - HOUR)
    assert sa.table_queries == 2 + new_sm
    await trio.sleep(2 * HOUR)
    assert sa.table_queries == 3


SPOILERS = {
    "no reply in 16 s": None,
    "is empty": lambda table: table[:56],
    "is cut short": lambda table: table[:-64],
    'refused with "no resources"': lambda table: table[:4] + b"\x01\x00" + table[6:],
    "from another port": lambda table: table[:-30] + b"\xee" + table[-29:],
}


@pytest.mark.parametrize("cause", SPOILERS)
async def test_a_bad_table_changes_nothing_is_logged_once_and_is_retried(
    pair, sa, cause, autojump_clock
):
    node, other = pair
    await node.start(**AT_ONCE)
    await trio.sleep(1)
    before, sound = await node.path(other.gid), sa.table
    sa.service_level = lambda query: 5
    sa.answers_tables = SPOILERS[cause] is not None
    sa.table = lambda port, query: SPOILERS[cause](sound(port, query))
    (fetch,) = await port_of(node).prefetcher.fetch_now()
    assert cause in fetch.problem and fetch.rows == 2
    await trio.sleep(HOUR)
    assert (await node.path(other.gid), sa.path_queries) == (before, 0)
    assert len(failures(node)) == 1 and cause in failures(node)[0]
    times = table_times(node)[1:]
    assert len(times) > 10 and all(120 <= b - a <= 256 for a, b in zip(times, times[1:]))

    sa.answers_tables, sa.table = True, sound
    await trio.sleep(300)
    assert (await node.path(other.gid)).sl == 5
    assert port_of(node).prefetcher.fetches()[0].problem == ""


async def test_a_new_sm_is_not_made_to_wait_for_the_retry(cluster, pair, sa, autojump_clock):
    node, _ = pair
    sa.is_running = False
    await node.start(**AT_ONCE)
    await trio.sleep(20)
    cluster.subnet.restart_sm()
    await trio.sleep(1)
    assert (len(failures(node)), port_of(node).prefetcher.fetches()[0].rows) == (1, 2)


@pytest.mark.parametrize("loss", ["cable", "adapter"])
async def test_nobody_waits_for_the_table_of_a_port_that_has_gone(
    pair, sa, nursery, loss, autojump_clock
):
    node, _ = pair
    await node.start()
    sa.answers_tables = False

    async def lose():
        await trio.sleep(1)
        if loss == "cable":
            node.change(active=False)
        else:
            node.machine.fabric.remove(node.port.adapter)
            node.machine.note_device_change()

    nursery.start_soon(lose)
    with trio.fail_after(2):
        (fetch,) = await port_of(node).prefetcher.fetch_now()
    assert "went down" in fetch.problem
    await trio.sleep(60)
    assert (failures(node), node.port.channels_on(1)) == ([], [])


@pytest.mark.parametrize(
    ("top_lid", "spread"), [(100, 1), (1000, 20), (20_000, 8000), (None, 2000)]
)
async def test_auto_follows_the_subnets_size_or_assumes_a_large_one(
    cluster, top_lid, spread, autojump_clock
):
    def asks_the_size(packet):
        payload = packet.datagram.payload
        return len(payload) == 256 and parse_sa_mad(payload).attribute == Attribute.LINK_RECORD

    nodes = [cluster.add() for _ in range(30)]
    cluster.add().change(lid=top_lid or 100)
    cluster.lose = None if top_lid else asks_the_size
    began = trio.current_time()
    for node in nodes:
        await node.start(addr_prot="none", route_prefetch="yes")
    await trio.sleep(spread + 10)
    firsts = sorted(table_times(node)[0] - began for node in nodes)
    assert 0.25 * spread < firsts[15] < 0.75 * spread < firsts[-1] < 1.01 * spread


@pytest.mark.parametrize("events", [0, 1])
@pytest.mark.parametrize("spread", [None, 10])
async def test_it_fetches_again_while_the_cluster_is_still_booting(
    cluster, sa, spread, events, autojump_clock
):
    node = await cluster.add().start(route_prefetch="yes", prefetch_spread=spread)
    await trio.sleep(100)
    if events:  # its table is no larger, which says nothing so soon after the first
        node.change()
    await trio.sleep(100)
    late = cluster.add()
    await trio.sleep(DAY / 2)
    await node.path(late.gid)
    assert (sa.table_queries, sa.path_queries) == (3 + events, 0)


async def test_with_addr_prot_none_addresses_come_from_the_file_and_the_neighbour_table(
    cluster, pair, sa, autojump_clock
):
    (node, listed), neighbour = pair, cluster.add()
    node.machine.neighbours[Address.of("192.0.2.3")] = neighbour.gid
    await node.start(addr_prot="none", hosts={"host2": listed.gid}, **AT_ONCE)
    await trio.sleep(3 * DAY)  # past `addr_timeout`
    with trio.fail_after(0.1):
        lids = [(await node.path(each)).dlid for each in ("host2", "192.0.2.3")]
        statuses = [await node.status(each) for each in ("host3", "192.0.2.2")]
    assert (lids, statuses) == ([listed.lid, neighbour.lid], [Status.ENODATA] * 2)
    assert len(node.sent()) == sa.table_queries
