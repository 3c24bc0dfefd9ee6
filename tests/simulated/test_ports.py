"""Several devices, ports and partitions; and devices that come, go and change their name."""

import pytest
import trio

from ibacm.base.host import InterfaceAddress
from ibacm.fabric.interface import FabricError
from ibacm.mad.sa import SA_CLASS
from libacm.addresses import Address, Gid
from libacm.path import PathRecord
from libacm.wire import Status
from tests.cluster import named


def add_device(node, name, *lids, guid=0x77, pkeys=(0xFFFF,)):
    adapter = node.machine.add_adapter(name, guid)
    for lid in lids:
        node.machine.add_port(adapter, 0x7700 + lid, lid, pkeys)
    return adapter


def places(node):
    return [(each.info.device_name, each.info.port, each.info.pkey) for each in node.endpoints]


def addresses(node):
    return [list(endpoint.addresses.values()) for endpoint in node.endpoints]


async def test_endpoints_are_numbered_as_c_numbers_them(autojump_clock, cluster):
    host1 = cluster.add((0xFFFF, 0x8002, 0x8003))
    add_device(host1, "second", 21, 22)
    lines = named("a") + named("b", pkey=2) + named("d", device="SECOND", port=2)
    await host1.start(addresses=lines + named("c", device="second"))
    assert places(host1) == [
        ("second", 1, 0xFFFF),
        ("second", 2, 0xFFFF),
        ("ibsim0", 1, 0x8002),
        ("ibsim0", 1, 0xFFFF),
    ]


async def test_the_source_chooses_the_port(autojump_clock, cluster):
    host1 = cluster.add()
    second = add_device(host1, "second", 21, 22).ports[1]
    await host1.start(addresses=named("a") + named("b", device="second", port=2))
    await cluster.add().start()
    assert (await host1.path("host2", "a")).slid == 11
    assert (await host1.path("host2", "b")).slid == 22
    assert (await host1.path("b", "a")).dlid == 22
    assert (await host1.path(PathRecord(dlid=12, slid=11))).slid == 11
    assert (await host1.path(PathRecord(dlid=12, sgid=second.state.gid))).slid == 22
    assert (await host1.path(12, device_port=("ibsim0", 1))).slid == 11
    for foreign in {"slid": 21}, {"sgid": "fe80::9"}, {"dgid": "fec0::201"}, {"pkey": 0x8009}:
        assert await host1.status(PathRecord(dlid=12, **foreign)) == Status.ESRCADDR


async def test_limited_and_full_membership_are_one_partition(autojump_clock, cluster):
    host1 = await cluster.add((0xFFFF, 0x02B4)).start(addresses=named("a", pkey=0x82B4))
    await cluster.add((0xFFFF, 0x82B4)).start(addresses=named("b", pkey=0x02B4))
    assert (await host1.path("b", "a")).pkey == 0x02B4
    for pkey in 0x02B4, 0x82B4:
        assert (await host1.path(PathRecord(dlid=12, pkey=pkey))).pkey == 0x02B4
    assert host1.counters.route_query == 1


@pytest.mark.parametrize(
    ("table", "pkeys", "default", "sa_pkey"),
    [
        ((0x8001, 0x7FFF), [0x8001], 0x8001, 0x7FFF),
        ((0xFFFF, 0, 0x8000, 0x8001), [0x8001, 0xFFFF], 0xFFFF, 0xFFFF),
        ((0x7FFF, 0x0001, 0x8001, 0xFFFF), [0x8001, 0xFFFF], 0xFFFF, 0xFFFF),
    ],
)
async def test_odd_pkey_tables(autojump_clock, cluster, table, pkeys, default, sa_pkey):
    host1 = cluster.add(table)
    host1.machine.interfaces.clear()
    await host1.start(addresses=named("a") + named("b", pkey=1))
    await cluster.add((0xFFFF, 0x8001)).start(addresses=named("peer") + named("peer", pkey=1))
    assert [pkey for *_, pkey in places(host1)] == pkeys
    assert (await host1.path(12)).pkey == (await host1.path("peer")).pkey == default
    to_sa = [packet for packet in host1.sent() if packet.datagram.payload[1] == SA_CLASS]
    assert {packet.pkey for packet in to_sa} == {sa_pkey}


