"""Reaching the SA through umad: when the daemon turns to it, and what the kernel is told."""

import attrs
import pytest
import trio

from libacm.wire import Status

FALLBACK = "answers only QP 1"


def is_to_the_sa_from_a_queue_pair(packet):
    return packet.target.lid == 1 and packet.datagram.qpn != 1


@pytest.mark.parametrize("notices", [False, True])
async def test_an_sa_that_answers_only_qp_1_is_reached_through_umad(
    cluster, notices, autojump_clock
):
    cluster.lose = is_to_the_sa_from_a_queue_pair
    node, other = await cluster.start_hosts(2, sa_notices=notices)
    assert (await node.path(other.gid)).dlid == other.lid
    await trio.sleep(60)
    assert (await node.path("host2")).dlid == other.lid
    assert len(node.log.lines(FALLBACK)) == 1
    assert bool(cluster.subnet.sa.subscriptions) == notices


async def test_so_is_one_that_takes_over(cluster, autojump_clock):
    node, other = await cluster.start_hosts(2)
    cluster.lose = is_to_the_sa_from_a_queue_pair
    cluster.subnet.restart_sm()
    await trio.sleep(1)
    assert (await node.path(other.gid)).dlid == other.lid


@pytest.mark.parametrize("away", [2.0, 2.1, 2.4, 60])
async def test_an_sm_that_is_away_for_a_while_is_no_reason(cluster, nursery, away, autojump_clock):
    cluster.subnet.sa.is_running = False
    cluster.subnet.after(away, lambda: setattr(cluster.subnet.sa, "is_running", True))
    node, other = await cluster.start_hosts(2)
    await trio.sleep(120)
    assert (await node.path(other.gid)).dlid == other.lid
    assert (node.log.lines(FALLBACK), node.port.channels_on(1)) == ([], [])


async def test_the_kernel_holds_a_try_no_longer_than_we_do(cluster, autojump_clock):
    node, other = await cluster.start_hosts(2, sa_transport="umad", timeout=500)
    cluster.subnet.sa.is_running = False
    (agent,) = node.port.channels_on(1)
    assert (await node.status(other.gid), agent.timeout) == (Status.ETIMEDOUT, 0.5)

    await node.reload(options=attrs.evolve(node.daemon.context.options, timeout=5000))
    cluster.subnet.sa.is_running, cluster.subnet.sa.seconds_per_query = True, 4
    assert ((await node.path(other.lid)).dgid, agent.timeout) == (other.gid, 5)
