"""Nodes with many rails: their default names, requests with no source, and shared listening."""

import itertools

import pytest
import trio

from ibacm.mad.acm import ACM_CLASS
from libacm.addresses import Gid
from libacm.path import PathRecord
from libacm.wire import Status
from tests.cluster import is_address_request, named

GPU_NODE = 8, 1


def names(node):
    """The device that has each name."""
    return {
        text: endpoint.info.device_name
        for endpoint in node.endpoints
        for address, text in endpoint.addresses.items()
        if not address.is_ip
    }


def all_names(count):
    return {"host1": "ibsim0", **{f"host1-{rail + 1}": f"ibsim{rail}" for rail in range(count)}}


def gid(node, rail):
    return node.rails[rail].state.gid


async def settled(cluster, count, rails=GPU_NODE, **options):
    nodes = await cluster.start_hosts(count, rails=rails, **options)
    await trio.sleep(5)
    cluster.packets.clear()
    return nodes


def questions(cluster, node):
    """How many datagrams the node has sent on each subnet, to the SA or as an address request."""
    sent = [
        packet.source.subnet
        for packet in cluster.packets
        if packet.source in node.rails
        if packet.datagram.payload[1] != ACM_CLASS or is_address_request(packet)
    ]
    return [sent.count(subnet) for subnet in cluster.subnets]


async def restart(node):
    snapshot = node.daemon.snapshot()
    await node.stop()
    await node.start(snapshot=snapshot)


# Default names.


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))), ids=str)
async def test_names_do_not_depend_on_which_adapter_comes_first(autojump_clock, cluster, order):
    host1 = cluster.add(rails=(2, 1))
    for rail in order:
        host1.remove_rail(rail)
    await host1.start()
    for rail in order:
        host1.restore_rail(rail)
        await trio.sleep(1)
        assert names(host1)[f"host1-{rail + 1}"] == f"ibsim{rail}"
    assert names(host1) == all_names(3)


@pytest.mark.parametrize("has_slots", [True, False])
async def test_a_vanished_adapter_renames_no_other(autojump_clock, cluster, has_slots):
    host1 = cluster.add(rails=GPU_NODE)
    if not has_slots:
        host1.machine.fabric.slots.clear()
    await host1.start()
    host1.remove_rail(3)
    await trio.sleep(1)
    expected = all_names(9)
    del expected["host1-4"]
    assert names(host1) == expected
    await restart(host1)
    assert names(host1) == expected


async def test_the_host_name_fails_over_only_within_its_subnet(autojump_clock, cluster):
    host1, host2 = await settled(cluster, 2, rails=(2, 1))
    host1.change_rail(0, active=False)
    await trio.sleep(1)
    assert names(host1)["host1"] == "ibsim1"
    assert (await host1.path(12)).dgid == gid(host2, 0)
    host1.remove_rail(1)
    await trio.sleep(1)
    for _ in range(2):
        assert names(host1) == {"host1-3": "ibsim2"}
        assert await host1.status(12) == Status.ESRCADDR
        assert (await host1.path("host2-3")).dgid == gid(host2, 2)
        await restart(host1)


@pytest.mark.parametrize("unnamed", ["localhost", "localhost.localdomain", "(none)", ""])
async def test_a_node_has_no_names_until_it_has_a_host_name(autojump_clock, cluster, unnamed):
    host1 = cluster.add(rails=(2,))
    host1.name = unnamed
    await host1.start(announce=True)
    host2 = await cluster.add().start()
    await trio.sleep(5)
    assert names(host1) == {}
    for name in "node7.example.org", "node8":
        host1.daemon.resolver.devices.set_hostname(name)
        await trio.sleep(5)
        assert host2.states()[name[:5]] == "ADDR_RESOLVED"
    assert names(host1) == {"node8": "ibsim0", "node8-1": "ibsim0", "node8-2": "ibsim1"}


# Requests with no source.


async def test_a_request_starts_at_the_port_that_has_the_host_name(autojump_clock, cluster):
    host1, host2 = await settled(cluster, 2)
    for destination in "host2", "host2-5", gid(host2, 6), 12:
        answer = await host1.ask(destination)
        assert (answer.path.sgid, answer.seconds) == (gid(host1, 0), 0)
        assert answer.answers[0].entry
    await trio.sleep(60)
    assert questions(cluster, host1)[1] == 0


