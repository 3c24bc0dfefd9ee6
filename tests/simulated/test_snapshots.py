"""What a restart keeps of the cache, and when it may be served unchecked."""

import gc
import json
import logging
from pathlib import Path

import pytest
import trio

from ibacm.cache import snapshot
from ibacm.cache.preload import flush_routes
from ibacm.mad.sa import SA_CLASS
from libacm.addresses import Gid
from libacm.path import PathRecord
from libacm.wire import Status
from tests.cluster import named
from tests.simulated.test_preloading import write_routes

GID2 = Gid("fe80::200:0:0:201")
CLASS = PathRecord(dgid=GID2, qos_class=3)
FORMS = ["host2", "192.0.2.2", GID2, 12, CLASS]
# Of the daemon that `used` sets up, at time 0. Every later release must open it.
FIXTURE = Path(__file__).parents[2] / "fixtures/snapshot-1.bin"


@pytest.fixture
async def used(cluster):
    cluster.subnet.sa.service_level = lambda query: query.qos_class
    host1, _ = await cluster.start_hosts(2)
    for form in FORMS * 2:
        await host1.path(form)
    await host1.ask(99)
    return host1


async def restart(node, gap=2, meanwhile=lambda: None, **options):
    data = node.daemon.snapshot()
    await node.stop()
    meanwhile()
    await trio.sleep(gap)
    node.cluster.packets.clear()
    await node.start(snapshot=data, **options)


async def test_after_a_short_gap_two_queries_make_everything_valid(autojump_clock, used):
    paths = [used.ask(form).path for form in FORMS]
    counters, own = used.counters, used.endpoints[0].info.counters.read()
    states, errors = used.states(), used.statistics.last_errors
    del states["99"]
    await restart(used)
    assert (used.counters, used.endpoints[0].info.counters.read()) == (counters, own)
    assert (used.states(), used.statistics.last_errors) == (states, errors)
    assert [used.ask(form).path for form in FORMS] == paths
    assert [packet.datagram.payload[1] for packet in used.sent()] == [SA_CLASS] * 2


@pytest.mark.parametrize("what", ["long gap", "new SM", "moved SM", "cable", "no SM", "partition"])
async def test_whatever_may_have_changed_the_fabric_makes_it_suspect(
    autojump_clock, cluster, used, what
):
    def meanwhile():
        cluster.nodes[1].change(lid=40)
        if what in ("new SM", "moved SM"):
            cluster.subnet.restart_sm(7 if what == "moved SM" else None)
        elif what == "cable":
            used.change(active=False)
            used.change(active=True)
        elif what == "partition":
            used.change(pkeys=(0xFFFF, 0x8002))
        cluster.subnet.sa.is_running = what != "no SM"

    await restart(used, 11 if what == "long gap" else 2, meanwhile)
    assert set(used.states().values()) == {"SUSPECT"}
    await trio.sleep(10)
    cluster.subnet.sa.is_running = True
    await trio.sleep(40)
    assert {(await used.path(form)).dlid for form in FORMS if form != 12} == {40}


async def test_what_was_suspect_stays_so(autojump_clock, used):
    used.change()
    await trio.sleep(1)
    await used.path(GID2)
    await restart(used)
    assert (used.states()["host2"], used.states()["12"]) == ("SUSPECT", "READY")


async def test_with_a_new_lid_the_cache_is_dropped_and_the_counters_stay(autojump_clock, used):
    counters = used.counters
    await restart(used, meanwhile=lambda: used.change(lid=30))
    assert (used.states(), used.counters) == ({}, counters)
    assert (await used.path("host2")).slid == 30


async def test_expiries_run_on_during_the_gap(autojump_clock, cluster):
    host1, _ = await cluster.start_hosts(2, addr_timeout=1)
    await host1.path("host2")
    await host1.path(12)
    await trio.sleep(50)
    for _ in range(2):
        await restart(host1, gap=4)
    assert set(host1.states().values()) == {"READY"}
    await trio.sleep(2.1)
    assert set(host1.states().values()) == {"EXPIRED"}


async def test_what_was_heard_still_overrides_an_unchanged_hosts_line(autojump_clock, cluster):
    hosts = {"store": Gid("fe80::200:0:0:301")}
    host1 = await cluster.add().start(hosts=hosts)
    host2 = await cluster.add().start(addresses=named("store"))
    cluster.add()
    await host2.path("host1")
    await restart(host1, hosts=hosts)
    assert host1.ask("store").path.dlid == 12


@pytest.mark.parametrize("is_rewritten", [False, True])
async def test_a_route_file_is_trusted_as_it_was_unless_rewritten(
    autojump_clock,
    cluster,
    tmp_path,
    inline_threads,
    is_rewritten,
):
    options = write_routes(tmp_path / "routes", [11, 12])
    host1, host2 = await cluster.add().start(**options), cluster.add()
    await restart(host1, **options)
    await host1.reload()
    assert host1.ask(12).path.sl == 3
    host2.change(lid=40)
    cluster.subnet.restart_sm()
    await trio.sleep(1)
    if is_rewritten:
        write_routes(tmp_path / "routes", [11, 40], sl=10)
    await restart(host1, **options)
    await host1.daemon.resolver.devices.ports[0].preloader.wait()
    assert (await host1.path(GID2)).dlid == 40
    assert len(host1.path_queries()) == (not is_rewritten)


