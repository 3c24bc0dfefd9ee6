"""Preloaded routes and hosts: trusted until the fabric says otherwise."""

import gc
import os
import weakref

import attrs
import pytest
import trio

from libacm.addresses import Address, Gid
from libacm.path import PathRecord
from libacm.wire import Counters, Status
from tests.cluster import is_address_request, named, wall_time

GID2 = Gid("fe80::200:0:0:201")
GID3 = Gid("fe80::200:0:0:301")
HOSTS = {"host2": GID2, "192.0.2.2": GID2}
FORMS = ["host2", "192.0.2.2", GID2]


def write_routes(file, lids, sl=3):
    """A route file for hosts 1 and up, at these LIDs."""
    rows = "".join(f"{lid:#06x} : {sl} : 4 : 3\n" for lid in sorted(lids))
    file.write_text(
        "".join(
            f'Channel Adapter 0x020000000000{number:02x}01, base LID {lid}, "h", port 1\n'
            f"# LID  : SL : MTU : RATE\n{rows}"
            for number, lid in enumerate(lids, 1)
        )
    )
    os.utime(file, (wall_time(), wall_time()))
    return {"route_preload": "opensm_full_v1", "route_data_file": str(file)}


@pytest.fixture
def routes(tmp_path):
    return tmp_path / "routes"


@pytest.fixture
async def host1(cluster, routes, inline_threads):
    """It has preloaded host2, which runs no daemon."""
    node = await cluster.add().start(hosts=HOSTS, **write_routes(routes, [11, 12]))
    cluster.add()
    cluster.packets.clear()
    return node


async def test_a_preloaded_answer_sends_nothing_and_matches_any_class(
    autojump_clock, cluster, host1
):
    classes = [PathRecord(dgid=GID2, qos_class=4), PathRecord(dlid=12, traffic_class=8)]
    wanted = PathRecord(
        0, GID2, host1.gid, 12, 11, reversible=True, pkey=0xFFFF, sl=3, mtu=4, rate=3
    )
    paths = {host1.ask(form).path for form in [*FORMS, 12, *classes]}
    assert paths == {attrs.evolve(wanted, packet_lifetime=18)}
    assert host1.ask(11).path.packet_lifetime == 0
    assert cluster.packets == []


async def test_a_host_without_a_route_needs_only_the_sa(autojump_clock, cluster):
    host1 = await cluster.add().start(hosts=HOSTS)
    cluster.add()
    assert (await host1.path("host2")).dlid == 12
    assert host1.counters == Counters(0, 1, 0, 0, 1, 1, 0)


async def test_a_listed_host_that_was_down_is_still_known_afterwards(autojump_clock, cluster):
    host1 = await cluster.add().start(hosts=HOSTS)
    assert await host1.status("host2") == Status.ENODATA
    await trio.sleep(60)
    cluster.add()
    assert (await host1.path("host2")).dlid == 12


async def test_a_half_written_file_sends_lookups_to_the_sa(autojump_clock, host1, routes):
    routes.write_text(routes.read_text()[:100])
    await host1.reload()
    assert host1.log.lines(str(routes))
    assert (await host1.path(12)).sl == 0


@pytest.mark.parametrize("event", ["any", "bounce"])
async def test_after_an_event_a_preloaded_route_is_checked(autojump_clock, cluster, host1, event):
    cluster.nodes[1].change(lid=40)
    if event == "bounce":
        host1.change(active=False)
        await trio.sleep(1)
    host1.change(active=True)
    await trio.sleep(1)
    await host1.reload()
    forms = [*FORMS, PathRecord(dgid=GID2, qos_class=4)]
    assert {(await host1.path(form)).dlid for form in forms} == {40}


async def test_hearing_a_peer_where_the_file_says_keeps_its_route(autojump_clock, cluster, host1):
    host2 = await cluster.nodes[1].start()
    await host2.path("host1")
    assert host1.path_queries() == [] and host1.ask("host2").path.sl == 3
    host2.change(lid=40)
    await trio.sleep(1)
    await host2.path("host1")
    await host1.reload()
    assert {(await host1.path(form)).dlid for form in FORMS} == {40}


