"""What the status says of each port of a node with many rails."""

import json

import trio

from ibacm.admin.metrics import exposition, metrics_of
from ibacm.admin.node_schema import NodeStatus, Question
from ibacm.admin.remote import NodeQueries
from ibacm.admin.schema import from_json
from ibacm.admin.status import ServedDaemon, report_status
from libacm import wire


def remote_status(node):
    request = bytearray(wire.HEADER.size)
    request[3] = Question.STATUS
    _, body = NodeQueries(node.daemon.resolver).answer(bytes(request))
    return from_json(NodeStatus, json.loads(body))


async def local_status(node):
    served = ServedDaemon(node.daemon.resolver, node.daemon.server, [], None)
    return await report_status(served, trio.lowlevel.checkpoint)


def by_rail(node, field):
    ports = sorted(remote_status(node).ports, key=lambda port: port.device)
    return [getattr(port, field) for port in ports]


async def test_ports_on_one_subnet_name_the_same_sm_on_every_node(autojump_clock, cluster):
    nodes = await cluster.start_hosts(2, rails=(8, 1))
    await trio.sleep(1)
    for node in nodes:
        assert by_rail(node, "subnet") == ["0x0100000000000001"] * 8 + ["0x0100000000010001"]
        assert by_rail(node, "sm_lid") == [1] * 9


async def test_a_node_with_one_port_does_not_ask_for_its_subnet(autojump_clock, cluster):
    (host1,) = await cluster.start_hosts(1)
    await trio.sleep(1)
    assert (by_rail(host1, "subnet"), host1.path_queries()) == ([None], [])


async def test_a_port_that_is_down_follows_its_subnet_to_another_sm(autojump_clock, cluster):
    (host1,) = await cluster.start_hosts(1, rails=(2, 2))
    await trio.sleep(1)
    host1.change_rail(0, active=False)
    host1.change_rail(2, active=False)
    cluster.subnet.restart_sm(lid=3)
    await trio.sleep(1)
    assert by_rail(host1, "subnet") == ["0x0100000000000003"] * 2 + ["0x0100000000010001"] * 2


async def test_a_stopped_sm_is_asked_again_until_it_answers(autojump_clock, cluster):
    host1 = cluster.add(rails=(1, 1))
    cluster.subnets[1].stop_sm()
    await host1.start()
    await trio.sleep(60)
    assert by_rail(host1, "subnet") == ["0x0100000000000001", None]
    cluster.subnets[1].sa.is_running = True
    await trio.sleep(60)
    assert by_rail(host1, "subnet")[1] == "0x0100000000010001"


async def test_the_rate_and_mtu_are_those_of_the_active_link(autojump_clock, cluster):
    (host1,) = await cluster.start_hosts(1, rails=(3,))
    host1.change_rail(1, rate=21, mtu=5)
    host1.change_rail(2, active=False)
    await trio.sleep(1)
    assert by_rail(host1, "rate_gbps") == [10, 400, None]
    assert by_rail(host1, "mtu_bytes") == [2048, 4096, None]
    metrics = exposition(metrics_of(await local_status(host1))).decode().splitlines()
    assert 'ibacm_port_rate_bytes_per_second{device="ibsim1",port="1"} 5e+10' in metrics
    assert 'ibacm_port_mtu_bytes{device="ibsim1",port="1"} 4096.0' in metrics


async def test_failed_ports_are_told_from_unused_ones_across_a_restart(autojump_clock, cluster):
    host1 = cluster.add(rails=(4,))
    host1.change_rail(1, active=False)
    await host1.start()
    await trio.sleep(1)
    host1.change_rail(2, active=False)
    host1.remove_rail(3)
    await trio.sleep(1)
    snapshot = host1.daemon.snapshot()
    await host1.stop()
    await host1.start(snapshot=snapshot)
    assert by_rail(host1, "active") == [True, False, False]
    assert by_rail(host1, "was_used") == [True, False, True]
    status = await local_status(host1)
    assert status.missing_ports == remote_status(host1).missing_ports
    assert [(each.device, each.subnet) for each in status.missing_ports] == [
        ("ibsim3", "0x0100000000000001")
    ]
    metrics = exposition(metrics_of(status)).decode()
    assert 'ibacm_port_missing{device="ibsim3",port="1"} 1.0' in metrics


async def test_an_adapter_that_is_renamed_or_comes_back_is_not_missing(autojump_clock, cluster):
    (host1,) = await cluster.start_hosts(1, rails=(3,))
    host1.remove_rail(1)
    await trio.sleep(1)
    host1.rails[1].adapter.name, host1.rails[2].adapter.name = "ibp1s0", "ibp2s0"
    host1.restore_rail(1)
    await trio.sleep(1)
    assert remote_status(host1).missing_ports == []