async def test_a_route_file_loaded_after_a_restart_expires_on_time(
    autojump_clock, cluster, tmp_path, inline_threads
):
    """Each process's clock starts at a random time."""
    host1 = await cluster.add().start()
    document = snapshot.decode(host1.daemon.snapshot())
    next(iter(document["endpoints"].values()))["cache"]["rows_time"] += 100_000
    await host1.stop()
    options = write_routes(tmp_path / "routes", [11, 12])
    await host1.start(snapshot=snapshot.encode(document), route_timeout=1, **options)
    await host1.daemon.resolver.devices.ports[0].preloader.wait()
    assert host1.states()["12"] == "READY"
    await trio.sleep(61)
    assert host1.states()["12"] == "EXPIRED"


async def test_a_flushed_route_file_is_not_trusted_after_an_sm_restart_in_the_gap(
    autojump_clock, cluster, tmp_path, inline_threads
):
    options = write_routes(tmp_path / "routes", [11, 12])
    host1, host2 = await cluster.add().start(**options), cluster.add()
    await host1.endpoints[0].load(flush_routes(host1.endpoints[0].cache))
    cluster.subnet.delay = lambda: 0.01

    def meanwhile():
        host2.change(lid=40)
        cluster.subnet.restart_sm()

    await restart(host1, meanwhile=meanwhile, **options)
    assert (await host1.path(GID2)).dlid == 40


async def test_a_restart_serves_its_cache_while_it_reads_a_rewritten_route_file(
    autojump_clock, cluster, tmp_path, monkeypatch
):
    async def slow_thread(function, *arguments, **_):
        await trio.sleep(30)
        return function(*arguments)

    monkeypatch.setattr(trio.to_thread, "run_sync", slow_thread)
    options = write_routes(tmp_path / "routes", [11, 12])
    host1, _ = await cluster.add().start(**options), cluster.add()
    write_routes(tmp_path / "routes", [11, 12], sl=7)
    with trio.fail_after(0.1):
        await restart(host1, gap=0, **options)
    assert host1.ask(12).path.sl == 3
    await trio.sleep(61)
    assert host1.ask(12).path.sl == 7


async def test_a_restart_keeps_the_follow_up_fetch(autojump_clock, cluster):
    options = {"route_prefetch": "yes", "prefetch_spread": 0}
    host1 = await cluster.add().start(**options)
    await trio.sleep(100)
    await restart(host1, gap=0, **options)
    (fetch,) = host1.daemon.resolver.devices.ports[0].prefetcher.fetches()
    assert fetch.due_in == pytest.approx(500, abs=1)
    await trio.sleep(3600)
    assert cluster.subnet.sa.table_queries == 2


def changed(data, change):
    document = json.loads(data[16:])
    change(next(iter(document["endpoints"].values()))["cache"])
    return snapshot.encode(document)


DAMAGE = {
    "cut": (lambda data: data[:-1], "cut or damaged"),
    "cut in its header": (lambda data: data[:5], "cut or damaged"),
    "a changed byte": (lambda data: data.replace(b"peer", b"reep"), "cut or damaged"),
    "later": (lambda data: data[:11] + b"\2" + data[12:], "from a later release"),
    "no object": (lambda data: snapshot.encode([]), "damaged"),
    "no routes": (lambda data: changed(data, lambda cache: cache.pop("routes")), "damaged"),
}


@pytest.mark.parametrize("name", DAMAGE)
async def test_a_bad_snapshot_means_a_cold_cache_and_one_line(autojump_clock, used, name):
    damage, reason = DAMAGE[name]
    data = damage(used.daemon.snapshot())
    await used.stop()
    used.log.records.clear()
    await used.start(snapshot=data)
    (line,) = used.log.lines(level=logging.WARNING)
    assert "cold cache" in line and reason in line
    assert used.states() == {}
    assert (await used.path("host2")).dlid == 12


async def test_the_first_format_opens_whole(autojump_clock, cluster, used):
    paths, counters = [used.ask(form).path for form in FORMS], used.counters
    await used.stop()
    await used.start(snapshot=FIXTURE.read_bytes())
    cluster.subnet.sa.is_running = False
    assert [used.ask(form).path for form in FORMS] == paths
    assert used.counters == counters
    assert used.statistics.found.counts[0] == 3 and "LID 99" in used.statistics.last_errors[0][1]
    assert used.ask(13, nodelay=True).status == Status.ENODATA


async def test_a_daemon_that_has_stopped_answers_nobody(autojump_clock, cluster):
    """The next daemon answers them, and a second reply would put librdmacm out of step."""
    (host1,) = await cluster.start_hosts(1)
    pending = host1.ask("absent")
    await host1.stop()
    gc.collect()
    assert pending.answers == []