async def test_a_reload_trusts_a_new_file_and_drops_what_is_no_longer_listed(
    autojump_clock, host1, routes
):
    host1.change()
    await trio.sleep(1)
    write_routes(routes, [11, 40], sl=10)
    await host1.reload(hosts={"host2": GID2})
    assert {host1.ask(form).path.dlid for form in ("host2", GID2, 40)} == {40}
    assert [host1.ask(form, nodelay=True).status for form in ("192.0.2.2", 12)] == [3, 3]


def store_at(gid):
    return {"store": gid}


async def hear_of_store_on_host2(cluster, hosts, **options):
    host1 = await cluster.add().start(hosts=hosts, **options)
    host2 = await cluster.add().start(addresses=named("host2", "store"))
    cluster.add()
    await host2.path("host1", "store")
    assert (await host1.path("store")).dlid == 12
    return host1, host2


@pytest.mark.parametrize("with_routes", [False, True])
@pytest.mark.parametrize("reloads", [1, 2])
@pytest.mark.parametrize("before", [[], store_at(GID2)], ids=["added", "changed"])
@pytest.mark.parametrize(("old_owner", "lid"), [("has let go", 13), ("still has it", 12)])
async def test_a_new_hosts_line_replaces_what_was_heard_unless_a_peer_objects(
    autojump_clock, cluster, routes, inline_threads, before, old_owner, lid, reloads, with_routes
):
    options = write_routes(routes, [11, 12, 13]) if with_routes else {}
    host1, host2 = await hear_of_store_on_host2(cluster, before, **options)
    if old_owner == "has let go":
        await host2.reload(addresses=named("host2"))
    for _ in range(reloads):
        await host1.reload(hosts=store_at(GID3))
    answer = await host1.ask("store")
    assert (answer.path.dlid, answer.seconds < 0.5) == (lid, True)
    await trio.sleep(60)
    assert host1.ask("store").path.dlid == lid


async def test_an_old_hosts_line_does_not_undo_what_was_heard(autojump_clock, cluster):
    host1, host2 = await hear_of_store_on_host2(cluster, store_at(GID3))
    await host2.stop()
    await host1.reload(hosts=store_at(GID3) | HOSTS)
    assert host1.ask("store").path.dlid == 12


async def test_a_reload_does_not_cancel_the_check_of_a_new_line(autojump_clock, cluster):
    host1, _ = await hear_of_store_on_host2(cluster, [])
    await host1.reload(hosts=store_at(GID3))
    cluster.lose = is_address_request
    assert (await host1.path("store")).dlid == 13
    cluster.lose = None
    await host1.reload()
    await trio.sleep(60)
    assert host1.ask("store").path.dlid == 12


async def test_a_line_that_went_while_the_port_was_down_is_new_again(autojump_clock, cluster):
    host1, host2 = await hear_of_store_on_host2(cluster, store_at(GID3))
    host1.change(active=False)
    await trio.sleep(1)
    await host1.reload(hosts=[])
    host1.change(active=True)
    await trio.sleep(5)
    assert (await host1.path("store")).dlid == 12
    await host2.reload(addresses=named("host2"))
    await host1.reload(hosts=store_at(GID3))
    assert (await host1.path("store")).dlid == 13


