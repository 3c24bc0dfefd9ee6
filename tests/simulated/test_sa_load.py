"""The SA client behind a distant SA, and behind one that drops some kinds of query."""

import pytest
import trio

from ibacm.mad.sa import SA_CLASS, Attribute, parse_sa_mad
from libacm.wire import Status

ABSENT_LIDS = range(100, 5100)  # the SA denies each, which takes it as long as a path


@pytest.mark.parametrize("lost_query", [None, 20])
async def test_a_burst_that_can_finish_behind_a_distant_sa_is_not_cut(
    autojump_clock, cluster, lost_query
):
    """A loss halves the window while it still widens."""
    (host1,) = await cluster.start_hosts(1)
    cluster.subnet.delay = lambda: 0.01
    cluster.packets.clear()
    cluster.lose = lambda packet: len(cluster.packets) == lost_query
    requests = [await each for each in [host1.ask(lid) for lid in ABSENT_LIDS]]
    assert {each.status for each in requests} == {Status.ENODATA}
    assert max(each.seconds for each in requests) < (2.5 if lost_query else 1.8)


async def test_a_burst_that_cannot_finish_is_cut_to_what_the_widest_window_sends(
    autojump_clock, cluster
):
    (host1,) = await cluster.start_hosts(1)
    cluster.subnet.delay = lambda: 0.045
    requests = [await each for each in [host1.ask(lid) for lid in range(100, 6100)]]
    refused = [each for each in requests if each.status == Status.ENOMEM]
    assert len(requests) - len(refused) > 0.9 * 64 * 6 / 0.09
    assert min(each.seconds for each in refused) < 1.5
    assert max(each.seconds for each in requests) < 6.2


async def test_an_sa_that_takes_longer_than_a_slot_is_not_asked_twice(autojump_clock, cluster):
    (host1,) = await cluster.start_hosts(1)
    cluster.subnet.delay = lambda: 0.1
    requests = [await each for each in [host1.ask(lid) for lid in ABSENT_LIDS[:200]]]
    assert {each.status for each in requests} == {Status.ENODATA}
    assert max(each.seconds for each in requests) < 6
    assert cluster.subnet.sa.path_queries < 205


def drop_all(cluster, attribute):
    def is_dropped(packet):
        payload = packet.datagram.payload
        return payload[1] == SA_CLASS and parse_sa_mad(payload).attribute == attribute

    cluster.lose, cluster.subnet.sa.answers_tables = is_dropped, False


@pytest.mark.parametrize("attribute", [Attribute.LINK_RECORD, Attribute.SWITCH_INFO_RECORD])
async def test_an_sm_that_drops_optional_queries_counts_as_healthy(
    autojump_clock, cluster, attribute
):
    drop_all(cluster, attribute)
    (host1,) = await cluster.start_hosts(1, route_prefetch="yes")
    sa = host1.endpoints[0].info.sa
    while not host1.log.lines("could not fetch the table"):
        assert trio.current_time() < 3000 and not sa.is_silent
        await trio.sleep(1)
    assert len(host1.sa_mads(attribute)) >= 3
    assert sa.timeout_time == 0
    assert not any(host1.statistics.timeouts.values())
    assert not any(host1.statistics.retries.values())
    assert host1.sa_mads(Attribute.CLASS_PORT_INFO) == [], "umad was tried in place of verbs"


@pytest.mark.parametrize("sa_depth", [None, 1])
async def test_a_dropped_optional_query_holds_up_no_path(autojump_clock, cluster, sa_depth):
    drop_all(cluster, Attribute.LINK_RECORD)
    (host1,) = await cluster.start_hosts(1, route_prefetch="yes", sa_depth=sa_depth)
    cluster.subnet.delay = lambda: 0.0001
    window = host1.endpoints[0].info.sa.window
    while not host1.sa_mads(Attribute.LINK_RECORD):
        await trio.sleep(0.01)
    requests = [await each for each in [host1.ask(lid) for lid in range(100, 200)]]
    assert max(each.seconds for each in requests) < 0.15
    size = window.size
    await trio.sleep(7)
    assert window.size == size >= (sa_depth or 32)


async def test_an_open_optional_query_does_not_hide_a_dead_sa(autojump_clock, cluster):
    drop_all(cluster, Attribute.LINK_RECORD)
    (host1,) = await cluster.start_hosts(1, route_prefetch="yes")
    sa = host1.endpoints[0].info.sa
    while not host1.sa_mads(Attribute.LINK_RECORD):
        await trio.sleep(0.01)
    cluster.subnet.sa.is_running = False
    sa.probe(since=trio.current_time())
    await trio.sleep(1.5)
    assert sa.is_silent
