"""What the cache does with a fetched table, and with its routes after an event."""

import attrs
import pytest
import trio

from ibacm.base.retry import Outcome
from libacm.addresses import Gid
from libacm.path import PathRecord
from libacm.wire import Status

PEERS = 100


def table_of(node):
    sa, endpoint = node.cluster.subnet.sa, node.endpoints[0]
    gids = [gid for port in node.cluster.subnet.ports for gid in port.state.gids]
    paths = [sa.find_path(PathRecord(dgid=gid, sgid=node.gid, pkey=0xFFFF)) for gid in gids]
    return b"".join(map(bytes, paths)), endpoint.cache.tick()


async def with_table(cluster, count=PEERS, **options):
    """The next table is due, but not for years."""
    host1 = await cluster.add().start(
        **{"route_prefetch": "yes", "prefetch_spread": 10**9, **options}
    )
    peers = [cluster.add() for _ in range(count)]
    await host1.endpoints[0].take_table(*table_of(host1))
    return host1, peers


async def ask_all(node, peers, at_once):
    requests = []
    for peer in peers:
        requests.append(node.ask(peer.gid))
        if not at_once:
            await requests[-1]
    return [(await each).path.dlid for each in requests]


async def test_it_serves_lids_gids_and_known_addresses_but_no_other_class(autojump_clock, cluster):
    host1, peers = await with_table(cluster, hosts={"listed": Gid("fe80::200:0:0:201")})
    wanted = cluster.subnet.sa.find_path(PathRecord(dlid=12, slid=11))
    assert {host1.ask(form).path for form in ("listed", 12, peers[0].gid)} == {wanted}
    await host1.path(PathRecord(dlid=12, qos_class=2))
    await host1.path(cluster.add().lid)
    assert len(host1.path_queries()) == 2


@pytest.mark.parametrize("at_once", [False, True])
async def test_after_an_event_32_checks_stand_for_all(autojump_clock, cluster, at_once):
    host1, peers = await with_table(cluster)
    cluster.subnet.restart_sm()
    await trio.sleep(1)
    cluster.subnet.delay, began = lambda: 0.001, trio.current_time()
    assert await ask_all(host1, peers, at_once) == [peer.lid for peer in peers]
    assert trio.current_time() - began < 0.1
    assert (len(host1.path_queries()), host1.statistics.stale_answers) == (32, PEERS - 32)
    await host1.endpoints[0].take_table(*table_of(host1))
    assert set(host1.states().values()) == {"READY"}


@pytest.mark.parametrize("at_once", [False, True])
@pytest.mark.parametrize(
    ("moved", "options"),
    [((31, 70), {}), ((70,), {"serve_stale": False}), ((70,), {"route_prefetch": "no"})],
    ids=["one of them has moved", "serve_stale no", "no table will follow"],
)
async def test_or_else_each_is_checked(autojump_clock, cluster, at_once, moved, options):
    host1, peers = await with_table(cluster, **options)
    for number in moved:
        peers[number].change(lid=1000 + number)
    cluster.subnet.restart_sm()
    await trio.sleep(1)
    assert await ask_all(host1, peers, at_once) == [peer.lid for peer in peers]
    assert (len(host1.path_queries()), host1.statistics.stale_answers) == (PEERS, 0)


async def test_after_an_event_an_announced_move_fails_the_sample(autojump_clock, cluster):
    host1, peers = await with_table(cluster)
    peers[70].change(lid=1000)
    cluster.subnet.restart_sm()
    await peers[70].start(announce=True)
    await trio.sleep(5)
    assert await ask_all(host1, peers, False) == [peer.lid for peer in peers]
    assert len(host1.path_queries()) == PEERS


async def test_behind_a_silent_sa_only_the_sample_is_asked_for(autojump_clock, cluster):
    host1, peers = await with_table(cluster)
    cluster.subnet.sa.is_running = False
    host1.change()
    await trio.sleep(1)
    with trio.fail_after(0.3):
        assert await ask_all(host1, peers, True) == [peer.lid for peer in peers]
    cluster.subnet.sa.is_running = True
    await trio.sleep(60)
    assert len({query.dgid for query in host1.path_queries()}) == 32


@pytest.mark.parametrize("status", [Status.ENOMEM, Status.EINVAL], ids=["shed", "error"])
async def test_a_check_without_a_verdict_is_no_part_of_the_sample(autojump_clock, cluster, status):
    host1, peers = await with_table(cluster)
    for peer in peers:
        peer.change(lid=1000 + peer.lid)
    host1.change()
    await trio.sleep(1)
    requests = [host1.ask(peer.gid) for peer in peers[:40]]
    sa = host1.endpoints[0].info.sa
    for query in list(sa._open):
        sa.finish(query, Outcome(status, is_answer=status == Status.EINVAL))
    for each in requests:
        await each
    await trio.sleep(1)
    assert await ask_all(host1, peers[40:], False) == [peer.lid for peer in peers[40:]]


async def test_a_burst_of_events_fails_no_route_outside_the_sample(autojump_clock, cluster):
    host1, peers = await with_table(cluster, 200)
    cluster.subnet.sa.is_running = False
    host1.change()
    await trio.sleep(1)
    requests = [host1.ask(peer.gid) for peer in peers]
    for _ in range(6):
        host1.change()
        await trio.sleep(0.01)
    assert [(await each).path.dlid for each in requests] == [peer.lid for peer in peers]


@pytest.mark.parametrize("news", ["heard", "answer", "denial", "event"])
async def test_a_table_does_not_overrule_later_news(autojump_clock, cluster, news):
    host1, host2, host3 = await cluster.start_hosts(3)
    old = table_of(host1)
    host2.change(**({"active": False} if news == "denial" else {"lid": 40}))
    await trio.sleep(1)
    if news == "heard":
        await host2.path("host3")
    elif news == "event":
        host1.change()
    else:
        await host1.ask(host2.gid)
    await trio.sleep(10)
    await host1.endpoints[0].take_table(*old)
    answer = await host1.ask(host2.gid)
    assert answer.status == Status.ENODATA if news == "denial" else answer.path.dlid == 40
    assert await host1.status(12) == Status.ENODATA
    assert (await host1.path(host3.gid)).dlid == 13


async def test_a_new_table_replaces_the_old_whole(autojump_clock, cluster):
    host1, peers = await with_table(cluster)
    await host1.path(PathRecord(dgid=peers[0].gid, qos_class=1))
    gone, lids = peers.pop(), [peer.lid for peer in peers]
    gone.change(active=False)
    for peer in peers:
        peer.change(active=False)
    for peer, lid in zip(peers, reversed(lids)):
        peer.change(active=True, lid=lid)
    await host1.endpoints[0].take_table(*table_of(host1))
    assert [host1.ask(peer.lid).path.dgid for peer in peers] == [peer.gid for peer in peers]
    assert (await host1.path(PathRecord(dgid=peers[0].gid, qos_class=1))).dlid == peers[0].lid
    assert await host1.status(gone.gid) == Status.ENODATA


async def test_aliases_have_a_row_each_and_their_lid_is_left_to_the_sa(autojump_clock, cluster):
    host1, host2 = await cluster.add().start(), cluster.add()
    gids = host2.gid, Gid("fe80::71")
    host2.change(gids=gids)
    for _ in range(2):
        await host1.endpoints[0].take_table(*table_of(host1))
        first, alias = (host1.ask(gid).path for gid in gids)
        assert alias == attrs.evolve(first, dgid=gids[1])
    assert await host1.path(12) == first
    assert len(host1.path_queries()) == 1