async def test_the_sa_is_followed_to_another_pkey_index(autojump_clock, cluster):
    host1, _ = await cluster.start_hosts(2)
    host1.change(pkeys=(0x8001, 0xFFFF))
    cluster.nodes[1].change(pkeys=(0xFFFF, 0x8001))
    await trio.sleep(1)
    assert (await host1.path(12)).pkey == 0x8001


async def test_ethernet_ports_are_ignored_and_functions_stay_distinct(autojump_clock, cluster):
    host1 = cluster.add()
    add_device(host1, "mixed", 21, 22).ports[1].is_infiniband = False
    roce = add_device(host1, "roce", 23)
    roce.ports[0].is_infiniband = False
    add_device(host1, "function", 24)
    await host1.start(addresses=None)
    assert [place[:2] for place in places(host1)] == [("function", 1), ("mixed", 1), ("ibsim0", 1)]
    assert addresses(host1)[:2] == [["host1-5"], ["host1-2"]]
    assert addresses(host1)[2] == ["192.0.2.1", "2001:db8::1", "host1", "host1-1"]
    assert (await host1.path("host1-5", "host1-2")).dlid == 24
    assert roce.open_devices == []


async def test_with_an_lmc_each_source_lid_has_its_own_path(autojump_clock, cluster):
    host1, host2 = cluster.add(), cluster.add()
    host1.change(lid=16, lmc=2)
    host2.change(lid=32, lmc=2)
    await host1.start()
    await host2.start()
    for slid, dlid in [(16, 32), (19, 32), (17, 35)] * 2:
        path = await host1.path(PathRecord(dlid=dlid, slid=slid))
        assert (path.slid, path.dlid) == (slid, dlid)
        await host2.path("host1")
    assert len(host1.path_queries()) == 3
    assert await host1.status(PathRecord(dlid=32, slid=20)) == Status.ESRCADDR


async def test_an_alias_gid_is_a_source_of_its_own(autojump_clock, cluster):
    host1, _ = await cluster.start_hosts(2)
    host1.change(gids=(host1.gid, Gid("fe80::77")))
    await trio.sleep(1)
    for sgid in host1.port.state.gids:
        assert (await host1.path(PathRecord(dlid=12, sgid=sgid))).sgid == sgid


@pytest.mark.parametrize("transport", ["verbs", "umad"])
async def test_a_port_that_requires_a_grh_sends_one_to_the_sa(autojump_clock, cluster, transport):
    host1 = cluster.add()
    host1.change(grh_required=True)
    await host1.start(sa_transport=transport)
    await cluster.add().start()
    assert (await host1.path("host2")).dlid == 12
    assert {each.target.gid for each in host1.sent() if each.target.lid == 1} == {"fe80::200:0:0:2"}


async def test_ipoib_addresses_make_and_unmake_an_endpoint(autojump_clock, cluster):
    host1 = await cluster.add((0xFFFF, 0x8002)).start(addresses=named("host1"))
    child = InterfaceAddress(Address.of("2001:db8:2::1"), host1.gid, 0x8002)
    host1.machine.interfaces.append(child)
    host1.machine.note_network_change()
    await trio.sleep(1)
    assert addresses(host1) == [["2001:db8:2::1"], ["192.0.2.1", "2001:db8::1", "host1"]]
    del host1.machine.interfaces[::2]
    host1.machine.note_network_change()
    await trio.sleep(1)
    assert addresses(host1) == [["2001:db8::1", "host1"]]
    assert await host1.status("192.0.2.1", "host1") == Status.ETIMEDOUT


async def test_a_device_that_comes_later_gets_its_endpoints(autojump_clock, cluster):
    host1 = cluster.add()
    host1.machine.fabric.remove(host1.port.adapter)
    await host1.start(addresses=named("late", device="mlx5_0"))
    host2 = await cluster.add().start()
    assert host1.log.lines("no InfiniBand device")
    add_device(host1, "mlx5_0", 21)
    await trio.sleep(1)
    assert (await host1.path("host2")).slid == (await host2.path("late")).dlid == 21


