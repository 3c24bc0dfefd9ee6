"""Changes that raise no event: audits, `acme -v` and `acme cache recheck`."""

import logging

import attrs
import pytest
import trio

from ibacm.cache.policy import Caller
from libacm.path import PathRecord
from tests.simulated.test_preloading import HOSTS, write_routes

TABLES = {"route_prefetch": "yes", "prefetch_spread": 0}
HOUR = 3600


async def with_table(cluster, peers=100, **options):
    """The next table is an hour away at most, and rarely within a test."""
    node, others = cluster.add(), [cluster.add() for _ in range(peers)]
    await node.start(**{"route_audit": 60, **TABLES, **options})
    await trio.sleep(1)
    await node.reload(options=attrs.evolve(node.daemon.context.options, prefetch_spread=100 * HOUR))
    cluster.packets.clear()
    return node, others


def counts(node):
    audits = node.endpoints[0].auditor.counts
    return audits.audits, audits.mismatches, audits.changed_peers


def new_policy(cluster):
    cluster.subnet.sa.service_level = lambda query: 5


async def test_one_use_a_minute_is_audited_and_no_answer_waits_for_it(autojump_clock, cluster):
    node, peers = await with_table(cluster)
    for _ in range(600):
        assert node.ask(peers[0].gid).status == 0
        await trio.sleep(1)
    assert (len(node.path_queries()), counts(node)) == (10, (10, 0, 0))
    assert node.endpoints[0].cache.routes.by_gid(peers[0].gid.packed).origin.value == "table"
    await trio.sleep(HOUR)
    assert len(node.path_queries()) == 10


async def test_a_reload_turns_audits_off_and_on(autojump_clock, cluster):
    node, peers = await with_table(cluster, peers=1)
    for seconds, audits in (0, 0), (30, 1):
        await node.reload(options=attrs.evolve(node.daemon.context.options, route_audit=seconds))
        await trio.sleep(100)
        await node.path(peers[0].gid)
        await trio.sleep(1)
        assert counts(node)[0] == audits


@pytest.mark.parametrize("finder", ["audit", "acme -v"])
async def test_one_mismatch_has_all_routes_checked_and_a_table_scheduled(
    autojump_clock, cluster, finder
):
    node, peers = await with_table(cluster, hosts=HOSTS)
    new_policy(cluster)
    await trio.sleep(60 if finder == "audit" else 1)
    cached = await node.path(peers[0].gid)
    if finder == "acme -v":
        await node.ask(cached, query_sa=True)
    await trio.sleep(1)
    assert {(await node.path(peer.gid)).sl for peer in peers} == {5}
    assert (await node.path("host2")).sl == 5 and node.address_requests() == []
    (line,) = node.log.lines(level=logging.WARNING)
    assert "SL 5 (cached: 0)" in line and counts(node) == (1, 1, 0)
    assert cluster.subnet.sa.table_queries == 1
    await node.reload(options=attrs.evolve(node.daemon.context.options, prefetch_spread=0))
    await trio.sleep(1)
    assert cluster.subnet.sa.table_queries == 2


async def test_a_route_with_a_class_is_audited_with_its_class(autojump_clock, cluster):
    cluster.subnet.sa.service_level = lambda query: query.qos_class
    node, (peer,) = await with_table(cluster, peers=1)
    for _ in range(3):
        assert (await node.path(PathRecord(dgid=peer.gid, qos_class=3))).sl == 3
        await trio.sleep(61)
    assert counts(node) == (2, 0, 0)


@pytest.mark.parametrize("finder", ["audit", "acme -v"])
@pytest.mark.parametrize("change", [{"active": False}, {"lid": 900}], ids=["gone", "moved"])
async def test_one_peer_that_has_changed_costs_only_its_own_row(
    autojump_clock, cluster, finder, change
):
    node, (changed, *peers) = await with_table(cluster)
    changed.change(**change)
    await trio.sleep(60 if finder == "audit" else 1)
    cached = await node.path(changed.gid)
    if finder == "acme -v":
        await node.ask(cached, query_sa=True)
    await trio.sleep(1)
    cluster.packets.clear()
    assert [node.ask(peer.gid).path.dlid for peer in peers] == [peer.lid for peer in peers]
    assert (node.path_queries(), node.statistics.stale_answers, counts(node)) == ([], 0, (1, 0, 1))
    answer = await node.ask(changed.gid)
    assert answer.path.dlid == 900 if "lid" in change else answer.status