async def test_an_address_file_chooses_the_subnet_of_a_bare_lid(autojump_clock, cluster):
    lines = named("a") + named("HOST1", device="ibsim1") + named("c", device="ibsim2")
    host1 = await cluster.add(rails=(1, 1, 1)).start(addresses=lines)
    host2 = cluster.add(rails=(1, 1, 1))
    assert (await host1.path(12)).dgid == gid(host2, 1)
    await host1.reload(addresses=lines[::2])
    assert (await host1.path(12)).dgid == gid(host2, 0)


@pytest.mark.parametrize("form", ["name", "gid", "gid and lid", "hosts file"])
async def test_another_subnet_is_found_soon_and_then_from_the_cache(autojump_clock, cluster, form):
    hosts = {"listed": "fe80::200:0:0:211"} if form == "hosts file" else {}
    host1, host2 = await settled(cluster, 2, hosts={name: Gid(at) for name, at in hosts.items()})
    destination = {
        "name": "host2-9",
        "gid": gid(host2, 8),
        "gid and lid": PathRecord(dgid=gid(host2, 8), dlid=12),
        "hosts file": "listed",
    }[form]
    first = await host1.ask(destination)
    assert (first.path.sgid, first.path.dgid) == (gid(host1, 8), gid(host2, 8))
    assert first.seconds < 0.25
    await trio.sleep(60)
    asked = questions(cluster, host1)
    assert asked[0] == 1 + (form == "hosts file")  # the SA, and the peers in case the line is old
    again = host1.ask(destination)
    assert again.path == first.path and questions(cluster, host1) == asked
    assert [each.answers[0].entry for each in (first, again)] == [None, None]
    counters = host1.counters
    assert (counters.resolve, counters.error, counters.no_data, counters.route_cache) == (
        2,
        0,
        0,
        1,
    )
    assert host1.statistics.last_errors == []


async def test_a_silent_subnet_does_not_hold_up_the_others(autojump_clock, cluster):
    host1, host2 = await settled(cluster, 2)
    cluster.subnet.stop_sm()
    answer = await host1.ask(gid(host2, 8))
    assert answer.path.sgid == gid(host1, 8) and answer.seconds < 0.25
    await trio.sleep(60)
    assert len(answer.answers) == 1 and host1.counters.error == 0


@pytest.mark.parametrize(
    ("destination", "status"), [("nobody", Status.ETIMEDOUT), (Gid("fe80::9"), Status.ENODATA)]
)
async def test_what_no_subnet_has_fails_once(autojump_clock, cluster, destination, status):
    (host1,) = await settled(cluster, 1)
    assert await host1.status(destination) == status
    assert host1.counters.error + host1.counters.no_data == 1
    assert host1.log.lines(f"cannot resolve {destination}")


async def test_a_search_leaves_another_request_for_the_name_alone(autojump_clock, cluster):
    host1, _ = await settled(cluster, 2)
    search, on_compute = host1.ask("host2-9"), host1.ask("host2-9", "host1")
    assert ((await search).status, (await on_compute).status) == (0, Status.ETIMEDOUT)
    assert on_compute.seconds > 2


async def test_a_name_that_moves_to_another_subnet_is_followed(autojump_clock, cluster):
    host1, host2 = await settled(cluster, 2, rails=(1, 1), addr_timeout=1)
    for rail in 1, 0, 1:
        await host2.reload(addresses=named("moving", device=f"ibsim{rail}"))
        await trio.sleep(120)
        assert (await host1.path("moving")).dgid == gid(host2, rail)


# Two ports of each subnet receive the multicasts, and one handles them.


def listening(node):
    return [
        rail
        for rail, port in enumerate(node.rails)
        if port.state.active and any(channel.groups for channel in port.channels.values())
    ]


