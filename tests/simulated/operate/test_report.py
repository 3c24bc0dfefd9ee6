"""The probes of `acme report` notice what is wrong, and cost the subnet little."""

import itertools

import pytest

from ib_acme.report import system
from ib_acme.report.probes import TABLE_SAMPLE, probe_all
from ibacm.config.options import Options
from ibacm.fabric.interface import FIRST_MULTICAST_LID
from ibacm.mad.sa import Attribute
from tests.cluster import open_cluster


@pytest.fixture
async def cluster(autojump_clock):
    async with open_cluster() as cluster:
        cluster.add()
        for _ in range(20):
            cluster.add()
        yield cluster


async def probe(cluster, with_table=True):
    findings = await probe_all(cluster.nodes[0].machine.fabric, Options(), with_table)
    return {each.check: each.detail for each in findings if each.is_broken}


async def test_a_healthy_subnet_gets_few_queries_and_no_peer_gets_anything(cluster):
    peer = await cluster.nodes[1].start()
    assert await probe(cluster, with_table=False) == {}
    sa, node = cluster.subnet.sa, cluster.nodes[0]
    assert (sa.table_queries, len(node.path_queries())) == (0, 2)
    assert await probe(cluster) == {}
    assert (sa.table_queries, sa.path_queries) == (1, 4 + TABLE_SAMPLE)
    assert len(node.sa_mads(Attribute.MC_MEMBER_RECORD)) == 4
    assert not any(peer.statistics.drops.values())


async def test_answers_that_differ(cluster):
    levels = itertools.count()
    cluster.subnet.sa.service_level = lambda query: min(15, next(levels)) % 15
    failed = await probe(cluster, with_table=False)
    assert failed == {"both answers": "verbs against umad: sl 0 against 1"}


async def test_a_table_that_differs_from_single_queries(cluster):
    cluster.subnet.sa.service_level = lambda query: query.num_paths  # 1 in a table's query
    assert (await probe(cluster))["table"].endswith("the table against a query: sl 1 against 0")


async def test_a_multicast_that_does_not_come_back(cluster):
    cluster.lose = lambda packet: packet.target.lid >= FIRST_MULTICAST_LID
    assert list(await probe(cluster)) == ["multicast"]


async def test_a_dead_sa_is_asked_twice_over_each_transport(cluster):
    cluster.subnet.sa.is_running = False
    assert list(await probe(cluster)) == ["SA over verbs", "SA over umad"]
    assert len(cluster.nodes[0].sent()) == 4


async def test_a_section_that_fails_costs_only_itself(desk, mock_clock, monkeypatch):
    await desk.open()
    monkeypatch.setattr("os.geteuid", lambda: 1000)
    monkeypatch.setattr(system, "ports", lambda: 1 / 0)
    ran = await desk.acme("report", "--json")
    sections = ran.json["sections"]
    assert (ran.status, sections["Ports"][-1]) == (0, "ZeroDivisionError: division by zero")
    assert "No program has asked" in sections["Usage"][-1]