@pytest.mark.parametrize("reloads", [1, 2])
@pytest.mark.parametrize(("lid", "sl", "differs"), [(12, 0, False), (12, 5, True), (40, 0, True)])
async def test_where_the_route_file_differs_from_the_sa_that_is_asked_again(
    autojump_clock, cluster, host1, routes, lid, sl, differs, reloads
):
    host1.change()
    await trio.sleep(1)
    assert {(await host1.path(form)).sl for form in [*FORMS, 12]} == {0}

    cluster.nodes[1].change(lid=lid)
    write_routes(routes, [11, lid], sl=sl)
    cluster.packets.clear()
    for _ in range(reloads):
        await host1.reload()
    assert host1.path_queries() == []
    paths = [await host1.path(form) for form in [*FORMS, lid]]
    assert {(path.dlid, path.sl) for path in paths} == {(lid, 0)}
    assert bool(host1.path_queries()) == differs
    assert (await host1.status(12) == 0) == (lid == 12)


async def test_preloaded_entries_do_not_expire_together(autojump_clock, cluster):
    hosts = {f"node{number}": GID2 for number in range(200)}
    host1 = await cluster.add().start(hosts=hosts, addr_timeout=100)
    addresses = host1.endpoints[0].cache.addresses
    minutes = [int(addresses.get(Address.of(name).key).expires // 60) for name in hosts]
    assert 75 <= min(minutes) < 78 and 97 < max(minutes) <= 100
    assert max(map(minutes.count, minutes)) < 20


async def test_a_reload_does_not_revive_a_route_that_was_wrong(
    autojump_clock, cluster, tmp_path, inline_threads
):
    host1 = await cluster.add().start(sa_notices=True, **write_routes(tmp_path / "r", [11, 12]))
    host2 = cluster.add()
    await trio.sleep(1)
    host2.change(active=False)
    await trio.sleep(1)
    assert await host1.status(GID2) == Status.ENODATA
    host2.change(active=True, lid=40)
    await trio.sleep(10)
    await host1.reload()
    assert (await host1.path(GID2)).dlid == 40


@pytest.mark.parametrize("news", ["denied", "heard elsewhere"])
async def test_an_old_file_offers_no_stale_route_against_later_news(
    autojump_clock, cluster, host1, news
):
    host2 = cluster.nodes[1]
    host2.change(lid=40, active=news != "denied")
    if news != "denied":
        await host2.start(announce=True)
    await trio.sleep(5)
    host1.change()
    await trio.sleep(1)
    if news == "denied":
        assert await host1.status(GID2) == Status.ENODATA
    cluster.subnet.sa.is_running = False
    await host1.reload()
    assert all([await host1.status(form) for form in (GID2, 12)])


async def test_a_new_hosts_line_ends_a_remembered_failure(autojump_clock, cluster):
    host1, _ = await cluster.add().start(), cluster.add()
    assert await host1.status("host2") == Status.ETIMEDOUT
    await host1.reload(hosts=HOSTS)
    assert (await host1.path("host2")).dlid == 12


@pytest.mark.parametrize("how", ["fatal", "driver reload"])
async def test_a_reopened_device_does_not_trust_the_old_file(
    autojump_clock, cluster, tmp_path, inline_threads, how
):
    host1 = await cluster.add().start(**write_routes(tmp_path / "r", [11, 12]))
    host2 = cluster.add()
    host2.change(lid=40)
    cluster.subnet.restart_sm()
    await trio.sleep(1)
    assert (await host1.path(GID2)).dlid == 40
    adapter = host1.port.adapter
    if how == "fatal":
        adapter.open_devices[0].fail()
    else:
        host1.machine.fabric.remove(adapter)
        host1.machine.note_device_change()
        await trio.sleep(1)
        host1.machine.add_port(
            host1.machine.add_adapter("ibsim0", adapter.guid), adapter.guid + 1, 11
        )
    await trio.sleep(60)
    assert (await host1.path(GID2)).dlid == 40


async def test_a_lost_endpoints_entries_are_freed_without_the_garbage_collector(
    autojump_clock, host1
):
    gc.disable()
    try:
        cache = host1.endpoints[0].cache
        tables = [weakref.ref(each) for each in (cache.addresses, cache.routes, cache.uses)]
        host1.change(active=False)
        await trio.sleep(1)
        assert [each() for each in tables] == [None] * 3
    finally:
        gc.enable()
