"""`acme usage`, and the totals by kind in the status and the metrics."""

import json
import os
from pathlib import Path

import pytest
import trio

from ibacm.admin.node_schema import Question
from ibacm.admin.remote import NodeQueries
from ibacm.base.usage import Identity, Kind
from libacm.wire import Opcode
from tests.messages import lookup, message
from tests.served_cluster import Connection
from tests.simulated.operate.desk import samples

NAME = Path("/proc/self/comm").read_text().rstrip("\n")


async def ask_as_a_job(desk, times):
    """For this node's own address, which needs no query, so that time can stand still."""
    with trio.socket.socket(trio.socket.AF_UNIX) as sock:
        await sock.connect(desk.service)
        for _ in range(times):
            await Connection(sock).ask(lookup("192.0.2.1", None))


async def test_an_unused_daemon_says_so(desk, mock_clock):
    await desk.open()
    status, out, _ = await desk.acme("usage")
    assert (status, out.count("\n")) == (0, 1)
    assert out.startswith("No program has asked for a path in the last")


@pytest.mark.parametrize(
    ("observe", "columns", "figures"),
    [(False, 8, "3 3 0 0 3"), (True, 12, "3 0 0 0 0 3 3 0 0")],
)
async def test_the_table_and_the_json(desk, mock_clock, observe, columns, figures):
    await desk.open(observe=observe)
    await ask_as_a_job(desk, 3)
    header, row, _, sentence = (await desk.acme("usage")).out.splitlines()
    assert len(header.split()) == columns
    assert row.split()[:2] == ["program", NAME]
    assert " ".join(row.split()[3:]) == figures
    report = (await desk.acme("usage", "--json")).json
    (caller,) = report["callers"]
    assert (caller["name"], caller["uid"], caller["requests"]) == (NAME, os.geteuid(), 3)
    assert (report["observing"], report["totals"]["program"]["requests"]) == (observe, 3)
    assert report["summary"].partition(";")[2] == sentence.partition(";")[2] != ""
    assert ("Only observing" in (await desk.acme("status")).out) == observe


async def test_only_totals_reach_other_users_and_other_machines(desk, mock_clock, become):
    node = await desk.open(observe=True)
    usage = node.daemon.context.usage
    for caller in Identity(Kind.PROGRAM, "secret", 4242), Identity(Kind.REMOTE, "203.0.113.9"):
        usage.hits[usage.slot_of(caller)] += 2
    assert "secret" in (await desk.acme("usage")).out

    become(4243)
    query = message(Opcode.NODE_QUERY, data=bytes([Question.STATUS]))
    over_tcp = NodeQueries(node.daemon.resolver).answer(query)[1].decode()
    _, metrics = await desk.scrape()
    outputs = [(await desk.acme(command, "--json")).out for command in ("usage", "status")]
    for text in *outputs, over_tcp, metrics:
        assert "secret" not in text
        assert "203.0.113.9" not in text
    assert json.loads(over_tcp)["usage"]["program"]["queries_saved"] == 2
    assert json.loads(over_tcp)["observing"]
    assert samples(metrics)["ibacm_usage_requests_total", "remote"] == 2
    assert samples(metrics)[("ibacm_observing",)] == 1