async def test_two_audits_in_a_row_that_find_new_lids_are_a_mismatch(autojump_clock, cluster):
    node, peers = await with_table(cluster)
    for peer in peers:
        peer.change(lid=peer.lid + 1000)
    for peer in peers[:2]:
        await trio.sleep(61)
        await node.path(peer.gid)
    await trio.sleep(1)
    assert [(await node.path(peer.gid)).dlid for peer in peers] == [peer.lid for peer in peers]


async def test_an_audit_of_a_sampled_table_fails_its_sample(autojump_clock, cluster):
    node, peers = await with_table(cluster)
    for peer in peers[-2:]:
        peer.change(lid=peer.lid + 1000)
    cluster.subnet.restart_sm()
    await trio.sleep(1)
    for peer in peers[:40]:
        await node.path(peer.gid)
    await trio.sleep(60)
    await node.path(peers[-2].gid)
    await trio.sleep(1)
    assert (await node.path(peers[-1].gid)).dlid == peers[-1].lid


async def test_a_mismatch_outdates_the_route_file(
    autojump_clock, cluster, tmp_path, inline_threads
):
    options = write_routes(tmp_path / "routes", [11, 12, 13], sl=0)
    node, *peers = (
        await cluster.add().start(route_audit=60, **options),
        cluster.add(),
        cluster.add(),
    )
    new_policy(cluster)
    await trio.sleep(61)
    await node.path(peers[0].gid)
    await trio.sleep(1)
    await node.reload()
    assert (await node.path(peers[1].gid)).sl == 5


async def test_the_groups_routes_are_not_audited(autojump_clock, cluster):
    host1, _ = await cluster.start_hosts(2, route_prot="acm", route_audit=60)
    for _ in range(3):
        await host1.path("host2")
        await trio.sleep(61)
    assert host1.path_queries() == []


async def test_a_recheck_sends_nothing_until_a_route_is_used_and_then_checks_each(
    autojump_clock, cluster
):
    node, peers = await with_table(cluster, route_audit=0, hosts=HOSTS)
    last = peers[-1].gid
    cluster.subnet.sa.service_level = lambda query: 5 * (query.dgid == last)
    node.endpoints[0].doubt_routes(check_each=True)
    await trio.sleep(10)
    assert node.path_queries() == [] and cluster.subnet.sa.table_queries == 1
    assert [(await node.path(peer.gid)).sl for peer in peers] == [0] * 99 + [5]
    assert node.ask("host2").path.dlid == 12


@pytest.mark.parametrize("sa_answers", [True, False])
async def test_the_kernel_gets_no_unchecked_row_of_a_sampled_table(
    autojump_clock, cluster, sa_answers
):
    node, peers = await with_table(cluster, route_audit=0)
    old_lid = peers[-1].lid
    peers[-1].change(lid=900)
    cluster.subnet.restart_sm()
    await trio.sleep(1)
    for peer in peers[:40]:
        await node.path(peer.gid)
    assert node.ask(peers[-1].gid).path.dlid == old_lid
    cluster.subnet.sa.is_running = sa_answers
    answer = await node.ask(peers[-1].gid, caller=Caller.KERNEL)
    assert answer.path.dlid == 900 if sa_answers else (answer.status and answer.seconds <= 1)


async def test_behind_a_dead_sa_the_checks_of_a_route_end_when_it_expires(autojump_clock, cluster):
    node, peer = await cluster.add().start(route_timeout=1), cluster.add()
    await node.path(peer.gid)
    cluster.subnet.sa.is_running = False
    node.change()
    await trio.sleep(1)
    assert (await node.path(peer.gid)).dlid == peer.lid
    await trio.sleep(90)
    cluster.packets.clear()
    await trio.sleep(HOUR)
    assert (node.path_queries(), node.endpoints[0].lookups.active) == ([], {})