async def test_every_rail_answers_and_knows_what_was_announced(autojump_clock, cluster):
    host1, host2 = await settled(cluster, 2, announce=True)
    assert listening(host1) == [0, 1, 8]
    for rail in range(9):
        path = await host1.path(f"2001:db8:{rail}::2")
        assert (path.sgid, path.dgid) == (gid(host1, rail), gid(host2, rail))
    assert host1.counters.addr_query == 0
    host3 = await cluster.add().start()
    for rail in range(8):
        assert (await host3.path(f"host1-{rail + 1}")).dgid == gid(host1, rail)
    assert not any(endpoint.conflicts for endpoint in host1.endpoints)


async def test_rails_of_one_node_find_each_other(autojump_clock, cluster):
    (host1,) = await settled(cluster, 1, rails=(3,))
    for source, target in itertools.permutations(range(3), 2):
        answer = await host1.ask(f"host1-{target + 1}", f"host1-{source + 1}")
        assert (answer.path.dgid, answer.seconds) == (gid(host1, target), 0)


async def test_news_reaches_the_rails_that_do_not_listen(autojump_clock, cluster):
    host1, host2, host3 = await settled(cluster, 3, rails=(2,), announce=True)
    assert (await host1.path("host2", "host1-2")).dlid == 12
    assert (await host1.path(gid(host3, 0), device_port=("ibsim1", 1))).dlid == 13
    await host2.reload(addresses=named("other"))
    await host3.reload(addresses=named("host2"))
    host3.change(lid=40)
    await trio.sleep(5)
    assert (await host1.path(gid(host3, 0), device_port=("ibsim1", 1))).dlid == 40
    assert (await host1.path("host2", "host1-2")).dgid == gid(host3, 0)
    await host2.reload(addresses=named("host1-2"))
    await trio.sleep(5)
    assert [str(each) for each in host1.endpoints[0].conflicts] == ["host1-2"]


@pytest.mark.parametrize("fault", ["cable", "adapter", "cut off", "new SM"])
async def test_another_rail_listens_when_the_first_cannot(autojump_clock, cluster, fault):
    (host1,) = await settled(cluster, 1, rails=(3,))
    if fault == "cable":
        host1.change_rail(0, active=False)
    elif fault == "adapter":
        host1.remove_rail(0)
    elif fault == "cut off":
        cluster.lose = lambda packet: packet.source is host1.port
        assert await host1.status(99) == Status.ETIMEDOUT
    else:
        cluster.subnet.restart_sm(lid=3)
    await trio.sleep(3)
    assert listening(host1) == ([0, 1] if fault == "new SM" else [1, 2])
    host2 = await cluster.add().start()
    assert (await host2.ask("host1-3")).seconds == 0


async def test_an_idle_node_whose_first_rail_is_cut_off_still_hears(autojump_clock, cluster):
    host1, _, host3 = await settled(cluster, 3, rails=(3,), announce=True)
    assert (await host1.path(host3.gid, device_port=("ibsim2", 1))).dlid == 13
    for channel in host1.port.channels.values():
        channel.deliver = lambda datagram: None
    cluster.lose = lambda packet: packet.source is host1.port
    host3.change(lid=40)
    await trio.sleep(5)
    assert (await host1.path(host3.gid, device_port=("ibsim2", 1))).dlid == 40
    host4 = await cluster.add().start()
    for rail in 1, 2:
        assert (await host4.path(f"host1-{rail + 1}")).dgid == gid(host1, rail)


async def test_a_request_that_two_rails_receive_is_answered_once(autojump_clock, cluster):
    (host1,) = await settled(cluster, 1, rails=(3,))
    host2, responses = await cluster.add().start(), []

    def lose_the_first_response(packet):
        if packet.source in host1.rails and packet.datagram.payload[1] == ACM_CLASS:
            responses.append(packet)
            return len(responses) == 1

    cluster.lose = lose_the_first_response
    await trio.sleep(5)
    await host2.path("host1-3")
    await trio.sleep(5)
    assert len(responses) == len(host2.address_requests()) == 2


async def test_with_group_routes_every_rail_listens(autojump_clock, cluster):
    (host1,) = await settled(cluster, 1, rails=(3,), route_prot="acm")
    assert listening(host1) == [0, 1, 2]