async def test_an_address_on_an_absent_port_gets_one_warning(autojump_clock, cluster):
    lines = named("a", device="IBSIM0") + named("b", "c", device="mlx5_0") + named("d", port=2)
    host1 = await cluster.add().start(addresses=lines)
    host1.change()
    await trio.sleep(1)
    assert [line.partition(",")[0] for line in host1.log.lines("the address file")] == [
        "the address file names ibsim0 port 2",
        "the address file names mlx5_0 port 1",
    ]


async def test_an_address_in_an_absent_partition_gets_one_warning(autojump_clock, cluster):
    def warnings():
        return [line.partition(",")[0] for line in host1.log.lines("the address file")]

    lines = named("a") + named("b", pkey=0x8002) + named("c", "d", pkey=0x8005)
    host1 = await cluster.add((0xFFFF, 0x0002)).start(addresses=lines)
    host1.change()
    await trio.sleep(1)
    assert warnings() == ["the address file names P_Key 0x8005 on ibsim0 port 1"]
    host1.change(pkeys=(0xFFFF, 0x8005))
    await trio.sleep(1)
    assert warnings()[1:] == ["the address file names P_Key 0x8002 on ibsim0 port 1"]
    assert addresses(host1)[0] == ["c", "d"]


async def test_a_device_that_goes_is_closed_at_once_and_disturbs_no_other(autojump_clock, cluster):
    host1 = cluster.add()
    doomed = add_device(host1, "doomed", 21)
    await host1.start(addresses=named("a") + named("b", device="doomed"))
    await cluster.add().start()
    await host1.path("host2", "a")
    waiting, bystander = host1.ask("dead", "b"), host1.ask("dead", "a")
    host1.machine.fabric.remove(doomed)
    host1.machine.note_device_change()
    await trio.sleep(0.001)
    assert (waiting.status, doomed.open_devices) == (Status.ENOTCONN, [])
    assert bystander.answers == [] and host1.ask("host2", "a").path.dlid == 12

    add_device(host1, "doomed", 22)
    await trio.sleep(1)
    assert (await host1.path("host2", "b")).slid == 22


async def test_a_rename_keeps_the_cache_and_brings_the_new_names_addresses(autojump_clock, cluster):
    host1 = await cluster.add().start(addresses=named("old") + named("new", device="ibp1s0"))
    await cluster.add().start()
    await host1.path("host2", "old")
    host1.port.adapter.name = "ibp1s0"
    host1.machine.note_device_change()
    await trio.sleep(1)
    assert host1.ask("host2", "old").status == host1.ask("host2", "new").status == 0
    assert (await host1.path(12, device_port=("ibp1s0", 1))).dlid == 12
    add_device(host1, "ibsim0", 21)
    await trio.sleep(1)
    assert (await host1.path("host2", "old")).slid == 21


async def test_a_device_that_fails_is_opened_again(autojump_clock, cluster, monkeypatch):
    host1, _ = await cluster.start_hosts(2)
    waiting = host1.ask("dead")
    tries = []

    def refuse(self, info):
        tries.append(info)
        raise FabricError("still resetting")

    with monkeypatch.context() as patch:
        patch.setattr(type(host1.machine.fabric), "open", refuse)
        host1.port.adapter.open_devices[0].fail()
        await trio.sleep(60)
    assert waiting.status == Status.ENOTCONN
    assert 3 < len(tries) < 15 and len(host1.log.lines("still resetting")) == 1
    await trio.sleep(61)
    assert (await host1.path("host2")).dlid == 12


async def test_a_fault_on_one_port_stays_there(autojump_clock, cluster):
    host1 = cluster.add()
    add_device(host1, "second", 21)
    await host1.start(addresses=named("a") + named("b", device="second"))
    await cluster.add().start()
    await host1.path("host2", "b")
    waiting = host1.ask("dead", "a")
    host1.endpoints[1].info.sender.channel.deliver("not a datagram")
    await trio.sleep(1)
    assert waiting.status == Status.ENOTCONN
    assert host1.ask("host2", "b").path.slid == 21
    assert (await host1.path("host2", "a")).slid == 11
    assert len(host1.log.lines("internal error")) == 1
    host1.log.records.clear()
